"""A way round a fault in bitsandbytes' AVX-512 kernel for 4-bit weights.

Blocks run on from one row of a weight to the next, but that kernel starts a block at each row. Where the width is no
multiple of the block size it takes the wrong scales, and the layer computes with weights that are far off.
"""

import math
from typing import Any

import torch
from torch.nn import functional


def repair_4bit_layers(model: Any) -> None:
    """Make the 4-bit layers of `model` that are on the CPU compute as they would on any other device."""
    for module in model.modules():
        state = getattr(getattr(module, "weight", None), "quant_state", None)
        if state is None or module.weight.device.type != "cpu" or getattr(module, "is_repaired", False):
            continue
        if not hasattr(module, "compute_dtype") or module.in_features % state.blocksize == 0:
            continue
        module.is_repaired, module.support_avx512bf16_for_cpu = True, False
        if torch.equal(_functional().dequantize_4bit(module.weight.data, state), _dequantize_flat(module.weight)):
            continue
        if module.in_features % 32:
            module.register_forward_hook(_recompute)
            continue
        # The same weights, in blocks that divide the rows.
        scales = state.absmax
        if state.nested:
            scales = _functional().dequantize_blockwise(scales, state.state2) + state.offset
        state.absmax = scales.repeat_interleave(state.blocksize // 32)[: math.prod(state.shape) // 32].contiguous()
        state.blocksize, state.nested, state.state2, state.offset = 32, False, None, None


def _functional() -> Any:
    # A model with such layers has imported it already.
    from bitsandbytes import functional

    return functional


def _dequantize_flat(weight: Any) -> torch.Tensor:
    state = weight.quant_state
    flat = _functional().QuantState.from_dict({**state.as_dict(), "shape": (math.prod(state.shape),)}, weight.device)
    values: torch.Tensor = _functional().dequantize_4bit(weight.data, flat)
    return values.view(state.shape)


def _recompute(module: Any, inputs: tuple[torch.Tensor, ...], output: torch.Tensor) -> torch.Tensor:
    if output.device.type != "cpu":
        return output
    dtype = module.compute_dtype or output.dtype
    bias = None if module.bias is None else module.bias.to(dtype)
    return functional.linear(inputs[0].to(dtype), _dequantize_flat(module.weight).to(dtype), bias).to(output.dtype)
