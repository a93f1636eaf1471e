"""`get_model_tokenizer`: a model and its tokenizer, each made by the plugin that owns it."""

import os
from typing import Any

import torch
from transformers import (
    CONFIG_MAPPING,
    MODEL_FOR_CAUSAL_LM_MAPPING,
    AutoModelForCausalLM,
    GenerationConfig,
    PreTrainedConfig,
    PreTrainedModel,
    PreTrainedTokenizerBase,
)

from lmkin.architecture import NAME_KEY
from lmkin.errors import CheckpointError, LmkinError, PluginError, UsageError
from lmkin.hubs import Access
from lmkin.lowbit.folder import is_low_bit
from lmkin.modeling import DecoderConfig
from lmkin.modeling.pretrained import has_tokenizer_files, load_auto_tokenizer, load_pretrained, refuse_unfilled
from lmkin.resolve import Location, ResolvedModel, resolve
from lmkin.token_ids import as_ids

_DTYPE_NAMES = {
    torch.float32: ("float32", "fp32", "float"),
    torch.float16: ("float16", "fp16", "half"),
    torch.bfloat16: ("bfloat16", "bf16"),
    torch.float64: ("float64", "double"),
}


def get_model_tokenizer(
    model_type: Location,
    torch_dtype: torch.dtype | str | None = None,
    load_model: bool = True,
    *,
    model_dir: Location | None = None,
    hub: str | None = None,
    revision: str | None = None,
    **model_kwargs: Any,
) -> tuple[PreTrainedModel | None, PreTrainedTokenizerBase, str]:
    """Load a model, and return it with its tokenizer and its folder.

    Args:
        model_type: A name from `list_models()`, a hub id `owner/name`, or a folder.
        torch_dtype: A `torch.dtype` or its name. The default is the plugin's, else the checkpoint's own.
        load_model: If false, no weights are downloaded and the model is `None`.
        model_dir: A folder to take the named model's files from.
        hub: `"huggingface"` or `"modelscope"`. The default is `LMKIN_HUB`, else a complete cached copy from either,
            else the first that answers.
        revision: A branch, tag or commit, instead of the plugin's.
        **model_kwargs: For `from_pretrained`. `device_map` defaults to `"auto"`.
    """
    torch_dtype = parse_dtype(model_kwargs.pop("dtype", torch_dtype))
    access = Access.take_from(model_kwargs)
    resolved = resolve(
        model_type,
        model_dir=model_dir,
        hub=hub,
        revision=revision,
        weights=load_model,
        trust_remote_code=bool(model_kwargs.pop("trust_remote_code", False)),
        ownerless_ids=False,
        access=access,
    )
    tokenizer = load_tokenizer(resolved)
    model = _load_model(resolved, torch_dtype, tokenizer=tokenizer, **model_kwargs) if load_model else None
    return model, tokenizer, str(resolved.folder)


def parse_dtype(dtype: torch.dtype | str | None) -> torch.dtype | str | None:
    """A floating-point dtype, `"auto"` for the checkpoint's own, or `None`."""
    if dtype is None or dtype == "auto":
        return dtype
    name = str(dtype).strip().lower().removeprefix("torch.")
    for known, names in _DTYPE_NAMES.items():
        if name in names:
            return known
    raise UsageError(f"{dtype!r} is no dtype to load a model in. Choose float32, float16 or bfloat16.")


def load_tokenizer(resolved: ResolvedModel) -> PreTrainedTokenizerBase:
    if resolved.needs_remote_code():
        tokenizer = load_auto_tokenizer(resolved.folder, trust_remote_code=True)
    else:
        if resolved.entry is None:
            _config_class(resolved)
        tokenizer = resolved.call("get_tokenizer")
    if resolved.entry and resolved.chat_format and not resolved.entry.implements("get_tokenizer"):
        tokenizer.chat_template = tokenizer.chat_template or resolved.chat_format.template
    for attribute, token in ((resolved.entry and resolved.entry.ask("special_tokens")) or {}).items():
        if isinstance(token, str) and token not in tokenizer.get_vocab():
            raise PluginError(f"The plugin of {resolved.model_type} sets {attribute} to {token!r}, which is no token.")
        setattr(tokenizer, attribute, token)
    if tokenizer.eos_token_id is None:
        raise CheckpointError(
            f"The tokenizer in {resolved.folder} has no end token. Name one as eos_token in its tokenizer_config.json, "
            "or in its plugin's special_tokens(). An encoder has none: load it with lmkin.lowbit.AutoModel."
        )
    if tokenizer.pad_token_id is None:
        tokenizer.pad_token = tokenizer.eos_token
    return tokenizer


def _family_class(resolved: ResolvedModel) -> type[PreTrainedModel] | None:
    model_class: type[PreTrainedModel] | None = resolved.entry.ask("model_class") if resolved.entry else None
    if model_class is not None and not (isinstance(model_class, type) and issubclass(model_class, PreTrainedModel)):
        raise PluginError(f"model_class() for {resolved.model_type} must give a PreTrainedModel class: {model_class!r}")
    return model_class


