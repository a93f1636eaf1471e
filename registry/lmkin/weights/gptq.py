"""GPTQ, as auto-gptq and gptqmodel save it. docs/quantised-checkpoints.md has the layout."""

import functools
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from lmkin.errors import CheckpointError
from lmkin.weights.encoding import Weights
from lmkin.weights.grouped import GroupedMatrix, Parts, Settings, decode_layers, group_size, unpack_fields, word_count

METHOD = "gptq"
OTHER_READERS = ("gptqmodel",)
_BITS = (2, 3, 4, 8)


def refusal(settings: Settings) -> str | None:
    layout = "marlin" if settings.get("is_marlin_format") else _layout(settings)
    if layout not in ("gptq", "gptq_v2"):
        return f"GPTQ in the layout {layout!r:.40}"
    if str(settings.get("pack_dtype") or "int32").removeprefix("torch.") != "int32":
        return f"GPTQ with the pack_dtype {settings['pack_dtype']!r:.40}"
    if extra := next((key for key in ("adapter", "rotation") if settings.get(key)), None):
        return f"GPTQ with the setting {extra!r}"
    return None if settings.get("bits") in _BITS else f"GPTQ in {settings.get('bits')!r:.40} bits"


def _layout(settings: Settings) -> str:
    return str(settings.get("checkpoint_format") or settings.get("format") or "gptq").lower()


def decode(weights: Weights, settings: Settings) -> Weights:
    return _without_surplus_biases(decode_layers(weights, "GPTQ", "qweight", lambda p: _matrix(p, settings), "scales"))


def _matrix(parts: Parts, settings: Settings) -> GroupedMatrix:
    (count, outputs), bits = parts.shape("scales"), int(settings["bits"])
    if settings.get("dynamic"):  # Each layer may have its own settings, which its shapes tell.
        bits = next((one for one in _BITS if word_count(outputs, one) == parts.shape("qzeros")[1]), bits)
    inputs = parts.shape("g_idx", 1)[0] if parts.has("g_idx") else parts.shape("qweight")[0] * 32 // bits
    size = -(-inputs // count) if settings.get("dynamic") else group_size(settings.get("group_size", -1), inputs, parts)
    count = count if settings.get("dynamic") else -(-inputs // size)
    words = parts.take("qweight", (word_count(inputs, bits), outputs), "int32")
    scales = parts.take("scales", (count, outputs))
    zeros = parts.take("qzeros", (count, word_count(outputs, bits)), "int32")
    less_one = _layout(settings) == "gptq"
    return GroupedMatrix(
        label=parts.label,
        shape=(outputs, inputs),
        bits=bits,
        groups=parts.groups("g_idx", inputs, size, count),
        integers=lambda rows: unpack_fields(words()[:, rows].T, bits),
        scales=lambda rows: scales()[:, rows].T,
        zero_points=lambda rows: zero_points(zeros(), bits, less_one=less_one)[:, rows].T,
    )


def zero_points(words: np.ndarray, bits: int, *, less_one: bool) -> np.ndarray:
    """The first layout stores each less one. A zero point of 0 then borrows from its neighbour in the word."""
    if not less_one:
        return unpack_fields(words, bits)
    if bits == 3:
        return (unpack_fields(words, bits) + 1) & 7
    return unpack_fields(words.view(np.uint32) + np.uint32(0xFFFFFFFF // (2**bits - 1)), bits)


def _without_surplus_biases(weights: Weights) -> Weights:
    """auto-gptq gives every packed layer a bias, of zeros where the model has none."""
    tensors, has_place = dict(weights.tensors), functools.cache(lambda: _has_place(weights))
    for name, tensor in weights.tensors.items():
        bias = name.removesuffix("weight") + "bias"
        if tensor.packing is None or bias not in tensors or (place := has_place()(bias)):
            continue
        if not tensors[bias].array().any():
            del tensors[bias]
        elif place is not None:
            raise CheckpointError(f"{tensors[bias].label} is not all zeros, but this model has no such bias")
    return replace(weights, tensors=tensors)


def _has_place(weights: Weights) -> Callable[[str], bool | None]:
    """Whether the model has a bias of this name. `None` where only its own code could tell."""
    if architecture := weights.architecture:
        biased = tuple({f".{layer.path}.bias" for _, layer in architecture.layers() if layer.bias})
        return lambda name: architecture.names.is_unused(name) or f".{name}".endswith(biased)

    import torch
    import transformers

    try:
        config = transformers.AutoConfig.for_model(**weights.config)
        with torch.device("meta"):
            names = transformers.AutoModelForCausalLM.from_config(config).state_dict().keys()
    except (ValueError, TypeError):
        return lambda name: None
    return lambda name: name in names if name.removesuffix("bias") + "weight" in names else None
