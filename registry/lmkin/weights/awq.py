"""AWQ in its usual layout, `gemm`. Its scaling of the channels is already folded into the other tensors."""

import numpy as np

from lmkin.weights.encoding import Weights
from lmkin.weights.grouped import GroupedMatrix, Parts, Settings, decode_layers, group_size

METHOD = "awq"
OTHER_READERS = ("gptqmodel", "awq")
# Where in a word each of its eight outputs is.
_SHIFTS = 4 * np.array([0, 4, 1, 5, 2, 6, 3, 7], np.uint32)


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
    return decode_layers(weights, "AWQ", "qweight", lambda parts: _matrix(parts, settings), "scales")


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
