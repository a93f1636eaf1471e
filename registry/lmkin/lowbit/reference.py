"""The formats in plain torch: what the kernels are tested against, and what runs without them."""

import functools

import torch
from torch import Tensor

from lmkin.lowbit.block_format import BLOCK, BlockFormat

# Added to the number of steps that a block's range is cut into. The first is GGML's plain rounding.
_EXTRA_STEPS = (0, -1, -0.75, -0.5, -0.25, 0.25, 0.5, 0.75)


def split_fields(blocks: Tensor, form: BlockFormat) -> tuple[Tensor, Tensor]:
    """From bytes `[n, block]` of any block size, `[n, 1 or 2]` float16 (scale, minimum) and the stored integers."""
    header = blocks[:, : form.header_bytes].flatten().clone().view(torch.float16).view(-1, form.header_bytes // 2)
    body = blocks[:, form.header_bytes :]
    if form.bits == 8:
        return header, body.view(torch.int8)
    fifth_bytes = body.shape[1] // 5 if form.bits == 5 else 0
    nibbles = body[:, fifth_bytes:]
    integers = torch.cat([nibbles & 15, nibbles >> 4], dim=1)
    if fifth_bytes:
        integers |= (body[:, :fifth_bytes, None] >> torch.arange(8, dtype=torch.uint8) & 1).flatten(1) << 4
    return header, integers


def join_fields(header: Tensor, integers: Tensor, form: BlockFormat) -> Tensor:
    """The inverse of `split_fields`, for blocks of 32."""
    parts = [header.to(torch.float16).flatten().view(torch.uint8).view(-1, form.header_bytes)]
    integers = integers.to(torch.int8).view(torch.uint8)
    if form.bits == 5:
        fifth = (integers >> 4).reshape(-1, 4, 8) << torch.arange(8, dtype=torch.uint8)
        parts.append(fifth.sum(dim=2, dtype=torch.uint8))
    parts.append(integers if form.bits == 8 else integers[:, :16] & 15 | integers[:, 16:] << 4)
    return torch.cat(parts, dim=1)


def dequantize(blocks: Tensor, form: BlockFormat) -> Tensor:
    header, integers = split_fields(blocks.reshape(-1, form.block_bytes), form)
    values = integers.to(torch.float32).sub_(form.zero_point).mul_(header[:, :1].float())
    if form.has_minimum:
        values += header[:, 1:].float()
    return values.view(len(blocks), blocks.shape[1] // form.block_bytes * BLOCK)


def quantize(values: Tensor, form: BlockFormat) -> Tensor:
    """Float32 `[rows, a multiple of 32]` to blocks. Step for step as csrc/quantize.h, so that the bytes are equal."""
    columns = values.reshape(-1, BLOCK).T.contiguous()
    scale, minimum = (field.to(torch.float16).float() for field in _search(columns, form))
    integers = _levels(columns, minimum, _inverse_or_zero(scale), form).T + form.zero_point
    header = torch.stack([scale, minimum] if form.has_minimum else [scale], dim=1)
    return join_fields(header, integers, form).view(len(values), form.row_bytes(values.shape[1]))


def round_inputs(inputs: Tensor) -> Tensor:
    """Float32 `[tokens, columns]` as the kernels see it: each block of 32 in steps of its largest magnitude / 127."""
    blocks = torch.nn.functional.pad(inputs, (0, -inputs.shape[1] % BLOCK)).unflatten(1, (-1, BLOCK))
    peak = blocks.abs().amax(dim=2, keepdim=True)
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
        span, steps = -torch.where(-low > high, low, high), form.zero_point

    best_scale, best_minimum, best_gain = span / steps, origin, torch.zeros_like(low)
    for extra in _EXTRA_STEPS:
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
    lowest = -127 if form.bits == 8 else -form.zero_point
    highest = 2 ** (form.bits - (not form.has_minimum)) - 1
    return ((values - minimum) * inverse).clamp_(lowest, highest).round_()


def _inverse_or_zero(values: Tensor) -> Tensor:
    return torch.where(values * values > 0, 1 / values, 0)


def _sum(rows: Tensor) -> Tensor:
    """In order, unlike `torch.sum`."""
    return functools.reduce(torch.add, rows)
