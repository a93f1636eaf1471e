"""A model's weights in its transformers class. This is the one place that chooses a loader."""

import os
from typing import Any

import torch
from transformers import AutoModelForCausalLM, PreTrainedModel, PreTrainedTokenizerBase

from lmkin.checkpoints.reader import Checkpoint
from lmkin.compat.readable_folder import readable_folder
from lmkin.errors import UsageError
from lmkin.host.resolve import ResolvedModel
from lmkin.loading.low_bit import load_quantized
from lmkin.loading.packed import load_packed
from lmkin.modeling.build import Build
from lmkin.modeling.classes import family_class, load_config
from lmkin.modeling.devices import advice_on_memory, as_torch_dtype, stays_on_cpu
from lmkin.modeling.pretrained import load_pretrained, refuse_unfilled
from lmkin.text.loading import add_stop_tokens
from lmkin.weights.block_formats import BlockFormat
from lmkin.weights.folder import has_other_reader, is_fp8, is_low_bit, is_packed, refuse_unknown_layout


def load_model(
    resolved: ResolvedModel,
    torch_dtype: torch.dtype | str | None = None,
    *,
    tokenizer: PreTrainedTokenizerBase | None = None,
    blocks: BlockFormat | bool = False,
    auto_class: Any = None,
    **model_kwargs: Any,
) -> PreTrainedModel:
    """The model alone. Passing its `tokenizer` saves loading that again for the stop tokens.

    `blocks` asks for a low-bit model: of that type, or with `True` of the types that hold its packed weights.
    """
    model_kwargs.pop("trust_remote_code", None)
    asked = model_kwargs.pop("dtype", torch_dtype)
    packed = is_packed(resolved)
    if blocks or (is_low_bit(resolved) and not packed):
        form = blocks if isinstance(blocks, BlockFormat) else None
        return load_quantized(resolved, form, asked, auto_class=auto_class, **model_kwargs)
    if auto_class not in (None, AutoModelForCausalLM):
        build = Build(resolved, auto_class, model_kwargs)  # Refuses an Auto class that is not for this model.
        if not (resolved.gguf or family_class(resolved)):
            Checkpoint(resolved.folder)  # Checks the headers, and puts pickles through the allow-list.
            return build.from_pretrained(readable_folder(resolved.folder), dtype=as_torch_dtype(asked) or "auto")
    refuse_unknown_layout(resolved)
    dtype = as_torch_dtype(asked or (resolved.dtype if resolved.entry and resolved.entry.spec.dtype else None))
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
        if resolved.gguf or ((packed or is_fp8(resolved)) and not _suits_another_package(resolved, options)):
            return load_packed(resolved, dtype, **options)
        if resolved.needs_remote_code():
            return load_pretrained(resolved.folder, dtype, trust_remote_code=True, **options)
        options["config"] = options.get("config") or load_config(resolved)
        return load_pretrained(resolved.folder, dtype, model_class=family_class(resolved), **options)

    with advice_on_memory(resolved):
        model = resolved.call("load_weights", torch_dtype=dtype, model_kwargs=model_kwargs, default=default)
    if not loaded_by_host:
        refuse_unfilled(model, resolved.folder)
    add_stop_tokens(model, resolved, tokenizer)
    return model


def _suits_another_package(resolved: ResolvedModel, options: dict[str, Any]) -> bool:
    """Its kernels keep the weights packed on a GPU, and it alone knows its own options."""
    needs_it = (
        "quantization_config" in options or "device_map" not in options or not stays_on_cpu(options["device_map"])
    )
    return (needs_it or resolved.needs_remote_code()) and has_other_reader(resolved)


def _default_device_map() -> str | dict[str, str]:
    if int(os.environ.get("WORLD_SIZE", "1")) <= 1:
        return "auto"
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    return {"": f"{accelerator.type}:{os.environ.get('LOCAL_RANK', '0')}" if accelerator else "cpu"}
