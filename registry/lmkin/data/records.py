"""JSON Lines, JSON arrays and CSV as records that know their line. The content tells the format, not the name."""

import ast
import csv
import io
import json
import logging
import re
from collections.abc import Callable, Iterator, Set
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lmkin.checkpoints.textfile import decode_text
from lmkin.errors import StorageError, UsageError

logger = logging.getLogger(__name__)

MAX_FILE_BYTES = 4 * 2**30
MAX_CELL_CHARACTERS = 2**26
_BINARY_FORMATS = {
    b"PAR1": "a Parquet file",
    b"PK\x03\x04": "a workbook or zip archive",
    b"\xd0\xcf\x11\xe0": "a workbook",
    b"\x1f\x8b": "a gzip archive",
    b"ARROW1": "an Arrow file",
    b"\xff\xff\xff\xff": "an Arrow file",
}
_HEADER_SEARCH_LINES = 20
_SEPARATORS = ",;\t|"
_NO_SEPARATOR = "\x1f"
# White space, comment lines, a code fence, and the marks that joined files leave.
_FILLER = re.compile(r"(?:[\s\ufeff]|(?://|#|```)[^\n]*)*+")


class BadRecord(Exception):
    """Why one record is no example. Whoever catches it adds the line."""


@dataclass(frozen=True)
class Record:
    line: int
    value: Any
    """Keys are trimmed and in lower case. A `BadRecord` stands for one that could not be parsed."""


def read_file(path: Path, encoding: str | None) -> str:
    try:
        if path.stat().st_size > MAX_FILE_BYTES:
            raise UsageError(f"{path} is larger than {MAX_FILE_BYTES >> 30} GiB, the limit for a file of examples.")
        raw = path.read_bytes()
    except OSError as error:
        raise StorageError(f"cannot read the examples in {path}: {error.strerror}") from error
    for magic, kind in _BINARY_FORMATS.items():
        if raw.startswith(magic):
            raise UsageError(f"{path} is {kind}. Save it as JSON Lines, a JSON array or CSV.")
    return decode_text(raw, str(path), encoding)


def read_records(text: str, path: Path, is_header: Callable[[Set[str]], bool]) -> Iterator[Record] | None:
    """The records of `text`, or None if it is neither JSON nor a table with a row that `is_header` accepts."""
    start = _skip_filler(text, 0)
    if text.startswith(("{", "["), start):
        return _json_lines(text) if _is_one_record_a_line(text, start) else _json_stream(text, start, path)
    if (table := _find_table(text, is_header)) is not None:
        return _csv_rows(text, table, path)
    # JSON Lines whose first line is the broken one.
    return _json_lines(text) if re.match(r'.*\n\s*\{\s*"', text[start : start + 2**20]) else None


def parse_cell(cell: str) -> Any:
    """A list that was written into a table's cell, as JSON or, by pandas, as Python."""
    try:
        return _DECODER.decode(cell)
    except (ValueError, RecursionError):
        pass
    try:
        return _DECODER.decode(json.dumps(ast.literal_eval(cell.strip())))
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        raise BadRecord(f"expected a JSON list, found {cell[:40]!r}") from None


