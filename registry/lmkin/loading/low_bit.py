"""A low-bit transformers model, from a float checkpoint, a saved folder or another tool's packed weights."""

import dataclasses
import logging
from collections.abc import Collection, Mapping
from typing import Any

import torch
from transformers import PreTrainedModel

from lmkin.architecture import Architecture
from lmkin.checkpoints.tensor_info import parse_dtype
from lmkin.engine import native
from lmkin.errors import UsageError
from lmkin.host.resolve import CHECKED_KEY, ResolvedModel
from lmkin.loading.trust import trusted_network
from lmkin.modeling.build import Build, open_build
from lmkin.modeling.classes import load_config
from lmkin.modeling.description_check import why_untrusted
from lmkin.modeling.lowbit.conversion import Source, absent_modules, convert
from lmkin.modeling.lowbit.model import make_low_bit
from lmkin.modeling.lowbit.saving import Origin
from lmkin.text.loading import add_stop_tokens
from lmkin.weights.block_choice import BlockTypes
from lmkin.weights.block_formats import BlockFormat, block_format
from lmkin.weights.folder import check_first_rounding, is_low_bit, open_weights
from lmkin.weights.low_bit import CONFIG_KEY

logger = logging.getLogger(__name__)

Dtype = torch.dtype | str | None


def load_quantized(
    resolved: ResolvedModel,
    low_bit: str | BlockFormat | None,
    torch_dtype: Dtype = None,
    *,
    auto_class: Any = None,
    left_in_float: Collection[str] = (),
    tolerate_absent: bool = False,
    unfilled: list[Source] | None = None,
    **options: Any,
) -> PreTrainedModel:
    """With no `auto_class`, the model is what `get_model_tokenizer` would give.

    Without a type, stored blocks stay as they are, packed weights get types that hold them, and floats `sym_int4`.
    """
    is_stored = is_low_bit(resolved)
    form = block_format(low_bit or "sym_int4") if low_bit or not is_stored else None
    if form:
        check_first_rounding(resolved)
    _check_options(options)
    dtype = getattr(torch, parse_dtype(torch_dtype) or _saved_dtype(resolved) or "float32")
    if is_stored:
        build, weights = open_build(resolved, auto_class, options)
        resolved, model = build.resolved, build.with_stand_ins(weights, dtype)
    else:
        source = resolved
        if resolved.config.get("quantization_config"):
            resolved = dataclasses.replace(resolved, config=open_weights(resolved).config)

        def default(**overrides: Any) -> PreTrainedModel:
            return Build(resolved, auto_class, options | overrides).with_stand_ins(open_weights(source), dtype)

        # A plugin that adjusts what `default` gives it sees float weights. One that loads its own has them in memory.
        weights, model = None, resolved.call("load_weights", torch_dtype=dtype, model_kwargs=options, default=default)
    _check_names(model, left_in_float, tolerate_absent)
    types = BlockTypes(weights, form, left_in_float, resolved.architecture)
    convert(model, types, dtype, unfilled)
    assert types.main is not None
    return _finish(model, resolved, types.main)


def _check_names(model: PreTrainedModel, left_in_float: Collection[str], tolerate_absent: bool) -> None:
    for name in absent_modules(model, left_in_float):
        if not tolerate_absent:
            raise UsageError(f"This model has no module called {name!r} to leave in float.")
        logger.warning("modules_to_not_convert names %r, which this model does not have.", name)


def _saved_dtype(resolved: ResolvedModel) -> str | None:
    record = resolved.config.get(CONFIG_KEY)
    return parse_dtype(record.get("dtype")) if isinstance(record, dict) else None


def _finish(model: PreTrainedModel, resolved: ResolvedModel, form: BlockFormat) -> PreTrainedModel:
    if not model.config.is_encoder_decoder:
        add_stop_tokens(model, resolved)
    origin = Origin(resolved, form, load_config(resolved).to_dict())
    # Keywords may have changed the config, and the fast path must follow the model as it was built.
    described = dataclasses.replace(resolved, config=origin.current_config(model))
    network = trusted_network(described, model)
    model = make_low_bit(model, origin, network)
    if isinstance(network, Architecture) and not why_untrusted(described):
        origin.metadata[CHECKED_KEY] = described.description_digest
    return model


def _check_options(options: dict[str, Any]) -> None:
    native.instruction_set()
    device_map = options.pop("device_map", None) or "cpu"
    devices = device_map.values() if isinstance(device_map, Mapping) else [device_map]
    if any(str(device) not in ("cpu", "auto") for device in devices):
        raise UsageError(f"Low-bit models run on the CPU only, so device_map cannot be {device_map!r}.")
    if options.pop("quantization_config", None) is not None:
        raise UsageError("A low-bit model is quantised already: drop quantization_config.")
