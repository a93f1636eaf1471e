"""The header of a GGUF file. It is untrusted: every count and length is checked before anything is made of it."""

import functools
import math
import mmap
import struct
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from lmkin.errors import CheckpointError, StorageError
from lmkin.gguf.files import part_names

# The largest vocabularies take 15 MB and 500,000 merges, and the largest models have 2,000 tensors.
MAX_HEADER_BYTES = 2**28
MAX_ARRAY_LENGTH = 2**22
MAX_ENTRIES = 2**16

_SCALARS = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}
_STRING, _ARRAY = 8, 9
PLAIN_TYPES = {"F32": "float32", "F16": "float16", "BF16": "bfloat16", "F64": "float64"}
PLAIN_TYPES |= {f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)}
_LENGTH = struct.Struct("<Q")


@dataclass(frozen=True)
class Strings:
    """An array of strings, left as bytes until somebody wants it."""

    raw: bytes
    count: int

    def __len__(self) -> int:
        return self.count

    def __iter__(self) -> Iterator[str]:
        raw, end = self.raw, 0
        for _ in range(self.count):
            start = end + 8
            end = start + _LENGTH.unpack_from(raw, end)[0]
            yield raw[start:end].decode(errors="replace")


class StoredTensor(NamedTuple):
    """Its shape is in torch's order. A quantised tensor is uint8, with the bytes of a row as its last dimension."""

    shape: tuple[int, ...]
    dtype: str
    file: Path
    offset: int
    ggml_type: str | None = None


@dataclass(frozen=True)
class GgufHeader:
    metadata: dict[str, Any]
    tensors: dict[str, StoredTensor]


def gguf_parts(file: Path) -> list[Path]:
    """The files that hold the model, all present. The first has the metadata."""
    count = read_gguf_header(file).metadata.get("split.count") or 1
    parts = [file.with_name(name) for name in part_names(file.name)] if count != 1 else [file]
    if count != len(parts):
        raise CheckpointError(
            f"{file} is one of {count!r:.20} parts, so its name must end as llama-gguf-split wrote it, "
            "like -00001-of-00003.gguf"
        )
    if missing := next((part for part in parts if not part.is_file()), None):
        raise CheckpointError(f"{missing} is not there, and {file.name} is incomplete without it; download it too")
    return parts


def read_gguf_header(file: Path) -> GgufHeader:
    try:
        status = file.stat()
        return _read(file, status.st_size, (status.st_ino, status.st_mtime_ns, status.st_ctime_ns))
    except OSError as error:
        raise StorageError(f"cannot read {file}: {error.strerror}") from error


@functools.lru_cache(maxsize=4)
def _read(file: Path, size: int, version: object) -> GgufHeader:
    with file.open("rb") as stream:
        start = stream.read(24)
        if start == b"version https://git-lfs.":
            raise CheckpointError(f"{file} is a Git LFS pointer, not the weights; run `git lfs pull`")
        if not start.startswith(b"GGUF"):
            raise CheckpointError(f"{file} is no GGUF file: it does not begin with GGUF")
        with mmap.mmap(stream.fileno(), min(size, MAX_HEADER_BYTES), access=mmap.ACCESS_READ) as data:
            return _Parser(file, data, size).header()


def byte_count(shape: tuple[int, ...], ggml_type: int) -> int:
    from gguf import GGML_QUANT_SIZES, GGMLQuantizationType

    values, size = GGML_QUANT_SIZES[GGMLQuantizationType(ggml_type)]
    return math.prod(shape) // values * size


