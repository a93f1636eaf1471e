"""Putting a saved adapter on its base with peft, to run it."""

import re
import warnings
from collections.abc import Sequence
from typing import Any

import torch

from lmkin.adapters.lora_config import REBUILT_STARTS
from lmkin.adapters.peft_adapter import PeftAdapter, bare_key
from lmkin.compat.bitsandbytes import import_bitsandbytes, prepare_layers
from lmkin.errors import CheckpointError, UsageError
from lmkin.modeling.lowbit.layers import LowBitLinear
from lmkin.modeling.token_rows import check_token_rows, follow_devices, replace_token_rows
from lmkin.weights.tensor import check_finite

_DEFAULT = "default"


def attach_for_inference(base: Any, adapter: PeftAdapter) -> Any:
    """Like `attach`, but the vocabulary grows as needed, and trained token rows go into the base."""
    config, tensors = _config(adapter), _tensors(adapter)
    prepare_layers(base, training=False)
    _grow_vocabulary(base, tensors)
    if getattr(config, "trainable_token_indices", None) is not None:
        check_token_rows(base, config)
        replace_token_rows(base, config.trainable_token_indices, tensors)
        config.trainable_token_indices = None
    return _wrap(base, config, tensors, adapter)


def attach(base: Any, adapter: PeftAdapter) -> Any:
    """peft's own model, in eval mode. A missing, extra or misshapen tensor is an error."""
    return _wrap(base, _config(adapter, task_type=None), _tensors(adapter), adapter)


def attach_together(base: Any, adapters: Sequence[tuple[PeftAdapter, float]]) -> Any:
    """peft's own model with all these LoRA adapters active, each with its updates scaled by its weight."""
    from peft.tuners.lora import LoraLayer

    names = [_DEFAULT, *(f"adapter{number}" for number in range(1, len(adapters)))]
    model = attach(base, adapters[0][0])
    for name, (adapter, _) in zip(names[1:], adapters[1:], strict=True):
        _wrap(model, _config(adapter, task_type=None), _tensors(adapter), adapter, name)
    if len(adapters) > 1:
        model.base_model.set_adapter(names)
    for layer in model.modules():
        for name, (_, weight) in zip(names, adapters, strict=True) if isinstance(layer, LoraLayer) else ():
            if name in layer.scaling:
                layer.scaling[name] *= weight
    return model.eval()


def attach_for_training(base: Any, adapter: PeftAdapter) -> Any:
    """peft's own model, in training mode, with the adapter's tensors as the ones to train."""
    config, tensors = _config(adapter, inference_mode=False, task_type="CAUSAL_LM"), _tensors(adapter)
    _grow_vocabulary(base, tensors)
    check_token_rows(base, config)
    prepare_layers(base, training=True)
    return _wrap(base, config, tensors, adapter).train()


def _grow_vocabulary(base: Any, tensors: dict[str, torch.Tensor]) -> None:
    embedding = base.get_input_embeddings()
    path = next(name for name, module in base.named_modules() if module is embedding)
    for name in (f"{path}.weight", f"{path}.base_layer.weight"):
        if name in tensors and len(tensors[name]) != embedding.num_embeddings:
            base.resize_token_embeddings(len(tensors[name]), mean_resizing=False)


def _config(adapter: PeftAdapter, **changes: Any) -> Any:
    import_bitsandbytes()
    from peft import PeftConfig

    fields = {**adapter.settings.fields, "base_model_name_or_path": None, "inference_mode": True, **changes}
    # With these, peft would import a module or load other folders that the file names.
    if fields.get("megatron_config") or fields.get("peft_type") == "XLORA":
        raise UsageError(f"{adapter.folder} is a Megatron or X-LoRA adapter, which lmkin does not load")
    if "init_lora_weights" in fields:  # Only these outlast the loading of the tensors, and others may ask for data.
        fields["init_lora_weights"] = adapter.start if adapter.start in REBUILT_STARTS else True
    try:
        config = PeftConfig.from_peft_type(**fields)
    except (KeyError, TypeError, ValueError) as error:
        raise CheckpointError(f"{adapter.settings.path} is no valid adapter config: {error}") from error
    if type(config) is PeftConfig or config.is_prompt_learning:
        kind = fields.get("peft_type")
        raise UsageError(f"{adapter.folder} is a {kind} adapter; lmkin runs LoRA and others that change weights")
    return config


