"""A view of a model folder that transformers can read, however an editor saved its text files."""

import atexit
import codecs
import shutil
import tempfile
from pathlib import Path

from lmkin.checkpoints.jsonfile import read_json, write_json
from lmkin.textfiles import read_text

# transformers passes over a broken one of these with at most a log line.
_SETTINGS = ("generation_config.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json")


def clean_folder(folder: Path) -> Path:
    """`folder` itself, or, if a text file in it is not plain UTF-8, a temporary folder of links and cleaned copies."""
    for name in _SETTINGS:
        if (folder / name).is_file():
            read_json(folder / name)
    unclean = [path for path in folder.iterdir() if path.suffix in (".json", ".jinja") and _is_unclean(path)]
    if not unclean:
        return folder
    view = Path(tempfile.mkdtemp(prefix="lmkin-"))
    atexit.register(shutil.rmtree, view, ignore_errors=True)  # Offloaded weights are read from it until then.
    for path in folder.iterdir():
        if path not in unclean:
            (view / path.name).symlink_to(path.absolute())
        elif path.suffix == ".json":
            write_json(view / path.name, read_json(path))
        else:
            (view / path.name).write_text(read_text(path), encoding="utf-8")
    return view


def _is_unclean(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        start = file.read(4)
    return start.startswith((codecs.BOM_UTF8, codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) or b"\0" in start
