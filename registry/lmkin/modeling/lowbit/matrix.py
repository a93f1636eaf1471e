"""A quantised matrix in memory."""

import mmap
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from lmkin.engine import native
from lmkin.modeling.lowbit import reference
from lmkin.weights.block_formats import BLOCK, BlockFormat, blocks_in

_CHUNK_VALUES = 2**21


def whole_tiles(rows: int) -> int:
    return blocks_in(rows) * BLOCK


def row_runs(rows: int, columns: int) -> Iterator[slice]:
    """Runs of whole tiles, of about 8 MiB each as floats."""
    step = whole_tiles(max(1, _CHUNK_VALUES // max(1, columns)))
    return (slice(start, min(start + step, rows)) for start in range(0, rows, step))


def as_floats(tensor: Tensor | None) -> Any:
    """A tensor as the kernels read it: a buffer of contiguous float32."""
    if tensor is None:
        return None
    tensor = tensor if tensor.dtype is torch.float32 else tensor.float()
    return tensor.contiguous().numpy(force=True)


class Arena:
    """One run of memory for a model's matrices. On huge pages it streams faster, and it costs far fewer page faults."""

    def __init__(self, size: int) -> None:
        self._used = 0
        self._memory: mmap.mmap | None = None
        if size and hasattr(mmap, "MADV_HUGEPAGE"):
            self._memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
            with suppress(OSError):  # The system may have been built without huge pages.
                self._memory.madvise(mmap.MADV_HUGEPAGE)

    def take(self, size: int) -> Tensor:
        if self._memory is None:
            return torch.empty(size, dtype=torch.uint8)
        self._used += size
        return torch.frombuffer(self._memory, dtype=torch.uint8, count=size, offset=self._used - size)


class PackedMatrix:
    """`[rows, columns]` in blocks. `data` holds them in tiles (see csrc/lowbit.h), or as rows without the kernels."""

    def __init__(self, form: BlockFormat, rows: int, columns: int, arena: Arena | None = None) -> None:
        self.form, self.rows, self.columns = form, rows, columns
        self.data = (arena or Arena(0)).take(self.size(form, rows, columns)).view(whole_tiles(rows), -1)

    @staticmethod
    def size(form: BlockFormat, rows: int, columns: int) -> int:
        return whole_tiles(rows) * form.row_bytes(columns)

    @property
    def nbytes(self) -> int:
        return self.data.nbytes

    def runs(self) -> Iterator[slice]:
        return row_runs(self.rows, self.columns)

    def write(self, run: slice, blocks: Tensor) -> None:
        """Store GGML blocks as one of `runs`."""
        if native.kernels is None:
            self.data[run] = blocks
        else:
            self._retile(run, blocks.contiguous(), to_tiles=True)

    def blocks(self, run: slice) -> Tensor:
        """One of `runs` as GGML blocks."""
        if native.kernels is None:
            return self.data[run]
        blocks = torch.empty(run.stop - run.start, self.data.shape[1], dtype=torch.uint8)
        self._retile(run, blocks, to_tiles=False)
        return blocks

    def lookup(self, indices: Tensor) -> Tensor:
        """The rows with these numbers, as float32 `[*indices.shape, columns]`."""
        flat = indices.reshape(-1).to(torch.int64).contiguous()
        if native.kernels is None:
            values = reference.dequantize(self.data[: self.rows].index_select(0, flat), self.form)[:, : self.columns]
        else:
            values = torch.empty(len(flat), self.columns, dtype=torch.float32)
            threads = torch.get_num_threads()
            native.kernels.expand(threads, self.for_kernels(None), len(flat), flat.numpy(), values.numpy())
        return values.reshape(*indices.shape, self.columns)

    def float_rows(self, run: slice) -> Tensor:
        return self.lookup(torch.arange(run.start, run.stop))

    def floats(self) -> Tensor:
        return self.float_rows(slice(0, self.rows))

    def for_kernels(self, bias: Tensor | None) -> tuple[Any, ...]:
        return self.form.code, self.rows, self.columns, self.data.numpy(), as_floats(bias)

    def multiply(self, inputs: Tensor, bias: Tensor | None = None) -> Tensor:
        """`inputs @ self.T + bias` in float32, with the inputs, `[tokens, columns]`, rounded to 8 bits."""
        chosen = native.instruction_set()
        out = torch.empty(len(inputs), self.rows, dtype=torch.float32)
        if chosen != native.REFERENCE:
            weight, threads = self.for_kernels(bias), torch.get_num_threads()
            native.kernels.linear(chosen, threads, weight, len(inputs), as_floats(inputs), out.numpy())
            return out
        rounded = reference.round_inputs(inputs.float())
        for run in self.runs():
            out[:, run] = rounded @ reference.dequantize(self.blocks(run), self.form)[:, : self.columns].T
        return out if bias is None else out + bias.float()

    def _retile(self, run: slice, blocks: Tensor, *, to_tiles: bool) -> None:
        tiles = self.data[run.start : whole_tiles(run.stop)]
        sizes = run.stop - run.start, blocks_in(self.columns)
        native.kernels.retile(torch.get_num_threads(), self.form.code, *sizes, blocks.numpy(), tiles.numpy(), to_tiles)
