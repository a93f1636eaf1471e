"""How one tensor of the output is made, and the plan that holds all of them."""

import math
import threading
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from lmkin.adapters.record import BaseQuantization
from lmkin.checkpoints.reader import row_chunks
from lmkin.checkpoints.tensor_info import byte_count
from lmkin.errors import CheckpointError
from lmkin.weights.tensor import LazyTensor, Rows, bounds

CHUNK_ELEMENTS = 2**19
"""Few enough to stay in the processor's cache between the steps of a merge."""


class Delta(NamedTuple):
    """The update `left @ right`, in float32, with a batch dimension for stacked experts; or `left` itself."""

    left: torch.Tensor
    right: torch.Tensor | None = None

    def add_to(self, block: torch.Tensor, rows: Rows) -> None:
        left = self.left if rows is None else self.left[rows]
        if self.right is None:
            block.add_(left)
        elif left.ndim == 3:
            block.baddbmm_(left, self.right if rows is None else self.right[rows])
        else:
            block.view(len(block), -1).addmm_(left, self.right)

    def transposed(self) -> "Delta":
        return Delta(self.left.mT) if self.right is None else Delta(self.right.mT, self.left.mT)

    def select(self, rows: slice | torch.Tensor) -> "Delta":
        return Delta(self.left[rows], self.right)


Update = Callable[[torch.device], Delta]


@dataclass
class Recipe:
    """`source` plus `updates`, then rescaled to `magnitude`, then with some rows replaced."""

    source: LazyTensor
    dtype: str
    replaces: LazyTensor | None = None
    """The base's tensor, where the adapter brings `source` in its place."""
    is_new: bool = False
    is_copy: bool = False
    """The adapter runs a module of its own in place of the base's, and so in place of other adapters' layers too."""
    updates: list[Update] = field(default_factory=list)
    magnitude: LazyTensor | None = None
    """DoRA: the norm that each output's weights get."""
    outputs_are_columns: bool = False
    token_rows: tuple[list[int], LazyTensor] | None = None
    whole: bool = False
    """An update needs memory in proportion to the whole tensor."""
    layers: list["Recipe"] = field(default_factory=list)
    """In place of `updates`, where one of several adapters is a DoRA. As in peft, each rescales all that comes before
    it, by the factors that it would have alone."""

    @classmethod
    def of(cls, source: LazyTensor) -> "Recipe":
        return cls(source, source.dtype)

    @property
    def adapted(self) -> bool:
        return bool(self.updates or self.layers or self.token_rows or self.replaces or self.is_new)

    @property
    def changed(self) -> bool:
        return self.adapted or self.source.computed

    @property
    def needs_whole_tensors(self) -> bool:
        return self.whole or self.source.whole or bool(self.replaces and self.replaces.whole)

    def chunks(self) -> Iterator[Rows]:
        return row_chunks(self.source.shape, CHUNK_ELEMENTS)


