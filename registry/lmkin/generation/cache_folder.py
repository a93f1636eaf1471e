"""A private folder of checksummed entries, within a size. Several processes may share it, and any entry may vanish."""

import hashlib
import logging
import os
import re
import secrets
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np
from xxhash import xxh3_128

from lmkin.checkpoints.claim import explained, real_path
from lmkin.errors import UsageError

logger = logging.getLogger(__name__)

_OWN_NAME = re.compile(r"[0-9a-f]{64}\.lmkin(-[0-9a-f]{8})?")
_BINARY = getattr(os, "O_BINARY", 0)
_CHECKSUM_BYTES = 16
_MAX_ENTRIES = 2**16
# A file that changed this lately could change again without a new time stamp.
_SETTLED_NANOSECONDS = 2 * 10**9


class CacheFolder:
    def __init__(self, place: str | os.PathLike[str], limit: int) -> None:
        self._path, self._limit = real_path(Path(place) if os.fspath(place) else ""), limit
        self._room, self._has_failed = 0, False
        """What may be written before the folder is measured again."""
        with explained(os.fspath(place)):
            if self._path.exists() and not self._path.is_dir():
                raise UsageError(f"The prompt cache {place} must be a folder, and this is a file.")
            self._path.mkdir(mode=0o700, parents=True, exist_ok=True)
            self._make_private()
            if not os.access(self._path, os.R_OK | os.W_OK | os.X_OK):
                raise UsageError(f"The prompt cache {place} cannot be written. Choose another folder.")
            self._trim()

    def touch(self, name: str, when: int) -> bool:
        """Whether there is such an entry. Those with the earliest `when`, in nanoseconds, are the first to go."""
        try:
            os.utime(self._file(name), ns=(when, when))
        except OSError:
            return False
        return True

    def read(self, name: str, data: np.ndarray) -> bool:
        """Fill `data`, and say whether the entry was whole and just that long."""
        try:
            with Path(self._file(name)).open("rb") as stream:
                is_filled = stream.readinto(data.data) == data.nbytes
                return is_filled and stream.read(_CHECKSUM_BYTES + 1) == _checksum(name, data)
        except OSError:
            return False

    def write(self, name: str, parts: Sequence[np.ndarray], when: int) -> None:
        """A full disk costs only the entry. A power cut may leave a damaged one, which `read` finds."""
        data, draft = np.concatenate(parts, axis=None), Path(f"{self._file(name)}-{secrets.token_hex(4)}")
        try:
            with os.fdopen(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL | _BINARY, 0o600), "wb") as stream:
                stream.writelines([data.data, _checksum(name, data)])
            os.utime(draft, ns=(when, when))
            draft.replace(self._file(name))
            self._room -= self._counted(data.nbytes + _CHECKSUM_BYTES)
            if self._room < 0:
                self._trim()
        except OSError as error:
            if not self._has_failed:
                logger.warning("Prompts are not being saved in %s: %s.", self._path, error.strerror)
            self._has_failed = True
        finally:
            with suppress(OSError):
                draft.unlink()

    def remove(self, name: str) -> None:
        with suppress(OSError):
            Path(self._file(name)).unlink()

    def digest_of(self, file: Path) -> bytes:
        """Of a file elsewhere. It is read once, and again whenever the system says that it may have changed."""
        status, now = file.stat(), time.time_ns()
        stamp = (file.resolve(), status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)
        name = hashlib.sha256(ascii(stamp).encode()).hexdigest()
        if self.touch(name, now) and self.read(name, known := np.empty(_CHECKSUM_BYTES, np.uint8)):
            return known.tobytes()
        with file.open("rb") as stream:
            digest = hashlib.file_digest(stream, xxh3_128).digest()
        if now - status.st_ctime_ns > _SETTLED_NANOSECONDS:
            self.write(name, [np.frombuffer(digest, np.uint8)], now)
        return digest

    def _file(self, name: str) -> str:
        return f"{self._path}{os.sep}{name}.lmkin"

    def _counted(self, size: int) -> int:
        return max(size, self._limit // _MAX_ENTRIES)

    def _make_private(self) -> None:
        if os.name != "posix":
            return
        status, way_out = self._path.stat(), "Name a new folder for the prompt cache."
        if status.st_uid != os.geteuid():
            raise UsageError(f"{self._path} belongs to another user. {way_out}")
        if status.st_mode & 0o077:
            for file in self._path.iterdir():
                if not _OWN_NAME.fullmatch(file.name) or file.lstat().st_uid != status.st_uid:
                    raise UsageError(f"{self._path} is open to other users, and holds other files. {way_out}")
            self._path.chmod(0o700)

    def _trim(self) -> None:
        entries = []
        for entry in os.scandir(self._path):
            with suppress(OSError):
                if _OWN_NAME.fullmatch(entry.name):
                    entries.append((entry.stat().st_mtime_ns, self._counted(entry.stat().st_size), entry.path))
        free, margin = self._limit - sum(size for _, size, _ in entries), self._limit // 16
        for _, size, file in sorted(entries) if free < 0 else ():
            with suppress(OSError):
                Path(file).unlink()
            if (free := free + size) >= margin:
                break
        self._room = min(free, margin)  # Other processes write too.


def _checksum(name: str, data: np.ndarray) -> bytes:
    checksum = xxh3_128(name.encode())
    checksum.update(data.data)
    return checksum.digest()
