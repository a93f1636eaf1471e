"""Experts that are stored as transformers holds them: `[experts, rows, columns]`, the gate's rows above the up's."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from lmkin.architecture import Architecture, ModuleNames
from lmkin.weights.tensor import LazyTensor, Rows

STACKS = ("gate_up_proj", "down_proj")


def split_stacks(gate_up: LazyTensor, down: LazyTensor) -> list[tuple[LazyTensor, ...]]:
    """Each expert's gate, up and down."""
    half = gate_up.shape[1] // 2
    spans = ((gate_up, 0, half), (gate_up, half, half), (down, 0, down.shape[1]))
    return [tuple(_matrix(expert, *span) for span in spans) for expert in range(down.shape[0])]


def unstacked(tensors: Mapping[str, LazyTensor], architecture: Architecture) -> dict[str, LazyTensor]:
    """With any such stacks, and their routers, under the names that the architecture gives them."""
    found, names, held = dict(tensors), architecture.names, ModuleNames()
    for index in architecture.mixtures:
        block = f"{names.blocks}.{index}"
        stacks = [f"{block}.{held.experts}.{name}" for name in STACKS]
        if not all(name in found and len(found[name].shape) == 3 for name in stacks):
            continue
        for expert, matrices in enumerate(split_stacks(*map(found.pop, stacks))):
            for path, matrix in zip((*names.expert_gate_up, names.expert_down), matrices, strict=True):
                found[f"{block}.{names.experts}.{expert}.{path}.weight"] = matrix
        if (router := f"{block}.{held.router}.weight") in found:
            found[f"{block}.{names.router}.weight"] = found.pop(router)
    return found


def _matrix(expert: int, stack: LazyTensor, first: int, count: int) -> LazyTensor:
    def pick(read: Callable[[Rows], Any], rows: Rows) -> Any:
        return read(slice(expert, expert + 1))[0, first : first + count][rows or slice(None)]

    return replace(
        stack,
        shape=(count, stack.shape[2]),
        open=lambda device: partial(pick, stack.open(device)),
        read_array=stack.read_array and partial(pick, stack.read_array),
    )
