"""`Layer`: a module of a checkpoint, and the roles that its rows play."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

EMBEDDINGS = ("embedding", "layer_embedding")
"""The roles of matrices whose rows are looked up, and not multiplied by."""
STEERING = ("router", "shared_router", "b", "a")
"""The roles of matrices that stay in float. They are tiny, and a rounding there changes a choice or compounds."""


@dataclass(frozen=True)
class Layer:
    """A module that has a weight: a matrix `[rows, columns]`, a convolution if it has `taps`, or else a vector."""

    path: str
    roles: Mapping[str, int]
    """How many rows each of its roles has, in order. A fused layer has several. Expert 3's up is `up.3`."""
    columns: int | None = None
    bias: bool = False
    groups: int = 1
    """The rows come in this many groups, each of which holds its share of every role."""
    in_mixture: bool = False
    """A router or an expert. Its path is that in the files, which transformers' modules do not follow."""
    taps: int | None = None
    """Its weight is `[rows, 1, taps]`."""
    bare: bool = False
    """It is a parameter by itself, so `path` is the tensor's whole name."""
    is_norm: bool = False
    """It is one of the network's norms, for which `layer_norm` and `offset_norms` hold."""

    @property
    def role(self) -> str:
        """The first, under which a fused layer is listed."""
        return next(iter(self.roles))

    @property
    def rows(self) -> int:
        return sum(self.roles.values())

    @property
    def is_linear(self) -> bool:
        return bool(self.columns) and self.role not in EMBEDDINGS

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        """By the kind of tensor."""
        weight = (self.rows, self.columns) if self.columns else (self.rows, 1, self.taps) if self.taps else (self.rows,)
        return {"weight": weight, "bias": (self.rows,)} if self.bias else {"weight": weight}

    def tensor_name(self, kind: str = "weight") -> str:
        return self.path if self.bare else f"{self.path}.{kind}"

    def row_numbers(self) -> dict[str, Any]:
        """For each role, its rows as an array."""
        import numpy as np

        ends = np.cumsum(list(self.roles.values()))[:-1] // self.groups
        parts = np.split(np.arange(self.rows).reshape(self.groups, -1), ends, axis=1)
        return {role: part.flatten() for role, part in zip(self.roles, parts, strict=True)}


def inputs(paths: tuple[str, ...], roles: dict[str, int], columns: int, bias: bool, groups: int = 1) -> list[Layer]:
    """One fused layer, or one for each role."""
    if len(paths) == 1:
        return [Layer(paths[0], roles, columns, bias, groups)]
    return [Layer(path, {role: rows}, columns, bias) for path, (role, rows) in zip(paths, roles.items(), strict=True)]
