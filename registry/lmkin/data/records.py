"""JSON Lines, JSON arrays and CSV as records that know their line. The content tells the format, not the name."""

import ast
import csv
import json
import logging
import re
from collections.abc import Callable, Iterable, Iterator, Set
from dataclasses import dataclass
from itertools import chain, islice, zip_longest
from pathlib import Path
from typing import Any

from lmkin.errors import UsageError

logger = logging.getLogger(__name__)

MAX_CELL_CHARACTERS = 2**26
HEADER_SEARCH_LINES = 20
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
    """As the file has it. A `BadRecord` stands for one that could not be parsed."""
    unit: str = "line"
    """What `line` counts."""


class Number(float):
    """It keeps its spelling: an answer of 1.50 is not 1.5."""

    spelling: str

    def __new__(cls, spelling: str) -> "Number":
        number = super().__new__(cls, spelling)
        number.spelling = spelling
        return number


def as_json(value: Any) -> str:
    """Unlike `json.dumps`, it writes each `Number` as it was read, with all its digits."""
    if isinstance(value, dict):
        return "{" + ", ".join([f"{as_json(key)}: {as_json(item)}" for key, item in value.items()]) + "}"
    if isinstance(value, list):
        return "[" + ", ".join(map(as_json, value)) + "]"
    return value.spelling if isinstance(value, Number) else json.dumps(value, ensure_ascii=False)


class _Repeating(dict[str, Any]):
    """An object or a row that has a name twice."""

    pairs: list[tuple[str, Any]]


def as_object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(plain := dict(pairs)) == len(pairs):
        return plain
    repeating = _Repeating(plain)
    repeating.pairs = pairs
    return repeating


def repeated_name(value: dict[str, Any]) -> str | None:
    """A name that has two different values, of which the dict holds only the last."""
    pairs = value.pairs if isinstance(value, _Repeating) else []
    return next((name for name, item in pairs if value[name] != item), None)


def fields_of(value: dict[str, Any], renamed: Callable[[str], str] = str) -> dict[str, Any]:
    """With names trimmed and in lower case. A name with two values holds a `BadRecord`, harmless if nobody reads it."""
    fields: dict[str, Any] = {}
    pairs: Iterable[tuple[str, Any]] = value.pairs if isinstance(value, _Repeating) else value.items()
    for key, item in pairs:
        name = renamed(key.strip().lower())
        if fields.setdefault(name, item) != item:
            fields[name] = BadRecord(f"{name!r} is given twice, with different values")
    return fields


def read_records(chunks: Iterable[str], path: Path, is_header: Callable[[Set[str]], bool]) -> Iterator[Record] | None:
    """The records of a text that comes in long pieces. JSON Lines and CSV are read as the pieces come.

    `None` if it is neither JSON nor a table with a row that `is_header` accepts.
    """
    rest = iter(chunks)
    opening = "".join(islice(rest, 2))
    whole, start = chain([opening], rest), _skip_filler(opening, 0)
    if opening.startswith(("{", "["), start):
        is_lines = _is_one_record_a_line(opening, start)
        return _json_lines(_lines(whole)) if is_lines else _json_stream("".join(whole), start, path)
    if (table := _find_table(opening, is_header)) is not None:
        return _csv_rows(_lines(whole), table, path)
    # JSON Lines whose first line is the broken one.
    is_lines = not opening.strip() or re.match(r'.*\n\s*\{\s*"', opening[start : start + 2**20]) is not None
    return _json_lines(_lines(whole)) if is_lines else None


def _lines(chunks: Iterable[str]) -> Iterator[str]:
    """Not `splitlines`, which also breaks at characters that JSON allows inside a string."""
    parts: list[str] = []
    for chunk in chunks:
        *ended, last = chunk.split("\n")
        for line in ended:
            yield "".join([*parts, line])
            parts = []
        parts.append(last)
    yield "".join(parts)


def parse_cell(cell: str) -> Any:
    """A list or an object that was written into a table's cell, as JSON or, by pandas, as Python."""
    try:
        return _DECODER.decode(cell)
    except (ValueError, RecursionError):
        pass
    try:
        return _DECODER.decode(json.dumps(ast.literal_eval(cell.strip())))
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        raise BadRecord(f"expected JSON, found {cell[:40]!r}") from None


def _whole_number(spelling: str) -> int | str:
    """Python refuses to convert thousands of digits."""
    return int(spelling) if len(spelling) < 1000 else spelling


# pandas writes NaN for an empty cell.
_DECODER = json.JSONDecoder(
    object_pairs_hook=as_object,
    parse_int=_whole_number,
    parse_float=Number,
    parse_constant=lambda _: None,
    strict=False,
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


def _json_lines(lines: Iterable[str]) -> Iterator[Record]:
    for number, line in enumerate(lines, 1):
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
    for index, line in filled[:HEADER_SEARCH_LINES]:
        # A single column has no separator, and a comma in it is text.
        for separator in [*(separator for separator in _SEPARATORS if separator in line), _NO_SEPARATOR]:
            cells = next(csv.reader([line[: csv.field_size_limit()]], delimiter=separator, skipinitialspace=True))
            columns = [cell.strip() for cell in cells]
            if is_header({name.lower() for name in columns}):
                return _Table(index, separator, f"{separator} " in line, columns)
    return None


def _csv_rows(lines: Iterator[str], table: _Table, path: Path) -> Iterator[Record]:
    *above, _ = islice(lines, table.lines_above + 1)
    if any(line.strip() for line in above):
        logger.info("Skipping what is above the column names on line %d of %s.", table.lines_above + 1, path)
    rows = csv.reader(
        (f"{text}\n" for text in lines), delimiter=table.separator, skipinitialspace=table.padded, strict=True
    )
    line = first_line = table.lines_above + 2
    header = [name.lower() for name in table.columns]
    previous_limit = csv.field_size_limit(MAX_CELL_CHARACTERS)
    try:
        for cells in rows:
            is_repeated_header = [cell.strip("\ufeff ").lower() for cell in cells] == header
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
    # Some programs leave out the separators before empty cells at the end of a row.
    return as_object([(name, cell) for name, cell in zip_longest(table.columns, cells, fillvalue="") if name])
