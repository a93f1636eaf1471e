"""A tensor that looks like a float weight and is held in a smaller form.

Code that reads a layer's `weight` (T5 for its dtype, DoRA for its norms) gets the right answer, and code that writes
to it (merging an adapter) turns it into a real float tensor first.
"""

from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor

from lmkin.compat.torch import NO_TORCH_FUNCTION, operator_arguments, set_tensor_data, tensor_without_storage
from lmkin.errors import UsageError
from lmkin.modeling.lowbit.exact import HeldMatrix
from lmkin.modeling.lowbit.matrix import CompactMatrix, PackedMatrix
from lmkin.modeling.lowbit.stack import Stack
from lmkin.weights.tensor import LazyTensor

aten = torch.ops.aten


Expandable = CompactMatrix | Stack | LazyTensor


@dataclass
class _Cell:
    """Shared by a weight and its aliases, such as `weight.data`, so that a write through one shows in all."""

    content: Expandable | Tensor


class CompactWeight(Tensor):
    """Its `content` is quantised blocks, a tensor of a narrower dtype or, while loading, a place in a file."""

    _cell: _Cell
    __torch_function__ = NO_TORCH_FUNCTION

    def __new__(cls, content: Expandable | Tensor | _Cell, shape: tuple[int, ...], dtype: torch.dtype) -> Self:
        self = tensor_without_storage(cls, shape, dtype)
        self._cell = content if isinstance(content, _Cell) else _Cell(content)
        return self

    @property
    def content(self) -> Expandable | Tensor:
        return self._cell.content

    def expanded(self) -> Tensor:
        content = self.content
        return (content if isinstance(content, Tensor) else content.floats()).to(self.dtype)

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, value: Tensor) -> None:
        if isinstance(value, CompactWeight):
            set_tensor_data(self, value)
            self._cell = value._cell
        else:  # As resize_token_embeddings does. The shape may change, so this becomes a plain parameter.
            torch.utils.swap_tensors(self, torch.nn.Parameter(value, requires_grad=self.requires_grad))

    @property
    def nbytes(self) -> int:  # type: ignore[override]
        return 0 if isinstance(self.content, LazyTensor) else self.content.nbytes

    def element_size(self) -> Any:
        """The true, fractional size, which makes `get_memory_footprint` and its kin right."""
        return self.nbytes / self.numel()

    def share_memory_(self) -> Self:
        """torch would move this tensor's own storage, which is not there."""
        for holder in self._holders():
            holder.share_memory_()
        return self

    def is_shared(self) -> bool:
        return all(holder.is_shared() for holder in self._holders())

    def _holders(self) -> list[Any]:
        return self.content.matrices if isinstance(self.content, Stack) else [self.content]

    def numpy(self, *, force: bool = False) -> Any:
        return self.expanded().numpy(force=force)

    def tolist(self) -> Any:
        return self.expanded().tolist()

    def __repr__(self, **_: Any) -> str:  # type: ignore[override]
        return f"CompactWeight(shape={list(self.shape)}, dtype={self.dtype}, nbytes={self.nbytes})"

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs, first = kwargs or {}, args[0]
        if isinstance(first, CompactWeight):
            content = first.content
            if func in (aten.detach.default, aten.alias.default):
                # An alias of an ordinary tensor must be an ordinary one, even under inference mode.
                with torch.inference_mode(first.is_inference()):
                    return cls(first._cell, first.shape, first.dtype)
            if func in (aten.clone.default, aten._to_copy.default):
                if torch.device(kwargs.get("device") or "cpu").type != "cpu":
                    raise UsageError(f"low-bit weights run on the CPU only, and cannot move to {kwargs['device']}")
                dtype = kwargs.get("dtype") or first.dtype
                if dtype.is_floating_point:
                    return cls(content.clone() if isinstance(content, Tensor) else content, first.shape, dtype)
            if func is aten.copy_.default and _same_blocks(first, args[1]):
                first._cell.content = args[1].content
                return first
            if func is aten.embedding.default:
                return look_up(first, args[1]).to(first.dtype)
            # Some wrappers read the padding token's row at every pass.
            if func is aten.select.int and args[1] == 0 and isinstance(content, PackedMatrix | HeldMatrix):
                return look_up(first, torch.tensor(range(len(first))[args[2]])).to(first.dtype)
            if func.is_view and isinstance(content, Tensor):
                first._make_writable()

        def plain(value: Any, written: bool) -> Any:
            if isinstance(value, list | tuple):
                return [plain(item, written) for item in value]
            if not isinstance(value, CompactWeight):
                return value
            return value._make_writable() if written else value.expanded()

        names, written = operator_arguments(func)
        result = func(
            *(plain(value, name in written) for name, value in zip(names, args, strict=False)),
            **{name: plain(value, name in written) for name, value in kwargs.items()},
        )
        return first if names[0] in written and isinstance(first, CompactWeight) else result

    def _make_writable(self) -> Tensor:
        with torch.inference_mode(False):
            self._cell.content = values = self.expanded()
        return values


def _same_blocks(target: Tensor, source: Tensor) -> bool:
    return target.shape == source.shape and is_packed(target) and is_packed(source)


def is_packed(weight: Tensor) -> bool:
    content = content_of(weight)
    return isinstance(content, PackedMatrix) or (isinstance(content, Stack) and content.is_packed)


def content_of(weight: Tensor) -> Any:
    """What holds a parameter's values: a `PackedMatrix`, or a plain tensor."""
    return weight.content if isinstance(weight, CompactWeight) else weight


def compact_parameter(content: Any, shape: tuple[int, ...], dtype: torch.dtype) -> torch.nn.Parameter:
    return torch.nn.Parameter(CompactWeight(content, shape, dtype), requires_grad=False)


def look_up(weight: Tensor, ids: Tensor) -> Tensor:
    """Rows of an embedding, in whatever float dtype costs least."""
    content = content_of(weight)
    return torch.embedding(content, ids) if isinstance(content, Tensor) else content.lookup(ids)
