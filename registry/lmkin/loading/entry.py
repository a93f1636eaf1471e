"""`get_model_tokenizer`: a model and its tokenizer, each made by the plugin that owns it."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from lmkin.adapters.peft_adapter import PeftAdapter
from lmkin.adapters.record import check_base
from lmkin.checkpoints.tensor_info import dtype_name
from lmkin.errors import UsageError
from lmkin.host.resolve import Location, ResolvedModel, resolve_keywords
from lmkin.loading import model as loading
from lmkin.loading.low_bit import load_folder, load_quantized
from lmkin.loading.packed import stays_on_cpu
from lmkin.modeling.bnb import bnb_config
from lmkin.modeling.devices import as_torch_dtype, fast_dtype, refuse_offloaded, supported_dtype, warn_if_offloaded
from lmkin.text.loading import add_stop_tokens, load_tokenizer
from lmkin.text.overlay import with_adapter
from lmkin.weights.folder import is_low_bit, is_packed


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
    as_torch_dtype(model_kwargs.get("dtype", torch_dtype))  # A mistyped name should not cost a download.
    source = {"model_dir": model_dir, "hub": hub, "revision": revision}
    resolved = resolve_keywords(model_type, model_kwargs, **source, weights=load_model, ownerless_ids=False)
    tokenizer = load_tokenizer(resolved, for_model=load_model)
    model = loading.load_model(resolved, torch_dtype, tokenizer=tokenizer, **model_kwargs) if load_model else None
    return model, tokenizer, str(resolved.folder)


def load_for_inference(
    resolved: ResolvedModel, *, adapter: Path | None = None, low_bit: str | None = None, dtype: str | None = None
) -> tuple[PreTrainedModel, PreTrainedTokenizerBase]:
    """A model the way commands run it."""
    opened = PeftAdapter(Path(adapter)) if adapter else None
    described = with_adapter(resolved, opened.folder).as_model(resolved) if opened else resolved
    tokenizer = load_tokenizer(described)
    model = load_base(resolved, [opened] if opened else [], tokenizer, low_bit=low_bit, dtype=dtype)
    add_stop_tokens(model, described, tokenizer)
    if opened:
        from lmkin.modeling.live_adapter import attach_for_inference

        model = attach_for_inference(model, opened)
    return model, tokenizer


def load_base(
    resolved: ResolvedModel,
    adapters: Sequence[PeftAdapter],
    tokenizer: PreTrainedTokenizerBase,
    *,
    low_bit: str | None = None,
    dtype: str | None = None,
) -> PreTrainedModel:
    """The model that `adapters` are to run on, quantised as it was in their training."""
    records, options = [adapter.record for adapter in adapters if adapter.record], {}
    for record in records:
        check_base(record, resolved.folder)
    quantized = {record.quantization for record in records if record.quantization.method != "none"}
    if quantized and low_bit is None and not is_low_bit(resolved):
        if any(not adapter.record or {adapter.record.quantization} != quantized for adapter in adapters):
            raise UsageError(
                "These adapters were trained on bases that were quantised differently, so they cannot share one. "
                "Run them apart, or all on a low-bit base with --low-bit."
            )
        trained = records[0].quantization
        if trained.dtype == "bfloat16" and not dtype:
            trained = replace(trained, dtype=dtype_name(supported_dtype(trained.dtype)))
        options["quantization_config"] = bnb_config(trained)
        dtype = dtype or trained.dtype
    if low_bit is not None:
        model = load_quantized(resolved, low_bit, dtype)
    elif dtype is None and is_packed(resolved) and stays_on_cpu("auto"):
        model = load_folder(resolved)
    else:
        chosen = dtype or (None if is_low_bit(resolved) else fast_dtype(resolved))
        model = loading.load_model(resolved, chosen, tokenizer=tokenizer, **options)
    if not model.can_generate() or model.main_input_name != "input_ids":
        raise UsageError(f"{resolved.folder} holds a {type(model).__name__}, which does not turn text into text.")
    if adapters:
        refuse_offloaded(model)
    warn_if_offloaded(model)
    return model
