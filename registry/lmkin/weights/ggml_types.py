"""GGML's tensor types: their values, which the gguf package gives, and their integers in our blocks."""

from collections.abc import Callable

import numpy as np

from lmkin.errors import CheckpointError
from lmkin.weights.block_formats import FORMATS, BlockFormat
from lmkin.weights.blocks import join_fields, split_fields
from lmkin.weights.grouped import integer_blocks
from lmkin.weights.packing import WIDEST, Packing, holders_of
from lmkin.weights.tensor import LazyTensor, Rows, packed

_OWN = {form.ggml_name: form for form in FORMATS.values()}
_NIBBLE, _LOW_NIBBLES = np.uint64(4), np.uint64(0x0F0F0F0F0F0F0F0F)


def ggml_matrix(label: str, kind: str, stored_shape: tuple[int, int], read: Callable[[Rows], np.ndarray]) -> LazyTensor:
    """A matrix whose rows `read` gives as the bytes of a quantised type."""
    import gguf

    code = gguf.GGMLQuantizationType[kind]
    block_values, block_bytes = gguf.GGML_QUANT_SIZES[code]
    try:
        if kind not in (*_OWN, *_WIDENERS):
            gguf.dequantize(np.zeros((1, block_bytes), np.uint8), code)
    except NotImplementedError:
        raise CheckpointError(f"{label} has the type {kind}, which the gguf package cannot unpack") from None

    def values(rows: Rows) -> np.ndarray:
        with np.errstate(all="ignore"):
            found: np.ndarray = gguf.dequantize(read(rows), code)
        if not np.isfinite(found).all():
            raise CheckpointError(f"{label} is damaged: a block's scale is NaN or infinite")
        return found

    def blocks(form: BlockFormat, rows: Rows) -> np.ndarray:
        stored = read(rows)
        with np.errstate(all="ignore"):
            return _converted(stored.reshape(-1, block_bytes), kind, form).reshape(len(stored), -1)

    packing = Packing(kind, 8 * block_bytes / block_values, _holders(kind))
    shape = (stored_shape[0], stored_shape[1] // block_bytes * block_values)
    return packed(label, shape, "float16", packing, values, blocks, also=WIDEST if kind == "Q6_K" else None)


def _holders(kind: str) -> tuple[BlockFormat, ...]:
    if kind == "Q6_K" or (first := _OWN.get(kind) or _WIDENERS.get(kind, (None,))[0]) is None:
        return ()
    if first.levels or first.bits == 8:
        return tuple(dict.fromkeys((first, WIDEST)))
    return holders_of(first.bits, None if first.has_minimum else (first.zero_point, first.zero_point))


def _converted(stored: np.ndarray, kind: str, form: BlockFormat) -> np.ndarray:
    """`stored` is `[n, bytes]`, one block of its type in each row."""
    if kind in _OWN:
        first, blocks = _OWN[kind], np.array(stored)
    else:
        first, widen = _WIDENERS[kind]
        blocks = widen(stored).reshape(-1, first.block_bytes)
    if form == first:
        return blocks
    header, integers = split_fields(blocks, first)
    if first.levels:
        return join_fields(header, np.array(first.levels, np.int8)[integers], form)
    if first.has_minimum:
        return join_fields(header, integers, form)
    return integer_blocks(integers, header.astype(np.float32), first.zero_point, form)


def _words(stored: np.ndarray, start: int, stop: int, dtype: type) -> np.ndarray:
    """These bytes of every block as `[words, n]`, since NumPy is slow along short rows."""
    return np.ascontiguousarray(stored[:, start:stop].view(dtype).T)


def _place(blocks: np.ndarray, start: int, words: np.ndarray) -> None:
    """`words` is `[8, words in a block, n]`, and `blocks` uint8 `[n, 8, bytes]`."""
    into = blocks[..., start : start + words.shape[1] * words.itemsize].view(words.dtype)
    for index, word in np.ndindex(words.shape[:2]):
        into[:, index, word] = words[index, word]


def _k_blocks(stored: np.ndarray, form: BlockFormat) -> np.ndarray:
    """Q4_K or Q5_K, each 256 values as eight blocks with a minimum. The fifth bits are left for the caller."""
    # Six bits for each scale and minimum. The last four of each keep their top two bits in the first four's bytes.
    first, last = np.ascontiguousarray(stored[:, 4:12]).view(np.uint32), stored[:, 12:16].view(np.uint32)
    sixes = np.empty((len(stored), 2, 2), np.uint32)
    sixes[:, :, 0] = first & 0x3F3F3F3F
    sixes[:, :, 1] = np.hstack([last, last >> 4]) & 0x0F0F0F0F | first >> 2 & 0x30303030
    header = sixes.view(np.uint8) * (stored[:, :4].view(np.float16) * np.array([1, -1], np.float32))[..., None]
    blocks = np.empty((len(stored), 8, form.block_bytes), np.uint8)
    blocks.view(np.float16)[..., 0], blocks.view(np.float16)[..., 1] = header[:, 0], header[:, 1]
    # 32 bytes hold one block in their low nibbles and the next in their high ones.
    words, into = stored[:, -128:].view(np.uint64).reshape(-1, 4, 4), blocks[..., -16:].view(np.uint64)
    for half in range(2):
        front, back = words[..., half], words[..., 2 + half]
        swapped = (front >> _NIBBLE ^ back) & _LOW_NIBBLES
        into[:, 0::2, half], into[:, 1::2, half] = front ^ swapped << _NIBBLE, back ^ swapped
    return blocks


def _q5_k(stored: np.ndarray) -> np.ndarray:
    blocks, fifths = _k_blocks(stored, _OWN["Q5_1"]), np.ascontiguousarray(stored[:, 16:48])
    bits = [np.packbits(fifths & 1 << index, bitorder="little").view(np.uint32) for index in range(8)]
    _place(blocks, 4, np.stack(bits)[:, None])
    return blocks


def _iq4_xs(stored: np.ndarray) -> np.ndarray:
    blocks, places = np.empty((len(stored), 8, 18), np.uint8), np.arange(8, dtype=np.uint32)[:, None]
    low, high = _words(stored, 4, 8, np.uint32) >> 4 * places & 15, _words(stored, 2, 4, np.uint16) >> 2 * places & 3
    scales = ((low | high << 4).astype(np.float32) - 32) * _words(stored, 0, 2, np.float16)
    _place(blocks, 0, scales.astype(np.float16)[:, None])
    _place(blocks, 2, stored[:, 8:].view("V16").T[:, None])
    return blocks


def _q6_k(stored: np.ndarray) -> np.ndarray:
    """Each 16 values have a scale, so two must share one. Those with the larger keep their integers, times 4."""
    blocks, scales = np.empty((len(stored), 8, 34), np.uint8), _words(stored, 192, 208, np.int8).astype(np.float32)
    larger = np.where(abs(scales[0::2]) >= abs(scales[1::2]), scales[0::2], scales[1::2])
    _place(blocks, 0, (larger / 4 * _words(stored, 208, 210, np.float16)).astype(np.float16)[:, None])
    # In fixed point with 8 bits after it. The lower limit keeps -32 times the ratio within int8.
    ratios = np.rint(scales.reshape(8, 2, -1) * (1024 / np.where(larger == 0, 1, larger))[:, None]).clip(-1016, None)
    ratios = ratios.astype(np.int16).view(np.uint16) * np.uint64(0x0001000100010001)
    words = _words(stored, 0, 192, np.uint64)
    low, high = words[:16].reshape(2, 2, 4, -1), words[16:].reshape(2, 4, -1)
    for index in range(8):
        half, quarter = divmod(index, 4)
        nibbles = low[half, quarter % 2] >> np.uint64(quarter // 2 * 4) & _LOW_NIBBLES
        nibbles |= (high[half] >> np.uint64(2 * quarter) & np.uint64(0x0303030303030303)) << _NIBBLE
        scaled = (nibbles.view(np.int8) - 32).astype(np.int16).reshape(2, 2, -1)
        scaled *= np.stack([ratios[index]] * 2, axis=-1).view(np.int16).reshape(2, 1, -1)
        scaled += 128
        scaled >>= 8
        _place(blocks[:, index : index + 1], 2, scaled.astype(np.int8).view(np.uint64).reshape(1, 4, -1))
    return blocks


_WIDENERS: dict[str, tuple[BlockFormat, Callable[[np.ndarray], np.ndarray]]] = {
    "Q4_K": (_OWN["Q4_1"], lambda stored: _k_blocks(stored, _OWN["Q4_1"])),
    "Q5_K": (_OWN["Q5_1"], _q5_k),
    "Q6_K": (WIDEST, _q6_k),
    "IQ4_XS": (_OWN["IQ4_NL"], _iq4_xs),
}
