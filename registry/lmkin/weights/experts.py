"""Experts as transformers holds them, in two stacks for each block, and as lmkin does, a matrix at a time."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from lmkin.architecture import Architecture, ModuleNames
from lmkin.weights.tensor import LazyTensor, Rows, from_arrays

STACKS = ("gate_up_proj", "down_proj")
"""`ModuleNames.expert_files` explains their layouts."""


@dataclass(frozen=True, eq=False)
class JoinedStack(LazyTensor):
    """A stack that is made of matrices, which keep their blocks."""

    matrices: Sequence[tuple[LazyTensor, ...]] = ()
    """For each expert, its gate and up, or its down."""

    def with_values(self, opener: Any, **changes: Any) -> LazyTensor:
        return super().with_values(opener, matrices=(), **changes)


def split_stacks(gate_up: LazyTensor, down: LazyTensor, *, transposed: bool = False) -> list[tuple[LazyTensor, ...]]:
    """Each expert's gate, up and down as `[out, in]`, or their biases."""
    firsts, lasts = _split(gate_up, 2, transposed), _split(down, 1, transposed)
    return [first + last for first, last in zip(firsts, lasts, strict=True)]


def join_stack(matrices: Sequence[tuple[LazyTensor, ...]], *, transposed: bool) -> JoinedStack:
    """The way back, for one stack."""
    first, count = matrices[0][0], len(matrices[0])
    shape = (count * first.shape[0], *first.shape[1:])

    def values(experts: Rows) -> np.ndarray:
        found = [
            np.stack([one.array() for one in parts], int(transposed)) for parts in matrices[experts or slice(None)]
        ]
        return np.stack([one.reshape(shape).T if transposed else one.reshape(shape) for one in found])

    joined = from_arrays(first.label, (len(matrices), *(shape[::-1] if transposed else shape)), first.dtype, values)
    return replace(JoinedStack(**vars(joined)), form=first.form, packing=first.packing, matrices=matrices)


def unstacked(tensors: Mapping[str, LazyTensor], architecture: Architecture) -> dict[str, LazyTensor]:
    """Under the names that the architecture gives them, with any stacks cut into their experts."""
    names, held = architecture.names, ModuleNames()
    found = {names.spelled(name): tensor for name, tensor in tensors.items()}
    for index in architecture.mixtures:
        block = architecture.block_prefix(index)
        place = block + (held.experts if names.expert_files == "matrices" else names.experts)
        for kind, ending, dimensions in (("weight", "", 3), ("bias", "_bias", 2)):
            stacks = [f"{place}.{name}{ending}" for name in STACKS]
            if not all(name in found and len(found[name].shape) == dimensions for name in stacks):
                continue
            experts = split_stacks(*map(found.pop, stacks), transposed=names.expert_files == "transposed stacks")
            for expert, matrices in enumerate(experts):
                found |= zip(_expert_names(names, block + names.experts, expert, kind), matrices, strict=True)
            if (router := f"{block}{held.router}.weight") in found:
                found[f"{block}{names.router}.weight"] = found.pop(router)
    return found


def restacked(tensors: Mapping[str, LazyTensor], architecture: Architecture) -> dict[str, LazyTensor]:
    """With the experts in stacks, if that is how the family's float files have them."""
    found, names = dict(tensors), architecture.names
    for index, mixture in architecture.mixtures.items() if names.expert_files != "matrices" else ():
        place, transposed = architecture.block_prefix(index) + names.experts, names.expert_files != "stacks"
        restack(found, place, mixture.experts.count, names, transposed=transposed)
    return found


def restack(tensors: dict[str, LazyTensor], place: str, count: int, names: ModuleNames, *, transposed: bool) -> None:
    """Replace the matrices and biases of the experts under `place` by stacks. Incomplete ones are left alone."""
    for kind, ending in (("weight", ""), ("bias", "_bias")):
        each = [_expert_names(names, place, expert, kind) for expert in range(count)]
        shapes = {tuple(name in tensors and tensors[name].shape for name in expert) for expert in each}
        if len(shapes) > 1 or not all(shape := shapes.pop()) or shape[0] != shape[1]:
            continue
        for stack, span in zip(STACKS, (slice(2), slice(2, 3)), strict=True):
            matrices = [tuple(map(tensors.pop, expert[span])) for expert in each]
            tensors[f"{place}.{stack}{ending}"] = join_stack(matrices, transposed=transposed)


def _expert_names(names: ModuleNames, place: str, expert: int, kind: str) -> list[str]:
    return [f"{place}.{expert}.{path}.{kind}" for path in (*names.expert_gate_up, names.expert_down)]


def _split(stack: LazyTensor, count: int, transposed: bool) -> Sequence[tuple[LazyTensor, ...]]:
    if isinstance(stack, JoinedStack) and stack.matrices:
        return stack.matrices
    rows, *columns = stack.shape[:0:-1] if transposed else stack.shape[1:]
    size = rows // count
    spans = [slice(part, None, count) if transposed else slice(part * size, (part + 1) * size) for part in range(count)]

    def matrix(expert: int, span: slice) -> LazyTensor:
        def pick(read: Callable[[Rows], Any], wanted: Rows) -> Any:
            values = read(slice(expert, expert + 1))[0]
            values = (values.T if transposed and columns else values)[span][wanted or slice(None)]
            return np.ascontiguousarray(values) if isinstance(values, np.ndarray) else values.contiguous()

        part = replace(stack, shape=(size, *columns), open=lambda device: partial(pick, stack.open(device)))
        if stack.read_array is None:
            return part
        # Through the file's map, a few rows cost only themselves and not their whole expert.
        mapped = from_arrays(part.label, part.shape, part.dtype, partial(pick, stack.read_array))
        return replace(part, open=mapped.open, read_array=mapped.read_array)

    return [tuple(matrix(expert, span) for span in spans) for expert in range(stack.shape[0])]
