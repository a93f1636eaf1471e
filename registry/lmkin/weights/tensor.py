"""Tensors that are read or computed only when their rows are asked for."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import accumulate, pairwise
from typing import TYPE_CHECKING, Any

import numpy as np

from lmkin.checkpoints.reader import Checkpoint, mapped_rows, row_chunks
from lmkin.checkpoints.tensor_info import FLOAT_DTYPES
from lmkin.errors import CheckpointError
from lmkin.weights.block_formats import BlockFormat
from lmkin.weights.blocks import column_order, dequantize, scales_are_finite
from lmkin.weights.packing import Packing, shared_packing

if TYPE_CHECKING:
    import torch

Rows = slice | None
Reader = Callable[[Rows], "torch.Tensor"]
Opener = Callable[[Any], Reader]
BlockReader = Callable[[BlockFormat, Rows], np.ndarray | None]


def _no_blocks(form: BlockFormat, rows: Rows) -> None:
    return None


@dataclass(frozen=True, eq=False)
class LazyTensor:
    shape: tuple[int, ...]
    """Of the values, not of the bytes that hold them."""
    dtype: str
    """What it is written as by default. Its reader may give wider values."""
    label: str
    """Names it in messages."""
    open: Opener
    """Takes a torch device. Each tensor that the reader gives is the caller's to modify."""
    whole: bool = False
    """An open reader holds the entire tensor."""
    computed: bool = False
    """Its values are not simply those of a file. A decoded weight is `[out, in]`, however its layer holds it."""
    form: BlockFormat | None = None
    """The block type that it is stored in, or that its `packing` is to become."""
    exact_blocks: BlockReader = _no_blocks
    """Rows as uint8 `[rows, bytes]` blocks of a type, perhaps read-only, or `None` where they must be rounded."""
    read_array: Callable[[Rows], np.ndarray] | None = None
    """Rows in any float dtype, without torch. uint16 stands for bfloat16. It may be a read-only map of a file."""
    packing: Packing | None = None
    """How another tool packed it."""

    @property
    def is_float(self) -> bool:
        return self.dtype in FLOAT_DTYPES

    def load(self, device: Any = "cpu") -> torch.Tensor:
        return self.open(device)(None)

    def floats(self, device: Any = "cpu") -> torch.Tensor:
        return self.load(device).float()

    def as_dtype(self, dtype: torch.dtype) -> torch.Tensor:
        """Read a few rows at a time, so that no wider copy of the whole is made."""
        import torch

        values, read = torch.empty(self.shape, dtype=dtype), self.open("cpu")
        for rows in row_chunks(self.shape):
            values[rows or ...] = read(rows)
        return values

    def narrow_array(self, rows: Rows = None) -> np.ndarray:
        """As `read_array`. Imports torch only if there is no other way."""
        return self.read_array(rows) if self.read_array else self.open("cpu")(rows).float().numpy()

    def array(self, rows: Rows = None) -> np.ndarray:
        """The same as a fresh float32 array."""
        return widened(self.narrow_array(rows))

    def with_values(self, opener: Opener, **changes: Any) -> LazyTensor:
        """Under the same label, a tensor with other values."""
        cleared: dict[str, Any] = {"form": None, "exact_blocks": _no_blocks, "read_array": None, "packing": None}
        return replace(self, open=opener, **{"computed": True, **cleared, **changes})


def widened(values: np.ndarray) -> np.ndarray:
    """A float32 copy. uint16 stands for bfloat16."""
    if values.dtype == np.uint16:
        return np.left_shift(values, 16, dtype=np.uint32).view(np.float32)
    return values.astype(np.float32)


def stored(checkpoint: Checkpoint) -> dict[str, LazyTensor]:
    def tensor(name: str) -> LazyTensor:
        info = checkpoint.tensors[name]
        plain = LazyTensor(
            info.shape,
            info.dtype,
            f"{name} in {info.file}",
            lambda device: lambda rows: checkpoint.read(name, rows).to(device),
            read_array=partial(mapped_rows, info) if info.is_float else None,
        )
        # Reading any row of these costs as much as reading them all.
        return derived(plain, plain.load, computed=False) if info.pieces or info.strides else plain

    return {name: tensor(name) for name in checkpoint.tensors}


