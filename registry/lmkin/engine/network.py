"""An `Architecture` and its weights, described to the kernels part by part, checked by them and ready to run."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np

from lmkin.architecture import Architecture, Layer, Rotary
from lmkin.engine import native
from lmkin.engine.coverage import MAX_SIZE, PART_FIELDS, why_not_covered
from lmkin.engine.step import NotCovered

_OFF = ("0", "off", "false", "no")


class Parameters(NamedTuple):
    """A layer's `Matrix` or any other float32 weight, as stored, and a float32 bias."""

    weight: Any
    bias: np.ndarray | None = None


ByRole = Mapping[str, Parameters]
"""A fused layer is under the first of its roles."""


def require_covered(architecture: Architecture) -> None:
    if os.environ.get("LMKIN_FAST_PATH", "").strip().lower() in _OFF:
        raise NotCovered("the fast path is switched off")
    if native.instruction_set() == native.REFERENCE:
        raise NotCovered("the native kernels are not in use")
    if reason := why_not_covered(architecture):
        raise NotCovered(reason)


def adapter_places(architecture: Architecture) -> dict[str, int]:
    """The paths of the layers that can have an update, numbered from 1."""
    layers = architecture.layers()
    paths = (path for path, layer in layers if layer.is_linear)
    return {path: place for place, path in enumerate(paths, start=1)}


def native_network(architecture: Architecture, outer: ByRole, blocks: Sequence[ByRole], instruction_set: str) -> object:
    """It shares the memory of the parameters, and keeps them alive. The head must be normalised already."""
    places = adapter_places(architecture)
    try:
        description = {
            **_fields(architecture, ("vocab_size", "hidden_size", "residual_scale", "logit_softcap"), architecture),
            "rotaries": tuple(
                _fields(one, ("dims", "interleaved", "amplitude"), architecture) for one in architecture.rotaries
            ),
            "parts": tuple(_parts(architecture, outer, blocks, places)),
            "layer_width": outer["layer_embedding"].weight.columns if "layer_embedding" in outer else 0,
            "final_norm": _norm(architecture, outer["final_norm"], architecture.logit_scale),
            "head": _linear(outer["head"], places[architecture.names.head]),
            "places": len(places) + 1,
        }
        return native.kernels.new_decoder(instruction_set, description)
    except (ValueError, KeyError) as error:
        raise NotCovered(f"the model is not as its plugin describes it: {error}") from None


def _parts(
    architecture: Architecture, outer: ByRole, blocks: Sequence[ByRole], places: dict[str, int]
) -> list[dict[str, Any]]:
    def layers(wanted: Iterable[Layer], held: ByRole, prefix: str) -> Iterator[tuple[str, Any]]:
        for layer in wanted:
            own = held[layer.role]
            if layer.is_linear:
                yield layer.role, _linear(own, places.get(prefix + layer.path, 0))
            elif layer.is_norm:
                yield layer.role, _norm(architecture, own)
            elif not layer.columns:  # A convolution's weights go tap by tap.
                yield layer.role, np.ascontiguousarray(own.weight.reshape(layer.rows, -1).T)
                yield from [(f"{layer.role}.bias", own.bias)] if layer.bias else []

    parts, mixers = [], []
    if first := architecture.blocks[0].layer_input:
        shared = layers(first.outer_layers(architecture), outer, "")
        parts.append({"kind": "layer_embedding", **_fields(first, ["size"], architecture), **dict(shared)})
    for index, (block, held) in enumerate(zip(architecture.blocks, blocks, strict=True)):
        mixers.append(len(parts) + 1)
        for before, part, after in block.parts:
            found = {"kind": part.kind, **_fields(part, PART_FIELDS[part.kind], architecture)}
            if found.get("keys_from") is not None:
                found["keys_from"] = mixers[found["keys_from"]]
            norms = {"norm": before, "post_norm": after}
            found |= {name: _norm(architecture, held[role]) for name, role in norms.items() if role}
            parts.append(found | dict(layers(architecture.part_layers(part), held, architecture.block_prefix(index))))
        if block.block_scale:
            parts[-1]["block_scale"] = held["block_scale"].weight
    return parts


def _fields(record: object, names: Sequence[str], architecture: Architecture) -> dict[str, Any]:
    """These attributes, in the forms that csrc/fields.c reads. Those of an inner part that is absent are left out."""

    def plain(name: str, value: Any) -> Any:
        if isinstance(value, Rotary):
            return architecture.rotaries.index(value) + 1
        if isinstance(value, list):
            return np.array(value, np.float32)
        return min(value, MAX_SIZE) if name == "window" and value else value  # No sequence is longer.

    present = (name for name in names if "." not in name or getattr(record, name.partition(".")[0]))
    return {name: plain(name, attrgetter(name)(record)) for name in present}


def _linear(layer: Parameters, place: int) -> tuple[Any, int]:
    return layer.weight.for_kernels(layer.bias), place


def _norm(architecture: Architecture, norm: Parameters, scale: float = 1.0) -> tuple[Any, Any, float]:
    weight, bias = norm.weight + 1 if architecture.offset_norms else norm.weight, norm.bias
    if (bias is not None) != architecture.layer_norm:
        raise ValueError("a norm is of another kind")
    if scale != 1:
        weight, bias = weight * scale, None if bias is None else bias * scale
    return weight, bias, float(architecture.norm_eps)
