"""The dtype that a model runs in, and what happens when it does not fit in memory."""

import logging
import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import psutil
import torch

from lmkin.checkpoints.config_edits import least_dtype
from lmkin.checkpoints.reader import Checkpoint
from lmkin.checkpoints.tensor_info import FLOAT_DTYPES, parse_dtype
from lmkin.compat.memory import is_out_of_memory
from lmkin.errors import UsageError
from lmkin.host.resolve import ResolvedModel

logger = logging.getLogger(__name__)

_LARGE_MODEL_PARAMETERS = 1e9
_CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")
_WAYS_OUT = (
    "Run it in fewer bits (--low-bit sym_int4 on the CPU, or a quantization_config on a GPU), in 16 bits if it is in "
    "32 (--dtype bfloat16), or with more memory free."
)


def as_torch_dtype(dtype: torch.dtype | str | None) -> torch.dtype | None:
    name = parse_dtype(dtype, FLOAT_DTYPES)
    return None if name is None else getattr(torch, name)


def stays_on_cpu(device_map: Any) -> bool:
    devices = {str(one) for one in (device_map.values() if isinstance(device_map, Mapping) else [device_map or "cpu"])}
    has_accelerator = torch.accelerator.current_accelerator(check_available=True) is not None
    return devices <= ({"cpu"} if has_accelerator else {"cpu", "auto", "balanced", "balanced_low_0", "sequential"})


def fast_dtype(resolved: ResolvedModel) -> torch.dtype | None:
    """`None`, the model's own, on an accelerator. A CPU is slow in float16, and in bfloat16 unless built for it.

    It is never so narrow that it would round away what was merged into the model.
    """
    if torch.accelerator.current_accelerator(check_available=True) is not None:
        return supported_dtype("bfloat16", resolved) if resolved.dtype == "bfloat16" else None
    checkpoint = Checkpoint(resolved.folder)
    parameters = sum(math.prod(info.shape) for info in checkpoint.tensors.values())
    is_quicker = has_fast_bfloat16() and parameters >= _LARGE_MODEL_PARAMETERS
    too_large = 4 * parameters > 0.8 * _free_memory()
    if least := least_dtype(resolved.config):
        return getattr(torch, least) if too_large else torch.float32
    # Another tool's merge leaves no such mark, but is seldom stored in float32 without a reason.
    return torch.bfloat16 if too_large or (is_quicker and resolved.dtype != "float32") else torch.float32


def supported_dtype(dtype: str, resolved: ResolvedModel) -> torch.dtype:
    """`dtype`, but for bfloat16 on an accelerator that lacks it, the narrowest in which the model runs."""
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    if dtype == "bfloat16" and accelerator is not None and not _has_bfloat16(accelerator.type):
        if resolved.may_overflow_float16:
            return torch.float32
        logger.warning(
            "This GPU has no bfloat16, so the model runs in float16. If that overflows, use --dtype float32."
        )
        return torch.float16
    return getattr(torch, dtype)


def has_fast_bfloat16() -> bool:
    """Whether this CPU has instructions that multiply it."""
    capabilities = torch.cpu.get_capabilities()
    return any(capabilities.get(feature) for feature in ("avx512_bf16", "amx_bf16", "bf16"))


def _has_bfloat16(kind: str) -> bool:
    if kind == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return kind != "mps" or torch.backends.mps.is_macos_or_newer(14, 0)


def _free_memory() -> int:
    """In a container, the machine's own figure can be far beyond the limit."""
    limits = [psutil.virtual_memory().available]
    for path in _CONTAINER_LIMITS:
        with suppress(OSError, ValueError):
            limits.append(int(Path(path).read_bytes()))
    return int(min(limits))


@contextmanager
def advice_on_memory(resolved: ResolvedModel) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if not is_out_of_memory(error):
            raise
        raise UsageError(f"{resolved.model_id or resolved.folder} does not fit in memory. {_WAYS_OUT}") from error


def is_offloaded(model: Any) -> bool:
    """Whether some weights are fetched for each pass, from the disk or from the CPU's memory to a GPU's."""
    places = {str(place) for place in getattr(model, "hf_device_map", {}).values()}
    return "disk" in places or ("cpu" in places and len(places) > 1)


def warn_if_offloaded(model: Any) -> None:
    if is_offloaded(model):
        logger.warning(
            "The model does not fit in memory, so part of it is offloaded, which is very slow. %s", _WAYS_OUT
        )


def refuse_offloaded(model: Any) -> None:
    """peft makes an offloaded layer's adapter without storage, and loading it then does nothing."""
    if is_offloaded(model):
        raise UsageError(
            "The base does not fit in memory, and an adapter cannot run on the layers that are offloaded. Merge it "
            f"first (`lmkin merge` needs little memory), or make the base fit. {_WAYS_OUT}"
        )
