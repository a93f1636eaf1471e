"""Filling a model whose matrices are still in their files: linear layers become blocks, a few rows at a time."""

import logging
import math
from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from lmkin.compat.transformers import is_plain_experts
from lmkin.engine.matrix import Arena, TiledMatrix
from lmkin.errors import CheckpointError
from lmkin.modeling.layers import NormalizedHead
from lmkin.modeling.lowbit import formats
from lmkin.modeling.lowbit.experts import LowBitExperts, as_stacks
from lmkin.modeling.lowbit.layers import LowBitLinear, give_plain_state
from lmkin.modeling.lowbit.matrix import PackedMatrix
from lmkin.modeling.lowbit.stack import Stack
from lmkin.modeling.lowbit.weight import CompactWeight, compact_parameter, content_of, is_packed
from lmkin.progress import progress_bar
from lmkin.weights.block_choice import TIED, BlockTypes, is_within
from lmkin.weights.block_formats import BlockFormat
from lmkin.weights.experts import STACKS, split_stacks
from lmkin.weights.roles import normalized
from lmkin.weights.tensor import LazyTensor, peak, transposed

logger = logging.getLogger(__name__)

# Exact types: a subclass may compute something else.
_LINEAR_TYPES = (nn.Linear, Conv1D, NormalizedHead)


@dataclass(frozen=True, eq=False)
class Source:
    """A packed matrix, with the `[out, in]` rows that it is made from."""

    matrix: PackedMatrix
    rows: LazyTensor
    number: int
    group: str
    """Its module's path. Matrices with the same one are experts, and must have one type."""
    embeddings: list[nn.Embedding]
    """Those that look its rows up."""
    is_expert: bool

    @property
    def is_exact(self) -> bool:
        """Whether the checkpoint gives its very blocks."""
        return self.rows.exact_blocks(self.matrix.form, slice(0, 1)) is not None

    def fill(self, blocks: np.ndarray | None = None) -> None:
        """With these blocks, or else by the weights alone."""
        read = formats.block_reader(self.rows, self.matrix.form)
        for run in self.matrix.runs():
            self.matrix.write(run, read(run) if blocks is None else torch.from_numpy(blocks[run]))


@dataclass
class _Job:
    """One matrix to make, and the modules that will share it."""

    form: BlockFormat
    rows: LazyTensor
    dtype: torch.dtype
    group: str
    layers: dict[str, Any] = field(default_factory=dict)
    """By path."""
    embeddings: list[nn.Embedding] = field(default_factory=list)


def linear_shape(module: nn.Module | None) -> tuple[int, int] | None:
    """`[out, in]`, if the module is a linear layer."""
    if isinstance(module, Conv1D):
        return module.nf, module.nx
    return (module.out_features, module.in_features) if isinstance(module, nn.Linear) else None


def convert(model: nn.Module, types: BlockTypes, dtype: torch.dtype, unfilled: list[Source] | None = None) -> None:
    """Read every matrix, into the block type that `types` gives it or else into floats.

    With `unfilled`, the packed matrices are only added to it, for the caller to fill.
    """
    types.warn_of_rounding()
    jobs, mixtures = _plan(model, types), _plan_experts(model, types)
    arena = Arena(sum(TiledMatrix.size(one.form, *one.rows.shape) for one in (*jobs, *_experts_in(mixtures))))

    def pack(job: _Job) -> PackedMatrix:
        matrix = PackedMatrix(job.form, job.rows.shape[0], job.rows.shape[1], arena)
        source = Source(
            matrix, job.rows, len(unfilled or ()), job.group, job.embeddings, not (job.layers or job.embeddings)
        )
        if unfilled is None:
            source.fill()
        else:
            unfilled.append(source)
        return matrix

    # What is done is dropped, which frees its float weights if they were in memory.
    for _ in progress_bar("Quantising" if types.asked else "Reading blocks", range(len(jobs))):
        job = jobs.pop(0)
        weight = compact_parameter(pack(job), job.rows.shape, job.dtype if job.dtype.is_floating_point else dtype)
        for path, layer in job.layers.items():
            model.set_submodule(path, LowBitLinear(weight, layer.bias, transposed=isinstance(layer, Conv1D)).eval())
        for embedding in job.embeddings:
            embedding.weight = weight
            give_plain_state(embedding)
    for path in progress_bar("Experts", list(mixtures)) if mixtures else ():
        module: Any = model.get_submodule(path)
        gate_up, down = (
            compact_parameter(stack.mapped(pack), held.shape, held.dtype)
            for stack, held in zip(mixtures.pop(path), map(module.get_parameter, STACKS), strict=True)
        )
        model.set_submodule(path, LowBitExperts(gate_up, down, module).eval())
    _read_the_rest(model)
    _refuse_damage(model)
    left = sum(one.numel() for one in model.parameters() if one.ndim > 2 and not is_packed(one))
    if types.asked and not types.keep_float and left > sum(one.numel() for one in model.parameters()) / 2:
        logger.warning("Most of this model's weights are in layers that lmkin cannot quantise, and stay in float.")


