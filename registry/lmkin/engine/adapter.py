"""Plain LoRA and trained token rows, as the native step applies them."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from lmkin.adapters.lora_config import REBUILT_STARTS
from lmkin.adapters.peft_adapter import LoraAdapter, LoraModule
from lmkin.architecture import Architecture, ModuleNames
from lmkin.engine import native
from lmkin.engine.matrix import Arena, FloatMatrix, multiply, owned_floats
from lmkin.engine.network import adapter_places
from lmkin.engine.step import NotCovered
from lmkin.errors import CheckpointError
from lmkin.weights.experts import STACKS
from lmkin.weights.tensor import LazyTensor, widened


class Update(NamedTuple):
    """A layer's output gains `scale * b(a(input))`."""

    a: FloatMatrix
    b: FloatMatrix
    scale: float


class TokenRows(NamedTuple):
    """Rows of the embedding or of the head that take the place of the base's."""

    ids: Sequence[int]
    rows: FloatMatrix


@dataclass
class AdapterWeights:
    """Both by the layers' paths."""

    updates: dict[str, Update] = field(default_factory=dict)
    token_rows: dict[str, TokenRows] = field(default_factory=dict)

    def cut_for(self, fused: Architecture, apart: Architecture) -> "AdapterWeights":
        """For the same network, with some of its fused layers as several."""
        updates = dict(self.updates)
        for index in range(fused.num_layers):
            prefix, layers = fused.block_prefix(index), apart.block_layers(index)
            for whole in fused.block_layers(index):
                if len(whole.roles) > 1 and whole not in layers and prefix + whole.path in updates:
                    (a, b, scale), rows = updates.pop(prefix + whole.path), whole.row_numbers()
                    for part in (layer for layer in layers if layer.role in rows):
                        own = np.concatenate([rows[role] for role in part.roles])
                        updates[prefix + part.path] = Update(a, FloatMatrix(b.data[own]), scale)
        return AdapterWeights(updates, self.token_rows)

    def on_huge_pages(self) -> "AdapterWeights":
        """A copy that a step reads faster."""
        arena = Arena(sum(Arena.room(matrix.data.nbytes) for update in self.updates.values() for matrix in update[:2]))
        updates = {
            path: Update(FloatMatrix(arena.copy(a.data)), FloatMatrix(arena.copy(b.data)), scale)
            for path, (a, b, scale) in self.updates.items()
        }
        return AdapterWeights(updates, self.token_rows)


class NativeAdapter:
    """An adapter, checked against one network. It shares the memory of `weights`."""

    def __init__(
        self, weights: AdapterWeights, architecture: Architecture, network: object, head_bias: np.ndarray | None
    ) -> None:
        names, places = architecture.names, adapter_places(architecture)
        strays = (weights.updates.keys() - places.keys()) | (weights.token_rows.keys() - {names.embedding, names.head})
        if strays:
            raise NotCovered(f"the adapter changes {min(strays)}")
        self._head = weights.token_rows.get(names.head)
        _check_head(weights, architecture)
        self.replaces_logits, self._logit_softcap = bool(self._head), architecture.logit_softcap
        self._head_bias = head_bias[list(self._head.ids)] if self._head and head_bias is not None else None
        self._embedding = weights.token_rows.get(names.embedding)
        self._row_of = {token: row for row, token in enumerate(self._embedding.ids)} if self._embedding else {}
        updates = tuple(
            {"place": places[path], "a": a.for_kernels(), "b": b.for_kernels(), "scale": scale}
            for path, (a, b, scale) in weights.updates.items()
        )
        try:
            self.updates = native.kernels.new_adapter(network, updates)
        except ValueError as error:
            raise NotCovered(f"the adapter does not fit the model: {error}") from None

    def replace_embeddings(self, ids: np.ndarray, hidden: np.ndarray) -> None:
        if self._embedding:
            for index, token in enumerate(ids.tolist()):
                if token in self._row_of:
                    hidden[index] = widened(self._embedding.rows.data[self._row_of[token]])

    def replace_logits(self, head_inputs: np.ndarray, logits: np.ndarray) -> None:
        assert self._head is not None
        values, cap = multiply(self._head.rows, head_inputs, self._head_bias), self._logit_softcap
        logits[:, self._head.ids] = cap * np.tanh(values / cap) if cap else values


