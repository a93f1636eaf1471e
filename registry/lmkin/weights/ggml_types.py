"""A GGUF file's quantised tensors. Their blocks stay as they are, unless the engine lacks their type."""

from collections.abc import Callable

import numpy as np

from lmkin.errors import CheckpointError
from lmkin.weights.block_formats import HELD_FORMATS, BlockFormat
from lmkin.weights.blocks import gguf_values, join_fields, split_fields
from lmkin.weights.grouped import integer_blocks
from lmkin.weights.packing import WIDEST, Packing, holders_of
from lmkin.weights.tensor import LazyTensor, Rows, packed


def ggml_matrix(label: str, kind: str, stored_shape: tuple[int, int], read: Callable[[Rows], np.ndarray]) -> LazyTensor:
    """A matrix whose rows `read` gives as the bytes of a quantised type."""
    own = next((one for one in HELD_FORMATS.values() if one.ggml_name == kind), None)
    block_values, block_bytes = (own.block_size, own.block_bytes) if own else _sizes_of_other(kind, label)

    def values(rows: Rows) -> np.ndarray:
        if not np.isfinite(found := gguf_values(read(rows), kind)).all():
            raise CheckpointError(f"{label} is damaged: a block's scale is NaN or infinite")
        return found

    def blocks(form: BlockFormat, rows: Rows) -> np.ndarray:
        assert own is not None
        stored = read(rows)
        return stored if form == own else _as_asked(stored, own, form).reshape(len(stored), -1)

    packing = Packing(kind, 8 * block_bytes / block_values, _holders(own) if own else ())
    shape = (stored_shape[0], stored_shape[1] // block_bytes * block_values)
    return packed(label, shape, "float16", packing, values, blocks)


def _sizes_of_other(kind: str, label: str) -> tuple[int, int]:
    import gguf

    values, size = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[kind]]
    try:
        gguf_values(np.zeros((1, size), np.uint8), kind)
    except NotImplementedError:
        raise CheckpointError(f"{label} has the type {kind}, which the gguf package cannot unpack") from None
    return values, size


def _holders(own: BlockFormat) -> tuple[BlockFormat, ...]:
    if not own.is_plain or own == WIDEST:
        return (own,)
    if own.levels:
        return own, WIDEST
    return holders_of(own.bits, None if own.has_minimum else (own.zero_point, own.zero_point))


def _as_asked(stored: np.ndarray, own: BlockFormat, form: BlockFormat) -> np.ndarray:
    """The same integers in another plain type, which the user named."""
    header, integers = split_fields(stored.reshape(-1, own.block_bytes), own)
    if own.levels or own.has_minimum:
        return join_fields(header, np.array(own.levels, np.int8)[integers] if own.levels else integers, form)
    with np.errstate(all="ignore"):
        return integer_blocks(integers, header.astype(np.float32), own.zero_point, form)
