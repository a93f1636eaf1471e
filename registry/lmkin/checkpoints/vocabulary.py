"""Reading a sentencepiece model without torch or transformers."""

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
