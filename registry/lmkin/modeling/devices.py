"""The dtype that a model runs in."""

import math

import psutil
import torch

from lmkin.checkpoints.reader import Checkpoint
from lmkin.checkpoints.tensor_info import FLOAT_DTYPES, parse_dtype
from lmkin.resolve import ResolvedModel

_LARGE_MODEL_PARAMETERS = 1e9


def as_torch_dtype(dtype: torch.dtype | str | None) -> torch.dtype | None:
    name = parse_dtype(dtype, FLOAT_DTYPES)
    return None if name is None else getattr(torch, name)


def fast_dtype(resolved: ResolvedModel) -> torch.dtype | None:
    """`None`, the model's own, on an accelerator. A CPU is slow in float16, and in bfloat16 unless built for it."""
    if torch.accelerator.current_accelerator(check_available=True) is not None:
        return None
    checkpoint = Checkpoint(resolved.folder)
    parameters = sum(math.prod(info.shape) for info in checkpoint.tensors.values())
    native = has_fast_bfloat16()
    too_large = 4 * parameters > 0.7 * psutil.virtual_memory().total
    return torch.bfloat16 if too_large or (native and parameters >= _LARGE_MODEL_PARAMETERS) else torch.float32


def has_fast_bfloat16() -> bool:
    capabilities = torch.cpu.get_capabilities()
    return any(capabilities.get(feature) for feature in ("avx512_bf16", "amx_bf16", "bf16"))
