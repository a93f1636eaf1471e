"""Parquet and Arrow files, Excel workbooks, and data sets of the `datasets` library, as records."""

import datetime
import logging
import re
import warnings
import zipfile
from collections.abc import Callable, Iterable, Iterator, Sequence, Set
from itertools import islice
from pathlib import Path
from typing import Any

from lmkin.data.records import HEADER_SEARCH_LINES, BadRecord, Record, as_object
from lmkin.errors import UsageError

logger = logging.getLogger(__name__)

MAX_FILE_BYTES = 4 * 2**30
HUB_PREFIX = "hf:"
_ROWS_AT_ONCE = 1024
_MAX_COLUMNS = 1024


def check_size(size: int, path: Path) -> None:
    if size > MAX_FILE_BYTES:
        raise UsageError(f"{path} holds more than {MAX_FILE_BYTES >> 30} GiB, the limit for a file of examples.")


def parquet_records(path: Path) -> Iterator[Record]:
    from pyarrow import parquet

    def batches() -> Iterator[Any]:
        with parquet.ParquetFile(path) as file:
            yield from file.iter_batches(_ROWS_AT_ONCE)

    return _rows(batches(), path)


def arrow_records(path: Path, *, is_stream: bool) -> Iterator[Record]:
    import pyarrow

    def batches() -> Iterator[Any]:
        with pyarrow.OSFile(str(path)) as file:
            reader = pyarrow.ipc.open_stream(file) if is_stream else pyarrow.ipc.open_file(file)
            yield from reader if is_stream else map(reader.get_batch, range(reader.num_record_batches))

    return _rows(batches(), path)


def dataset_records(name: Path, splits: Sequence[str]) -> Iterator[Record]:
    """`name` is a folder or [hf://]OWNER/NAME[/SUBSET], with an optional :SPLIT. Else the first of `splits`."""
    import datasets

    from lmkin.progress import shows_bars

    place, asked = split_suffix(name)
    had_bars = datasets.is_progress_bar_enabled()
    if not shows_bars():
        datasets.disable_progress_bars()
    try:
        if any((place / file).is_file() for file in ("state.json", "dataset_dict.json")):
            loaded = datasets.load_from_disk(str(place))
        elif place.is_dir():
            loaded = datasets.load_dataset(str(place))
        else:
            parts = place.parts[place.parts[0] == HUB_PREFIX :]
            loaded = datasets.load_dataset("/".join(parts[:2]), *parts[2:])
    except Exception as error:  # It passes on the errors of every library below it.
        what = "cannot be read as a data set" if place.is_dir() else "is no file, and no data set on Hugging Face"
        raise UsageError(f"{place} {what}: {str(error.__cause__ or error).strip()[:400]}") from error
    finally:
        if had_bars:
            datasets.enable_progress_bars()
    if isinstance(loaded, datasets.DatasetDict):
        split = next((split for split in ([asked] if asked else splits) if split in loaded), None)
        if split is None:
            raise UsageError(f"{place} has the splits {', '.join(map(str, loaded))}. Name one, as in {place}:SPLIT.")
        logger.info("Reading the split %r of %s.", split, place)
        loaded = loaded[split]
    return _rows(loaded.with_format("arrow").iter(_ROWS_AT_ONCE), name)


def split_suffix(name: Path) -> tuple[Path, str | None]:
    found = re.fullmatch(r"(.+):([\w.-]+)", name.name)
    return (name.with_name(found[1]), found[2]) if found and not name.exists() else (name, None)


def _rows(batches: Iterable[Any], path: Path) -> Iterator[Record]:
    import pyarrow

    number = size = 0
    try:
        for batch in batches:
            size += batch.nbytes
            check_size(size, path)
            batch.validate(full=True)
            for row in batch.to_pylist(maps_as_pydicts="lossy"):
                number += 1
                yield Record(number, {name: _cell(value) for name, value in row.items()}, "row")
    except UsageError:
        raise
    except (pyarrow.ArrowException, OSError, ValueError, OverflowError) as error:
        raise UsageError(f"{path} is damaged, or was cut short: {str(error).strip()[:200]}") from error


