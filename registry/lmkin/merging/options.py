"""The options of a merge, under the spellings that people use."""

import re

import torch

from lmkin.adapters.record import QUANT_METHODS
from lmkin.errors import UsageError

BASE_QUANTS = ("auto", *QUANT_METHODS)


def parse_base_quant(base_quant: str | None) -> str:
    name = str(base_quant).strip().lower().removeprefix("weight_only_")
    if name not in BASE_QUANTS:
        raise UsageError(f"base_quant (--base-quant) must be one of {', '.join(BASE_QUANTS)}, not {base_quant!r}")
    return name


def parse_device(device: torch.device | str) -> torch.device | None:
    """`None` stands for auto."""
    match = re.fullmatch(r"auto|cpu|(cuda|gpu|npu)(?::(\d{1,3}))?", str(device).strip().lower())
    if match is None:
        raise UsageError(f"the device must be auto, cpu, cuda, gpu or npu, with an optional :N, not {device!r}")
    if match[1] is None:
        return None if match[0] == "auto" else torch.device("cpu")
    kind, index = "npu" if match[1] == "npu" else "cuda", int(match[2] or 0)
    # torch gains `npu` when torch_npu is installed.
    backend = getattr(torch, kind, None)
    count = backend.device_count() if backend and backend.is_available() else 0
    if index >= count:
        raise UsageError(f"the device {device} is not available: torch sees {count} {kind} devices. Pass --device cpu")
    return torch.device(kind, index)
