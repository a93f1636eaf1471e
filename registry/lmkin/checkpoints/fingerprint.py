"""Telling one set of weights from another without reading them all."""

import hashlib
from pathlib import Path

from lmkin.checkpoints.reader import Checkpoint

_SAMPLE_LENGTH = 4096


def fingerprint(folder: str | Path | Checkpoint) -> str:
    """A digest of the shape and middle row of every matrix, and the start of every vector.

    Sharding, file format, tensor names, a stored copy of a tied head and widening the dtype do not change it.
    Adapters keep it, so what it computes must never change under the same prefix.
    """
    checkpoint = folder if isinstance(folder, Checkpoint) else Checkpoint(folder)
    digests = set()
    for name, info in checkpoint.tensors.items():
        # Masks, position ids and rotary tables are saved by some releases of transformers and not by others.
        is_weight = (info.is_float or info.dtype in ("int8", "uint8")) and not name.endswith("inv_freq")
        if not is_weight or len(info.shape) not in (1, 2) or not info.nbytes:
            continue
        middle = info.shape[0] // 2
        rows = slice(middle, middle + 1) if len(info.shape) == 2 else slice(_SAMPLE_LENGTH)
        sample = checkpoint.read(name, rows).flatten()[:_SAMPLE_LENGTH].float()
        digests.add(hashlib.sha256(repr(info.shape).encode() + sample.numpy().tobytes()).digest())
    return "v1:" + hashlib.sha256(b"".join(sorted(digests))).hexdigest()[:32]
