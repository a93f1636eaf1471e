"""Knowing an adapter again in a model that it was merged into, also if it has no record of its base."""

import hashlib
from collections.abc import Mapping
from pathlib import Path

from lmkin.checkpoints.provenance import Provenance
from lmkin.checkpoints.reader import Checkpoint
from lmkin.errors import UsageError
from lmkin.weights.tensor import LazyTensor


def digest(tensors: Mapping[str, LazyTensor]) -> str:
    """Of an adapter's values. Merged models and tuning runs keep it, so what it computes must never change."""
    total = hashlib.sha256()
    for _, tensor in sorted(tensors.items()):
        total.update(tensor.array().tobytes())
    return total.hexdigest()


def refuse_second_use(adapter: Path, tensors: Mapping[str, LazyTensor], base: Checkpoint) -> None:
    if (merged := Provenance.of(base).adapters) and digest(tensors) in merged:
        raise UsageError(
            f"wrong base: {adapter} has been merged into this model already, and would count twice. Use the model "
            "without it, or give the base that it was trained on"
        )
