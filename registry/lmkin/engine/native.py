"""The compiled kernels, if they were built, and the choice of instruction set and threads."""

import functools
import logging
import os
import sys
from contextlib import suppress
from importlib import import_module
from pathlib import Path
from typing import Any

from lmkin.errors import UsageError

logger = logging.getLogger(__name__)

REFERENCE = "reference"
_ON_WINDOWS = "They cannot be built on Windows itself: install lmkin inside WSL to get them."
_ELSEWHERE = "Install GCC or Clang and Python's headers, then reinstall lmkin with `pip install --no-cache-dir`."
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
            "lmkin's low-bit kernels are missing (%s), so low-bit models run in plain torch and will be slow. %s",
            _why_absent,
            _ON_WINDOWS if sys.platform == "win32" else _ELSEWHERE,
        )
        return (REFERENCE,)
    return (*kernels.instruction_sets(), REFERENCE)


def instruction_set() -> str:
    """The one that LMKIN_INSTRUCTION_SET names, else the fastest."""
    available = instruction_sets()
    chosen = os.environ.get("LMKIN_INSTRUCTION_SET", "").strip().lower() or available[0]
    if chosen not in available:
        raise UsageError(f"LMKIN_INSTRUCTION_SET is {chosen!r}, but this machine can run only {', '.join(available)}")
    return chosen


def default_threads() -> int:
    """OMP_NUM_THREADS, else one for each physical core that this process may use."""
    with suppress(ValueError):
        return max(1, int(os.environ.get("OMP_NUM_THREADS", "").partition(",")[0]))
    if not hasattr(os, "sched_getaffinity"):
        return os.cpu_count() or 1
    count = len(allowed := os.sched_getaffinity(0))
    with suppress(OSError):
        siblings = "/sys/devices/system/cpu/cpu{}/topology/thread_siblings_list"
        count = len({Path(siblings.format(cpu)).read_bytes() for cpu in allowed})
    with suppress(OSError, ValueError):  # A container's quota, where it has one.
        quota, period = map(int, Path("/sys/fs/cgroup/cpu.max").read_bytes().split())
        count = min(count, max(1, quota // period))
    return count
