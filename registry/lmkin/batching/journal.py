"""The replies of an unfinished batch run, in a file beside its output, so that a run that is killed can go on."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

from lmkin.errors import UsageError

_VERSION = 2
RELEASED_LIMIT = 512
"""Version 1 has no number, and its replies no finish reason. They were cut here unless the run named a limit."""


class Journal:
    """A first line that identifies the run, then a line for each reply, in the order in which they were finished."""

    def __init__(self, path: Path, run: str, run_in_version_1: Callable[[], str], *, overwrite: bool) -> None:
        self.path = path
        self.replies: dict[int, dict[str, Any]] = {}
        self._first_line = _line({"lmkin_batch": run, "version": _VERSION})
        self._valid_bytes = 0
        if not path.exists():
            return
        with path.open("rb") as stream:
            first = stream.readline(2**10)
            if not first.startswith(b'{"lmkin_batch":') and not self._first_line.startswith(first):
                raise UsageError(f"{path} is in the way, since the replies collect under that name. Move it.")
            match _parsed(first):
                case {"version": int(version)} if version > _VERSION and not overwrite:
                    raise UsageError(f"{path} was written by a newer lmkin. Upgrade lmkin to finish that run.")
                case header if first == self._first_line or header == {"lmkin_batch": run_in_version_1()}:
                    self._valid_bytes = len(first)
                    while self._take(stream.readline()):
                        pass
                case dict() if not overwrite:
                    raise UsageError(
                        f"{path} holds the replies of a run with another model, input or options. Run that one "
                        "again to finish it, or pass --overwrite (overwrite=True) to start afresh."
                    )

    def add(self, index: int, fields: dict[str, Any]) -> None:
        data = (b"" if self._valid_bytes else self._first_line) + _line([index, fields])
        with self.path.open("ab") as stream:
            stream.truncate(self._valid_bytes)
            stream.write(data)
        self.replies[index] = fields
        self._valid_bytes += len(data)

    def _take(self, line: bytes) -> bool:
        match _parsed(line):
            case [int(index), dict(fields)]:
                self.replies[index] = fields
                self._valid_bytes += len(line)
                return True
        return False


def _parsed(line: bytes) -> Any:
    """`None` unless the line is whole. A kill can tear the last one."""
    try:
        return json.loads(line) if line.endswith(b"\n") else None
    except ValueError:
        return None


def _line(value: Any) -> bytes:
    return json.dumps(value).encode() + b"\n"
