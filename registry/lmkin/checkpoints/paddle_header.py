"""Where a .pdparams file holds each array, found without Paddle and without reading the data.

The file is one pickle with the arrays inline. Its opcodes are walked once, and each long run of bytes is replaced
by a reference to its place in the file; what is left is small, and is unpickled through an allow-list.
"""

import dataclasses
import io
import math
import pickle
import pickletools
from collections import OrderedDict
from pathlib import Path
from typing import IO, Any

import numpy as np

from lmkin.checkpoints.tensor_info import DTYPES, Piece, TensorInfo, is_shape, row_major_strides
from lmkin.checkpoints.unpickling import MAX_PICKLE_BYTES, unpickle
from lmkin.errors import CheckpointError

NAME_TABLE = "StructuredToParameterName@@"
SPLIT_TABLE = "UnpackBigParamInfor@@"
_OPCODES = {opcode.code.encode("latin-1"): opcode for opcode in pickletools.opcodes}
_LENGTH_BYTES = {pickle.SHORT_BINBYTES: 1, pickle.BINBYTES: 4, pickle.BINBYTES8: 8, pickle.BYTEARRAY8: 8}
_TEXT_LENGTH_BYTES = {pickle.BINUNICODE: 4, pickle.BINUNICODE8: 8}
_LONGEST_NAME = 4096
_AFTER_MEMOISED_DATA = (pickle.MEMOIZE, pickle.BINPUT, pickle.LONG_BINPUT, pickle.FRAME)


class _Dtype:
    def __init__(self, code: str, *_: object) -> None:
        name = np.dtype(code).name if isinstance(code, str) and len(code) <= 3 else None
        if name not in DTYPES:
            raise ValueError(f"an array has the unsupported dtype {code!r}")
        # NumPy has no bfloat16, so Paddle keeps its bits in uint16.
        self.name = "bfloat16" if name == "uint16" else name

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        if state[1] == ">":
            raise ValueError("an array is big-endian")


class _Array:
    def __init__(self, *_: object) -> None:
        self.state: tuple[Any, ...] = ()

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        _version, shape, dtype, column_major, data = state
        if not (is_shape(shape) and isinstance(dtype, _Dtype) and isinstance(data, Piece)):
            raise ValueError("an array is malformed")
        self.state = (tuple(shape), dtype.name, bool(column_major), data)


def read_paddle_header(path: Path) -> dict[str, TensorInfo]:
    with path.open("rb") as file:
        outline, pieces, short_texts = _outline(file, path)

    def encode(text: Piece | str, _encoding: str) -> Piece:
        return text if isinstance(text, Piece) else short_texts[text]

    allowed: dict[str, object] = {
        "numpy.core.multiarray._reconstruct": _Array,
        "numpy._core.multiarray._reconstruct": _Array,
        "numpy.ndarray": None,
        "numpy.dtype": _Dtype,
        "collections.OrderedDict": OrderedDict,
        "builtins.tuple": tuple,
        "__builtin__.tuple": tuple,
        "__builtin__.bytes": lambda: Piece(0, 0),
        "_codecs.encode": encode,
    }
    state = unpickle(outline, path, allowed, lambda key: pieces[int(key)])
    if not isinstance(state, dict):
        raise CheckpointError(f"{path} does not hold a dictionary of arrays")
    state.pop(NAME_TABLE, None)
    splits = state.pop(SPLIT_TABLE, {})
    tensors = {str(name): _describe(name, value, path) for name, value in state.items()}
    try:
        for name, split in splits.items():
            parts, shape = [tensors.pop(part) for part in split["slices"]], tuple(split["OriginShape"])
            if not is_shape(shape) or math.prod(shape) != sum(math.prod(part.shape) for part in parts):
                raise ValueError
            runs = [part.pieces[0] if part.pieces else Piece(part.offset, part.nbytes) for part in parts]
            tensors[name] = TensorInfo(shape, parts[0].dtype, path, pieces=tuple(runs))
    except (AttributeError, LookupError, TypeError, ValueError):
        raise CheckpointError(f"{path} is damaged: {SPLIT_TABLE} does not match its arrays") from None
    return tensors


def _describe(name: object, value: object, path: Path) -> TensorInfo:
    if isinstance(value, tuple) and len(value) == 2:
        value = value[1]
    if not isinstance(value, _Array) or not value.state:
        raise CheckpointError(f"{path} does not hold a dictionary of arrays: {name!r} is not an array")
    shape, dtype, column_major, data = value.state
    info = TensorInfo(shape, dtype, path, data.offset, row_major_strides(shape[::-1])[::-1] if column_major else None)
    if not info.nbytes <= data.size <= info.nbytes * (2 if data.text else 1):
        raise CheckpointError(f"{name} in {path} does not have the size that its shape and dtype call for")
    return dataclasses.replace(info, pieces=(data,)) if data.text else info


def _outline(file: IO[bytes], path: Path) -> tuple[io.BytesIO, list[Piece], dict[str, Piece]]:
    """The pickle without its data, the places of that data, and the places of short texts, which may be data too."""
    outline, file_size = io.BytesIO(), path.stat().st_size
    pieces: list[Piece] = []
    short_texts: dict[str, Piece] = {}
    memoised: set[bool] = set()
    code = b""
    try:
        while code != pickle.STOP:
            start, code = file.tell(), file.read(1)
            if width := _LENGTH_BYTES.get(code) or _TEXT_LENGTH_BYTES.get(code):
                size = int.from_bytes(file.read(width), "little")
                piece = Piece(file.tell(), size, text=code in _TEXT_LENGTH_BYTES)
                if piece.offset + size > file_size:
                    raise ValueError
                if not piece.text or size > _LONGEST_NAME:
                    outline.write(pickle.PERSID + b"%d\n" % len(pieces))
                    pieces.append(piece)
                    file.seek(piece.offset + size)
                    if size > 1 and not piece.text:
                        memoised.add(file.read(1) in _AFTER_MEMOISED_DATA)
                        file.seek(piece.offset + size)
                    continue
                short_texts[file.read(size).decode("utf-8", "surrogatepass")] = piece
            elif argument := _OPCODES[code].arg:
                argument.reader(file)
            if code != pickle.FRAME:
                length = file.tell() - start
                file.seek(start)
                outline.write(file.read(length))
            if outline.tell() > MAX_PICKLE_BYTES:
                raise CheckpointError(f"{path} describes more than {MAX_PICKLE_BYTES // 2**20} MiB besides its arrays")
    except CheckpointError:
        raise
    except (KeyError, ValueError, MemoryError, OverflowError):
        raise CheckpointError(f"{path} is truncated or damaged: it is not a whole pickle; download it again") from None
    # An array that has lost a byte swallows the opcode after it, and the rest is still a pickle.
    if file.tell() != file_size or len(memoised) > 1:
        raise CheckpointError(f"{path} is damaged: its data is not as long as it says; download it again")
    outline.seek(0)
    return outline, pieces, short_texts
