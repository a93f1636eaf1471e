"""Weights as Paddle's quantisers leave them. All matrices here are `[in, out]`."""

import re
from dataclasses import dataclass

import torch

NF4_LEVELS = (
    *(-1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453, -0.28444138169288635),
    *(-0.18477343022823334, -0.09105003625154495, 0.0, 0.07958029955625534, 0.16093020141124725),
    *(0.24611230194568634, 0.33791524171829224, 0.44070982933044434, 0.5626170039176941, 0.7229568362236023, 1.0),
)
FP4_MAGNITUDES = (0.0, 1 / 192, 1 / 6, 1 / 4, 1 / 3, 1 / 2, 2 / 3, 1.0)
_BLOCKS_AT_ONCE = 2**14


@dataclass(frozen=True)
class PaddleQuantization:
    method: str = "none"
    block: int = 64
    double_quant: bool = True
    scale_block: int = 256
    ignored: tuple[re.Pattern[str], ...] = ()


def round_trip(weight: torch.Tensor, quantization: PaddleQuantization) -> torch.Tensor:
    """`weight` quantised and dequantised, in its own dtype."""
    if quantization.method == "int8":
        exact = weight.abs().amax(0).float() / 127
        for rows in weight.split(1024):
            ratio = (rows / exact).nan_to_num_()
            rows.copy_(ratio.abs().add_(0.5).floor_().clamp_(max=127).copysign_(ratio) * exact.to(weight.dtype))
        return weight

    blocks = _in_blocks(weight, quantization.block)
    peaks = scales = torch.cat([part.abs().amax(1).float() for part in blocks.split(_BLOCKS_AT_ONCE)])
    if quantization.double_quant:
        mean = peaks.mean()
        remainders = _in_blocks(peaks - mean, quantization.scale_block)
        largest = remainders.abs().amax(1, keepdim=True)
        scales = (_nearest(_normalized(remainders, largest), _scale_levels()) * largest).flatten()[: len(peaks)] + mean
    for part, peak, scale in zip(*(t.split(_BLOCKS_AT_ONCE) for t in (blocks, peaks, scales)), strict=True):
        ratio = _normalized(part, peak[:, None])
        if quantization.method == "nf4":
            levels = _nearest(ratio, torch.tensor(NF4_LEVELS))
        else:
            levels = _nearest(ratio.abs(), torch.tensor(FP4_MAGNITUDES)).copysign_(ratio)
        part.copy_(levels * scale[:, None])
    return blocks.flatten()[: weight.numel()].view(weight.shape)


def _in_blocks(values: torch.Tensor, size: int) -> torch.Tensor:
    flat, lacking = values.flatten(), -values.numel() % size
    return (torch.nn.functional.pad(flat, (0, lacking)) if lacking else flat).view(-1, size)


def _normalized(blocks: torch.Tensor, peaks: torch.Tensor) -> torch.Tensor:
    return blocks.float() * torch.where(peaks == 0, 0.0, 1 / peaks)


def _nearest(values: torch.Tensor, levels: torch.Tensor) -> torch.Tensor:
    """A tie goes to the lower level."""
    levels = levels.to(values.device)
    return levels[torch.bucketize(values, (levels[1:] + levels[:-1]) / 2, out_int32=True)]


def _scale_levels() -> torch.Tensor:
    sizes = [10.0 ** (i - 6) * (0.1 + 0.9 * (k + 0.5) / 2**i) for i in range(7) for k in range(2**i)]
    return torch.tensor(sorted([0.0, 1.0, *sizes, *(-size for size in sizes)]))
