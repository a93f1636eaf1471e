"""Telling a mistyped path from a hub's id, so that the names of a user's files are not sent to a hub."""

import difflib
import os
from pathlib import PurePath

_USUAL_FOLDERS = (
    *("data", "dataset", "datasets", "examples", "files", "input", "inputs", "train", "test", "tests", "eval", "tmp"),
    *("out", "output", "outputs", "results", "runs", "saves", "models", "checkpoints", "adapter", "adapters"),
)


def is_meant_as_path(text: str, *, forgiving: bool = False) -> bool:
    """Whether it starts in a folder that is here, or that many projects have. `forgiving` allows for a typo in that."""
    first = next(iter(PurePath(text).parts), "")
    if os.path.isdir(first) or first.lower() in _USUAL_FOLDERS:  # noqa: PTH112 (Path.is_dir raises on over-long names)
        return True
    if not forgiving:
        return False
    here = [entry.name for entry in os.scandir() if entry.is_dir()]
    return bool(difflib.get_close_matches(first, here, n=1, cutoff=0.75))
