"""Vocabularies, without torch or transformers."""

import math
from pathlib import Path
from typing import Any

from lmkin.errors import CheckpointError

_UNKNOWN, _BYTE = 2, 6


def read_sentencepiece(path: Path) -> Any:
    """The parsed `ModelProto`."""
    from google.protobuf.message import DecodeError
    from sentencepiece import sentencepiece_model_pb2

    model = sentencepiece_model_pb2.ModelProto()  # type: ignore[attr-defined]
    try:
        model.ParseFromString(path.read_bytes())
    except DecodeError as error:
        raise CheckpointError(f"{path} is no sentencepiece model; it may be cut short, or a Git LFS pointer") from error
    # The settings come last in the file.
    if not model.pieces or not model.HasField("normalizer_spec"):
        raise CheckpointError(f"{path} is empty or cut short")
    if fault := _piece_fault(model) or _table_fault(model.normalizer_spec.precompiled_charsmap):
        raise CheckpointError(f"{path} is damaged: {fault}. Download or copy it again")
    return model


def _piece_fault(model: Any) -> str | None:
    kinds: dict[int, list[str]] = {_UNKNOWN: [], _BYTE: []}
    for index, piece in enumerate(model.pieces):
        # protobuf gives bytes for a text that is not UTF-8.
        if not isinstance(text := piece.piece, str) or not text or not math.isfinite(piece.score):
            return f"piece {index} has no valid text and score"
        if piece.type in kinds:
            kinds[piece.type].append(text)
    if len(kinds[_UNKNOWN]) != 1:
        return f"it has {len(kinds[_UNKNOWN])} unknown pieces"
    if sorted(kinds[_BYTE]) != [f"<0x{byte:02X}>" for byte in range(256 * model.trainer_spec.byte_fallback)]:
        return "its pieces for single bytes are not all there, or not in use"
    return None


def _table_fault(table: bytes) -> str | None:
    """The normaliser's table is a size, a double-array trie and its texts. `tokenizers` aborts on a broken one."""
    if not table:
        return None
    import numpy as np

    size = int.from_bytes(table[:4], "little")
    texts, fault = table[4 + size :], "its normaliser's table is broken"
    if not size or size % 1024 or not texts.endswith(b"\0") or texts.decode(errors="replace").encode() != texts:
        return fault
    units = np.frombuffer(table, "<u4", size // 4, 4).astype(np.int64)
    children = np.arange(len(units)) ^ (units >> 10 << (units >> 6 & 8))
    is_node = units < 2**31
    if not is_node[0] or children[is_node].max() >= len(units):
        return fault
    starts = units[children[is_node & (units & 256 > 0)]] & (2**31 - 1)
    is_whole = (starts < len(texts)).all() and (np.frombuffer(texts, np.uint8)[starts] & 0xC0 != 0x80).all()
    return None if is_whole else fault
