"""Tensors that are read or computed only when their rows are asked for."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch

from lmkin.checkpoints.reader import Checkpoint
from lmkin.checkpoints.tensor_info import FLOAT_DTYPES

Rows = slice | None
Reader = Callable[[Rows], torch.Tensor]


@dataclass(frozen=True, eq=False)
class Source:
    shape: tuple[int, ...]
    dtype: str
    """What it is written as by default. Its reader may give wider values."""
    label: str
    """Names it in messages."""
    open: Callable[[torch.device], Reader]
    """Each tensor that the reader gives is the caller's to modify."""
    whole: bool = False
    """An open reader holds the entire tensor."""
    computed: bool = False
    """Its values are not simply those of a file."""

    @property
    def is_float(self) -> bool:
        return self.dtype in FLOAT_DTYPES

    def load(self, device: torch.device) -> torch.Tensor:
        return self.open(device)(None)

    def floats(self, device: torch.device) -> torch.Tensor:
        return self.load(device).float()


def stored(checkpoint: Checkpoint) -> dict[str, Source]:
    def source(name: str) -> Source:
        info = checkpoint.tensors[name]
        plain = Source(
            info.shape,
            info.dtype,
            f"{name} in {info.file}",
            lambda device: lambda rows: checkpoint.read(name, rows).to(device),
        )
        # Reading any row of these costs as much as reading them all.
        return derived(plain, plain.load, computed=False) if info.pieces or info.strides else plain

    return {name: source(name) for name in checkpoint.tensors}


def derived(
    like: Source,
    compute: Callable[[torch.device], torch.Tensor],
    shape: tuple[int, ...] | None = None,
    computed: bool = True,
) -> Source:
    """A source that `compute` makes in one piece."""

    def open_whole(device: torch.device) -> Reader:
        tensor = compute(device)
        return lambda rows: (tensor if rows is None else tensor[rows]).clone(memory_format=torch.contiguous_format)

    return replace(like, shape=like.shape if shape is None else shape, open=open_whole, whole=True, computed=computed)


def transposed(source: Source) -> Source:
    return derived(source, lambda device: source.load(device).T, source.shape[::-1], source.computed)


def zeros(shape: tuple[int, ...], dtype: str, label: str) -> Source:
    def open_zeros(device: torch.device) -> Reader:
        return lambda rows: torch.zeros(shape, device=device)[rows or slice(None)]

    return Source(shape, dtype, label, open_zeros, computed=True)


def resized(source: Source, row_count: int) -> Source:
    """`source` cut to `row_count` rows, or padded to that many with zeros."""

    def open_resized(device: torch.device) -> Reader:
        read = source.open(device)

        def read_resized(rows: Rows) -> torch.Tensor:
            start, stop = bounds(rows, row_count)
            present = read(slice(min(start, source.shape[0]), min(stop, source.shape[0])))
            return torch.cat([present, present.new_zeros((stop - start - len(present), *source.shape[1:]))])

        return read_resized

    return replace(source, shape=(row_count, *source.shape[1:]), open=open_resized, computed=True)


def bounds(rows: Rows, row_count: int) -> tuple[int, int]:
    return (rows or slice(None)).indices(row_count)[:2]
