"""Vocabularies, without torch or transformers."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from lmkin.errors import CheckpointError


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
    return model


def merges_in_order(ranks: Mapping[str, float]) -> list[tuple[str, str]]:
    """Both libraries join any two neighbours that make a token, so every such split is a merge.

    Among equal ranks they take the leftmost pair, which keeps growing: hence the longer left part first.
    """
    merges = [
        (rank, -cut, token[:cut], token[cut:])
        for token, rank in ranks.items()
        for cut in range(1, len(token))
        if token[:cut] in ranks and token[cut:] in ranks
    ]
    merges.sort()
    return [merge[2:] for merge in merges]
