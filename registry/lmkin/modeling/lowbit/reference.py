"""The formats in plain torch: what the kernels are tested against, and what runs without them."""

import functools
from dataclasses import replace

import torch
from torch import Tensor

from lmkin.weights import blocks as fields
from lmkin.weights.block_formats import BLOCK, BlockFormat, block_format

# Added to the number of steps that a block's range is cut into. The first is GGML's plain rounding.
_EXTRA_STEPS = (0, -1, -0.75, -0.5, -0.25, 0.25, 0.5, 0.75)
# The same for uneven levels, where the largest weight may go to either end.
_UNEVEN_EXTRA_STEPS = (0, -6, 6, -18, -240, -234, -246, -224)


def dequantize(blocks: Tensor, form: str | BlockFormat, columns: int | None = None) -> Tensor:
    return torch.from_numpy(fields.dequantize(blocks.numpy(), block_format(form)))[:, :columns]


def quantize(values: Tensor, form: BlockFormat) -> Tensor:
    """Float32 `[rows, a multiple of 32]` to blocks. Step for step as csrc/quantize.h, so that the bytes are equal."""
    columns = values.reshape(-1, BLOCK).T.contiguous()
    scale, minimum = (field.to(torch.float16).float() for field in _search(columns, form))
    integers = _levels(columns, minimum, _inverse_or_zero(scale), form).T + form.zero_point
    if form.levels:
        integers = torch.bucketize(integers.contiguous(), torch.tensor(form.levels, dtype=torch.float32))
    header = torch.stack([scale, minimum] if form.has_minimum else [scale], dim=1)
    blocks = torch.from_numpy(fields.join_fields(header.numpy(), integers.numpy(), form))
    return blocks.view(len(values), form.row_bytes(values.shape[1]))


def round_inputs(inputs: Tensor, form: BlockFormat) -> Tensor:
    """Float32 `[tokens, columns]` as the kernels round it for a matrix in this type. csrc/inputs.h says why."""
    if (order := fields.column_order(form)) is not None:
        places = torch.tensor(order.astype("int64"))
        return round_inputs(inputs[:, places], replace(form, order=b""))[:, places.argsort()]
    blocks = torch.nn.functional.pad(inputs, (0, -inputs.shape[1] % BLOCK)).unflatten(1, (-1, BLOCK))
    limits = [blocks.abs()]
    if form.ggml_name.startswith(("IQ4", "IQ2")):
        even, odd = blocks[..., 0::2], blocks[..., 1::2]
        fours = (even.abs() + odd.abs()).unflatten(2, (4, 2, 2)).sum(dim=3).flatten(2)
        limits += [(even + odd).abs() * 0.95, fours * 0.5]
    peak = torch.cat(limits, dim=2).amax(dim=2, keepdim=True)
    inverse = torch.where(peak > 1e-30, torch.tensor(127.0) / peak, 0)
    return ((blocks * inverse).round() * (peak / 127)).flatten(1)[:, : inputs.shape[1]]


def _search(values: Tensor, form: BlockFormat) -> tuple[Tensor, Tensor]:
    """For each column of `[32, blocks]`, the scale and minimum with the least weighted squared error among a few."""
    low, high, total = values.amin(dim=0), values.amax(dim=0), _sum(values * values)
    origin = low if form.has_minimum else torch.zeros_like(low)
    weights = 4 + values * values * _inverse_or_zero(total / BLOCK)
    sum_w, sum_wx = _sum(weights), _sum(weights * (values - origin))
    if form.has_minimum:
        span, steps = high - low, 2**form.bits - 1
    elif form.bits == 8:
        span, steps = torch.where(high > -low, high, -low), 127
    else:
        span, steps = -torch.where(-low > high, low, high), 127 if form.levels else form.zero_point

    best_scale, best_minimum, best_gain = span / steps, origin, torch.zeros_like(low)
    for extra in _UNEVEN_EXTRA_STEPS if form.levels else _EXTRA_STEPS:
        start = low + span * (extra / (2 * (steps + extra))) if form.has_minimum else origin
        integers = _levels(values, start, _inverse_or_zero(span) * (steps + extra), form)
        weighted = weights * integers
        sum_wq, sum_wqq, sum_wqx = _sum(weighted), _sum(weighted * integers), _sum(weighted * (values - origin))
        if form.has_minimum:
            sum_wqq, sum_wqx = sum_wqq - sum_wq * sum_wq / sum_w, sum_wqx - sum_wq * sum_wx / sum_w
        scale = sum_wqx * _inverse_or_zero(sum_wqq)
        better = scale * sum_wqx > best_gain
        best_gain, best_scale = torch.where(better, scale * sum_wqx, best_gain), torch.where(better, scale, best_scale)
        if form.has_minimum:
            best_minimum = torch.where(better, origin + (sum_wx - scale * sum_wq) / sum_w, best_minimum)
    return best_scale + total * 0, best_minimum


def _levels(values: Tensor, minimum: Tensor, inverse: Tensor, form: BlockFormat) -> Tensor:
    if form.levels:
        levels = torch.tensor(form.levels, dtype=torch.float32)
        return levels[torch.bucketize(values * inverse, (levels[1:] + levels[:-1]) / 2)]
    lowest = -127 if form.bits == 8 else -form.zero_point
    highest = 2 ** (form.bits - (not form.has_minimum)) - 1
    return ((values - minimum) * inverse).clamp_(lowest, highest).round_()


def _inverse_or_zero(values: Tensor) -> Tensor:
    return torch.where(values * values > 0, 1 / values, 0)


def _sum(rows: Tensor) -> Tensor:
    """In order, unlike `torch.sum`."""
    return functools.reduce(torch.add, rows)
