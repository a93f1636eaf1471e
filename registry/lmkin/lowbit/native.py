"""The compiled kernels, if they were built, and the choice of instruction set."""

import functools
import logging
import os
from importlib import import_module
from typing import Any

# First, so that the kernels bind to the OpenMP runtime that torch brings and share its threads.
import torch

from lmkin.errors import UsageError

logger = logging.getLogger(__name__)

REFERENCE = "reference"
kernels: Any = None
_why_absent = ""
try:
    kernels = import_module("lmkin.lowbit._kernels")
except ImportError as error:
    _why_absent = str(error)


@functools.cache
def instruction_sets() -> tuple[str, ...]:
    """What can run here, fastest first. The last is plain torch."""
    if kernels is None:
        logger.warning(
            "lmkin's low-bit kernels are missing (%s), so low-bit models run in plain torch and will be slow. "
            "Install GCC or Clang and Python's headers, then reinstall lmkin with `pip install --no-cache-dir`.",
            _why_absent,
        )
        return (REFERENCE,)
    if not kernels.threaded:
        logger.warning("lmkin's low-bit kernels were built without OpenMP, so they use one core and will be slow.")
    return (*kernels.instruction_sets(), REFERENCE)


def instruction_set() -> str:
    """The one that LMKIN_INSTRUCTION_SET names, else the fastest."""
    available = instruction_sets()
    chosen = os.environ.get("LMKIN_INSTRUCTION_SET", "").strip().lower() or available[0]
    if chosen not in available:
        raise UsageError(f"LMKIN_INSTRUCTION_SET is {chosen!r}, but this machine can run only {', '.join(available)}")
    return chosen


def floats(tensor: torch.Tensor | None) -> Any:
    """A tensor as the kernels read it: a buffer of contiguous float32."""
    if tensor is None:
        return None
    tensor = tensor if tensor.dtype is torch.float32 else tensor.float()
    return tensor.contiguous().numpy(force=True)
