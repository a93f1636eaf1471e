"""What a header says about a tensor."""

import math
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from lmkin.errors import UsageError

if TYPE_CHECKING:
    import torch

# torch's name: safetensors' name, bytes per element.
DTYPES = {
    "float64": ("F64", 8),
    "float32": ("F32", 4),
    "float16": ("F16", 2),
    "bfloat16": ("BF16", 2),
    "float8_e4m3fn": ("F8_E4M3", 1),
    "float8_e5m2": ("F8_E5M2", 1),
    "float8_e8m0fnu": ("F8_E8M0", 1),
    "complex64": ("C64", 8),
    "int64": ("I64", 8),
    "int32": ("I32", 4),
    "int16": ("I16", 2),
    "int8": ("I8", 1),
    "uint64": ("U64", 8),
    "uint32": ("U32", 4),
    "uint16": ("U16", 2),
    "uint8": ("U8", 1),
    "bool": ("BOOL", 1),
}
FLOAT_DTYPES = frozenset({"float64", "float32", "float16", "bfloat16"})
COMPUTE_DTYPES = ("float32", "bfloat16", "float16")
BY_PRECISION = ("bfloat16", "float16", "float32", "float64")
_SPELLINGS = {"fp32": "float32", "float": "float32", "fp16": "float16", "half": "float16"}
_SPELLINGS |= {"bf16": "bfloat16", "double": "float64"}


def dtype_name(dtype: "torch.dtype | str") -> str:
    return str(dtype).removeprefix("torch.")


def parse_dtype(dtype: "torch.dtype | str | None", allowed: Collection[str] = COMPUTE_DTYPES) -> str | None:
    """torch's name for a float dtype as users spell it. `None` for none, and for "auto"."""
    name = dtype_name(str(dtype or "auto").strip().lower())
    name = _SPELLINGS.get(name, name)
    if name not in (*allowed, "auto"):
        raise UsageError(f"The dtype must be float32, float16 or bfloat16: this works in those, not in {name}.")
    return None if name == "auto" else name


def wider(first: str, second: str) -> str:
    """The float dtype with more digits."""
    return max(first, second, key=BY_PRECISION.index)


def byte_count(shape: tuple[int, ...], dtype: str) -> int:
    return math.prod(shape) * DTYPES[dtype][1]


def is_shape(value: object) -> bool:
    return isinstance(value, tuple | list) and len(value) <= 32 and all(type(n) is int and n >= 0 for n in value)


@dataclass(frozen=True)
class Piece:
    """Bytes within a file."""

    offset: int
    size: int
    text: bool = False
    """They are Latin-1 characters saved as UTF-8, which is how pickle protocol 2 holds bytes."""


@dataclass(frozen=True)
class TensorInfo:
    shape: tuple[int, ...]
    dtype: str
    """torch's name for it, such as `bfloat16`."""
    file: Path
    offset: int = 0
    """Of the first element, in bytes."""
    strides: tuple[int, ...] | None = None
    """In elements, for a tensor that is not stored row after row."""
    pieces: tuple[Piece, ...] = ()
    """Instead of `offset`, for a tensor that is not one run of raw bytes."""
    ggml_type: str | None = None
    """What the bytes of a quantised tensor in a GGUF file are, such as `Q4_K`."""

    @property
    def nbytes(self) -> int:
        return byte_count(self.shape, self.dtype)

    @property
    def is_float(self) -> bool:
        return self.dtype in FLOAT_DTYPES

    @property
    def extent(self) -> int:
        """How many bytes lie between the start of the first element and the end of the last."""
        if self.strides is None or 0 in self.shape:
            return self.nbytes
        last = sum((size - 1) * stride for size, stride in zip(self.shape, self.strides, strict=True))
        return (last + 1) * DTYPES[self.dtype][1]


def row_major_strides(shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
