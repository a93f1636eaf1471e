"""transformers 5.27 takes only plain UTF-8, in paths and in text files, and passes over a broken file in silence."""

from pathlib import Path

from lmkin.checkpoints.jsonfile import read_json, read_optional_json, write_json
from lmkin.checkpoints.side_files import GENERATION_CONFIG, TOKENIZER_CONFIG, temporary_folder, utf8_path
from lmkin.checkpoints.textfile import read_text, shown_encoding


def readable_folder(folder: Path) -> Path:
    """`folder` itself, or, if its path or a text in it is not plain UTF-8, a folder of links and cleaned copies."""
    for name in (GENERATION_CONFIG, TOKENIZER_CONFIG, "special_tokens_map.json", "added_tokens.json"):
        read_optional_json(folder / name)
    unclean = [path for path in folder.iterdir() if path.is_file() and not _is_clean(path)]
    if not unclean:
        return utf8_path(folder)
    view = temporary_folder()
    for path in folder.iterdir():
        if path not in unclean:
            (view / path.name).symlink_to(path.absolute())
        elif path.suffix == ".json":
            write_json(view / path.name, read_json(path))
        else:
            (view / path.name).write_bytes(read_text(path).encode())
    return view


def _is_clean(path: Path) -> bool:
    if path.suffix == ".json":
        with path.open("rb") as file:
            return shown_encoding(file.read(4)) == "utf-8"
    return path.suffix != ".jinja" or read_text(path).encode() == path.read_bytes()
