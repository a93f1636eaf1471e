"""What modelscope-hub 0.5 offers no public way to ask or to switch off."""

import re
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stderr
from pathlib import Path
from typing import Any, TextIO

from lmkin.progress import shows_bars


def snapshot_folder(cache: Path, model_id: str, revision: str) -> Path:
    """Where the client keeps a revision. Left to choose, it would put every revision into one of `legacy_folders`."""
    return cache / "models" / model_id.replace("/", "--") / "snapshots" / revision


def legacy_folders(cache: Path, model_id: str) -> list[Path]:
    """Where ModelScope's SDK up to 1.37 kept its one copy of a model, whatever the revision."""
    owner, _, name = model_id.partition("/")
    return [root / "models" / owner / name.replace(".", "___") for root in (cache, cache / "hub")] if name else []


def legacy_revision(folder: Path) -> str:
    """The revision that the SDK last put there."""
    note = folder / ".mv"
    text = note.read_bytes()[:1000].decode(errors="replace").strip() if note.is_file() else ""
    return re.sub(r"^Revision:|,CreatedAt:.*", "", text) or "master"


@contextmanager
def bars_only_on_a_terminal(is_downloading: Callable[[], bool]) -> Iterator[None]:
    """The client always draws bars. Only what a thread writes while `is_downloading` is dropped."""
    if shows_bars() or sys.stderr is None:
        yield
    else:
        with redirect_stderr(_Filtered(sys.stderr, is_downloading)):
            yield


class _Filtered:
    def __init__(self, stream: TextIO, is_downloading: Callable[[], bool]) -> None:
        self._stream, self._is_downloading = stream, is_downloading

    def write(self, text: str) -> int:
        # tqdm redraws a stalled bar from a thread of its own.
        is_bar = self._is_downloading() or text.startswith(("\r", "\x1b[A"))
        return len(text) if is_bar else self._stream.write(text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)
