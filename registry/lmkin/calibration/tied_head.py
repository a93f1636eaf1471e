"""A head that is also the embedding, and the bits that it can spare for the layers.

In a small model this one matrix is a third of the file. Rounded with error feedback it does well with 5 bits instead
of 8, and the same bytes do far more good in the layers that 4 bits hurt most.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product

import torch
from torch import Tensor, nn

from lmkin.architecture import Architecture
from lmkin.calibration.fitting import Inputs, fit_matrix, float_runs
from lmkin.modeling.lowbit.matrix import PackedMatrix
from lmkin.modeling.lowbit.weight import content_of
from lmkin.weights.block_formats import FORMATS, BlockFormat
from lmkin.weights.tensor import LazyTensor

NARROW_HEAD = FORMATS["sym_int5"]
# Layers that share an input share a type. These gain most for each byte, in this order, as measured on SmolLM2.
_GROUPS = ({"q", "k", "v"}, {"down"}, {"out"})
_WIDER_TYPES = ("sym_int5", "asym_int5", "sym_int8")
# Bytes worth this share of the layers' size take about this share off the layers' uncalibrated divergence.
_GROWTH, _GAIN = 0.1, 0.12
_LEAST_GROWTH = 0.02
# The error of the embedding comes on top of the head's.
_COST_FACTOR = 1.5
_TOKENS_COMPARED = 128


@dataclass(frozen=True)
class Trade:
    forms: dict[str, BlockFormat]
    """The layers that get more bits, by path."""
    growth: float
    """The bytes that they gain, as a share of all the layers' size."""


def plan_trade(
    model: nn.Module, architecture: Architecture | None, head: PackedMatrix, layers: set[PackedMatrix]
) -> Trade | None:
    """What a narrow head would buy, at no more than the same total size. None if that is next to nothing."""
    if architecture is None or not layers:
        return None
    groups = [group for roles in _GROUPS for group in _groups(model, architecture, roles, layers)]

    def size(matrix: PackedMatrix, form: BlockFormat) -> int:
        return matrix.rows * form.row_bytes(matrix.columns)

    forms: dict[str, BlockFormat] = {}
    left = freed = size(head, head.form) - size(head, NARROW_HEAD)
    for name, group in product(_WIDER_TYPES, groups):
        price = sum(size(one, FORMATS[name]) - size(one, forms.get(path, one.form)) for path, one in group.items())
        if price <= left:
            forms, left = forms | dict.fromkeys(group, FORMATS[name]), left - price
    growth = (freed - left) / sum(size(matrix, matrix.form) for matrix in layers)
    return Trade(forms, growth) if growth >= _LEAST_GROWTH else None


def _groups(
    model: nn.Module, architecture: Architecture, roles: set[str], layers: set[PackedMatrix]
) -> Iterator[dict[str, PackedMatrix]]:
    """Each block's 4-bit layers with these roles. The blocks at both ends are the most sensitive, and come first."""
    count, weights = architecture.num_layers, dict(model.named_parameters())
    for index in sorted(range(count), key=lambda index: min(index + 0.5, count - 1 - index)):
        prefix = architecture.block_prefix(index)
        paths = [prefix + layer.path for layer in architecture.block_layers(index) if layer.roles.keys() <= roles]
        group = {path: content_of(weights[f"{path}.weight"]) for path in paths if f"{path}.weight" in weights}
        if all(matrix in layers and matrix.form.bits == 4 for matrix in group.values()):
            yield group


def narrow_head(rows: LazyTensor, inputs: Inputs, trade: Trade) -> PackedMatrix | None:
    """The head in 5 bits, if `trade` is worth its error. `inputs` are those that plainly rounded layers give."""
    if inputs.exact is None:
        return None
    narrow = PackedMatrix(NARROW_HEAD, rows.shape[0], rows.shape[1])
    calibrate_head(narrow, rows, inputs)
    step = max(1, len(inputs.exact) // _TOKENS_COMPARED) | 1  # Odd, so as to meet every position.
    exact, actual = inputs.exact[::step].float(), inputs.actual[::step].float()
    both = torch.cat([exact, actual])
    wanted, with_plain_layers = torch.cat([both @ weights.T for _, weights in float_runs(rows)], dim=1).chunk(2)
    with_narrow_head = torch.cat([exact @ narrow.float_rows(run).T for run in narrow.runs()], dim=1)
    gain = _GAIN * min(trade.growth / _GROWTH, 1) * _divergence(wanted, with_plain_layers)
    return narrow if _COST_FACTOR * _divergence(wanted, with_narrow_head) < gain else None


def calibrate_head(head: PackedMatrix, rows: LazyTensor, inputs: Inputs) -> None:
    """The rows must stay the embedding, so they make up for nothing but their own rounding."""
    fit_matrix(head, rows, Inputs(inputs.actual if inputs.exact is None else inputs.exact, None))


def _divergence(wanted: Tensor, found: Tensor) -> float:
    pair = found.log_softmax(1), wanted.log_softmax(1)
    return float(nn.functional.kl_div(*pair, log_target=True, reduction="batchmean"))
