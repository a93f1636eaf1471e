"""AWQ in its usual layout, `gemm`. Its scaling of the channels is folded into the other tensors, here if not before."""

import re
from dataclasses import replace

import numpy as np

from lmkin.errors import CheckpointError
from lmkin.weights.encoding import Weights
from lmkin.weights.grouped import GroupedMatrix, Parts, Settings, decode_layers, group_size
from lmkin.weights.packing import Packing
from lmkin.weights.tensor import LazyTensor, Rows, packed

METHOD = "awq"
OTHER_READERS = ("gptqmodel", "awq")
# Where in a word each of its eight outputs is.
_SHIFTS = 4 * np.array([0, 4, 1, 5, 2, 6, 3, 7], np.uint32)
_ACTIVATION_SCALES = re.compile(r"(.+)\.(?:act|act_fn|gelu_impl|activation_fn)\.scales")
_AFTER_ACTIVATION = ("c_proj", "dense_4h_to_h", "down_proj", "fc_out", "fc2")


def refusal(settings: Settings) -> str | None:
    layout = settings.get("version") or settings.get("format") or settings.get("checkpoint_format") or "gemm"
    if str(layout).lower() != "gemm":
        return f"AWQ in the layout {layout!r:.40}"
    if str(settings.get("backend")).lower() in ("llm-awq", "llm_awq"):
        return "AWQ in llm-awq's layout"
    if settings.get("zero_point") is False:
        return "AWQ without zero points"
    bits = settings.get("bits", settings.get("w_bit", 4))
    return None if bits == 4 else f"AWQ in {bits!r:.40} bits"


def decode(weights: Weights, settings: Settings) -> Weights:
    weights = decode_layers(weights, "AWQ", "qweight", lambda parts: _matrix(parts, settings), "scales")
    tensors = dict(weights.tensors)
    for found in filter(None, map(_ACTIVATION_SCALES.fullmatch, weights.tensors)):
        scales = tensors.pop(found[0])
        name = next((name for one in _AFTER_ACTIVATION if (name := f"{found[1]}.{one}.weight") in tensors), None)
        if name is None or tensors[name].packing is None or scales.shape != tensors[name].shape[1:]:
            raise CheckpointError(f"{scales.label} does not fit the inputs of a packed layer that follows it")
        tensors[name] = _with_divided_inputs(tensors[name], scales)
    return replace(weights, tensors=tensors)


def _with_divided_inputs(matrix: LazyTensor, scales: LazyTensor) -> LazyTensor:
    """An MLP without a gate has no layer to take the scales, so AWQ divides its activation's output by them."""
    divisors = scales.array()
    if not (np.isfinite(divisors) & (divisors != 0)).all():
        raise CheckpointError(f"{scales.label} is damaged: a scale is zero, NaN or infinite")
    if (divisors == 1).all():
        return matrix

    def values(rows: Rows) -> np.ndarray:
        return matrix.array(rows) / divisors

    assert matrix.packing
    packing = Packing(f"{matrix.packing.name} with scaled activations", matrix.packing.bits)
    return packed(matrix.label, (matrix.shape[0], len(divisors)), matrix.dtype, packing, values)


def _matrix(parts: Parts, settings: Settings) -> GroupedMatrix:
    inputs, columns = parts.shape("qweight")
    size = group_size(settings.get("group_size", settings.get("q_group_size", 128)), inputs, parts)
    count = -(-inputs // size)
    words, zeros = parts.take("qweight", (inputs, columns), "int32"), parts.take("qzeros", (count, columns), "int32")
    scales = parts.take("scales", (count, 8 * columns))
    return GroupedMatrix(
        label=parts.label,
        shape=(8 * columns, inputs),
        bits=4,
        groups=parts.groups(None, inputs, size, count),
        integers=lambda rows: unpack_outputs(words(), rows),
        scales=lambda rows: scales()[:, rows].T,
        zero_points=lambda rows: unpack_outputs(zeros(), rows),
    )


def unpack_outputs(words: np.ndarray, outputs: slice) -> np.ndarray:
    """From int32 `[n, all outputs / 8]`, uint8 `[outputs, n]`."""
    first = outputs.start // 8
    columns = np.ascontiguousarray(words[:, first : -(-outputs.stop // 8)].T).view(np.uint32)
    fields = (columns[:, None] >> _SHIFTS[:, None]).astype(np.uint8) & 15
    return fields.reshape(-1, len(words))[outputs.start - 8 * first : outputs.stop - 8 * first]
