"""A GGUF file's keys, with errors that name the key."""

import math
import struct
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from lmkin.errors import CheckpointError
from lmkin.gguf.header import Strings, gguf_parts, read_gguf_header

TITLE_KEY = "general.name"


class Metadata(Mapping[str, Any]):
    """The keys that begin with `prefix`, without it. It remembers which of them nobody has asked for."""

    def __init__(self, file: Path, prefix: str = "") -> None:
        self.file, self._prefix = file, prefix
        stored = read_gguf_header(gguf_parts(file)[0]).metadata
        self._values = {key.removeprefix(prefix): value for key, value in stored.items() if key.startswith(prefix)}
        self.unread = set(self._values)

    def __getitem__(self, key: str) -> Any:
        self.unread.discard(key)
        value = self._values[key]
        return _shortest(value) if isinstance(value, float) else value

    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    def __len__(self) -> int:
        return len(self._values)

    def size(self, key: str, default: int | None = None, *, first: bool = False) -> int:
        """A positive integer. A list with the same one for each layer counts as that, and any list as its `first`."""
        value = self.get(key, default)
        if isinstance(value, memoryview) and (first or len(set(value)) == 1):
            value = next(filter(None, value), 0)
        if type(value) is not int or not 0 < value < 2**31:
            raise self.wrong(key, "one positive integer")
        return value

    def number(self, key: str, default: float | None = None) -> float:
        value = self.get(key, default)
        if not isinstance(value, int | float) or not 0 <= value < math.inf:
            raise self.wrong(key, "a number from 0 up")
        return float(value)

    def text(self, key: str, default: str | None = None) -> str:
        if not isinstance(value := self.get(key, default), str):
            raise self.wrong(key, "text")
        return value

    def texts(self, key: str) -> list[str]:
        if not isinstance(value := self.get(key), Strings):
            raise self.wrong(key, "a list of texts")
        return list(value)

    def numbers(self, key: str, count: int, default: float) -> list[Any]:
        if (value := self.get(key)) is None:
            return [default] * count
        if not isinstance(value, memoryview) or len(value) != count:
            raise self.wrong(key, f"a list of {count:,} numbers")
        return value.tolist()

    def wrong(self, key: str, wanted: str) -> CheckpointError:
        problem = f"has a {self._prefix}{key} that is not {wanted}" if key in self else f"lacks {self._prefix}{key}"
        return CheckpointError(f"{self.file} {problem}. Download it, or convert the model, again.")


def _shortest(value: float) -> float:
    """The 1e-05 that was meant, for the float32 that was stored."""
    if not abs(value) < 3e38:
        return value
    candidates = (float(f"{value:.{digits}g}") for digits in range(1, 10))
    return next((one for one in candidates if struct.unpack("f", struct.pack("f", one))[0] == value), value)
