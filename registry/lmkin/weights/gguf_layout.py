"""A decoder's tensors as llama.cpp wants them, and the way back."""

from collections.abc import Callable
from copy import copy
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from lmkin.architecture import GGUF_NAMES, Architecture, GatedDelta, ModuleNames
from lmkin.errors import CheckpointError
from lmkin.gguf.blocks import far_positions
from lmkin.gguf.rotary import rotary_tables
from lmkin.hookspecs import ExportTarget
from lmkin.weights.roles import ByRole, DecoderWeights, shifted
from lmkin.weights.tensor import LazyTensor, chosen_columns, chosen_rows, from_arrays


def for_file(weights: DecoderWeights, target: ExportTarget) -> dict[str, LazyTensor]:
    """Every tensor of the file, in the shape that `stored_shape` takes."""
    tables = rotary_tables(far_positions(weights.architecture))
    tensors = _with_deltas(weights, target, back=False).arranged(
        target.names or GGUF_NAMES, interleaved=target.interleaved, separate_head=target.separate_head
    )
    return {name: _floats(name, values.shape, values.copy) for name, values in tables.items()} | tensors


def for_model(weights: DecoderWeights, target: ExportTarget, network: Architecture) -> dict[str, LazyTensor]:
    """A file's `weights` as the checkpoint of `network` would hold them."""
    interleaved = any(rotary.interleaved for rotary in network.rotaries)
    grouped = any(attention.grouped_qkv for attention in network.attentions.values())
    tensors = _with_deltas(weights, target, back=True).arranged(network.names, interleaved=interleaved, grouped=grouped)
    offset = (f"{path}.weight" for path, layer in network.layers() if layer.is_norm and network.offset_norms)
    return tensors | {name: shifted(tensors[name], -1) for name in offset}


def unfused(network: Architecture) -> Architecture:
    """With separate layers where a file has them, since each may have a type of its own there."""
    names, usual = network.names, ModuleNames()
    apart: dict[str, Any] = {key: getattr(usual, key) for key in ("qkv", "delta_qkvz") if len(getattr(names, key)) == 1}
    if not apart:
        return network
    return replace(network, names=replace(names, **apart)).with_attentions(partial(replace, grouped_qkv=False))


def _with_deltas(weights: DecoderWeights, target: ExportTarget, *, back: bool) -> DecoderWeights:
    changed = copy(weights)
    changed.blocks = list(weights.blocks)
    for index, block in enumerate(weights.architecture.blocks):
        if isinstance(block.mixer, GatedDelta):
            tensors, decay = weights.blocks[index], weights.blocks[index]["delta_decay.weight"]
            rates = _floats(decay.label, decay.shape, partial(_logarithms if back else _rates, decay))
            tensors = tensors | {"delta_decay.weight": rates}
            changed.blocks[index] = _tiled(tensors, block.mixer, back=back) if target.tiled_heads else tensors
    return changed


def _rates(decay: LazyTensor) -> np.ndarray:
    rates: np.ndarray = -np.exp(decay.array())
    return rates


def _logarithms(rates: LazyTensor) -> np.ndarray:
    if not ((values := rates.array()) <= 0).all():
        raise CheckpointError(f"{rates.label} is damaged: a rate of decay is not negative")
    logarithms: np.ndarray = np.log(np.maximum(-values, np.finfo(np.float32).tiny))
    return logarithms


def _tiled(tensors: ByRole, delta: GatedDelta, *, back: bool) -> ByRole:
    """There, value head h uses key head `h % key_heads`."""
    heads = np.arange(delta.value_heads).reshape(delta.key_heads, -1).T.flatten()
    heads = heads.argsort() if back else heads
    values = np.arange(delta.value_heads * delta.value_dim).reshape(len(heads), -1)[heads].flatten()
    keys = delta.channels - len(values)
    orders = {
        **dict.fromkeys(("a", "b", "delta_decay", "delta_bias"), heads),
        **dict.fromkeys(("v", "z"), values),
        "delta_conv": np.concatenate([np.arange(keys), keys + values]),
    }
    moved = {f"{role}.weight": chosen_rows(tensors[f"{role}.weight"], order) for role, order in orders.items()}
    return tensors | moved | {"out.weight": chosen_columns(tensors["out.weight"], values)}


def _floats(label: str, shape: tuple[int, ...], values: Callable[[], np.ndarray]) -> LazyTensor:
    return from_arrays(label, shape, "float32", lambda rows: values()[rows or slice(None)])
