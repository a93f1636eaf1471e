"""Telling one set of weights from another without reading them all."""

import hashlib
from pathlib import Path

from lmkin.checkpoints.reader import Checkpoint, mapped_rows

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
        if info.pieces or info.strides:
            sample = checkpoint.read(name, rows).float().numpy()
        else:  # Without torch, for which a chat with an adapter should not wait.
            stored = mapped_rows(info, rows)
            sample = stored.astype("uint32") << 16 if info.dtype == "bfloat16" else stored.astype("float32")
        digests.add(hashlib.sha256(repr(info.shape).encode() + sample.ravel()[:_SAMPLE_LENGTH].tobytes()).digest())
    return "v1:" + hashlib.sha256(b"".join(sorted(digests))).hexdigest()[:32]
