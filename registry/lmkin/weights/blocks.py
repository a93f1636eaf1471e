"""The bytes of GGML blocks: their fields, their values, and blocks that hold given integers exactly."""

import functools

import numpy as np

from lmkin.weights.block_formats import BLOCK, BlockFormat, blocks_in


def split_fields(blocks: np.ndarray, form: BlockFormat) -> tuple[np.ndarray, np.ndarray]:
    """From bytes `[n, block]` of any block size, `[n, 1 or 2]` float16 (scale, minimum) and the stored integers."""
    header, body = blocks[:, : form.header_bytes].copy().view(np.float16), blocks[:, form.header_bytes :]
    if form.bits == 8:
        return header, body.view(np.int8)
    fifth_bytes = body.shape[1] // 5 if form.bits == 5 else 0
    integers = np.hstack([body[:, fifth_bytes:] & 15, body[:, fifth_bytes:] >> 4])
    if fifth_bytes:
        integers |= np.unpackbits(body[:, :fifth_bytes], axis=1, bitorder="little") << 4
    return header, integers


def join_fields(header: np.ndarray, integers: np.ndarray, form: BlockFormat) -> np.ndarray:
    """The inverse of `split_fields`, for blocks of 32."""
    with np.errstate(over="ignore", invalid="ignore"):  # Whoever uses the blocks checks their scales.
        parts = [np.ascontiguousarray(header, np.float16).view(np.uint8)]
        integers = integers.astype(np.int8).view(np.uint8)
    if form.bits == 5:
        parts.append(np.packbits(integers >> 4, axis=1, bitorder="little"))
    parts.append(integers if form.bits == 8 else integers[:, :16] & 15 | integers[:, 16:] << 4)
    return np.ascontiguousarray(np.hstack(parts))


def dequantize(blocks: np.ndarray, form: BlockFormat) -> np.ndarray:
    """Uint8 `[rows, bytes]` to float32, with all the columns that the blocks hold."""
    values = _plain_values(blocks, form) if form.is_plain else gguf_values(blocks, form.ggml_name)
    return values[:, np.argsort(order)] if (order := column_order(form)) is not None else values


def _plain_values(blocks: np.ndarray, form: BlockFormat) -> np.ndarray:
    header, integers = split_fields(blocks.reshape(-1, form.block_bytes), form)
    steps = np.array(form.levels, np.float32)[integers] if form.levels else integers.astype(np.float32)
    values = (steps - form.zero_point) * header[:, :1].astype(np.float32)
    if form.has_minimum:
        values += header[:, 1:]
    return values.reshape(len(blocks), blocks.shape[1] // form.block_bytes * BLOCK)


def gguf_values(blocks: np.ndarray, ggml_name: str) -> np.ndarray:
    import gguf

    with np.errstate(all="ignore"):
        values: np.ndarray = gguf.dequantize(blocks, gguf.GGMLQuantizationType[ggml_name])
    return values


def column_order(form: BlockFormat) -> np.ndarray | None:
    return _as_order(form.order) if form.order else None


@functools.lru_cache(maxsize=4)
def _as_order(order: bytes) -> np.ndarray:
    """Equal orders give one array, for which the kernels round the inputs once."""
    return np.frombuffer(order, np.uint32)


@functools.cache
def codebook_of(ggml_name: str) -> np.ndarray:
    """`[entries, 4 or 8]`: the ranks of the magnitudes that an IQ2 or IQ3 type looks up."""
    from gguf import quants

    (kind := getattr(quants, ggml_name)).init_grid()
    return np.searchsorted(kind.grid_map, kind.grid).astype(np.uint8).reshape(kind.grid_shape)


@functools.cache
def packed_codebook(ggml_name: str) -> np.ndarray | None:
    """The codebook of a type that has one, packed as csrc/unpacking.h reads them."""
    if not ggml_name.startswith(("IQ2", "IQ3")):
        return None
    codebook = codebook_of(ggml_name)
    ranks = codebook.reshape(-1, 256, codebook.shape[1])
    entries, width = (ranks[..., :4] | ranks[..., 4:] << 4, 2) if ranks.shape[2] == 8 else (ranks, 4)
    words = entries[0::2] | entries[1::2] << width if len(entries) > 1 else entries
    return np.ascontiguousarray(words.swapaxes(0, 1)).view(np.uint32)


def scales_are_finite(blocks: np.ndarray, form: BlockFormat) -> bool:
    blocks = blocks.reshape(-1, form.block_bytes)
    if form.ggml_name == "MXFP4":  # Its scale is a bare exponent, and the highest stands for NaN.
        return not (blocks[:, 0] == 255).any()
    high_bytes = blocks[:, form.header_at + 1 : form.header_at + form.header_bytes : 2]
    return not (high_bytes & 0x7C == 0x7C).any()


def whole_blocks(rows: np.ndarray) -> np.ndarray:
    """A last block that is not full repeats its last value."""
    return np.pad(rows, ((0, 0), (0, missing)), "edge") if (missing := -rows.shape[1] % BLOCK) else rows


def scaled_integers(integers: np.ndarray, scales: np.ndarray, bits: int, form: BlockFormat) -> np.ndarray | None:
    """Blocks that hold exactly these signed `bits`-bit integers times each row's scale, or None if none can."""
    if form.levels or not form.is_plain:
        return None
    offset = 0 if form.bits == 8 else 2 ** (form.bits - 1)
    header = np.stack([scales, scales * -offset][: 1 + form.has_minimum], axis=1)
    with np.errstate(over="ignore"):
        if bits > form.bits or not np.isfinite(header).all() or (header.astype(np.float16) != header).any():
            return None
    header = header.repeat(blocks_in(integers.shape[1]), axis=0)
    return join_fields(header, whole_blocks(integers).reshape(-1, BLOCK) + offset, form).reshape(len(integers), -1)