def _tensors(adapter: PeftAdapter) -> dict[str, torch.Tensor]:
    """By the model's own names, without the adapter's."""
    check_finite(adapter.tensors.values())
    named = {
        re.sub(r"\.default(?=\.|$)|(?<=vector)(\.default)?\.weight$", "", bare_key(key)): one
        for key, one in adapter.tensors.items()
    }
    if len(named) < len(adapter.tensors):
        raise CheckpointError(f"{adapter.folder} holds the same tensor under two names")
    # Asked to save the embeddings, peft also writes the two halves of a saved module's wrapper, which it never reads.
    saved = {name.replace(".modules_to_save.", "."): one for name, one in named.items()} | named
    halves = (
        name
        for name in saved
        if (bare := re.sub(r"\.(modules_to_save|original_module)\.", ".", name)) != name and bare in saved
    )
    return {name: saved[name].load() for name in saved.keys() - halves}


def _wrap(base: Any, config: Any, tensors: dict[str, torch.Tensor], adapter: PeftAdapter, name: str = _DEFAULT) -> Any:
    """Under any other than the default name, `base` is a peft model already, and gains one more adapter."""
    from peft import get_peft_model, get_peft_model_state_dict, set_peft_model_state_dict

    _refuse_converted_layers(base, tensors, adapter)
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", module="peft")  # Its advice is for whoever trains or merges.
            model = get_peft_model(base, config) if name == _DEFAULT else base
            if name != _DEFAULT:
                model.add_adapter(name, config)
    except (ValueError, KeyError, RuntimeError, TypeError) as error:
        raise CheckpointError(f"the adapter in {adapter.folder} does not fit this model: {error}") from error
    state = model.state_dict(keep_vars=True)  # Otherwise a low-bit weight has the shape of its bytes.
    needed = get_peft_model_state_dict(model, dict(state), adapter_name=name, save_embedding_layers=False)
    # An adapter may also bring whole tensors of the base, such as a grown embedding.
    known = {**state, **needed}
    # A head that is tied to the embedding shares its trained rows, which some saves repeat under the head's name.
    known |= {key.removesuffix(f".{name}"): value for key, value in known.items() if "trainable_tokens_delta" in key}
    keys = {bare_key(key): key for key in known}
    tensors = {_live_key(key, keys): tensor for key, tensor in tensors.items()}
    faults = {
        "missing": sorted(needed.keys() - tensors.keys()),
        "not in the model": sorted(tensors.keys() - known.keys()),
        "of another shape": sorted(key for key in tensors.keys() & known if tensors[key].shape != known[key].shape),
    }
    if any(faults.values()):
        found = "; ".join(f"{len(names)} {fault}, such as {names[0]}" for fault, names in faults.items() if names)
        raise CheckpointError(
            f"the tensors in {adapter.folder} do not fit this model: {found}. Is it the adapter's base?"
        )
    set_peft_model_state_dict(model, tensors, adapter_name=name)
    follow_devices(model)
    return model.eval()


def _refuse_converted_layers(base: Any, tensors: dict[str, torch.Tensor], adapter: PeftAdapter) -> None:
    """A whole weight can take a low-bit one's place, unless quantising has transposed or normalised that."""
    is_normalized = getattr(getattr(base, "architecture", None), "normalized_head", False)
    for path, layer in base.named_modules():
        is_replaced = f"{path}.weight" in tensors or f"{path}.base_layer.weight" in tensors
        is_low_bit = is_replaced and isinstance(layer, LowBitLinear)
        if is_low_bit and (layer.transposed or (is_normalized and layer is base.get_output_embeddings())):
            raise UsageError(f"{adapter.folder} replaces {path}, which is low-bit here. Merge it into the float model.")


def _live_key(name: str, keys: dict[str, str]) -> str:
    """The spelling that today's peft loads, where it differs only in its prefix or in a wrapper."""
    spellings = (name, name.partition(".")[2], f"model.{name}", re.sub(r"\.(weight|bias)$", r".base_layer.\1", name))
    # A vision wrapper's text model is also trained alone, and had another path in transformers 4.
    text = re.sub(r"^(model\.language_model|language_model\.model|model)\.", "", name)
    return next(
        (keys[found] for found in (*spellings, f"model.language_model.{text}", f"model.{text}") if found in keys),
        f"base_model.model.{name}",
    )
