"""A model's weights as float tensors, whatever form they are stored in."""

import functools
import importlib.util
import logging
import math
from collections import Counter
from dataclasses import replace
from typing import Any

from lmkin.architecture import Architecture
from lmkin.checkpoints.reader import Checkpoint
from lmkin.errors import UsageError
from lmkin.host.resolve import ResolvedModel
from lmkin.weights import (
    awq,
    bigdl,
    bitsandbytes,
    bitsandbytes_lists,
    compressed_tensors,
    fp8,
    gguf,
    gptq,
    low_bit,
    mxfp4,
    paddle,
    row_scaled,
)
from lmkin.weights.block_formats import BlockFormat
from lmkin.weights.encoding import ShapeOf, Weights
from lmkin.weights.experts import restacked
from lmkin.weights.grouped import Settings, stored_settings
from lmkin.weights.tensor import stored

logger = logging.getLogger(__name__)

# Each `decode` leaves alone what is not its own. One folder can need two: a low-bit one may keep row-scaled layers.
_ENCODINGS = (gguf, paddle, low_bit, bigdl, row_scaled, bitsandbytes_lists, bitsandbytes)
_BY_METHOD = {encoding.METHOD: encoding for encoding in (mxfp4, gptq, awq, compressed_tensors)}


def open_weights(
    resolved: ResolvedModel,
    shape_of: ShapeOf | None = None,
    *,
    in_memory: bool = False,
    network: Architecture | None = None,
) -> Weights:
    """Checks the headers and each packed tensor's size, and reads no weights unless `in_memory` asks for them."""
    encoding, settings = _named_encoding(resolved)
    if encoding and (layout := encoding.refusal(settings)):
        raise _unreadable(resolved, layout)
    checkpoint = Checkpoint(resolved.folder)
    shapes = functools.cache(lambda: resolved.architecture.linear_shapes() if resolved.architecture else {})
    weights = Weights(
        resolved=resolved,
        checkpoint=checkpoint,
        tensors=stored(checkpoint),
        config=resolved.config,
        shape_of=shape_of or (lambda name: shapes().get(name)),
        is_paddle=paddle.is_paddle(checkpoint, resolved.config),
        in_memory=in_memory,
        network=network,
    )
    weights = encoding.decode(weights, settings) if encoding else weights
    for other in _ENCODINGS:
        weights = other.decode(weights)
    if (left := weights.config.get("quantization_config")) and not weights.is_paddle:
        raise _unreadable(resolved, left.get("quant_method") if isinstance(left, dict) else left)
    weights = _with_main_form(weights)
    described = weights.architecture
    return replace(weights, tensors=restacked(weights.tensors, described)) if described else weights


def _named_encoding(resolved: ResolvedModel) -> tuple[Any, Settings]:
    settings = stored_settings(resolved)
    return fp8 if fp8.describes(settings) else _BY_METHOD.get(str(settings.get("quant_method")).lower()), settings


def _unreadable(resolved: ResolvedModel, method: object) -> UsageError:
    return UsageError(
        f"{resolved.model_id or resolved.folder} is quantised with {method}, which lmkin cannot read. Use the float "
        "model that it was made from."
    )


def _with_main_form(weights: Weights) -> Weights:
    sizes: Counter[BlockFormat] = Counter()
    if weights.stored_quant and (network := weights.architecture) and network.normalized_head:
        name = f"{network.names.head}.weight"
        if (head := weights.tensors.get(name)) and head.packing:  # In blocks, it would count as normalised already.
            weights = replace(weights, tensors=weights.tensors | {name: head.with_values(head.open)})
    for tensor in weights.tensors.values():
        if tensor.packing and tensor.form:
            sizes[tensor.form.in_order] += math.prod(tensor.shape)
    return replace(weights, form=sizes.most_common(1)[0][0]) if sizes else weights


def check_first_rounding(resolved: ResolvedModel) -> None:
    """Before a model is quantised. What packed weights lose depends on the type, and is said when that is chosen."""
    if is_packed(resolved):
        return
    if is_low_bit(resolved):
        raise UsageError(
            f"{resolved.folder} is already low-bit ({open_weights(resolved).stored_quant}), and quantising twice "
            "loses accuracy. Open it with load_low_bit, or quantise the float model."
        )
    if resolved.config.get("quantization_config") and not is_fp8(resolved):
        logger.warning("%s is already quantised by another tool, so this is a second rounding.", resolved.folder)


def is_packed(resolved: ResolvedModel) -> bool:
    """Whether another tool quantised it, in a layout that is read here and that transformers alone cannot load."""
    encoding, settings = _named_encoding(resolved)
    if encoding is fp8:
        return False
    return not encoding.refusal(settings) if encoding else gguf.holds(resolved) or bitsandbytes_lists.holds(resolved)


def is_fp8(resolved: ResolvedModel) -> bool:
    """No block type holds its values, so it opens as a float model."""
    encoding, settings = _named_encoding(resolved)
    return encoding is fp8 and not fp8.refusal(settings)


def has_other_reader(resolved: ResolvedModel) -> bool:
    """Whether a package is installed through which transformers loads this encoding."""
    encoding, settings = _named_encoding(resolved)
    if encoding is fp8 and settings["quant_method"] == compressed_tensors.METHOD:
        encoding = compressed_tensors
    is_declared = bool(encoding and resolved.config.get("quantization_config"))
    return is_declared and any(importlib.util.find_spec(name) for name in encoding.OTHER_READERS)


def refuse_unknown_layout(resolved: ResolvedModel) -> None:
    """Before transformers tries, whose error would name a package and not the cause."""
    encoding, settings = _named_encoding(resolved)
    if encoding and (layout := encoding.refusal(settings)) and not has_other_reader(resolved):
        raise _unreadable(resolved, layout)


def is_low_bit(resolved: ResolvedModel) -> bool:
    """Whether it is stored in blocks, or packed in a way that becomes blocks, and so opens as a low-bit model."""
    is_saved = low_bit.CONFIG_KEY in resolved.config or bool(resolved.config.get(bigdl.CONFIG_KEY))
    return is_saved or is_packed(resolved)


def is_quantized(resolved: ResolvedModel) -> bool:
    packed = resolved.architecture and resolved.architecture.packed_bits
    return bool(packed or is_low_bit(resolved) or resolved.config.get("quantization_config"))
