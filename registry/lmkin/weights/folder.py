"""A model's weights as float tensors, whatever form they are stored in."""

import functools

from lmkin.checkpoints.reader import Checkpoint
from lmkin.errors import UsageError
from lmkin.resolve import ResolvedModel
from lmkin.weights import bigdl, bitsandbytes, low_bit, paddle, row_scaled
from lmkin.weights.encoding import ShapeOf, Weights
from lmkin.weights.tensor import stored

# Each `decode` leaves alone what is not its own. One folder can need two: a low-bit one may keep row-scaled layers.
_ENCODINGS = (paddle, low_bit, bigdl, row_scaled, bitsandbytes)


def open_weights(resolved: ResolvedModel, shape_of: ShapeOf | None = None) -> Weights:
    """Checks the headers and each packed tensor's size, and reads no weights."""
    checkpoint = Checkpoint(resolved.folder)
    shapes = functools.cache(lambda: resolved.architecture.linear_shapes() if resolved.architecture else {})
    weights = Weights(
        resolved=resolved,
        checkpoint=checkpoint,
        tensors=stored(checkpoint),
        config=resolved.config,
        shape_of=shape_of or (lambda name: shapes().get(name)),
        is_paddle=paddle.is_paddle(checkpoint, resolved.config),
    )
    for encoding in _ENCODINGS:
        weights = encoding.decode(weights)
    if (left := weights.config.get("quantization_config")) and not weights.is_paddle:
        method = left.get("quant_method") if isinstance(left, dict) else left
        raise UsageError(
            f"{weights.name} is quantised with {method}, which lmkin cannot read. Use the float model that it was "
            "made from."
        )
    return weights


def is_low_bit(resolved: ResolvedModel) -> bool:
    """Whether it is stored in blocks, and so opens as a low-bit model."""
    return low_bit.CONFIG_KEY in resolved.config or bool(resolved.config.get(bigdl.CONFIG_KEY))


def is_quantized(resolved: ResolvedModel) -> bool:
    packed = resolved.architecture and resolved.architecture.packed_bits
    return bool(packed or is_low_bit(resolved) or resolved.config.get("quantization_config"))
