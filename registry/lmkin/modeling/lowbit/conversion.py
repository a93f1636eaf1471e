"""Filling a model whose matrices are still in their files: linear layers become blocks, a few rows at a time."""

import logging
import math
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any, cast

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from lmkin.compat.transformers import is_plain_experts
from lmkin.errors import CheckpointError
from lmkin.modeling.layers import NormalizedHead
from lmkin.modeling.lowbit import formats
from lmkin.modeling.lowbit.experts import LowBitExperts, as_stacks
from lmkin.modeling.lowbit.layers import LowBitLinear, give_plain_state
from lmkin.modeling.lowbit.matrix import Arena, PackedMatrix, row_runs
from lmkin.modeling.lowbit.stack import Stack
from lmkin.modeling.lowbit.weight import CompactWeight, compact_parameter, content_of, is_packed
from lmkin.progress import progress_bar
from lmkin.weights.block_formats import BLOCK, TIED_FORMAT, BlockFormat
from lmkin.weights.experts import STACKS, split_stacks
from lmkin.weights.roles import normalized
from lmkin.weights.tensor import LazyTensor, peak, transposed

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
    layer_forms: Mapping[str, BlockFormat] | None = None,
) -> None:
    """Read every matrix. Float linear layers are quantised if there is a `form`; stored blocks stay as they are.

    `layer_forms` gives some of those layers, by path, another type than they would get.
    """
    jobs, mixtures = _plan(model, form, left_in_float), _plan_experts(model, form, left_in_float)
    for job in jobs:
        job.form = (layer_forms or {}).get(next(iter(job.layers)), job.form)
    sizes = [PackedMatrix.size(job.form, *_shape(job.layer)) for job in jobs]
    tables = _plan_embeddings(model, jobs)
    sizes += [PackedMatrix.size(rows.form, *rows.shape) for rows in tables]
    for stack in chain.from_iterable(mixtures.values()):
        sizes += [PackedMatrix.size(cast(Any, part.form or form), *part.shape) for part in chain(*stack.parts)]
    arena = Arena(sum(sizes))

    def pack(rows: LazyTensor, chosen: Any) -> PackedMatrix:
        matrix = PackedMatrix(chosen, rows.shape[0], rows.shape[1], arena)
        blocks_of = formats.block_reader(rows, chosen)
        for run in matrix.runs():
            matrix.write(run, blocks_of(run))
        if on_packed:
            on_packed(matrix, rows)
        return matrix

    for job in progress_bar("Quantising" if form else "Reading blocks", jobs):
        matrix = pack(_rows_of(job), job.form)
        own = job.layer.weight.dtype
        weight = compact_parameter(matrix, _shape(job.layer), own if own.is_floating_point else dtype)
        for path, layer in job.layers.items():
            model.set_submodule(path, LowBitLinear(weight, layer.bias, transposed=isinstance(layer, Conv1D)).eval())
        for embedding in job.embeddings:
            embedding.weight = weight
            give_plain_state(embedding)
        job.layers.clear()  # Frees the float weight, if it was in memory.
    for rows, modules in tables.items():
        weight = compact_parameter(pack(rows, rows.form), rows.shape, dtype)
        for embedding in modules:
            embedding.weight = weight
            give_plain_state(embedding)
    for path in progress_bar("Experts", list(mixtures)) if mixtures else ():
        packed = _packed_experts(model.get_submodule(path), mixtures[path], lambda part: pack(part, part.form or form))
        model.set_submodule(path, packed)
        del mixtures[path]  # Frees the float stacks, if they were in memory.
    _read_the_rest(model)
    _refuse_damage(model)
    left = sum(one.numel() for one in model.parameters() if one.ndim > 2 and not is_packed(one))
    if form and not left_in_float and left > sum(one.numel() for one in model.parameters()) / 2:
        logger.warning("Most of this model's weights are in layers that lmkin cannot quantise, and stay in float.")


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


def _plan_embeddings(model: nn.Module, jobs: list[_Job]) -> dict[Any, list[nn.Embedding]]:
    """Those that are stored in blocks and that no head shares, by their stored rows."""
    tied = {module for job in jobs for module in job.embeddings}
    tables: dict[Any, list[Any]] = defaultdict(list)
    for module in model.modules():
        rows = content_of(module.weight) if isinstance(module, nn.Embedding) and module not in tied else None
        if isinstance(rows, LazyTensor) and rows.form:
            tables[rows].append(module)
    return tables


def _plan_experts(
    model: nn.Module, form: BlockFormat | None, left_in_float: Collection[str]
) -> dict[str, tuple[Stack, Stack]]:
    """The stacks to pack, by their module's path."""
    mixtures = {}
    for path, module in model.named_modules():
        if not is_plain_experts(module):
            continue
        gate_up, down = (content_of(module.get_parameter(name)) for name in STACKS)
        if not isinstance(gate_up, Stack) or not isinstance(down, Stack):  # As when transformers has renamed them.
            weights = (_in_memory(module.get_parameter(name), f"{path}.{name}") for name in STACKS)
            gate_up, down = as_stacks(split_stacks(*weights), path)
        parts = [part for stack in (gate_up, down) for expert in stack.parts for part in expert]
        wanted = form and min(module.down_proj.shape[1:]) >= BLOCK
        if all(part.form for part in parts) or (wanted and not any(_names(name, path) for name in left_in_float)):
            mixtures[path] = gate_up, down
    return mixtures


def _packed_experts(module: Any, stacks: tuple[Stack, Stack], pack: Callable[[LazyTensor], PackedMatrix]) -> nn.Module:
    gate_up, down = (
        compact_parameter(replace(stack, parts=[tuple(map(pack, one)) for one in stack.parts]), held.shape, held.dtype)
        for stack, held in zip(stacks, map(module.get_parameter, STACKS), strict=True)
    )
    return LowBitExperts(gate_up, down, module.act_fn).eval()


def _in_memory(weight: Tensor, name: str) -> LazyTensor:
    return LazyTensor(tuple(weight.shape), "float32", name, lambda _: lambda rows: weight[rows or slice(None)])


def _rows_of(job: _Job) -> LazyTensor:
    """The layer's weight as `[out, in]`, as the kernels multiply by it."""
    weight = content = content_of(job.layer.weight)
    if not isinstance(content, LazyTensor):
        content = _in_memory(weight, f"{next(iter(job.layers))}.weight")
    if isinstance(job.layer, Conv1D) and not content.computed:
        return transposed(content)
    return normalized(content) if isinstance(job.layer, NormalizedHead) and not content.form else content


def _read_the_rest(model: nn.Module) -> None:
    users: dict[Tensor, list[tuple[nn.Module, str]]] = defaultdict(list)
    for module in model.modules():
        for name, tensor in (*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)):
            if isinstance(tensor, CompactWeight) and not is_packed(tensor):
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


def _refuse_damage(model: nn.Module) -> None:
    """Blocks are checked as they are made. This is for what stays in float."""
    for name, parameter in model.named_parameters():
        if parameter.is_floating_point() and not is_packed(parameter):
            values = content_of(parameter).detach()
            if not math.isfinite(peak(values)):
                raise CheckpointError(
                    f"{name} in {model.name_or_path} holds NaN or infinity: training diverged, or the file is damaged."
                )
