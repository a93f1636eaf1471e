"""The experts of transformers' mixtures, in blocks.

A checkpoint holds three matrices for each expert, and transformers two stacks for each block. Here the stacks only
look like transformers', and each matrix is read, packed and saved by itself.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from lmkin.architecture import ModuleNames
from lmkin.compat.transformers import ExpertGate, is_plain_experts
from lmkin.errors import CheckpointError
from lmkin.modeling.lowbit.layers import packed_product
from lmkin.modeling.lowbit.matrix import PackedMatrix
from lmkin.modeling.lowbit.stack import Stack
from lmkin.modeling.lowbit.weight import content_of
from lmkin.weights.experts import STACKS, split_stacks
from lmkin.weights.tensor import LazyTensor

# What checkpoints call an expert's gate, up and down.
_SPELLINGS = (("gate_proj", "up_proj", "down_proj"), ("w1", "w3", "w2"))
_EXPERT = re.compile(r"(?P<path>(?P<block>.*\.\d+)\.\D*experts)\.\d+\.\w+\.weight")


class LowBitExperts(nn.Module):
    """Groups the tokens by expert, and reads only the experts that some token chose."""

    def __init__(self, gate_up: nn.Parameter, down: nn.Parameter, like: Any) -> None:
        """`like` is the module that it replaces, whose layout, biases and activation it takes."""
        super().__init__()
        self.gate_up_proj, self.down_proj, self.num_experts = gate_up, down, len(down)
        self.is_transposed: bool = like.is_transposed  # peft reads it too.
        self.gated: Callable[[Tensor], Tensor] = like.gated if isinstance(like, LowBitExperts) else ExpertGate(like)
        for name in STACKS:
            self.register_parameter(f"{name}_bias", getattr(like, f"{name}_bias", None))

    def matrices(self) -> list[tuple[PackedMatrix, ...]] | None:
        """Each expert's gate, up and down. None once something has written to them, which makes them float."""
        gate_up, down = content_of(self.gate_up_proj), content_of(self.down_proj)
        if not (isinstance(gate_up, Stack) and isinstance(down, Stack)):
            return None
        return [first + second for first, second in zip(gate_up.parts, down.parts, strict=True)]

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        product, experts = self._product()
        chosen, order = top_k_index.flatten().sort(stable=True)
        numbers, counts = chosen.unique_consecutive(return_counts=True)
        output = torch.zeros_like(hidden_states, dtype=torch.float32)
        for number, choices in zip(numbers.tolist(), order.split(counts.tolist()), strict=True):
            (gate, up, down), rows = experts[number], choices // top_k_index.shape[-1]
            tokens = hidden_states[rows]
            both = torch.stack([product(tokens, gate), product(tokens, up)], 1 + self.is_transposed).flatten(1)
            result = product(self.gated(_plus(both, self.gate_up_proj_bias, number)), down)
            result = _plus(result, self.down_proj_bias, number)
            output.index_add_(0, rows, result.float() * top_k_weights.flatten()[choices, None])
        return output.to(hidden_states.dtype)

    def _product(self) -> tuple[Callable[[Tensor, Any], Tensor], list[Any]]:
        trained = torch.is_grad_enabled() and any(one.requires_grad for one in self.parameters())
        if not trained and (packed := self.matrices()):
            return packed_product, packed
        pairs = zip(self.gate_up_proj.unbind(), self.down_proj.unbind(), strict=True)
        if self.is_transposed:
            return nn.functional.linear, [(both.T[0::2], both.T[1::2], down.T) for both, down in pairs]
        return nn.functional.linear, [(*both.chunk(2), down) for both, down in pairs]


def _plus(outputs: Tensor, biases: Any, expert: int) -> Tensor:
    return outputs if biases is None else outputs + biases[expert]


def take_stacks(
    modules: Mapping[str, nn.Module], tensors: dict[str, LazyTensor], names: ModuleNames | None
) -> dict[str, Stack]:
    """Take the experts of these modules out of `tensors`, and give them as the stacks that the modules hold."""
    stored: dict[str, dict[str, str]] = defaultdict(dict)
    for name in tensors:
        if found := _EXPERT.fullmatch(name):
            stored[found["block"]][name] = found["path"]
    stacks: dict[str, Stack] = {}
    for path, module in modules.items():
        if not is_plain_experts(module):
            continue
        block, keys = re.sub(r"(?<=\d)\.\D*$", "", path), [f"{path}.{name}" for name in STACKS]
        held, transposed = [module.get_parameter(name).shape for name in STACKS], bool(module.is_transposed)
        count, (hidden, inner) = held[1][0], held[1][:0:-1] if transposed else held[1][1:]
        if [tensors[key].shape for key in keys if key in tensors] == held:
            parts = split_stacks(*map(tensors.pop, keys), transposed=transposed)
            place = f"{block}.{names.experts}" if names else path
            layers = (*names.expert_gate_up, names.expert_down) if names else _SPELLINGS[0]
        elif known := _spelling(stored[block]):
            place, layers = known
            shapes = dict(zip(layers, ((inner, hidden), (inner, hidden), (hidden, inner)), strict=True))
            parts = [
                tuple(_take(tensors, f"{place}.{expert}.{layer}.weight", shape) for layer, shape in shapes.items())
                for expert in range(count)
            ]
            if extra := stored[block].keys() & tensors.keys():
                raise CheckpointError(f"{tensors[min(extra)].label} has no place among its config's {count} experts.")
        else:
            continue
        stacks |= dict(zip(keys, as_stacks(parts, place, transposed, layers), strict=True))
    return stacks


def as_stacks(
    parts: list[tuple[Any, ...]], stored_path: str, transposed: bool, layers: tuple[str, ...] = _SPELLINGS[0]
) -> tuple[Stack, Stack]:
    gate_up, down = (
        Stack([one[span] for one in parts], stored_path, layers[span], transposed) for span in (slice(2), slice(2, 3))
    )
    return gate_up, down


def stored_state(model: nn.Module) -> dict[str, Any]:
    """The state dict with each packed expert's matrices by themselves, and its mixture under the checkpoint's name."""
    state: dict[str, Any] = {}
    renamed = {}
    for name, tensor in model.state_dict(keep_vars=True).items():
        stack = content_of(tensor)
        if isinstance(stack, Stack):
            state |= stack.by_stored_name()
            renamed[name.rsplit(".", 2)[0]] = stack.stored_path.rpartition(".")[0]
        else:
            state[name] = tensor
    moved = {}
    for name, value in state.items():
        mixture, *rest = name.rsplit(".", 2)
        moved[".".join((renamed.get(mixture, mixture), *rest))] = value
    return moved


def _spelling(stored: Mapping[str, str]) -> tuple[str, tuple[str, ...]] | None:
    places, layers = set(stored.values()), {name.split(".")[-2] for name in stored}
    known = next((spelling for spelling in _SPELLINGS if layers <= set(spelling)), None)
    return (places.pop(), known) if len(places) == 1 and known else None


def _take(tensors: dict[str, LazyTensor], name: str, shape: tuple[int, int]) -> LazyTensor:
    if (tensor := tensors.pop(name, None)) is None:
        raise CheckpointError(f"The checkpoint lacks {name}. Check that its weights are complete.")
    if tensor.shape != shape or not tensor.is_float:
        raise CheckpointError(f"{tensor.label} is {tensor.dtype} {list(tensor.shape)}, not floats {list(shape)}.")
    return tensor
