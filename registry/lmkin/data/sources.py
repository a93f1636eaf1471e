"""Where records come from. A file's content tells its format, not its name."""

import gzip
import io
import os
import re
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Set
from contextlib import contextmanager
from itertools import chain
from pathlib import Path
from typing import Any

from lmkin.checkpoints.textfile import decode_chunks, decode_text, stream_text
from lmkin.data import tables
from lmkin.data.records import Record, read_records
from lmkin.data.shapes import KNOWN_FIELDS, SHAPES
from lmkin.errors import LmkinError, StorageError, UsageError
from lmkin.hubs.local_paths import is_meant_as_path

_HUB_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*){1,2}")
_FILE_NAME = re.compile(r".*\.[a-z]{3,8}|.*\.(gz|md)|(train|test|val|valid|validation|dev|eval)", re.IGNORECASE)
RECORD_SUFFIXES = {".json", ".jsonl", ".ndjson", ".csv", ".tsv", ".parquet", ".arrow", ".xlsx", ".xls", ".gz"}


class UnknownFormat(UsageError):
    """A text that holds no records at all."""


class Columns:
    """Other names for our fields, as `THEIRS=OURS,...` or a mapping. `THEIRS=` sets a column aside."""

    def __init__(self, given: str | Mapping[str, str] | None) -> None:
        self._names: dict[str, str] = {}
        entries = given.items() if isinstance(given, Mapping) else (e.split("=") for e in (given or "").split(",") if e)
        for entry in entries:
            names = [name.strip().lower() for name in entry]
            if len(names) != 2 or not names[0] or (names[1] and KNOWN_FIELDS.isdisjoint(names)):
                raise UsageError(
                    f"--columns takes THEIRS=OURS, such as ask=prompt,reply=completion, not {'='.join(entry)!r}. "
                    f"Our names are {', '.join(sorted(KNOWN_FIELDS))}."
                )
            # Where only one of the two is ours, their order cannot mislead.
            theirs, ours = names if not names[1] or names[1] in KNOWN_FIELDS else names[::-1]
            self._names[theirs] = ours

    def for_names(self, names: Set[str]) -> Callable[[str], str]:
        """The renaming for a record with these names. A renamed column replaces the one whose name it takes."""
        taken = {ours for theirs, ours in self._names.items() if theirs in names}
        return lambda name: self._names.get(name, "" if name in taken else name)

    def never_seen(self, names: Set[str]) -> list[str]:
        return [theirs for theirs, ours in self._names.items() if ours and names.isdisjoint((theirs, ours))]


def open_records(
    path: Path, encoding: str | None, is_header: Callable[[Set[str]], bool], splits: Sequence[str] = ("train",)
) -> Iterator[Record]:
    """`is_header` recognises a table's row of column names, and `splits` says which part of a data set to prefer."""
    if _is_dataset(path):
        yield from tables.dataset_records(path, splits)
        return
    with _explained(path):
        tables.check_size(path.stat().st_size, path)
        with path.open("rb") as file:
            opening = file.read(8)
            # A pipe cannot be opened again.
            piped = None if path.is_file() else b"".join(_limited(chain([opening], _pieces(file)), path))
        if opening.startswith(b"PAR1"):
            yield from tables.parquet_records(path)
        elif opening.startswith((b"ARROW1", b"\xff\xff\xff\xff")):
            yield from tables.arrow_records(path, is_stream=not opening.startswith(b"ARROW1"))
        elif opening.startswith(b"PK\x03\x04"):
            yield from tables.workbook_records(path, is_header)
        elif opening.startswith(b"\xd0\xcf\x11\xe0"):
            raise UsageError(f"{path} is an old or encrypted workbook. Save it as .xlsx, without a password.")
        elif opening.startswith(b"\x1f\x8b"):
            with gzip.open(path if piped is None else io.BytesIO(piped)) as unpacked:
                text = decode_chunks(_limited(_pieces(unpacked), path), str(path), encoding)
                yield from _text_records(text, path, is_header)
        else:
            chunks = stream_text(path, encoding) if piped is None else [decode_text(piped, str(path), encoding)]
            yield from _text_records(chunks, path, is_header)


@contextmanager
def _explained(path: Path) -> Iterator[None]:
    try:
        yield
    except LmkinError:
        raise
    except (OSError, EOFError, zlib.error) as error:
        raise StorageError(f"cannot read the examples in {path}: {getattr(error, 'strerror', 0) or error}") from error


def _text_records(chunks: Iterable[str], path: Path, is_header: Callable[[Set[str]], bool]) -> Iterator[Record]:
    rest = iter(chunks)
    opening = next(rest, "")
    records = read_records(chain([opening], rest), path, is_header)
    if records is None:
        first_line = opening.lstrip().partition("\n")[0][:60]
        raise UnknownFormat(
            f"{path} is neither JSON nor CSV with known column names; it opens with {first_line!r}. "
            f"The columns must include {SHAPES}. Give them these names with --columns THEIRS=OURS."
        )
    return records


def _pieces(file: Any) -> Iterator[bytes]:
    return iter(lambda: file.read(2**20), b"")


def _limited(chunks: Iterator[bytes], path: Path) -> Iterator[bytes]:
    size = 0
    for chunk in chunks:
        size += len(chunk)
        tables.check_size(size, path)
        yield chunk


def data_path(source: str | os.PathLike[str]) -> Path:
    """As the readers take it. `Path` would drop the `./` that shows a missing file not to be a hub's id."""
    path = Path(source).expanduser()
    is_local = not isinstance(source, str) or source.startswith(".")
    return path.absolute() if is_local and not path.exists() else path


def _is_dataset(path: Path) -> bool:
    """A folder, or an id on the hub. What looks like a mistyped path is not looked for there."""
    place, _ = tables.split_suffix(path)
    if place.exists():
        return place.is_dir()
    if place.parts[:1] == (tables.HUB_PREFIX,):
        return True
    if not _HUB_ID.fullmatch(text := place.as_posix()):
        return False
    if _FILE_NAME.fullmatch(place.name) or is_meant_as_path(text, forgiving=True):
        raise StorageError(
            f"cannot read the examples in {place}: it is not there. For a data set on Hugging Face, write hf://{text}."
        )
    return True
