"""Unpickling that can only call what its caller lists."""

import io
import pickle
import pickletools
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import IO, Any

from lmkin.errors import CheckpointError

MAX_PICKLE_BYTES = 256 * 2**20
"""For the description of the tensors; their data does not count."""


def unpickle(
    stream: IO[bytes], path: Path, allowed: Mapping[str, object], persistent_load: Callable[[Any], object]
) -> Any:
    """One pickle from `stream`. `allowed` gives a stand-in for each dotted name that it may mention."""

    def guarded(target: Callable[..., object]) -> Callable[..., object]:
        # A pickle can set attributes of what it is handed, so it gets a throwaway.
        return lambda *arguments: target(*arguments)

    class Restricted(pickle.Unpickler):
        def find_class(self, module: str, name: str) -> Any:
            if f"{module}.{name}" not in allowed:
                raise CheckpointError(
                    f"{path} is refused: its pickle calls {module}.{name}, which is not part of a plain set of tensors"
                )
            target = allowed[f"{module}.{name}"]
            return guarded(target) if callable(target) else target

        def persistent_load(self, key: Any) -> Any:
            return persistent_load(key)

    try:
        return Restricted(io.BytesIO(_next_pickle(stream))).load()
    except CheckpointError:
        raise
    except Exception as error:
        raise CheckpointError(f"{path} is truncated or damaged ({str(error)[:200]}); download it again") from None


def _next_pickle(stream: IO[bytes]) -> bytes:
    """Walked first, since the unpickler allocates whatever length or memo index it is told."""
    start = stream.tell()
    for count, (opcode, argument, _) in enumerate(pickletools.genops(_Bounded(stream))):  # type: ignore[arg-type]
        if opcode.name.endswith("PUT") and argument is not None and argument > max(count, 2**20):
            raise ValueError("it numbers more objects than it has")
    length = stream.tell() - start
    stream.seek(start)
    return stream.read(length)


class _Bounded:
    def __init__(self, stream: IO[bytes]) -> None:
        self._stream, self._end = stream, stream.tell() + MAX_PICKLE_BYTES

    def read(self, size: int) -> bytes:
        return self._stream.read(max(0, min(size, self._end - self._stream.tell())))

    def readline(self) -> bytes:
        return self._stream.readline(2**16)