def in_blocks(label: str, shape: tuple[int, int], form: BlockFormat, read: Callable[[Rows], np.ndarray]) -> LazyTensor:
    """A matrix whose rows `read` gives as GGML blocks."""

    def blocks(wanted: BlockFormat, rows: Rows) -> np.ndarray | None:
        return require_finite_scales(read(rows), form, label) if wanted == form else None

    def values(rows: Rows) -> np.ndarray:
        return dequantize(require_finite_scales(read(rows), form, label), form)[:, : shape[1]]

    return replace(from_arrays(label, shape, "float16", values), form=form, exact_blocks=blocks)


def from_arrays(label: str, shape: tuple[int, ...], dtype: str, values: Callable[[Rows], np.ndarray]) -> LazyTensor:
    """A tensor whose rows `values` gives as `read_array` does."""

    def open_floats(device: Any) -> Reader:
        import torch

        def read(rows: Rows) -> torch.Tensor:
            found = values(rows)
            is_ours = found.dtype == np.float32 and found.flags.writeable
            return torch.from_numpy(found if is_ours else widened(found)).to(device)

        return read

    return LazyTensor(shape, dtype, label, open_floats, computed=True, read_array=values)


def packed(
    label: str,
    shape: tuple[int, int],
    dtype: str,
    packing: Packing,
    values: Callable[[Rows], np.ndarray],
    convert: BlockReader = _no_blocks,
) -> LazyTensor:
    """A matrix that another tool packed. `convert` gives the blocks of its holders."""

    def blocks(form: BlockFormat, rows: Rows) -> np.ndarray | None:
        found = convert(form, rows) if form in packing.holders else None
        return None if found is None else require_finite_scales(found, form, label)

    return replace(from_arrays(label, shape, dtype, values), form=packing.form, exact_blocks=blocks, packing=packing)


def require_finite_scales(blocks: np.ndarray, form: BlockFormat, label: str) -> np.ndarray:
    if not scales_are_finite(blocks, form):
        raise CheckpointError(f"{label} is damaged: a block's scale is NaN or infinite")
    return blocks


def derived(
    like: LazyTensor,
    compute: Callable[[Any], torch.Tensor],
    shape: tuple[int, ...] | None = None,
    computed: bool = True,
) -> LazyTensor:
    """A tensor that `compute` makes in one piece."""

    def open_whole(device: Any) -> Reader:
        tensor = compute(device).contiguous()
        return lambda rows: (tensor if rows is None else tensor[rows]).clone()

    return like.with_values(open_whole, shape=like.shape if shape is None else shape, whole=True, computed=computed)


def transposed(tensor: LazyTensor) -> LazyTensor:
    return derived(tensor, lambda device: tensor.load(device).T, tensor.shape[::-1], tensor.computed)


def chosen_rows(tensor: LazyTensor, order: np.ndarray) -> LazyTensor:
    """The rows with these numbers. Rows move only whole, so blocks are never opened."""
    if np.array_equal(order, np.arange(tensor.shape[0])):
        return tensor

    def pick(read: Callable[[Rows], Any], rows: Rows) -> Any:
        wanted = order[rows or slice(None)]
        found = read(slice(int(wanted.min()), int(wanted.max()) + 1))
        return found if found is None or (np.diff(wanted) == 1).all() else found[wanted - wanted.min()]

    return replace(
        tensor,
        shape=(len(order), *tensor.shape[1:]),
        open=lambda device: partial(pick, tensor.open(device)),
        exact_blocks=lambda form, rows: pick(partial(tensor.exact_blocks, form), rows),
        read_array=tensor.read_array and partial(pick, tensor.read_array),
    )


