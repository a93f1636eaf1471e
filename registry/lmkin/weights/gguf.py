"""The tensors of a GGUF file, under the names and in the row order of the model that its config describes."""

import math
from collections.abc import Collection, Mapping
from dataclasses import replace
from functools import partial

import numpy as np

from lmkin.architecture import Architecture
from lmkin.checkpoints.config_edits import with_dtype
from lmkin.checkpoints.reader import Checkpoint
from lmkin.errors import CheckpointError, UsageError
from lmkin.gguf.rotary import TABLES
from lmkin.gguf.tensors import CONCATENATIONS, as_stored, stored_shape
from lmkin.host.gguf_folder import gguf_target
from lmkin.host.resolve import ResolvedModel
from lmkin.weights.encoding import Source, Weights
from lmkin.weights.ggml_types import ggml_matrix
from lmkin.weights.gguf_layout import for_model
from lmkin.weights.roles import DecoderWeights
from lmkin.weights.tensor import LazyTensor, Rows, chosen_rows, from_arrays


def holds(resolved: ResolvedModel) -> bool:
    """Whether it is a GGUF file with quantised tensors."""
    return bool(resolved.gguf) and any(info.ggml_type for info in Checkpoint(resolved.folder).tensors.values())


def decode(weights: Weights) -> Weights:
    if (file := weights.resolved.gguf) is None:
        return weights
    if (network := weights.architecture) is None:
        raise UsageError(f"{file} cannot be opened: {weights.resolved.description}.")
    target = gguf_target(file)
    in_file = as_stored(network, target, weights.tensors)
    shapes = in_file.tensor_shapes()
    tensors = {
        name: _tensor(weights, name, in_file, shapes.get(name)) for name in weights.tensors if name not in TABLES
    }
    tensors = _apart(tensors, shapes)
    by_role = DecoderWeights(replace(weights, tensors=tensors | _absent_biases(in_file, tensors)), in_file)
    tensors = for_model(by_role, target, network)
    kinds = sorted({info.ggml_type for info in weights.checkpoint.tensors.values() if info.ggml_type})
    config = weights.config
    if kinds or config.get("torch_dtype") == "float16":
        config = with_dtype(config, weights.resolved.unpacked_dtype, "torch_dtype")
    return replace(weights, tensors=tensors, config=config, stored_quant=" and ".join(kinds) or None)


def _apart(tensors: Mapping[str, LazyTensor], shapes: Mapping[str, tuple[int, ...]]) -> dict[str, LazyTensor]:
    """With each concatenation cut into its layers. One that does not fit is left, to be refused by its name."""
    found = dict(tensors)
    for name, tensor in tensors.items():
        *block, path, kind = ["", *name.split(".")]
        parts = [".".join([*block[1:], part, kind]) for part in CONCATENATIONS.get(path, ())]
        rows = [shapes[part][0] for part in parts if part in shapes and part not in tensors]
        if parts and len(rows) == len(parts) and sum(rows) == tensor.shape[0]:
            runs = np.split(np.arange(sum(rows)), np.cumsum(rows[:-1]))
            found |= {part: chosen_rows(tensor, run) for part, run in zip(parts, runs, strict=True)}
            del found[name]
    return found


def _absent_biases(network: Architecture, tensors: Collection[str]) -> dict[str, LazyTensor]:
    """Zeros for a bias of the attention that no block has: transformers' Llama has all four or none."""
    absent: dict[str, LazyTensor] = {}
    for roles in (("q", "k", "v"), ("out",)):
        rows = {f"{path}.bias": one.rows for path, one in network.layers() if one.bias and one.role in roles}
        if rows.keys().isdisjoint(tensors):
            absent |= {name: _zeros(name, count) for name, count in rows.items()}
    return absent if len(absent) < sum(one.bias for _, one in network.layers()) else {}


def _zeros(name: str, count: int) -> LazyTensor:
    return from_arrays(name, (count,), "float32", lambda rows: np.zeros(count, np.float32)[rows or slice(None)])


def _tensor(weights: Weights, name: str, network: Architecture, wanted: tuple[int, ...] | None) -> LazyTensor:
    """A stack of experts is one tall matrix."""
    info, plain = weights.checkpoint.tensors[name], weights.tensors[name]
    shape = (math.prod(info.shape[:-1]), info.shape[-1])
    if info.ggml_type and len(info.shape) > 1:
        return ggml_matrix(plain.label, info.ggml_type, shape, partial(_rows, weights.source(name), shape))
    if not info.is_float:
        raise CheckpointError(f"{plain.label} is {info.ggml_type or info.dtype}, where floats are expected")
    if not wanted or _squeezed(info.shape) != _squeezed(stored_shape(name, wanted, network, network.names)):
        wanted = shape if len(info.shape) > 2 else info.shape
    if wanted == info.shape:
        return plain
    return from_arrays(plain.label, wanted, info.dtype, partial(_rows, weights.source(name), wanted))


def _squeezed(shape: tuple[int, ...]) -> list[int]:
    return [size for size in shape if size != 1]


def _rows(source: Source, shape: tuple[int, ...], rows: Rows) -> np.ndarray:
    return source().reshape(shape)[rows or slice(None)]
