"""Importing a library whose own import would run downloaded code."""

import logging
import os
import sys
from importlib import import_module
from pathlib import Path
from typing import Any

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
