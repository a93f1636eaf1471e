"""Weights as Paddle's quantisers leave them. All matrices here are `[in, out]`."""

import re
from dataclasses import dataclass, replace

import torch

from lmkin.errors import CheckpointError, UsageError
from lmkin.merging.config_edits import Config
from lmkin.merging.sources import Source, derived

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


def unpack(tensors: dict[str, Source], config: Config) -> tuple[dict[str, Source], str | None]:
    """`tensors` with each `quant_weight` and its `quant_scale` as one float weight, and the method if there is any."""
    unpacked, method = dict(tensors), None
    section = config.get("quantization_config")
    algorithm = section.get("weight_quantize_algo") if isinstance(section, dict) else None
    for name, packed in tensors.items():
        if not name.endswith(".quant_weight"):
            continue
        if algorithm not in (None, "weight_only_int8"):
            raise UsageError(f"{packed.label} is quantised with {algorithm}; only weight_only_int8 can be unpacked")
        module, method = name.removesuffix(".quant_weight"), "int8"
        scale = unpacked.pop(f"{module}.quant_scale", None)
        if scale is None or packed.dtype != "int8" or len(packed.shape) != 2 or scale.shape != packed.shape[:1]:
            raise CheckpointError(f"{packed.label} is not an int8 matrix with one quant_scale for each output")
        unpacked[f"{module}.weight"] = _weight_only_int8(unpacked.pop(name), scale)
    return unpacked, method


def _weight_only_int8(packed: Source, scale: Source) -> Source:
    outputs, inputs = packed.shape

    def compute(device: torch.device) -> torch.Tensor:
        # Flipping the top bit subtracts 128 from a byte read as unsigned.
        flat = (packed.load(device).view(torch.uint8) ^ 128).view(torch.int8).flatten()
        layouts = []
        if inputs % 64 == 0 and outputs % 2 == 0:
            tiles = flat.view(outputs // 2, inputs // 64, 2, 4, 8, 2)
            layouts.append(tiles.permute(1, 3, 5, 4, 0, 2))
        if len(flat) % 4 == 0:
            layouts.append(flat.view(-1, 2, 2).mT)
        # The file does not say for which GPU its bytes were shuffled. In the right order, every column reaches the
        # end of the range, since its scale came from its largest value.
        for layout in layouts:
            values = layout.reshape(inputs, outputs)
            peaks = torch.maximum(values.amax(0).int(), -values.amin(0).int())
            if ((peaks >= 126) | (peaks == 0)).all():
                return values * scale.floats(device)
        raise CheckpointError(f"{packed.label} is not in any byte order that Paddle's weight_only_int8 is known to use")

    return replace(derived(packed, compute, (inputs, outputs)), dtype=scale.dtype)
