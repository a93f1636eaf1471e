"""bitsandbytes: importing it safely, configuring it, and keeping its CPU layers trainable."""

import logging
import os
import sys
from importlib import import_module
from pathlib import Path
from typing import Any

from lmkin.checkpoints.adapter_record import BaseQuantization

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


def bnb_config(quantization: BaseQuantization, *, shardable: bool = False) -> Any:
    """The `BitsAndBytesConfig` that quantises a base as described."""
    from transformers import BitsAndBytesConfig

    spared = None if quantization.float_modules is None else list(quantization.float_modules)
    if quantization.method == "int8":
        return BitsAndBytesConfig(load_in_8bit=True, llm_int8_skip_modules=spared)
    return BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type=quantization.method,
        bnb_4bit_use_double_quant=quantization.double_quant,
        bnb_4bit_compute_dtype=quantization.dtype,
        # FSDP2 shards only floats, so the packed bytes are kept in a float tensor.
        bnb_4bit_quant_storage=quantization.dtype if shardable else None,
        llm_int8_skip_modules=spared,
    )


def float_modules(model: Any) -> tuple[str, ...]:
    """The linear layers that bitsandbytes left alone."""
    from torch import nn
    from transformers.pytorch_utils import Conv1D

    bnb = import_bitsandbytes()
    return tuple(
        name
        for name, module in model.named_modules()
        if isinstance(module, nn.Linear | Conv1D) and not isinstance(module, bnb.nn.Linear4bit | bnb.nn.Linear8bitLt)
    )


def prepare_layers(model: Any, *, training: bool) -> None:
    """Keep 4-bit layers off the AVX512-BF16 inference kernel, where it would do harm.

    The first pass in eval mode repacks a layer for that kernel, for good. The kernel has no backward pass, so training
    after an evaluation would lose its gradients. It also fails on shapes that its tiles do not divide.
    """
    logging.getLogger("bitsandbytes.autograd._functions").addFilter(_is_not_the_cast_notice)
    for module in model.modules():
        if isinstance(module, import_bitsandbytes().nn.Linear4bit):
            fits = module.out_features % 32 == 0 and module.in_features % module.weight.blocksize == 0
            module.support_avx512bf16_for_cpu &= fits and not training


def _is_not_the_cast_notice(record: logging.LogRecord) -> bool:
    """An int8 layer logs it on every call."""
    return "inputs will be cast" not in record.getMessage()