def _fields(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields: dict[str, Any] = {}
    for key, value in pairs:
        name = key.strip().lower()
        if fields.setdefault(name, value) != value:
            # Harmless in a field that nobody reads.
            fields[name] = BadRecord(f"{name!r} is given twice, with different values")
    return fields


# Numbers keep their spelling: an answer of 1.50 is not 1.5. pandas writes NaN for an empty cell.
_DECODER = json.JSONDecoder(
    object_pairs_hook=_fields, parse_int=str, parse_float=str, parse_constant=lambda _: None, strict=False
)


def _skip_filler(text: str, position: int) -> int:
    filler = _FILLER.match(text, position)
    return filler.end() if filler else position


def _is_one_record_a_line(text: str, start: int) -> bool:
    line_end = text.find("\n", start)
    if text[start] == "[" or line_end < 0:
        return False
    first_line = text[start:line_end].rstrip()
    next_opens_record = text.startswith("{", _skip_filler(text, line_end))
    return first_line.endswith("}") or (next_opens_record and not first_line.endswith(("[", "},")))


def _json_lines(text: str) -> Iterator[Record]:
    # Not splitlines(), which also breaks at characters that JSON allows inside a string.
    for number, line in enumerate(text.split("\n"), 1):
        position = _skip_filler(line, 0)
        try:
            while position < len(line):
                value, position = _DECODER.raw_decode(line, position)
                yield Record(number, value)
                position = _skip_comma(line, position)
        except (json.JSONDecodeError, RecursionError) as error:
            yield Record(number, BadRecord(_json_problem(error)))


def _json_stream(text: str, position: int, path: Path) -> Iterator[Record]:
    """Arrays of records, or records that span lines. Nothing after a syntax error can be trusted here."""
    line, counted, in_array = 1, 0, False
    while position < len(text):
        line += text.count("\n", counted, position)
        counted = position
        if text[position] == ("]" if in_array else "["):
            in_array = not in_array
            position = _skip_filler(text, position + 1)
            continue
        try:
            value, position = _DECODER.raw_decode(text, position)
        except (json.JSONDecodeError, RecursionError) as error:
            raise UsageError(f"{path}, line {getattr(error, 'lineno', line)}: {_json_problem(error)}") from None
        yield Record(line, value)
        position = _skip_comma(text, position)
    if in_array:
        raise UsageError(f"{path}, line {line}: the JSON array is never closed. Was the file cut short?")


def _skip_comma(text: str, position: int) -> int:
    position = _skip_filler(text, position)
    return _skip_filler(text, position + 1) if text.startswith(",", position) else position


def _json_problem(error: Exception) -> str:
    if isinstance(error, json.JSONDecodeError):
        return f"not valid JSON ({error.msg.removesuffix(' at')} at column {error.colno})"
    return "JSON nested hundreds of levels deep"


@dataclass(frozen=True)
class _Table:
    lines_above: int
    separator: str
    padded: bool
    """A space follows each separator. Otherwise a cell's leading space is part of its text."""
    columns: list[str]


def _find_table(text: str, is_header: Callable[[Set[str]], bool]) -> _Table | None:
    lines = text[: 2**20].split("\n")
    filled = [(index, line) for index, line in enumerate(lines) if line.strip()]
    for index, line in filled[:_HEADER_SEARCH_LINES]:
        # A single column has no separator, and a comma in it is text.
        for separator in [*(separator for separator in _SEPARATORS if separator in line), _NO_SEPARATOR]:
            cells = next(csv.reader([line[: csv.field_size_limit()]], delimiter=separator, skipinitialspace=True))
            columns = [cell.strip().lower() for cell in cells]
            if is_header(set(columns)):
                return _Table(index, separator, f"{separator} " in line, columns)
    return None


def _csv_rows(text: str, table: _Table, path: Path) -> Iterator[Record]:
    *above, _, body = f"{text}\n".split("\n", table.lines_above + 1)
    if any(line.strip() for line in above):
        logger.info("Skipping what is above the column names on line %d of %s.", table.lines_above + 1, path)
    rows = csv.reader(io.StringIO(body), delimiter=table.separator, skipinitialspace=table.padded, strict=True)
    line = first_line = table.lines_above + 2
    previous_limit = csv.field_size_limit(MAX_CELL_CHARACTERS)
    try:
        for cells in rows:
            is_repeated_header = [cell.strip("\ufeff ").lower() for cell in cells] == table.columns
            if "".join(cells).strip() not in ("", "```") and not is_repeated_header:
                yield Record(line, _csv_fields(cells, table))
            line = first_line + rows.line_num
    except csv.Error as error:
        raise UsageError(
            f"{path}, line {line}: not valid CSV ({error}). A cell that opens with a quote must end with one, "
            "and quotes inside it are doubled."
        ) from None
    finally:
        csv.field_size_limit(previous_limit)


def _csv_fields(cells: list[str], table: _Table) -> dict[str, Any] | BadRecord:
    width = max(index for index, name in enumerate(table.columns, 1) if name)
    if any(cell.strip() for cell in cells[width:]):
        return BadRecord(f"more cells than the {width} columns; put quotes around text that has a {table.separator!r}")
    return _fields([(name, cell) for name, cell in zip(table.columns, cells, strict=False) if name])
