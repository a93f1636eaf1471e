"""Logits that a model's own code gave, for `lmkin check --reference`."""

from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file

from lmkin.errors import UsageError

# As shares of the logits' size. Logits in 16 bits were computed in them, and carry every layer's rounding.
_TOLERANCES = {torch.float64: 1e-3, torch.float32: 1e-3, torch.float16: 0.01, torch.bfloat16: 0.05}
_RECIPE = 'Write it with safetensors.torch.save_file({"input_ids": ids, "logits": model(ids).logits}, FILE).'


@dataclass(frozen=True)
class Reference:
    ids: torch.Tensor
    logits: torch.Tensor
    mask: torch.Tensor | None
    tolerance: float


def read_reference(file: Path) -> Reference:
    try:
        tensors = load_file(file.expanduser())
    except (OSError, SafetensorError) as error:
        raise UsageError(f"{file} cannot be read as a safetensors file: {error}. {_RECIPE}") from None
    if absent := {"input_ids", "logits"} - tensors.keys():
        raise UsageError(f"{file} lacks {' and '.join(sorted(absent))}. {_RECIPE}")
    ids, logits, mask = torch.atleast_2d(tensors["input_ids"]), tensors["logits"], tensors.get("attention_mask")
    logits = logits[None] if logits.ndim == 2 else logits
    mask = None if mask is None else torch.atleast_2d(mask)
    fits = ids.ndim == 2 and logits.shape[:-1] == ids.shape and (mask is None or mask.shape == ids.shape)
    if not fits or not ids.numel() or ids.is_floating_point() or ids.min() < 0 or logits.dtype not in _TOLERANCES:
        raise UsageError(
            f"In {file}, input_ids must be token ids [rows, length] and logits floats [rows, length, vocabulary], but "
            f"they are {ids.dtype} {list(ids.shape)} and {logits.dtype} {list(logits.shape)}."
        )
    return Reference(ids.long(), logits.float(), mask, _TOLERANCES[logits.dtype])
