"""A whole file of examples, with its bad records reported together."""

import logging
from collections.abc import Callable, Iterator, Mapping, Sequence, Set
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

from lmkin.data.messages import Message, as_truth
from lmkin.data.records import BadRecord, Record, fields_of
from lmkin.data.shapes import PREFERENCE_ADVICE, SHAPES, Example, Reading, is_header
from lmkin.data.sources import Columns, open_records
from lmkin.errors import UsageError

__all__ = ["Example", "Message", "iter_examples", "listed", "read_examples", "read_shapes", "report_bad_records"]

logger = logging.getLogger(__name__)

_PROBLEMS_SHOWN = 5
_LABELS = ("label", "kto_tag")
_REJECTION = f"its label says that the reply is bad. {PREFERENCE_ADVICE}. If it means no such thing: --columns label="

T = TypeVar("T")


def read_examples(
    path: Path,
    *,
    encoding: str | None = None,
    skip_bad: bool = False,
    columns: str | Mapping[str, str] | None = None,
    splits: Sequence[str] = ("train",),
) -> list[Example]:
    """Every example in a file, a folder or a hub's data set. Of a data set, the first of `splits` that it has."""
    scan = _Scan(path, encoding, columns, splits)
    examples = list(scan)
    rejected = scan.finish(skip_bad=skip_bad)
    return [example for index, example in enumerate(examples) if index not in rejected]


def iter_examples(
    path: Path,
    *,
    encoding: str | None = None,
    columns: str | Mapping[str, str] | None = None,
    splits: Sequence[str] = ("train",),
    quiet: bool = False,
) -> Iterator[Example]:
    """Like `read_examples`, without holding them. Bad records raise at the end. `quiet` is for a second reading."""
    scan = _Scan(path, encoding, columns, splits)
    yield from scan
    scan.finish(skip_bad=None, quiet=quiet)


class _Scan:
    """One pass over a file, and what can be said only when it is over."""

    def __init__(
        self, path: Path, encoding: str | None, columns: str | Mapping[str, str] | None, splits: Sequence[str]
    ) -> None:
        self._path, self._count = path, 0
        self._problems: list[tuple[str, str]] = []
        self._examples = read_shapes(path, self._read, is_header, self._problems, encoding, columns, splits)
        self._unused: set[str] = set()
        self._unused_in_messages: set[str] = set()
        self._labelled_bad: dict[int, str] = {}
        self._says_false = self._has_other_classes = False

    def __iter__(self) -> Iterator[Example]:
        return self._examples

    def finish(self, *, skip_bad: bool | None, quiet: bool = False) -> Set[int]:
        """Report, and return the indices of the examples that turned out to be rejected replies.

        `skip_bad` is None for a command that has no such option.
        """
        # Among other classes, 0 is only one more.
        rejected = self._labelled_bad if self._says_false or not self._has_other_classes else {}
        problems = [*self._problems, *((place, _REJECTION) for place in rejected.values())]
        if skip_bad is None:
            report_bad_records(self._path, problems, skip=False, way_out="")
        report_bad_records(self._path, problems, skip=bool(skip_bad) and self._count > len(rejected))
        if not self._count:
            raise UsageError(
                f"{self._path} holds no examples. They need {SHAPES}; --columns THEIRS=OURS gives columns these names."
            )
        if self._unused and not quiet:
            logger.info("Fields that are not used: %s.", listed(self._unused))
        if self._unused_in_messages and not quiet:
            fields = listed(self._unused_in_messages)
            logger.warning("these fields of the messages in %s have no effect: %s", self._path, fields)
        return rejected.keys()

    def _read(self, record: Record, fields: dict[str, Any]) -> Example:
        reading = Reading(fields)
        example = replace(reading.example(), line=record.line, unit=record.unit)
        self._unused |= reading.unused
        self._unused_in_messages |= reading.unused_in_messages
        for label in (fields[name] for name in _LABELS if fields.get(name) not in (None, "")):
            self._says_false |= str(label).strip().lower() == "false"
            self._has_other_classes |= as_truth(label) is None
            if example.messages and as_truth(label) is False:
                self._labelled_bad[self._count] = example.place
        self._count += 1
        return example


def read_shapes(
    path: Path,
    read: Callable[[Record, dict[str, Any]], T],
    accepts_header: Callable[[Set[str]], bool],
    problems: list[tuple[str, str]],
    encoding: str | None,
    columns: str | Mapping[str, str] | None,
    splits: Sequence[str],
) -> Iterator[T]:
    """What `read` makes of each record and its fields. `problems` gets the place and cause of each that it refuses."""
    renaming, seen = Columns(columns), set()
    for record in open_records(path, encoding, lambda n: accepts_header({*map(renaming.for_names(n), n)}), splits):
        try:
            if isinstance(record.value, BadRecord):
                raise record.value
            if not isinstance(record.value, dict):
                raise BadRecord(f"expected an object with {SHAPES}")
            names = {name.strip().lower() for name in record.value}
            seen.update(names)
            yield read(record, fields_of(record.value, renaming.for_names(names)))
        except BadRecord as problem:
            problems.append((f"{record.unit} {record.line}", str(problem)))
    if seen and (missing := renaming.never_seen(seen)):
        raise UsageError(f"--columns names {listed(set(missing))}, but {path} has only {listed(seen)}.")


def report_bad_records(
    path: Path, problems: list[tuple[str, str]], *, skip: bool, way_out: str = ", or train on the rest with --skip-bad"
) -> None:
    """Raise for these places and causes, or with `skip` only warn."""
    if not problems:
        return
    lines = [f"{path}, {place}: {cause}" for place, cause in problems[:_PROBLEMS_SHOWN]]
    if len(problems) > len(lines):
        lines.append(f"and {len(problems) - len(lines)} more")
    count = f"{len(problems)} bad record{'s' if len(problems) > 1 else ''}"
    if not skip:
        raise UsageError("\n".join([*lines, f"Mend the {count}{way_out}."]))
    logger.warning("%s", "\n".join([f"skipped {count}:", *lines]))


def listed(names: Set[str]) -> str:
    return ", ".join(repr(name[:40]) for name in sorted(names)[:20])