def _cell(value: Any) -> Any:
    """As JSON would hold it. Arrow gives every object the keys of all the others in its column, without values."""
    if isinstance(value, dict):
        return {str(key): _cell(item) for key, item in value.items() if item is not None}
    if isinstance(value, list | tuple):
        return [_cell(item) for item in value]
    if isinstance(value, float) and value != value:
        return None
    if isinstance(value, datetime.datetime) and value.time() == datetime.time():
        return str(value.date())
    return value if value is None or isinstance(value, str | int | float | bytes) else str(value)


def workbook_records(path: Path, is_header: Callable[[Set[str]], bool]) -> Iterator[Record]:
    """The rows of every visible sheet that has a header which `is_header` accepts."""
    passed_over: dict[str, int] = {}
    has_table = False
    sheets = _sheets(path)
    for title, rows in sheets.items():
        numbered = ((number, cells) for number, cells in enumerate(rows, 1) if any(str(c).strip() for c in cells))
        headers = ([str(cell).strip() for cell in cells] for _, cells in islice(numbered, HEADER_SEARCH_LINES))
        columns = next((names for names in headers if is_header({name.lower() for name in names})), None)
        if columns is None:
            passed_over[title] = sum(sum(bool(cell.strip()) for cell in cells) > 1 for cells in rows)
            continue
        has_table = True
        for number, cells in numbered:
            if [str(cell).strip() for cell in cells] != columns:
                padded = [*cells, *[""] * (len(columns) - len(cells))]
                pairs = [(name, cell) for name, cell in zip(columns, padded, strict=False) if name]
                yield Record(number, as_object(pairs), f"sheet {title!r}, row" if len(sheets) > 1 else "row")
    for title, filled in passed_over.items() if has_table else ():
        if filled > 1:  # Notes have one cell to a row.
            cause = "its table has no known column names. Name them as in the other sheets, or hide the sheet"
            yield Record(1, BadRecord(cause), f"sheet {title!r}, row")
        else:
            logger.info("Skipping the sheet %r of %s, which holds no table.", title, path)


def _sheets(path: Path) -> dict[str, list[list[Any]]]:
    from openpyxl import load_workbook

    try:
        with zipfile.ZipFile(path) as archive:
            check_size(sum(entry.file_size for entry in archive.infolist()), path)
        # From an open file, since openpyxl judges a path by its suffix. It warns of styles that it would not save.
        with path.open("rb") as file, warnings.catch_warnings(action="ignore"):
            workbook = load_workbook(file, read_only=True, data_only=True)
            sheets = {}
            for sheet in workbook.worksheets:
                if sheet.sheet_state != "visible":
                    logger.info("Skipping the hidden sheet %r of %s.", sheet.title, path)
                    continue
                sheet.reset_dimensions()  # Some programs store wrong ones.
                sheets[sheet.title] = [[_shown(cell) for cell in row[:_MAX_COLUMNS]] for row in sheet.iter_rows()]
            return sheets
    except UsageError:
        raise
    except Exception as error:  # openpyxl has no error of its own for most kinds of damage.
        raise UsageError(f"{path} is a zip archive, but no Excel workbook that can be read: {error}") from error


def _shown(cell: Any) -> str:
    """A cell as text, as a CSV file would have it."""
    from openpyxl.utils.escape import unescape

    value = cell.value
    if value is None or cell.data_type == "e":
        return ""
    if isinstance(value, str):
        return re.sub(r"\r+\n|\r", "\n", unescape(value))
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, int | float):
        if layout := re.fullmatch(r"(0+)(?:\.(0+))?(%?)", cell.number_format or ""):
            decimals = len(layout[2] or "")
            width = len(layout[1]) + (decimals + 1 if decimals else 0)
            return f"{value * 100 if layout[3] else value:0{width}.{decimals}f}{layout[3]}"
        return str(value) if isinstance(value, int) else f"{value:.15g}"
    return str(_cell(value))
