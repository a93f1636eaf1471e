"""Three faults of bitsandbytes 0.50 on CPUs with AVX-512."""

import logging
import math
import os
import sys
from importlib import import_module
from pathlib import Path
from typing import Any

import torch
from torch.nn import functional

_HUB_KERNEL = "kernels-community/quantization-bitsandbytes"


def import_bitsandbytes() -> Any:
    """Call this before peft wraps a layer or transformers quantises one, since both import the package.

    On a CPU with AVX512-BF16, that import downloads a compiled kernel from the Hub and runs it, or stalls without a
    network. Pointed at a folder that has no kernel, it takes its own instead.
    """
    if "bitsandbytes" in sys.modules or "LOCAL_KERNELS" in os.environ:
        return import_module("bitsandbytes")

    def is_about_something_else(record: logging.LogRecord) -> bool:
        return "gemm_4bit_forward" not in record.getMessage()

    logger = logging.getLogger("bitsandbytes.backends.cpu.ops")
    logger.addFilter(is_about_something_else)
    os.environ["LOCAL_KERNELS"] = f"{_HUB_KERNEL}={Path(os.devnull, 'none')}"
    try:
        return import_module("bitsandbytes")
    finally:
        del os.environ["LOCAL_KERNELS"]
        logger.removeFilter(is_about_something_else)


def prepare_layers(model: Any, *, training: bool) -> None:
    """Make quantised layers right on a CPU, and keep them off the AVX512-BF16 kernel where it would do harm.

    The first pass in eval mode repacks a layer for that kernel, for good. The kernel has no backward pass, so training
    after an evaluation would lose its gradients. It also fails on shapes that its tiles do not divide.
    """
    logging.getLogger("bitsandbytes.autograd._functions").addFilter(_is_not_the_cast_notice)
    repair_4bit_layers(model)
    for module in model.modules():
        if isinstance(module, import_bitsandbytes().nn.Linear4bit):
            fits = module.out_features % 32 == 0 and module.in_features % module.weight.blocksize == 0
            module.support_avx512bf16_for_cpu &= fits and not training


def _is_not_the_cast_notice(record: logging.LogRecord) -> bool:
    """An int8 layer logs it on every call."""
    return "inputs will be cast" not in record.getMessage()


def repair_4bit_layers(model: Any) -> None:
    """Make the 4-bit layers of `model` that are on the CPU compute as they would on any other device.

    Blocks run on from one row of a weight to the next, but the AVX-512 kernel starts a block at each row. Where the
    width is no multiple of the block size it takes the wrong scales.
    """
    for module in model.modules():
        state = getattr(getattr(module, "weight", None), "quant_state", None)
        if state is None or module.weight.device.type != "cpu" or getattr(module, "is_repaired", False):
            continue
        if not hasattr(module, "compute_dtype") or module.in_features % state.blocksize == 0:
            continue
        module.is_repaired, module.support_avx512bf16_for_cpu = True, False
        if torch.equal(
            import_bitsandbytes().functional.dequantize_4bit(module.weight.data, state), _dequantize_flat(module.weight)
        ):
            continue
        if module.in_features % 32:
            module.register_forward_hook(_recompute)
            continue
        # The same weights, in blocks that divide the rows.
        scales = state.absmax
        if state.nested:
            scales = import_bitsandbytes().functional.dequantize_blockwise(scales, state.state2) + state.offset
        state.absmax = scales.repeat_interleave(state.blocksize // 32)[: math.prod(state.shape) // 32].contiguous()
        state.blocksize, state.nested, state.state2, state.offset = 32, False, None, None


def _dequantize_flat(weight: Any) -> torch.Tensor:
    state = weight.quant_state
    flat = import_bitsandbytes().functional.QuantState.from_dict(
        {**state.as_dict(), "shape": (math.prod(state.shape),)}, weight.device
    )
    values: torch.Tensor = import_bitsandbytes().functional.dequantize_4bit(weight.data, flat)
    return values.view(state.shape)


def _recompute(module: Any, inputs: tuple[torch.Tensor, ...], output: torch.Tensor) -> torch.Tensor:
    if output.device.type != "cpu":
        return output
    dtype = module.compute_dtype or output.dtype
    bias = None if module.bias is None else module.bias.to(dtype)
    return functional.linear(inputs[0].to(dtype), _dequantize_flat(module.weight).to(dtype), bias).to(output.dtype)
