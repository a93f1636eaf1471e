"""bitsandbytes: configuring it, and keeping its CPU layers trainable."""

import logging
from typing import Any

from lmkin.checkpoints.adapter_record import BaseQuantization
from lmkin.modeling.bnb_repair import repair_4bit_layers
from lmkin.safe_imports import import_bitsandbytes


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
