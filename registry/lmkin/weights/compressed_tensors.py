"""The format `pack-quantized` of compressed-tensors, in which only the weights are quantised."""

from typing import Any

import numpy as np

from lmkin.errors import CheckpointError
from lmkin.weights.encoding import Weights
from lmkin.weights.grouped import GroupedMatrix, Parts, Settings, decode_layers, group_size, unpack_fields, word_count

METHOD = "compressed-tensors"
OTHER_READERS = ("compressed_tensors",)


def refusal(settings: Settings) -> str | None:
    groups = settings.get("config_groups")
    if not isinstance(groups, dict) or not groups or not all(isinstance(one, dict) for one in groups.values()):
        return f"{METHOD} without config_groups"
    for group in groups.values():
        if key := next((key for key in ("input_activations", "output_activations") if group.get(key)), None):
            return f"{METHOD} with activation quantisation ({key})"
        if (layout := group.get("format") or settings.get("format")) != "pack-quantized":
            return f"{METHOD} in the format {layout!r:.40}"
        scheme = group["weights"] if isinstance(group.get("weights"), dict) else {}
        if scheme.get("type", "int") != "int" or scheme.get("num_bits") not in range(2, 9):
            return f"{METHOD} with weights of type {scheme.get('type')!r:.40} in {scheme.get('num_bits')!r:.40} bits"
        if scheme.get("strategy") not in (None, "group", "channel"):
            return f"{METHOD} with the strategy {scheme['strategy']!r:.40}"
    sparsity = settings.get("sparsity_config")
    if sparsity and not (isinstance(sparsity, dict) and sparsity.get("format") == "dense"):
        return f"{METHOD} with a sparsity_config"
    if extra := next((key for key in ("kv_cache_scheme", "transform_config") if settings.get(key)), None):
        return f"{METHOD} with a {extra}"
    if (status := settings.get("quantization_status")) not in (None, "compressed", "frozen"):
        return f"{METHOD} in the state {status!r:.40}"
    return None


def decode(weights: Weights, settings: Settings) -> Weights:
    schemes = [group["weights"] for group in settings["config_groups"].values()]
    return decode_layers(weights, METHOD, "weight_packed", lambda parts: _matrix(parts, schemes), "weight_scale")


def _matrix(parts: Parts, schemes: list[dict[str, Any]]) -> GroupedMatrix:
    outputs, inputs = parts.take("weight_shape", (2,), "int64", "int32")().tolist()
    if min(outputs, inputs) < 1:
        raise CheckpointError(f"{parts.label} cannot have the shape {[outputs, inputs]}")

    def layout(scheme: dict[str, Any]) -> tuple[int, int, int, bool]:
        size = group_size(scheme.get("group_size") or -1, inputs, parts)
        return int(scheme["num_bits"]), size, -(-inputs // size), bool(scheme.get("symmetric", True))

    def misfits(bits: int, size: int, count: int, symmetric: bool) -> int:
        wrong_words = word_count(inputs, bits) != parts.shape("weight_packed")[1]
        return (
            2 * wrong_words
            + 2 * (count != parts.shape("weight_scale")[1])
            + (symmetric == parts.has("weight_zero_point"))
        )

    # The tensors' shapes tell which of the config's groups a layer belongs to.
    bits, size, count, symmetric = min(map(layout, schemes), key=lambda one: misfits(*one))
    words = parts.take("weight_packed", (outputs, word_count(inputs, bits)), "int32")
    scales, middle = parts.take("weight_scale", (outputs, count)), np.uint8(2 ** (bits - 1))
    zeros = None
    if parts.has("weight_zero_point") and parts.dtype("weight_zero_point") == "int8":  # Releases before 0.10.
        zeros = parts.take("weight_zero_point", (outputs, count), "int8")
    elif parts.has("weight_zero_point") or not symmetric:
        zeros = parts.take("weight_zero_point", (word_count(outputs, bits), count), "int32")

    def zero_points(rows: slice) -> np.ndarray:
        if zeros is None:
            return np.full((rows.stop - rows.start, count), middle)
        stored = zeros()
        return (
            stored[rows].view(np.uint8) + middle if stored.dtype == np.int8 else unpack_fields(stored.T, bits).T[rows]
        )

    return GroupedMatrix(
        label=parts.label,
        shape=(outputs, inputs),
        bits=bits,
        groups=parts.groups("weight_g_idx", inputs, size, count),
        integers=lambda rows: unpack_fields(words()[rows], bits),
        scales=lambda rows: scales()[rows],
        zero_points=zero_points,
    )
