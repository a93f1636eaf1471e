"""Unpickling that can only call what its caller lists."""

import pickle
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
        return Restricted(stream).load()
    except CheckpointError:
        raise
    except Exception as error:
        raise CheckpointError(f"{path} is truncated or damaged ({error}); download it again") from None
