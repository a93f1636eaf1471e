"""The compiled kernels, if they were built, and the choice of instruction set."""

import functools
import logging
import os
from importlib import import_module
from typing import Any

from lmkin.errors import UsageError

logger = logging.getLogger(__name__)

REFERENCE = "reference"
kernels: Any = None
_why_absent = ""
try:
    kernels = import_module("lmkin.engine._kernels")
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