def read_adapter(
    adapter: LoraAdapter, architecture: Architecture, runs_as: Architecture | None = None
) -> AdapterWeights:
    """Raises `NotCovered` for an adapter that only peft can run, and `CheckpointError` for one that does not fit."""
    config, names, shapes = adapter.config, architecture.names, architecture.linear_shapes()
    unusual = {
        "is a DoRA": config.use_dora,
        "has biases": config.lora_bias,
        "repeats layers": config.replication,
        "is block-diagonal": config.blocks != 1,
        "was trained on a changed base": config.start in REBUILT_STARTS,
        "replaces whole tensors": adapter.copies or adapter.overwrites or config.modules_to_save,
    }
    if reason := next((reason for reason, holds in unusual.items() if holds), None):
        raise NotCovered(f"the adapter {reason}")
    weights = AdapterWeights()
    places = dict.fromkeys(path for path, layer in architecture.layers() if layer.is_linear and not layer.in_mixture)
    for module in adapter.modules.values():
        if names.is_unused(path := names.spelled(module.path)):
            continue
        if config.target_parameters and path not in places:
            weights.updates |= _mixture_updates(adapter, module, architecture)
            continue
        if path not in places or not config.may_target(module.path) or module.tensors.keys() - {"A", "B"}:
            raise NotCovered(f"the adapter changes {path}")
        if path == names.head and (architecture.normalized_head or config.ensure_tying):
            raise NotCovered("the adapter changes a head that is normalised or tied")
        (rows, columns), (rank, scale) = shapes[f"{path}.weight"], config.rank_and_scale(module.path)
        a = _matrix(adapter, f"{path}.lora_A", module.tensors.get("A"), (rank, columns))
        b = _matrix(adapter, f"{path}.lora_B", module.tensors.get("B"), (rows, rank))
        weights.updates[path] = Update(a, b, scale)
    if any(path not in weights.updates for path in _targeted_in_mixtures(adapter, architecture)):
        raise NotCovered("the adapter changes only some of the experts that it names")
    if absent := [path for path in places if path not in weights.updates and config.surely_targets(path)]:
        raise _misfit(adapter, f"those of {absent[0]} are missing")
    weights.token_rows = _token_rows(adapter, architecture)
    _check_head(weights, architecture)
    return (weights.cut_for(architecture, runs_as) if runs_as else weights).on_huge_pages()


def _is_parameter_target(adapter: LoraAdapter, name: str) -> bool:
    return any(f".{name}".endswith(f".{target}") for target in adapter.config.target_parameters)


def _targeted_in_mixtures(adapter: LoraAdapter, architecture: Architecture) -> Iterator[str]:
    """The path of one layer for each parameter that has LoRA. transformers renames some families' mixtures."""
    for index, mixture in architecture.mixtures.items() if adapter.config.target_parameters else ():
        prefix, layers = architecture.block_prefix(index), architecture.part_layers(mixture)
        for names in (architecture.names, ModuleNames()):
            parameters = (f"{names.router}.weight", *(f"{names.experts}.{stack}" for stack in STACKS))
            for role, name in zip(("router", "up.0", "down.0"), parameters, strict=True):
                if _is_parameter_target(adapter, prefix + name):
                    yield prefix + next(layer.path for layer in layers if role in layer.roles)


