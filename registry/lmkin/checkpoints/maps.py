"""Tensors as read-only maps of their files."""

import mmap
from collections.abc import Callable
from contextvars import ContextVar, copy_context
from pathlib import Path

import numpy as np

from lmkin.checkpoints.tensor_info import TensorInfo

_shared: ContextVar["SharedMaps | None"] = ContextVar("lmkin_shared_maps", default=None)


def map_tensor(info: TensorInfo, dtype: str) -> np.ndarray:
    """As a rule with a map of its own, whose pages leave the process with the array."""
    if (shared := _shared.get()) is None:
        return np.asarray(np.memmap(info.file, dtype, "r", info.offset, info.shape))
    return np.frombuffer(shared.of(info.file), np.uint8, info.nbytes, info.offset).view(dtype).reshape(info.shape)


class SharedMaps:
    """One map for each file, for tensors that are kept: every map holds a file descriptor, and those are few."""

    def __init__(self) -> None:
        self._maps: dict[Path, mmap.mmap] = {}

    def of(self, file: Path) -> mmap.mmap:
        if file not in self._maps:
            with file.open("rb") as stream:
                self._maps[file] = mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ)
        return self._maps[file]

    def reading(self, read: Callable[[], np.ndarray]) -> np.ndarray:
        """What `read` gives when all that it maps comes from these maps."""
        context = copy_context()
        context.run(_shared.set, self)
        return context.run(read)

    def drop_pages(self) -> None:
        """After a copy was made, so that its source does not count as memory too. They come back when read."""
        for mapped in self._maps.values():
            mapped.madvise(mmap.MADV_DONTNEED)
