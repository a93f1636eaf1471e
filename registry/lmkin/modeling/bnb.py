"""Having bitsandbytes quantise a base as an adapter's record describes, and recording what it did."""

from typing import Any

from lmkin.adapters.record import BaseQuantization
from lmkin.checkpoints.tensor_info import dtype_name
from lmkin.compat.bitsandbytes import import_bitsandbytes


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


def quantization_of(model: Any, *, as_stored: bool) -> BaseQuantization:
    """What loading did to a base. Nothing, if it is quantised `as_stored`."""
    dtype, settings = dtype_name(model.dtype), getattr(model.config, "quantization_config", None)
    if as_stored or not (getattr(settings, "load_in_4bit", False) or getattr(settings, "load_in_8bit", False)):
        return BaseQuantization(dtype=dtype)
    assert settings is not None
    if settings.load_in_8bit:
        return BaseQuantization(method="int8", dtype=dtype, float_modules=_float_modules(model))
    return BaseQuantization(
        method=settings.bnb_4bit_quant_type,
        double_quant=settings.bnb_4bit_use_double_quant,
        dtype=dtype,
        float_modules=_float_modules(model),
    )


def _float_modules(model: Any) -> tuple[str, ...]:
    """The linear layers that bitsandbytes left alone."""
    from torch import nn
    from transformers.pytorch_utils import Conv1D

    bnb = import_bitsandbytes()
    return tuple(
        name
        for name, module in model.named_modules()
        if isinstance(module, nn.Linear | Conv1D) and not isinstance(module, bnb.nn.Linear4bit | bnb.nn.Linear8bitLt)
    )