def absent_modules(model: nn.Module, names: Collection[str]) -> list[str]:
    """Those of `names` that are no module's name or part of its path."""
    paths = [path for path, _ in model.named_modules(remove_duplicate=False)]
    return [name for name in names if not any(is_within(path, name) for path in paths)]


def _plan(model: Any, types: BlockTypes) -> list[_Job]:
    modules: dict[str, Any] = dict(model.named_modules(remove_duplicate=False))
    embeddings: dict[int, dict[str, nn.Embedding]] = defaultdict(dict)
    for path, module in modules.items():
        if isinstance(module, nn.Embedding):
            embeddings[id(module.weight)][path] = module

    jobs: dict[tuple[int, type], _Job] = {}
    unknown, head = set(), getattr(model, "get_output_embeddings", lambda: None)()
    for path, module in modules.items():
        if (shape := linear_shape(module)) is None:
            continue
        rows, key = _rows_of(module, path), (id(module.weight), type(module))
        if rows.form and rows.shape != shape:
            raise CheckpointError(f"{rows.label} is {list(rows.shape)}, but {path} takes {list(shape)}")
        tied = list(embeddings.get(key[0], {}).values()) if type(module) is nn.Linear else []
        form = types.of(path, rows, TIED if tied else "head" if module is head else "linear")
        if form and type(module) not in _LINEAR_TYPES:
            unknown.add(type(module).__name__)
        elif form:
            jobs.setdefault(key, _Job(form, rows, module.weight.dtype, path, embeddings=tied)).layers[path] = module
    if unknown:
        logger.warning("Layers of type %s have code of their own, and stay in float.", ", ".join(sorted(unknown)))
    for weight, sharing in embeddings.items():
        path, module = next(iter(sharing.items()))
        rows = _rows_of(module, path)
        # A table of positions is small, and every token feels its error.
        is_open = rows.form or module.num_embeddings >= getattr(model.config.get_text_config(), "vocab_size", math.inf)
        if (weight, nn.Linear) not in jobs and is_open and (form := types.of(path, rows, "embedding")):
            jobs[weight, nn.Embedding] = _Job(form, rows, module.weight.dtype, path, embeddings=list(sharing.values()))
    return list(jobs.values())


def _plan_experts(model: nn.Module, types: BlockTypes) -> dict[str, list[Stack]]:
    """Stacks of jobs, by their module's path. A module's experts are all packed, or all stay in float."""

    def job_for(path: str, role: str, rows: LazyTensor) -> _Job | None:
        return _Job(form, rows, torch.float32, f"{path}.{role}") if (form := types.of(path, rows, role)) else None

    mixtures = {}
    for path, module in model.named_modules():
        if not is_plain_experts(module):
            continue
        gate_up, down = (content_of(module.get_parameter(name)) for name in STACKS)
        if not isinstance(gate_up, Stack) or not isinstance(down, Stack):  # As when transformers has renamed them.
            turned = bool(module.is_transposed)
            weights = (_in_memory(module.get_parameter(name), f"{path}.{name}") for name in STACKS)
            gate_up, down = as_stacks(split_stacks(*weights, transposed=turned), path, turned)
        stacks = [gate_up.mapped(partial(job_for, path, "up")), down.mapped(partial(job_for, path, "down"))]
        if all(job for stack in stacks for job in stack.matrices):
            mixtures[path] = stacks
    return mixtures


def _experts_in(mixtures: dict[str, list[Stack]]) -> list[_Job]:
    return [job for stacks in mixtures.values() for stack in stacks for job in stack.matrices]


def _in_memory(weight: Tensor, name: str) -> LazyTensor:
    return LazyTensor(tuple(weight.shape), "float32", name, lambda _: lambda rows: weight[rows or slice(None)])


def _rows_of(layer: Any, path: str) -> LazyTensor:
    """The layer's weight as `[out, in]`, as the kernels multiply by it."""
    content = content_of(layer.weight)
    if not isinstance(content, LazyTensor):
        content = _in_memory(content, f"{path}.weight")
    if isinstance(layer, Conv1D) and not content.computed:
        return transposed(content)
    return normalized(content) if isinstance(layer, NormalizedHead) and not content.form else content


def _read_the_rest(model: nn.Module) -> None:
    users: dict[CompactWeight, list[tuple[nn.Module, str]]] = defaultdict(list)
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
            value = stored.as_dtype(tensor.dtype) if stored else tensor.expanded().clone()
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
