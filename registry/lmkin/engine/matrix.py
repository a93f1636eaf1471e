"""Matrices as the kernels read them: blocks in tiles, or plain rows of floats."""

import mmap
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np

from lmkin.engine import native
from lmkin.engine.rounding import super_blocks
from lmkin.errors import CheckpointError
from lmkin.weights.block_formats import BlockFormat, blocks_in
from lmkin.weights.blocks import column_order, packed_codebook, scales_are_finite, whole_blocks
from lmkin.weights.tensor import LazyTensor, widened

FLOAT_TYPES = ("float32", "float16", "bfloat16")  # In the order of FloatType in csrc/common.h.
_ARRAY_TYPES = (np.dtype(np.float32), np.dtype(np.float16), np.dtype(np.uint16))
TILE_ROWS = 32
_CHUNK_VALUES = 2**21
_CACHE_LINE = 64


def whole_tiles(rows: int) -> int:
    return rows + -rows % TILE_ROWS


def row_runs(rows: int, columns: int) -> Iterator[slice]:
    """Runs of whole tiles, of about 8 MiB each as floats."""
    step = whole_tiles(max(1, _CHUNK_VALUES // max(1, columns)))
    return (slice(start, min(start + step, rows)) for start in range(0, rows, step))


def aligned_bytes(size: int) -> np.ndarray:
    memory = np.empty(size + _CACHE_LINE, np.uint8)
    return memory[-memory.ctypes.data % _CACHE_LINE :][:size]


class Arena:
    """One run of memory for a model's matrices. On huge pages it streams faster, and it costs far fewer page faults."""

    def __init__(self, size: int) -> None:
        self._used = 0
        self._memory: mmap.mmap | None = None
        if size and hasattr(mmap, "MADV_HUGEPAGE"):
            self._memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
            with suppress(OSError):  # The system may have been built without huge pages.
                self._memory.madvise(mmap.MADV_HUGEPAGE)

    @staticmethod
    def room(size: int) -> int:
        """What `take(size)` uses up, since each part starts on a cache line."""
        return size + -size % _CACHE_LINE

    def take(self, size: int) -> np.ndarray:
        if self._memory is None:
            return aligned_bytes(size)
        start, self._used = self._used, self._used + self.room(size)
        return np.frombuffer(self._memory, np.uint8, size, start)

    def copy(self, values: np.ndarray) -> np.ndarray:
        copied = self.take(values.nbytes).view(values.dtype).reshape(values.shape)
        copied[...] = values
        return copied


@dataclass(frozen=True, eq=False)
class TiledMatrix:
    """`[rows, columns]` in blocks. `data` is uint8 `[whole tiles of rows, bytes]`, laid out as csrc/matrix.h says."""

    form: BlockFormat
    rows: int
    columns: int
    data: np.ndarray

    @staticmethod
    def size(form: BlockFormat, rows: int, columns: int) -> int:
        return whole_tiles(rows) * form.row_bytes(columns)

    @classmethod
    def empty(cls, form: BlockFormat, rows: int, columns: int, arena: Arena | None = None) -> "TiledMatrix":
        memory = (arena or Arena(0)).take(cls.size(form, rows, columns))
        return cls(form, rows, columns, memory.reshape(whole_tiles(rows), form.row_bytes(columns)))

    def write(self, run: slice, blocks: np.ndarray, threads: int = 1) -> None:
        """Store GGML blocks as one of `row_runs`."""
        self._retile(run, np.ascontiguousarray(blocks), threads, to_tiles=True)

    def blocks(self, run: slice, threads: int = 1) -> np.ndarray:
        """One of `row_runs` as GGML blocks."""
        blocks = np.empty((run.stop - run.start, self.data.shape[1]), np.uint8)
        self._retile(run, blocks, threads, to_tiles=False)
        return blocks

    def lookup(self, indices: np.ndarray, threads: int = 1) -> np.ndarray:
        """The rows with these int64 numbers, as float32."""
        values = np.empty((len(indices), self.columns), np.float32)
        native.kernels.expand(threads, self.for_kernels(), len(indices), indices, values)
        return values

    def for_kernels(self, bias: np.ndarray | None = None) -> tuple[Any, ...]:
        kind = self.form.ggml_name, packed_codebook(self.form.ggml_name), column_order(self.form)
        return kind, self.rows, self.columns, self.data, bias

    def _retile(self, run: slice, blocks: np.ndarray, threads: int, *, to_tiles: bool) -> None:
        sizes, tiles = (run.stop - run.start, self.columns), self.data[run.start : whole_tiles(run.stop)]
        native.kernels.retile(threads, self.form.ggml_name, *sizes, blocks, tiles, to_tiles)


class FloatMatrix:
    """Shares the memory of `values` where it can. uint16 stands for bfloat16."""

    def __init__(self, values: np.ndarray) -> None:
        usable = values.dtype in _ARRAY_TYPES and values.flags.c_contiguous and values.flags.aligned
        self.data = (
            values if usable else np.array(values, values.dtype if values.itemsize == 2 else np.float32, order="C")
        )
        self.rows, self.columns = values.shape

    def lookup(self, indices: np.ndarray, threads: int = 1) -> np.ndarray:
        return widened(self.data[indices])

    def for_kernels(self, bias: np.ndarray | None = None) -> tuple[Any, ...]:
        return _ARRAY_TYPES.index(self.data.dtype), self.rows, self.columns, self.data, bias


Matrix = TiledMatrix | FloatMatrix


def owned_floats(tensor: LazyTensor) -> np.ndarray:
    """Its values in their narrow dtype, checked, and no longer tied to a file."""
    source = tensor.narrow_array()
    values = Arena(source.nbytes if source.size > _CHUNK_VALUES else 0).copy(source)
    runs = row_runs(len(values), values[0].size)
    if not all(np.isfinite(widened(values[run])).all() for run in runs):
        raise CheckpointError(f"{tensor.label} holds NaN or infinite values: training diverged, or it is damaged")
    return values


def multiply(matrix: Matrix, inputs: np.ndarray, bias: np.ndarray | None = None, threads: int = 1) -> np.ndarray:
    """`inputs @ matrix.T + bias` in float32. For a matrix in blocks, the inputs are rounded to 8 bits."""
    out = np.empty((len(inputs), matrix.rows), np.float32)
    native.kernels.linear(native.instruction_set(), threads, matrix.for_kernels(bias), len(inputs), inputs, out)
    return out


def quantize(rows: np.ndarray, form: BlockFormat, name: str, threads: int = 1) -> np.ndarray:
    """Float32 `[rows, columns]` to uint8 `[rows, bytes]`. A last block that is not full repeats its last value."""
    if not form.is_plain:
        return checked_blocks(super_blocks(rows, form, threads), form, name)
    values = np.ascontiguousarray(whole_blocks(rows))
    blocks = np.empty((len(values), form.row_bytes(values.shape[1])), np.uint8)
    sizes = len(values), blocks_in(values.shape[1])
    native.kernels.quantize(native.instruction_set(), threads, form.ggml_name, *sizes, values, blocks)
    return checked_blocks(blocks, form, name)


def checked_blocks(blocks: np.ndarray, form: BlockFormat, name: str) -> np.ndarray:
    if not scales_are_finite(blocks, form):
        raise CheckpointError(f"{name} cannot be quantised: it holds NaN, infinity or values beyond float16's range")
    return blocks