def chosen_columns(tensor: LazyTensor, order: np.ndarray) -> LazyTensor:
    """The columns in this order. Blocks are never opened: they move whole, or stay and name their new inputs."""
    if np.array_equal(order, columns := np.arange(tensor.shape[1])):
        return tensor

    def moves_whole(form: BlockFormat) -> bool:
        whole = order[:: form.block_size, None] // form.block_size * form.block_size + np.arange(form.block_size)
        return not form.order and np.array_equal(whole.flatten(), order)

    def renamed(form: BlockFormat, inputs: np.ndarray) -> BlockFormat:
        inputs = inputs if (own := column_order(form)) is None else inputs[own]
        return replace(form, order=b"" if np.array_equal(inputs, columns) else inputs.astype(np.uint32).tobytes())

    def moved(form: BlockFormat) -> BlockFormat:
        return form if moves_whole(form) else renamed(form, order.argsort())

    def blocks(form: BlockFormat, rows: Rows) -> np.ndarray | None:
        if not moves_whole(form) or (found := tensor.exact_blocks(form, rows)) is None:
            return tensor.exact_blocks(renamed(form, order), rows)
        places = order[:: form.block_size] // form.block_size
        return found.reshape(len(found), -1, form.block_bytes).take(places, axis=1).reshape(len(found), -1)

    def open_moved(device: Any) -> Reader:
        read = tensor.open(device)
        return lambda rows: read(rows)[:, order].contiguous()

    return replace(
        tensor,
        open=open_moved,
        exact_blocks=blocks,
        read_array=tensor.read_array and (lambda rows: tensor.narrow_array(rows).take(order, axis=1)),
        form=tensor.form and moved(tensor.form),
        packing=tensor.packing and replace(tensor.packing, holders=tuple(map(moved, tensor.packing.holders))),
    )


def joined(parts: Sequence[LazyTensor]) -> LazyTensor:
    """The rows of each, one after another."""
    if len(parts) == 1:
        return parts[0]
    starts = [0, *accumulate(part.shape[0] for part in parts)]

    def shares(rows: Rows) -> list[tuple[int, slice]]:
        start, stop = bounds(rows, starts[-1])
        spans = [(max(start, first) - first, min(stop, last) - first) for first, last in pairwise(starts)]
        return [(index, slice(*span)) for index, span in enumerate(spans) if span[0] < span[1]]

    def open_joined(device: Any) -> Reader:
        import torch

        readers = [part.open(device) for part in parts]
        return lambda rows: torch.cat([readers[index](share) for index, share in shares(rows)])

    def blocks(form: BlockFormat, rows: Rows) -> np.ndarray | None:
        found: list[Any] = [parts[index].exact_blocks(form, share) for index, share in shares(rows)]
        return None if any(share is None for share in found) else np.concatenate(found)

    def values(rows: Rows) -> np.ndarray:
        found = [parts[index].narrow_array(share) for index, share in shares(rows)]
        if len(found) == 1:
            return found[0]  # So it stays a map of its file.
        return np.concatenate(found if len({one.dtype for one in found}) == 1 else list(map(widened, found)))

    packing = shared_packing([(part.packing, part.shape[0]) for part in parts])
    return parts[0].with_values(
        open_joined,
        shape=(starts[-1], *parts[0].shape[1:]),
        computed=any(part.computed for part in parts),
        form=parts[0].form if len({part.form for part in parts}) == 1 else packing and packing.form,
        packing=packing,
        exact_blocks=blocks,
        read_array=values if all(part.read_array for part in parts) else None,
    )


def zeros(shape: tuple[int, ...], dtype: str, label: str) -> LazyTensor:
    import torch

    def open_zeros(device: Any) -> Reader:
        return lambda rows: torch.zeros(shape, device=device)[rows or slice(None)]

    return LazyTensor(shape, dtype, label, open_zeros, computed=True)


def resized(tensor: LazyTensor, row_count: int) -> LazyTensor:
    """`tensor` cut to `row_count` rows, or filled up to that many with zeros."""
    more = zeros((max(row_count - tensor.shape[0], 0), *tensor.shape[1:]), tensor.dtype, tensor.label)
    return chosen_rows(joined([tensor, more]), np.arange(row_count))


def check_finite(tensors: Iterable[LazyTensor]) -> None:
    for tensor in tensors:
        read = tensor.open("cpu")
        if tensor.is_float and not all(math.isfinite(peak(read(rows))) for rows in row_chunks(tensor.shape)):
            raise CheckpointError(f"{tensor.label} holds NaN or infinite values: training diverged, or it is damaged")


def peak(tensor: torch.Tensor) -> float:
    """The largest magnitude; NaN if there is one."""
    if not tensor.numel():
        return 0.0
    low, high = tensor.aminmax()
    return max(-low.item(), high.item())


def bounds(rows: Rows, row_count: int) -> tuple[int, int]:
    return (rows or slice(None)).indices(row_count)[:2]
