"""The transformers config and classes of a model."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers import AutoModelForCausalLM, PreTrainedConfig, PreTrainedModel

from lmkin.architecture import NAME_KEY
from lmkin.checkpoints.config_edits import with_floats
from lmkin.errors import CheckpointError, LmkinError, PluginError, UsageError
from lmkin.host.resolve import ResolvedModel
from lmkin.modeling.config import DecoderConfig
from lmkin.text.loading import has_row


def family_class(resolved: ResolvedModel) -> type[PreTrainedModel] | None:
    model_class: type[PreTrainedModel] | None = resolved.entry.ask("model_class") if resolved.entry else None
    if model_class is not None and not (isinstance(model_class, type) and issubclass(model_class, PreTrainedModel)):
        raise PluginError(f"model_class() for {resolved.model_type} must give a PreTrainedModel class: {model_class!r}")
    return model_class


def stock_class(config: PreTrainedConfig) -> type[PreTrainedModel]:
    """transformers' class for a checkpoint: the causal language model if there is one, else what it was saved from."""
    causal = None if config.is_encoder_decoder else transformers.MODEL_FOR_CAUSAL_LM_MAPPING.get(type(config), None)
    # That of a vision or audio wrapper may be built from the text's section alone, and would not take this config.
    if causal and not (config.sub_configs and causal.config_class is not type(config)):
        return causal
    named = (getattr(transformers, name, None) for name in config.architectures or ())
    saved_from: list[Any] = [one for one in named if isinstance(one, type) and issubclass(one, PreTrainedModel)]
    if config.sub_configs and not any(one.config_class is type(config) for one in saved_from):
        saved_from = [
            *filter(None, [transformers.MODEL_FOR_MULTIMODAL_LM_MAPPING.get(type(config), None)]),
            *saved_from,
        ]
    if saved_from:
        return saved_from[0]
    raise UsageError(f"transformers has no language model for the model type {config.model_type!r}.")


def is_encoder(config: PreTrainedConfig) -> bool:
    """transformers has a causal class for BERT and its like too, in which each token still sees the later ones."""
    is_masked = type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING and not config.is_encoder_decoder
    return is_masked and not getattr(config, "is_decoder", False)


def require_text_model(resolved: ResolvedModel) -> None:
    """Refuse what cannot write text. A model that its own code or its plugin loads is taken to."""
    if resolved.needs_remote_code() or (resolved.entry and resolved.entry.implements("load_weights")):
        return
    config = load_config(resolved)
    model_class = family_class(resolved) or stock_class(config)
    if is_encoder(config) or not model_class.can_generate() or model_class.main_input_name != "input_ids":
        kind = f"{config.model_type} encoder" if is_encoder(config) else model_class.__name__
        raise UsageError(f"{resolved.folder} holds a {kind}, which does not turn text into text.")


def _config_class(resolved: ResolvedModel) -> type[PreTrainedConfig]:
    if model_class := family_class(resolved):
        # Pipelines and `from_config` look here. It is keyed by our own config class, so no other load is affected.
        if model_class.config_class not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
            AutoModelForCausalLM.register(model_class.config_class, model_class)
        return model_class.config_class
    resolved.require_known_type()
    return transformers.CONFIG_MAPPING[resolved.config["model_type"]]


def load_config(resolved: ResolvedModel) -> PreTrainedConfig:
    """The transformers config, which records the model's name wherever the files alone might not tell it."""
    if resolved.needs_remote_code():
        return transformers.AutoConfig.from_pretrained(resolved.folder, trust_remote_code=True)
    config_class = _config_class(resolved)
    keys = {key: value for key, value in resolved.config.items() if key != "auto_map"} | resolved.config_updates
    if isinstance(pad := keys.get("pad_token_id"), int) and pad >= 0 and not has_row(resolved, pad):
        keys["pad_token_id"] = None  # torch would refuse it as the embedding's padding index.
    if resolved.entry is not None and issubclass(config_class, DecoderConfig):
        keys[NAME_KEY] = resolved.entry.spec.name
        _ = resolved.architecture  # Refuses a config that the family's network cannot follow.
    try:
        return config_class.from_dict(with_floats(keys), name_or_path=str(resolved.folder))
    except LmkinError:
        raise
    except Exception as error:
        raise CheckpointError(f"{resolved.folder / 'config.json'} is no valid config: {error}") from error


@contextmanager
def without_weights(folder: Path) -> Iterator[None]:
    """For building the folder's model on the meta device, where only its config can make that fail."""
    try:
        with torch.device("meta"):
            yield
    except (KeyError, AttributeError, ArithmeticError, AssertionError, RuntimeError) as error:
        cause = f"it does not know {error}" if isinstance(error, KeyError) else error
        raise CheckpointError(
            f"transformers cannot build the model that {folder / 'config.json'} describes: {cause}. Check that file."
        ) from error