def _config_class(resolved: ResolvedModel) -> type[PreTrainedConfig]:
    if model_class := _family_class(resolved):
        # Pipelines and `from_config` look here. It is keyed by our own config class, so no other load is affected.
        if model_class.config_class not in MODEL_FOR_CAUSAL_LM_MAPPING:
            AutoModelForCausalLM.register(model_class.config_class, model_class)
        return model_class.config_class
    config_type = resolved.config.get("model_type")
    if not isinstance(config_type, str) or config_type not in CONFIG_MAPPING:
        if resolved.entry is not None:
            raise PluginError(
                f"transformers does not know the model type {config_type!r}, and the plugin "
                f"{resolved.entry.plugin.name!r} gives no class for it. It needs a model_class() with @hookimpl."
            )
        raise UsageError(
            f"{resolved.folder} holds a model of type {config_type!r}, which neither a plugin nor transformers knows. "
            "Install or write a plugin for it (`lmkin new-plugin`)."
        )
    return CONFIG_MAPPING[config_type]


def load_config(resolved: ResolvedModel) -> PreTrainedConfig:
    """The transformers config, which records the model's name wherever the files alone might not tell it."""
    resolved.needs_remote_code()
    config_class = _config_class(resolved)
    keys = {key: value for key, value in resolved.config.items() if key != "auto_map"} | resolved.config_updates
    if resolved.entry is not None and issubclass(config_class, DecoderConfig):
        keys[NAME_KEY] = resolved.entry.spec.name
        _ = resolved.architecture  # Refuses a config that the family's network cannot follow.
    try:
        return config_class.from_dict(keys, name_or_path=str(resolved.folder))
    except LmkinError:
        raise
    except Exception as error:
        raise CheckpointError(f"{resolved.folder / 'config.json'} is no valid config: {error}") from error


def load_model(
    resolved: ResolvedModel,
    torch_dtype: torch.dtype | str | None = None,
    *,
    tokenizer: PreTrainedTokenizerBase | None = None,
    **model_kwargs: Any,
) -> PreTrainedModel:
    """The model alone. Passing its `tokenizer` saves loading that again for the stop tokens."""
    model_kwargs.pop("trust_remote_code", None)
    asked = parse_dtype(model_kwargs.pop("dtype", torch_dtype))
    if is_low_bit(resolved.config):
        from lmkin.lowbit.loading import load_folder

        return load_folder(resolved, asked, **model_kwargs)
    chosen = asked or parse_dtype(resolved.dtype if resolved.entry and resolved.entry.spec.dtype else None)
    dtype = chosen if isinstance(chosen, torch.dtype) else None
    if model_kwargs.keys().isdisjoint(("tp_plan", "distributed_config")):
        model_kwargs.setdefault("device_map", _default_device_map())
    bits = resolved.architecture.packed_bits if resolved.architecture else None
    if bits and model_kwargs.get("quantization_config") is not None:
        raise UsageError(f"{resolved.folder} is already stored in {bits} bits: leave quantization_config out.")
    loaded_by_host = False

    def default(**overrides: Any) -> PreTrainedModel:
        nonlocal loaded_by_host
        loaded_by_host = True
        options = {**model_kwargs, **overrides}
        if resolved.needs_remote_code():
            return load_pretrained(resolved.folder, dtype, trust_remote_code=True, **options)
        options["config"] = options.get("config") or load_config(resolved)
        return load_pretrained(resolved.folder, dtype, model_class=_family_class(resolved), **options)

    model = resolved.call("load_weights", torch_dtype=dtype, model_kwargs=model_kwargs, default=default)
    if not loaded_by_host:
        refuse_unfilled(model, resolved.folder)
    finish_model(model, resolved, tokenizer)
    return model


_load_model = load_model  # get_model_tokenizer has an argument of that name.


def _default_device_map() -> str | dict[str, str]:
    if int(os.environ.get("WORLD_SIZE", "1")) <= 1:
        return "auto"
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    return {"": f"{accelerator.type}:{os.environ.get('LOCAL_RANK', '0')}" if accelerator else "cpu"}


def stop_token_ids(resolved: ResolvedModel, tokenizer: PreTrainedTokenizerBase) -> list[int]:
    """The ids that end a reply in the family's chat format, the one to teach first. Without a format, the end token."""
    tokens = resolved.chat_format.stop_tokens if resolved.chat_format else ()
    ids = [tokenizer.convert_tokens_to_ids(token) for token in tokens]
    known = [index for index in ids if index is not None and index != tokenizer.unk_token_id]
    return list(dict.fromkeys([*known, tokenizer.eos_token_id]))


def finish_model(
    model: PreTrainedModel, resolved: ResolvedModel, tokenizer: PreTrainedTokenizerBase | None = None
) -> None:
    """Make `generate` stop where the vendor's `chat()` does, as well as where the checkpoint says."""
    generation = getattr(model, "generation_config", None)
    if tokenizer is None and resolved.chat_format is not None and has_tokenizer_files(resolved.folder):
        tokenizer = load_tokenizer(resolved)
    if generation is not None and tokenizer is not None:
        add_stop_tokens(generation, resolved, tokenizer)


def add_stop_tokens(generation: GenerationConfig, resolved: ResolvedModel, tokenizer: PreTrainedTokenizerBase) -> None:
    stops = as_ids(generation.eos_token_id)
    if tokenizer.chat_template or not stops:
        wanted = stop_token_ids(resolved, tokenizer) if tokenizer.chat_template else [tokenizer.eos_token_id]
        stops = list(dict.fromkeys(stops + wanted))
        generation.eos_token_id = stops[0] if len(stops) == 1 else stops
    if generation.pad_token_id is None:
        generation.pad_token_id = tokenizer.pad_token_id