def _mixture_updates(adapter: LoraAdapter, module: LoraModule, architecture: Architecture) -> dict[str, Update]:
    """For a router or a stack of experts. peft wraps the experts' module once for each stack, the last one outermost.
    A has each expert's rows in turn, and B's columns alternate between the experts."""
    names, config, path = architecture.names, adapter.config, architecture.names.spelled(module.path)
    index = next((index for index in architecture.mixtures if path.startswith(architecture.block_prefix(index))), None)
    if index is None or module.tensors.keys() != {"A", "B"}:
        raise NotCovered(f"the adapter changes {path}")
    prefix, weight = architecture.block_prefix(index), f"{module.path}.weight"
    if path in (prefix + names.router, prefix + ModuleNames().router) and _is_parameter_target(adapter, weight):
        (rank, scale), count = config.rank_and_scale(weight), architecture.mixtures[index].experts.count
        first = _matrix(adapter, f"{path}.lora_A", module.tensors["A"], (rank, architecture.hidden_size))
        second = _matrix(adapter, f"{path}.lora_B", module.tensors["B"], (count, rank))
        return {prefix + names.router: Update(first, second, scale)}
    stacks = [stack for stack in reversed(STACKS) if _is_parameter_target(adapter, f"{module.path}.{stack}")]
    if module.depth >= len(stacks) or path not in (prefix + names.experts, prefix + ModuleNames().experts):
        raise NotCovered(f"the adapter changes {path}")
    mixture, stack = architecture.mixtures[index], stacks[module.depth]
    layers, count = {layer.role: layer for layer in architecture.part_layers(mixture)}, mixture.experts.count
    if not {"gate.0", "up.0"} <= layers.keys():
        raise NotCovered(f"the adapter changes {path}")
    roles = ("gate", "up") if stack == STACKS[0] else ("down",)
    layer, (rank, scale) = layers[f"{roles[0]}.0"], config.rank_and_scale(f"{module.path}.{stack}")
    a = _matrix(adapter, f"{path}.{stack}.lora_A", module.tensors["A"], (count * rank, layer.columns or 0)).data
    b = _matrix(adapter, f"{path}.{stack}.lora_B", module.tensors["B"], (len(roles) * layer.rows, count * rank)).data
    if names.expert_files == "transposed stacks":
        b = b.reshape(layer.rows, len(roles), rank, count).swapaxes(0, 1)
    a, b = a.reshape(count, rank, -1), b.reshape(len(roles), layer.rows, rank, count).transpose(3, 0, 1, 2).copy()
    return {
        prefix + layers[f"{role}.{expert}"].path: Update(FloatMatrix(a[expert]), FloatMatrix(b[expert, number]), scale)
        for expert in range(count)
        for number, role in enumerate(roles)
    }


def _check_head(weights: AdapterWeights, architecture: Architecture) -> None:
    head = architecture.names.head
    if head in weights.token_rows and (architecture.normalized_head or head in weights.updates):
        raise NotCovered("the adapter replaces rows of a head that is normalised, or has LoRA too")


def _token_rows(adapter: LoraAdapter, architecture: Architecture) -> dict[str, TokenRows]:
    embedding, head, config = architecture.names.embedding, architecture.names.head, adapter.config
    listed = {embedding: config.token_ids(embedding)}
    listed[head] = config.token_ids(head) if isinstance(config.tokens, dict) else None
    # peft ties the head's rows to the embedding's, unless it was given other rows for the head.
    head_follows = architecture.tied_head and listed[embedding] and listed[head] in (None, listed[embedding])
    found: dict[str, TokenRows] = {}
    for path, ids in listed.items():
        if path == head and head_follows:
            found[head] = found[embedding]
        elif ids:
            if not all(0 <= token < architecture.vocab_size for token in ids):
                raise NotCovered("the adapter has tokens beyond the vocabulary")
            shape = len(ids), architecture.hidden_size
            found[path] = TokenRows(ids, _matrix(adapter, f"the token rows of {path}", adapter.tokens.get(path), shape))
    if strays := adapter.tokens.keys() - found.keys():
        raise NotCovered(f"the adapter changes {min(strays)}")
    return found


def _matrix(adapter: LoraAdapter, name: str, tensor: LazyTensor | None, shape: tuple[int, int]) -> FloatMatrix:
    if tensor is None or tensor.shape != shape:
        raise _misfit(adapter, f"{name} should be {list(shape)}, and is {list(tensor.shape) if tensor else 'missing'}")
    return FloatMatrix(owned_floats(tensor))


def _misfit(adapter: LoraAdapter, fault: str) -> CheckpointError:
    return CheckpointError(f"the tensors in {adapter.folder} do not fit this model: {fault}. Is it the adapter's base?")
