"""A whole file of examples, with its bad records reported together."""

import logging
from collections.abc import Callable, Mapping, Sequence, Set
from dataclasses import replace
from pathlib import Path
from typing import Any

from lmkin.data.messages import Message, as_truth
from lmkin.data.records import BadRecord, Record, fields_of
from lmkin.data.shapes import PREFERENCE_ADVICE, SHAPES, Example, Reading, is_header
from lmkin.data.sources import Columns, open_records
from lmkin.errors import UsageError

__all__ = ["Example", "Message", "read_examples", "read_shapes", "report_bad_records"]

logger = logging.getLogger(__name__)

_PROBLEMS_SHOWN = 5
_LABELS = ("label", "kto_tag")


def read_examples(
    path: Path,
    *,
    encoding: str | None = None,
    skip_bad: bool = False,
    columns: str | Mapping[str, str] | None = None,
    splits: Sequence[str] = ("train",),
) -> list[Example]:
    """Every example in a file, a folder or a hub's data set. Of a data set, the first of `splits` that it has."""
    unused: set[str] = set()
    unused_in_messages: set[str] = set()
    labels: set[str] = set()

    def read(record: Record, fields: dict[str, Any]) -> tuple[Example, bool]:
        reading = Reading(fields)
        example = replace(reading.example(), line=record.line, unit=record.unit)
        unused.update(reading.unused)
        unused_in_messages.update(reading.unused_in_messages)
        own = [fields[name] for name in _LABELS if fields.get(name) not in (None, "")]
        labels.update(str(label).strip().lower()[:8] for label in own)
        return example, bool(example.messages) and any(as_truth(label) is False for label in own)

    labelled, problems = read_shapes(path, read, is_header, encoding=encoding, columns=columns, splits=splits)
    # Among other classes, 0 is only one more.
    are_verdicts = "false" in labels or all(as_truth(label) is not None for label in labels)
    examples = [example for example, is_bad in labelled if not (is_bad and are_verdicts)]
    rejection = (
        f"its label says that the reply is bad. {PREFERENCE_ADVICE}. If it means no such thing: --columns label="
    )
    problems += [(example.place, rejection) for example, is_bad in labelled if is_bad and are_verdicts]
    report_bad_records(path, problems, skip=skip_bad and bool(examples))
    if not examples:
        raise UsageError(
            f"{path} holds no examples. They need {SHAPES}; --columns THEIRS=OURS gives columns these names."
        )
    if unused:
        logger.info("Not trained on: %s.", _listed(unused))
    if unused_in_messages:
        logger.warning("these fields of the messages in %s have no effect: %s", path, _listed(unused_in_messages))
    return examples


def read_shapes(
    path: Path,
    read: Callable[[Record, dict[str, Any]], Any],
    accepts_header: Callable[[Set[str]], bool],
    *,
    encoding: str | None,
    columns: str | Mapping[str, str] | None,
    splits: Sequence[str],
) -> tuple[list[Any], list[tuple[str, str]]]:
    """What `read` makes of each record and its fields, and the place and cause of each record that it refuses."""
    renaming = Columns(columns)
    results, problems, seen = [], [], set()
    for record in open_records(path, encoding, lambda n: accepts_header({*map(renaming.for_names(n), n)}), splits):
        try:
            if isinstance(record.value, BadRecord):
                raise record.value
            if not isinstance(record.value, dict):
                raise BadRecord(f"expected an object with {SHAPES}")
            names = {name.strip().lower() for name in record.value}
            seen.update(names)
            results.append(read(record, fields_of(record.value, renaming.for_names(names))))
        except BadRecord as problem:
            problems.append((f"{record.unit} {record.line}", str(problem)))
    if seen and (missing := renaming.never_seen(seen)):
        raise UsageError(f"--columns names {_listed(set(missing))}, but {path} has only {_listed(seen)}.")
    return results, problems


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


def _listed(names: Set[str]) -> str:
    return ", ".join(repr(name[:40]) for name in sorted(names)[:20])