class _Parser:
    def __init__(self, file: Path, data: mmap.mmap, size: int) -> None:
        self.file, self.data, self.size, self.position = file, data, size, 4

    def header(self) -> GgufHeader:
        if (version := self.number("I")) not in (2, 3):
            kind = "was written for a big-endian machine" if version >> 24 else f"has GGUF version {version}"
            raise CheckpointError(f"{self.file} {kind}; lmkin reads the little-endian versions 2 and 3")
        tensor_count, key_count = self.count(MAX_ENTRIES, "tensors"), self.count(MAX_ENTRIES, "keys")
        metadata = self.unique([(self.text(), self.value(self.number("I"))) for _ in range(key_count)])
        entries = self.unique([(self.text(), self.tensor_entry()) for _ in range(tensor_count)])
        alignment = metadata.get("general.alignment", 32)
        if type(alignment) is not int or alignment < 1 or alignment & (alignment - 1):
            raise self.damaged(f"its alignment is {alignment!r:.20}, which is no power of two")
        start = -(-self.position // alignment) * alignment
        tensors = {name: self.tensor(name, start, *entry) for name, entry in entries.items()}
        end = start
        for name, info in sorted(tensors.items(), key=lambda item: item[1].offset):
            if info.offset < end:
                raise self.damaged(f"{name} overlaps another tensor")
            if (end := info.offset + byte_count(*entries[name][:2])) > self.size:
                raise CheckpointError(f"{self.file} is truncated: it ends before {name} is complete; download it again")
        return GgufHeader(metadata, tensors)

    def damaged(self, detail: str) -> CheckpointError:
        return CheckpointError(f"{self.file} is damaged: {detail}; download it again")

    def cut_short(self) -> CheckpointError:
        return CheckpointError(f"{self.file} is truncated or damaged: its header does not end; download it again")

    def take(self, length: int) -> bytes:
        self.position += length
        if self.position > len(self.data):
            raise self.cut_short()
        return self.data[self.position - length : self.position]

    def number(self, code: str) -> Any:
        return struct.unpack(f"<{code}", self.take(struct.calcsize(f"<{code}")))[0]

    def count(self, limit: int, things: str, code: str = "Q") -> int:
        if (count := self.number(code)) > limit:
            raise self.damaged(f"its header claims {count:,} {things}, and the limit is {limit:,}")
        return int(count)

    def text(self) -> str:
        return self.take(self.number("Q")).decode(errors="replace")

    def unique(self, pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        found = {}
        for name, value in pairs:
            if name in found:
                raise self.damaged(f"it has {name:.80} twice")
            found[name] = value
        return found

    def value(self, kind: int) -> Any:
        if kind in _SCALARS:
            return self.number(_SCALARS[kind])
        if kind == _STRING:
            return self.text()
        if kind != _ARRAY:
            raise self.damaged(f"a value has the unknown type {kind}")
        kind, count = self.number("I"), self.count(MAX_ARRAY_LENGTH, "items in one array")
        if kind == _STRING:
            return self.strings(count)
        if kind not in _SCALARS:
            raise self.damaged(f"an array has items of type {kind}")
        return memoryview(self.take(count * struct.calcsize(f"<{_SCALARS[kind]}"))).cast(_SCALARS[kind])  # type: ignore[call-overload]

    def strings(self, count: int) -> Strings:
        data, end, length_at = self.data, self.position, _LENGTH.unpack_from
        try:
            for _ in range(count):
                end += 8 + length_at(data, end)[0]
        except (struct.error, OverflowError):
            raise self.cut_short() from None
        return Strings(self.take(end - self.position), count)

    def tensor_entry(self) -> tuple[tuple[int, ...], int, int]:
        shape = [self.number("Q") for _ in range(self.count(4, "dimensions for one tensor", "I"))]
        return tuple(reversed(shape)), self.number("I"), self.number("Q")

    def tensor(self, name: str, start: int, shape: tuple[int, ...], code: int, offset: int) -> StoredTensor:
        from gguf import GGML_QUANT_SIZES, GGMLQuantizationType

        try:
            kind = GGMLQuantizationType(code)
            values, size = GGML_QUANT_SIZES[kind]
        except (ValueError, KeyError):
            raise CheckpointError(
                f"{name:.80} in {self.file} has the GGML type {code}, which the gguf package does not know. "
                "Upgrade that package, or take another file of this model."
            ) from None
        if not shape or not math.prod(shape) or shape[-1] % values:
            raise self.damaged(f"{name:.80} cannot be {list(shape)} in {kind.name}")
        if kind.name in PLAIN_TYPES:
            return StoredTensor(shape, PLAIN_TYPES[kind.name], self.file, start + offset)
        stored = (*shape[:-1], shape[-1] // values * size)
        return StoredTensor(stored, "uint8", self.file, start + offset, ggml_type=kind.name)
