"""Filling a model whose matrices are still in their files: linear layers become blocks, a few rows at a time."""

import logging
from collections import defaultdict
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from lmkin.errors import CheckpointError
from lmkin.modeling.layers import NormalizedHead
from lmkin.modeling.lowbit import formats
from lmkin.modeling.lowbit.layers import LowBitLinear, give_plain_state
from lmkin.modeling.lowbit.matrix import Arena, PackedMatrix, row_runs
from lmkin.modeling.lowbit.weight import CompactWeight, compact_parameter, content_of
from lmkin.progress import progress_bar
from lmkin.weights.block_formats import BLOCK, TIED_FORMAT, BlockFormat
from lmkin.weights.roles import normalized
from lmkin.weights.tensor import LazyTensor, transposed

logger = logging.getLogger(__name__)

# Exact types: a subclass may compute something else.
_LINEAR_TYPES = (nn.Linear, Conv1D, NormalizedHead)

OnPacked = Callable[[PackedMatrix, LazyTensor], object]
"""Hears of each packed matrix, with the `[out, in]` rows that it was made from."""


@dataclass
class _Job:
    """One matrix to make, and the modules that will share it, by path."""

    form: BlockFormat
    layers: dict[str, nn.Module]
    embeddings: list[nn.Embedding]

    @property
    def layer(self) -> Any:
        return next(iter(self.layers.values()))


def linear_shape(module: nn.Module | None) -> tuple[int, int] | None:
    """`[out, in]`, if the module is a linear layer."""
    if isinstance(module, Conv1D):
        return module.nf, module.nx
    return (module.out_features, module.in_features) if isinstance(module, nn.Linear) else None


def convert(
    model: nn.Module,
    form: BlockFormat | None,
    dtype: torch.dtype,
    left_in_float: Collection[str] = (),
    on_packed: OnPacked | None = None,
) -> None:
    """Read every matrix. Float linear layers are quantised if there is a `form`; stored blocks stay as they are."""
    jobs = _plan(model, form, left_in_float)
    arena = Arena(sum(PackedMatrix.size(job.form, *_shape(job.layer)) for job in jobs))
    for job in progress_bar("Quantising" if form else "Reading blocks", jobs):
        matrix = PackedMatrix(job.form, *_shape(job.layer), arena)
        rows = _rows_of(job)
        blocks_of = formats.block_reader(rows, job.form)
        for run in matrix.runs():
            matrix.write(run, blocks_of(run))
        if on_packed:
            on_packed(matrix, rows)
        given = job.layer.weight.dtype
        weight = compact_parameter(matrix, _shape(job.layer), given if given.is_floating_point else dtype)
        for path, layer in job.layers.items():
            model.set_submodule(path, LowBitLinear(weight, layer.bias, transposed=isinstance(layer, Conv1D)).eval())
        for embedding in job.embeddings:
            embedding.weight = weight
            give_plain_state(embedding)
        job.layers.clear()  # Frees the float weight, if it was in memory.
    _read_the_rest(model)
    left = sum(one.numel() for one in model.parameters() if one.ndim > 2)
    if form and left > sum(one.numel() for one in model.parameters()) / 2:
        logger.warning("Most of this model's weights are not in linear layers (experts, say), and stay in float.")


def absent_modules(model: nn.Module, names: Collection[str]) -> list[str]:
    """Those of `names` that are no module's name or part of its path."""
    paths = [path for path, _ in model.named_modules(remove_duplicate=False)]
    return [name for name in names if not any(_names(name, path) for path in paths)]


def _names(name: str, path: str) -> bool:
    return f".{name}." in f".{path}."


def _shape(layer: nn.Module) -> tuple[int, int]:
    shape = linear_shape(layer)
    assert shape is not None
    return shape


def _plan(model: nn.Module, form: BlockFormat | None, left_in_float: Collection[str]) -> list[_Job]:
    modules: dict[str, Any] = dict(model.named_modules(remove_duplicate=False))
    embeddings = defaultdict(list)
    for module in modules.values():
        if isinstance(module, nn.Embedding):
            embeddings[id(module.weight)].append(module)

    jobs: dict[tuple[int, type], _Job] = {}
    unknown = set()
    for path, module in modules.items():
        if (shape := linear_shape(module)) is None:
            continue
        content = content_of(module.weight)
        chosen = content.form if isinstance(content, LazyTensor) else None
        tied = embeddings[id(module.weight)] if type(module) is nn.Linear else []
        if chosen and content.shape != shape:
            raise CheckpointError(f"{content.label} is {list(content.shape)}, but {path} takes {list(shape)}")
        if not chosen and form and shape[1] >= BLOCK and not any(_names(name, path) for name in left_in_float):
            chosen = TIED_FORMAT if tied else form
        if chosen and type(module) not in _LINEAR_TYPES:
            unknown.add(type(module).__name__)
        elif chosen:
            jobs.setdefault((id(module.weight), type(module)), _Job(chosen, {}, tied)).layers[path] = module
    if unknown:
        logger.warning("Layers of type %s have code of their own, and stay in float.", ", ".join(sorted(unknown)))
    return list(jobs.values())


def _rows_of(job: _Job) -> LazyTensor:
    """The layer's weight as `[out, in]`, as the kernels multiply by it."""
    weight = content = content_of(job.layer.weight)
    if not isinstance(content, LazyTensor):
        name = f"{next(iter(job.layers))}.weight"
        content = LazyTensor(tuple(weight.shape), "float32", name, lambda _: lambda rows: weight[rows or slice(None)])
    if isinstance(job.layer, Conv1D) and not content.computed:
        return transposed(content)
    return normalized(content) if isinstance(job.layer, NormalizedHead) and not content.form else content


def _read_the_rest(model: nn.Module) -> None:
    users: dict[Tensor, list[tuple[nn.Module, str]]] = defaultdict(list)
    for module in model.modules():
        for name, tensor in (*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)):
            if isinstance(tensor, CompactWeight) and not isinstance(tensor.content, PackedMatrix):
                users[tensor].append((module, name))
    for tensor, places in users.items():
        content = content_of(tensor)
        stored = content if isinstance(content, LazyTensor) else None
        if stored and stored.computed and isinstance(places[0][0], Conv1D):
            stored = transposed(stored)
        is_embedding = all(isinstance(module, nn.Embedding) for module, _ in places)
        value: Tensor
        if (
            stored
            and not stored.computed
            and is_embedding
            and getattr(torch, stored.dtype).itemsize < tensor.dtype.itemsize
        ):
            value = compact_parameter(stored.load(), tensor.shape, tensor.dtype)
            for module, _ in places:
                give_plain_state(module)
        else:
            value = torch.empty(tensor.shape, dtype=tensor.dtype)
            if stored:
                read = stored.open("cpu")
                for run in row_runs(*tensor.shape):
                    value[run] = read(run)
            else:
                value.copy_(tensor)
            if isinstance(tensor, nn.Parameter):
                value = nn.Parameter(value, requires_grad=tensor.requires_grad)
        for module, name in places:
            setattr(module, name, value)
