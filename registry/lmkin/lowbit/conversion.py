"""Filling a model whose matrices are still in their files: linear layers become blocks, a few rows at a time."""

import logging
from collections import defaultdict
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D
from transformers.utils.logging import tqdm

from lmkin.errors import CheckpointError
from lmkin.lowbit import formats
from lmkin.lowbit.block_format import BLOCK, FORMATS, BlockFormat
from lmkin.lowbit.folder import StoredTensor
from lmkin.lowbit.layers import LowBitLinear, give_plain_state
from lmkin.lowbit.matrix import Arena, PackedMatrix, row_runs
from lmkin.lowbit.weight import CompactWeight, compact_parameter, content_of
from lmkin.modeling.layers import NormalizedHead, PackedLinear, unpack

logger = logging.getLogger(__name__)

# Exact types: a subclass may compute something else.
_LINEAR_TYPES = (nn.Linear, Conv1D, NormalizedHead, PackedLinear)
# A head that is also the embedding is kept once, for both uses. That is smaller than a 4-bit head beside a 16-bit
# embedding, and closer to the float model.
TIED_FORMAT = FORMATS["sym_int8"]


@dataclass(frozen=True)
class Unread:
    """A matrix that is still in its file."""

    name: str
    stored: StoredTensor
    reader: Callable[[str, slice | None], Tensor]
    nbytes: int = 0

    def read(self, rows: slice | None = None) -> Tensor:
        return self.reader(self.name, rows)

    def floats(self) -> Tensor:
        form = self.stored.form
        return formats.dequantize(self.read(), form, self.stored.shape[1]) if form else self.read()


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
    model: nn.Module, form: BlockFormat | None, dtype: torch.dtype, left_in_float: Collection[str] = ()
) -> None:
    """Read every matrix. Float linear layers are quantised if there is a `form`; stored blocks stay as they are."""
    jobs = _plan(model, form, left_in_float)
    arena = Arena(sum(PackedMatrix.size(job.form, *_shape(job.layer)) for job in jobs))
    for job in tqdm(jobs, desc="Quantising" if form else "Reading blocks", leave=False):
        matrix = PackedMatrix(job.form, *_shape(job.layer), arena)
        blocks_of = _block_source(job)
        for run in matrix.runs():
            matrix.write(run, blocks_of(run))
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
        chosen = content.stored.form if isinstance(content, Unread) else None
        tied = embeddings[id(module.weight)] if type(module) is nn.Linear else []
        if chosen and content.stored.shape != shape:
            raise CheckpointError(f"{content.name} is {list(content.stored.shape)}, but {path} takes {list(shape)}")
        if not chosen and form and shape[1] >= BLOCK and not any(_names(name, path) for name in left_in_float):
            chosen = TIED_FORMAT if tied else form
        if chosen and type(module) not in _LINEAR_TYPES:
            unknown.add(type(module).__name__)
        elif chosen:
            jobs.setdefault((id(module.weight), type(module)), _Job(chosen, {}, tied)).layers[path] = module
    if unknown:
        logger.warning("Layers of type %s have code of their own, and stay in float.", ", ".join(sorted(unknown)))
    return list(jobs.values())


def _block_source(job: _Job) -> Callable[[slice], Tensor]:
    """A function from a run of the layer's rows to their blocks."""
    layer, content = job.layer, content_of(job.layer.weight)
    if isinstance(content, Unread) and content.stored.form:
        return content.read
    name = f"{next(iter(job.layers))}.weight"
    if isinstance(layer, Conv1D):
        content = (content.read() if isinstance(content, Unread) else content).T

    def blocks_of(run: slice) -> Tensor:
        rows = content.read(run) if isinstance(content, Unread) else content[run]
        if isinstance(layer, PackedLinear):
            scales = layer.weight_scale[run]
            integers = unpack(rows, torch.ones_like(scales), layer.bits, torch.int8)
            if (exact := formats.quantize_scaled_integers(integers, scales, layer.bits, job.form)) is not None:
                return exact
            rows = integers * scales.float()[:, None]
        elif isinstance(layer, NormalizedHead):
            rows = nn.functional.normalize(rows.float())
        return formats.quantize(rows, job.form, name=name)

    return blocks_of


def _read_the_rest(model: nn.Module) -> None:
    users: dict[Tensor, list[tuple[nn.Module, str]]] = defaultdict(list)
    for module in model.modules():
        for name, tensor in (*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)):
            if isinstance(tensor, CompactWeight) and not isinstance(tensor.content, PackedMatrix):
                users[tensor].append((module, name))
    for tensor, places in users.items():
        content = content_of(tensor)
        stored = content.stored if isinstance(content, Unread) and not content.stored.form else None
        is_embedding = all(isinstance(module, nn.Embedding) for module, _ in places)
        value: Tensor
        if stored and is_embedding and getattr(torch, stored.dtype).itemsize < tensor.dtype.itemsize:
            value = compact_parameter(content.read(), tensor.shape, tensor.dtype)
            for module, _ in places:
                give_plain_state(module)
        else:
            value = torch.empty(tensor.shape, dtype=tensor.dtype)
            if stored:
                for run in row_runs(*tensor.shape):
                    value[run] = content.read(run)
            else:
                value.copy_(tensor)
            if isinstance(tensor, nn.Parameter):
                value = nn.Parameter(value, requires_grad=tensor.requires_grad)
        for module, name in places:
            setattr(module, name, value)
