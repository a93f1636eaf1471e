"""What lmkin knows of a cached copy: what the hub listed, and which files have been checked against that.

Neither client can say whether a copy is complete, and Hugging Face's never compares a file with its checksum.
"""

import hashlib
import secrets
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from lmkin.checkpoints.jsonfile import read_json, write_json
from lmkin.errors import LmkinError
from lmkin.hubs.client import Listing
from lmkin.progress import byte_bar

_FILE = ".lmkin-listing"


class Ledger:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        record: dict[str, Any] = {}
        with suppress(LmkinError, OSError):
            record = read_json(folder / _FILE)
        self.revision: str | None = record.get("revision")
        self.listing: Listing | None = record["files"] if isinstance(record.get("files"), dict) else None
        # Each file's SHA-256, then its size and time when it was found to have that.
        checks = record["checks"] if isinstance(record.get("checks"), dict) else {}
        self._checks = {name: check for name, check in checks.items() if check and isinstance(check, list)}

    def record(self, revision: str, listing: Listing) -> None:
        self.revision, self.listing = revision, listing
        self._save()

    def expect(self, checksums: Mapping[str, str]) -> None:
        """Said before the files arrive, so that a run that ends early leaves them to be checked by the next."""
        self._checks |= {name: [checksum] for name, checksum in checksums.items()}
        self._save()

    def knows(self, name: str, checksum: str) -> bool:
        return self._checks.get(name, [None])[0] == checksum

    def accept(self, names: Iterable[str]) -> None:
        for name in self._checks.keys() & set(names):
            self._checks[name][1:] = self._stamp(name)
        self._save()

    def damaged(self, names: Iterable[str]) -> list[str]:
        """Those with another checksum than expected. Only a file that is new, or has changed, is read."""
        present = [name for name in names if name in self._checks and (self._folder / name).is_file()]
        unchecked = [name for name in present if self._checks[name][1:] != self._stamp(name)]
        if not unchecked:
            return []
        damaged = []
        with byte_bar("Checking", sum(self._stamp(name)[0] for name in unchecked), delay=1) as bar:
            for name in unchecked:
                digest = hashlib.sha256()
                with (self._folder / name).open("rb") as file:
                    while block := file.read(2**22):
                        digest.update(block)
                        bar.update(len(block))
                if digest.hexdigest() != self._checks[name][0]:
                    damaged.append(name)
        self.accept(set(unchecked) - set(damaged))
        return damaged

    def _stamp(self, name: str) -> list[int]:
        status = (self._folder / name).stat()
        return [status.st_size, status.st_mtime_ns]

    def _save(self) -> None:
        # Several processes may load one model at once. In a cache that cannot be written, the hub is asked again.
        draft = self._folder / f"{_FILE}.{secrets.token_hex(4)}"
        with suppress(OSError):
            try:
                write_json(draft, {"revision": self.revision, "files": self.listing, "checks": self._checks})
                draft.replace(self._folder / _FILE)
            finally:
                draft.unlink(missing_ok=True)
