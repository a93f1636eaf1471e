"""One layer of all the experts of a block, as the matrices that a checkpoint stores."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from torch import Tensor

from lmkin.weights.tensor import LazyTensor


@dataclass(frozen=True, eq=False)
class Stack:
    """`[experts, rows, columns]`. An expert's rows are those of its parts, such as gate and up, in turn."""

    parts: list[tuple[Any, ...]]
    """For each expert, packed matrices or, while loading, lazy tensors."""
    stored_path: str
    """Part i of expert e is stored as `{stored_path}.{e}.{layers[i]}.weight`."""
    layers: tuple[str, ...]
    transposed: bool
    """Its floats are `[experts, columns, rows]`, with the parts' rows alternating."""

    @property
    def matrices(self) -> list[Any]:
        return [part for expert in self.parts for part in expert]

    def mapped(self, change: Callable[[Any], Any]) -> Self:
        return replace(self, parts=[tuple(map(change, expert)) for expert in self.parts])

    @property
    def is_packed(self) -> bool:
        return not isinstance(self.parts[0][0], LazyTensor)

    @property
    def nbytes(self) -> int:
        return sum(part.nbytes for part in self.matrices) if self.is_packed else 0

    def floats(self) -> Tensor:
        experts = (
            torch.stack([part.floats() for part in one], int(self.transposed)).flatten(0, 1) for one in self.parts
        )
        return torch.stack([rows.T if self.transposed else rows for rows in experts])

    def by_stored_name(self) -> dict[str, Any]:
        return {
            f"{self.stored_path}.{index}.{layer}.weight": part
            for index, expert in enumerate(self.parts)
            for layer, part in zip(self.layers, expert, strict=True)
        }