class Workspace(threading.local):
    """Memory that each thread uses again for every chunk. Fresh pages would cost as much as the arithmetic."""

    def __init__(self) -> None:
        self._buffers: dict[torch.dtype, torch.Tensor] = {}

    def cast(self, tensor: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
        """Valid until this thread next casts to that dtype."""
        if tensor.dtype == dtype or tensor.numel() > CHUNK_ELEMENTS:
            return tensor.to(dtype)
        if dtype not in self._buffers:
            self._buffers[dtype] = tensor.new_empty(CHUNK_ELEMENTS, dtype=dtype)
        return self._buffers[dtype][: tensor.numel()].view(tensor.shape).copy_(tensor)


class Merger:
    """A recipe with its small parts loaded, ready to make any run of rows."""

    def __init__(self, recipe: Recipe, device: torch.device, workspace: Workspace) -> None:
        self.recipe, self._workspace = recipe, workspace
        self._read = recipe.source.open(device)
        self._read_base = self._read
        if recipe.replaces and recipe.replaces.shape[1:] == recipe.source.shape[1:]:
            self._read_base = recipe.replaces.open(device)
        deltas = (update(device) for update in recipe.updates)
        self._deltas = [Delta(left.contiguous(), r if r is None else r.contiguous()) for left, r in deltas]
        self._magnitude = recipe.magnitude.floats(device).flatten() if recipe.magnitude else None
        self._column_scale = None
        if self._magnitude is not None and recipe.outputs_are_columns:
            squares = torch.zeros_like(self._magnitude)
            for rows in recipe.chunks():
                squares += self._updated(rows).square_().sum(0)
            self._column_scale = self._magnitude / squares.sqrt()
        mergers = [Merger(layer, device, workspace) for layer in recipe.layers]
        self._layers = [(merger._deltas, merger._rescaling()) for merger in mergers]
        self._tokens = None
        if recipe.token_rows:
            self._tokens = torch.tensor(recipe.token_rows[0], device=device), recipe.token_rows[1].floats(device)

    def merged(self, rows: Rows) -> torch.Tensor:
        """The rows before they are rounded."""
        block = self._updated(rows)
        if self._column_scale is not None:
            block.mul_(self._column_scale)
        elif self._magnitude is not None:
            flat = block.view(len(block), -1)
            flat.mul_((self._magnitude[rows] / torch.linalg.vector_norm(flat, dim=1))[:, None])
        for deltas, factors in self._layers:
            for delta in deltas:
                delta.add_to(block, rows)
            if factors is not None:
                block.view(len(block), -1).mul_(factors if factors.ndim == 1 else factors[rows])
        if self._tokens is not None:
            start, stop = bounds(rows, self.recipe.source.shape[0])
            indices, values = self._tokens
            inside = (indices >= start) & (indices < stop)
            block[indices[inside] - start] = values[inside]
        return block

    def unmerged(self, rows: Rows) -> torch.Tensor:
        """What the base has in those rows, or in as many of them as it has."""
        return self._read_base(rows)

    def _rescaling(self) -> torch.Tensor | None:
        """DoRA's factor for each column, or as a column for each row."""
        if self._magnitude is None or self._column_scale is not None:
            return self._column_scale
        norms = [torch.linalg.vector_norm(self._updated(rows).flatten(1), dim=1) for rows in self.recipe.chunks()]
        return (self._magnitude / torch.cat(norms))[:, None]

    def _updated(self, rows: Rows) -> torch.Tensor:
        block = self._read(rows)
        if self._deltas or self.recipe.layers or self.recipe.token_rows:
            block = self._workspace.cast(block, torch.float32)
        for delta in self._deltas:
            delta.add_to(block, rows)
        return block


def same_values(first: Recipe, second: Recipe) -> bool:
    """Whether two recipes make the same tensor. Stops at the first difference."""
    if first.source.shape != second.source.shape:
        return False
    if first.source is second.source and not any(r.updates or r.token_rows for r in (first, second)):
        return True
    one, other = (Merger(recipe, torch.device("cpu"), Workspace()) for recipe in (first, second))
    return all(torch.equal(one.merged(rows).float(), other.merged(rows).float()) for rows in first.chunks())


@dataclass
class MergePlan:
    recipes: dict[str, Recipe]
    config: dict[str, Any]
    base_quant: str = "none"
    fixed_dtype: set[str] = field(default_factory=set)
    """Tensors that the `dtype` option leaves alone."""
    vocabulary: int | None = None
    """How many rows the embedding has."""
    model_class: str | None = None
    """The transformers class that the adapter was trained on, where it had to be worked out."""
    tied: dict[str, str] = field(default_factory=dict)
    """Tensors that are not written, each with the written one that it is tied to."""
    quantization: BaseQuantization = field(default_factory=BaseQuantization)
    """What bitsandbytes did to the base of a peft adapter."""
    shares: list[list[Recipe]] = field(default_factory=list)
    """Of several adapters, what each one's LoRA layers would make alone."""

    @property
    def size(self) -> int:
        return sum(byte_count(recipe.source.shape, recipe.dtype) for recipe in self.recipes.values())

    @property
    def changed_dtype(self) -> str:
        return main_dtype(recipe for recipe in self.recipes.values() if recipe.changed)


def main_dtype(recipes: Iterable[Recipe]) -> str:
    """That of most of their float values."""
    sizes: Counter[str] = Counter()
    for recipe in recipes:
        if recipe.source.is_float:
            sizes[recipe.dtype] += math.prod(recipe.source.shape)
    return max(sizes, key=sizes.__getitem__, default="float32")


def principal_factors(matrix: torch.Tensor, rank: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Two factors of the best approximation of that rank."""
    if not matrix.isfinite().all():
        raise CheckpointError("a weight of the base holds NaN or infinite values, so PiSSA's start cannot be rebuilt")
    left, values, right = torch.linalg.svd(matrix, full_matrices=False)
    return left[:, :rank] * values[:rank], right[:rank].clone()
