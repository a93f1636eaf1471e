"""The replies of an unfinished batch run, in a file beside its output, so that a run that is killed can go on."""

import json
from pathlib import Path
from typing import Any

from lmkin.errors import UsageError


class Journal:
    """A first line that identifies the run, then a line for each reply, in the order in which they were finished."""

    def __init__(self, out: Path, run: str, *, overwrite: bool) -> None:
        self.path = out.with_name(out.name + ".unfinished")
        self.replies: dict[int, dict[str, Any]] = {}
        self._first_line = _line({"lmkin_batch": run})
        self._valid_bytes = 0
        if not self.path.exists():
            return
        with self.path.open("rb") as stream:
            first = stream.readline(2**10)
            if first == self._first_line:
                self._valid_bytes = len(first)
                while self._take(stream.readline()):
                    pass
            elif not overwrite and not self._first_line.startswith(first):
                raise UsageError(
                    f"{self.path} holds the replies of a run with another model, input or options. Run that one "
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
        """Whether the line is whole. A kill can tear the last one."""
        try:
            entry = json.loads(line) if line.endswith(b"\n") else None
        except ValueError:
            return False
        match entry:
            case [int(index), dict(fields)]:
                self.replies[index] = fields
                self._valid_bytes += len(line)
                return True
        return False


def _line(value: Any) -> bytes:
    return json.dumps(value).encode() + b"\n"
