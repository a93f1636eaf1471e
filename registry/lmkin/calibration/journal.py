"""What a calibration has finished, kept beside its output so that the same command goes on after a kill."""

import hashlib
import json
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np

from lmkin._version import __version__
from lmkin.checkpoints.claim import claim, explained, flush, remove, stamp
from lmkin.errors import LmkinError


class Journal:
    """Without a `folder` it keeps nothing."""

    def __init__(self, folder: Path | None = None) -> None:
        self._folder = folder

    def has(self, name: str) -> bool:
        return self._folder is not None and (self._folder / f"{name}.npy").exists()

    def array(self, name: str) -> np.ndarray | None:
        if self._folder is not None:
            with suppress(OSError, ValueError, EOFError):  # Absent, or cut short: either way it is done again.
                return np.load(self._folder / f"{name}.npy")
        return None

    def keep_array(self, name: str, values: np.ndarray) -> None:
        if self._folder is not None:
            np.save(draft := self._folder / "draft.npy", values)
            flush(draft)
            draft.replace(self._folder / f"{name}.npy")


class Workplace:
    """The hidden folder of a run that writes `target`. A journal holds only for the same `files` and `settings`."""

    def __init__(self, target: Path, files: list[Path], settings: Any) -> None:
        known = [__version__, settings, [(str(file), stamp(file.resolve())) for file in files if file.is_file()]]
        self._target, self._key = target, hashlib.sha256(json.dumps(known, default=str).encode()).hexdigest()[:32]
        self._kept: Path | None = None

    @contextmanager
    def open(self) -> Iterator[tuple[Journal, Path]]:
        """With a folder for scratch files. No other run can write the target meanwhile."""
        with claim(self._target) as held:
            self._kept = held.kept
            if not (folder := held.kept / self._key).is_dir():
                remove(held.kept)
                folder.mkdir(parents=True)
            yield Journal(folder), held.staging

    def __enter__(self) -> "Workplace":
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        """The journal goes once the result is written, or the job is refused. A full disk is no refusal."""
        is_refused = kind is not None and issubclass(kind, LmkinError) and not issubclass(kind, OSError)
        if self._kept and (kind is None or is_refused):
            with explained(self._target):
                remove(self._kept)
            with suppress(OSError):
                self._kept.parent.rmdir()
