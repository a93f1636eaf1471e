"""transformers models as `TextModel`s, and several adapters over one of them."""

import copy
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import Any

from lmkin.adapters.lora_config import REBUILT_STARTS
from lmkin.adapters.peft_adapter import PeftAdapter
from lmkin.architecture import Architecture
from lmkin.architecture.limits import check_config, stated_context
from lmkin.checkpoints.side_files import GENERATION_CONFIG
from lmkin.checkpoints.tensor_info import dtype_name
from lmkin.generation.model import TextModel
from lmkin.generation.plan import Plan
from lmkin.generation.transformers_backend import TransformersBackend
from lmkin.loading.model import load_model
from lmkin.modeling.bnb import bnb_config
from lmkin.modeling.devices import fast_dtype, refuse_offloaded, supported_dtype, warn_if_offloaded
from lmkin.modeling.lowbit.model import LowBitModel, runtime_info
from lmkin.text.profile import as_ids
from lmkin.weights.folder import is_low_bit

UNSTATED_CONTEXT = 2**17
"""The longest sequence of a model whose config names no limit."""


def text_models(
    modules: Sequence[Any], facts: Sequence[Mapping[str, Any]], architecture: Architecture | None
) -> list[TextModel]:
    """`facts` are each one's own fields: its tokenizer at least."""
    for known in facts:
        check_config(known.get("settings", {}), GENERATION_CONFIG)
    config = modules[0].config.get_text_config()
    keys = config.to_dict() | {"max_position_embeddings": getattr(config, "max_position_embeddings", None)}
    stated = stated_context(keys) or UNSTATED_CONTEXT
    bytes_for = partial(_cache_bytes, config, architecture, modules[0].dtype.itemsize)
    # The fast path keeps caches of its own kind, which cannot be stacked.
    is_low_bit = any(isinstance(part, LowBitModel) for part in modules[0].modules())
    plain = None if architecture is None or architecture.is_recurrent else architecture  # `generate` runs any other.
    backend = TransformersBackend(plain, bytes_for, stacks=plain is not None and not is_low_bit)
    return [
        TextModel(
            backend=backend,
            adapter=module,
            module=module,
            runs_on=str(runtime_info(module) or ""),
            context_length=max(stated, architecture.max_positions if architecture else 0),
            vocabulary=getattr(module.get_input_embeddings(), "num_embeddings", None) or config.vocab_size,
            **{**known, "stop_ids": as_ids(module.generation_config.eos_token_id)},
        )
        for module, known in zip(modules, facts, strict=True)
    ]


def _cache_bytes(config: Any, architecture: Architecture | None, item_bytes: int, length: int) -> int:
    """Without a description, every head is taken to have keys of its own."""
    if architecture is not None:
        return item_bytes * architecture.state_size(length)
    return item_bytes * length * 2 * int(getattr(config, "num_hidden_layers", 0) * getattr(config, "hidden_size", 0))


def load_modules(plan: Plan, tokenizer: Any) -> list[Any]:
    """A model for each variant. They share every weight that their adapter leaves as it is."""
    base, adapters = _load_base(plan, tokenizer), [variant.adapter for variant in plan.variants]
    if not any(adapters):
        warn_if_offloaded(base)
        return [base] * len(adapters)
    refuse_offloaded(base)
    from lmkin.modeling.live_adapter import attach_for_inference

    return [
        attach_for_inference(_twin(base, adapter) if len(adapters) > 1 else base, adapter) if adapter else base
        for adapter in adapters
    ]


def _load_base(plan: Plan, tokenizer: Any) -> Any:
    if plan.in_blocks:
        return load_model(plan.resolved, plan.dtype, blocks=plan.low_bit or True)
    dtype, options = plan.dtype, {}
    if trained := plan.trained_on:
        if trained.dtype and not dtype:
            trained = replace(trained, dtype=dtype_name(supported_dtype(trained.dtype, plan.resolved)))
        dtype, options["quantization_config"] = dtype or trained.dtype, bnb_config(trained)
    chosen = dtype or (None if is_low_bit(plan.resolved) else fast_dtype(plan.resolved))
    return load_model(plan.resolved, chosen, tokenizer=tokenizer, **options)


def _twin(base: Any, adapter: PeftAdapter) -> Any:
    if adapter.start in REBUILT_STARTS:  # These rewrite the weights that they adapt.
        return copy.deepcopy(base)
    whole = (key for key in adapter.tensors if "lora_" not in key and key.endswith(("weight", "bias", "_delta")))
    named = {part for key in whole for part in key.split(".")}
    written = [module for path, module in base.named_modules() if path.rpartition(".")[2] in named]
    if base.get_input_embeddings() in written:
        written += filter(None, [base.get_output_embeddings()])
    private = {id(tensor) for module in written for tensor in module.parameters(recurse=False)}
    shared = {id(tensor): tensor for tensor in chain(base.parameters(), base.buffers()) if id(tensor) not in private}
    return copy.deepcopy(base, shared)
