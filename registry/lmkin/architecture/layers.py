"""`Layer`: a module of a checkpoint, and the roles that its rows play."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Layer:
    """A module that has a weight: a norm if it has no `columns`, else a matrix `[rows, columns]`."""

    path: str
    roles: Mapping[str, int]
    """How many rows each of its roles has, in order. A fused layer has several. Expert 3's up is `up.3`."""
    columns: int | None = None
    bias: bool = False
    groups: int = 1
    """The rows come in this many groups, each of which holds its share of every role."""
    in_mixture: bool = False
    """A router or an expert. Its path is that in the files, which transformers' modules do not follow."""

    @property
    def role(self) -> str:
        """The first, under which a fused layer is listed."""
        return next(iter(self.roles))

    @property
    def rows(self) -> int:
        return sum(self.roles.values())

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        weight = (self.rows,) if self.columns is None else (self.rows, self.columns)
        return {"weight": weight, "bias": (self.rows,)} if self.bias else {"weight": weight}

    def row_numbers(self) -> dict[str, Any]:
        """For each role, its rows as an array."""
        import numpy as np

        ends = np.cumsum(list(self.roles.values()))[:-1] // self.groups
        parts = np.split(np.arange(self.rows).reshape(self.groups, -1), ends, axis=1)
        return {role: part.flatten() for role, part in zip(self.roles, parts, strict=True)}
