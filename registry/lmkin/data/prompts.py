"""A file of examples as questions to answer: each conversation without its last reply."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from lmkin.data.examples import listed, read_shapes, report_bad_records
from lmkin.data.records import BadRecord, Record, as_json, repeated_name
from lmkin.data.shapes import Reading, is_header
from lmkin.errors import UsageError

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Prompt:
    record: dict[str, Any]
    """As in the file, with all its fields."""
    messages: list[dict[str, Any]]
    tools: list[Any] | None
    options: Mapping[str, Any]
    line: int
    unit: str = "line"
    """What `line` counts."""


def read_prompts(
    path: Path, *, encoding: str | None = None, columns: str | Mapping[str, str] | None = None
) -> list[Prompt]:
    """One for each record, in order. A record that has only a question, or only `text`, is one user message."""
    accepts = partial(is_header, needs_reply=False)
    problems: list[tuple[str, str]] = []
    splits = ("test", "validation", "train")
    unseen: set[str] = set()
    prompts = list(read_shapes(path, partial(_prompt, unseen), accepts, problems, encoding, columns, splits))
    report_bad_records(path, problems, skip=False, way_out="")
    if not prompts:
        raise UsageError(f"{path} holds no prompts.")
    if unseen:
        logger.info("Fields that the model does not see: %s.", listed(unseen))
    return prompts


def _prompt(unseen: set[str], record: Record, fields: dict[str, Any]) -> Prompt:
    reading = Reading(fields)
    example = reading.prompt()
    unseen |= reading.unused | reading.unused_in_messages
    messages = [message.for_template() for message in example.messages]
    if name := repeated_name(record.value):
        raise BadRecord(f"{name!r} is given twice, and the output could keep only one; rename the other")
    for name, value in record.value.items():
        try:
            as_json(value)
        except (TypeError, RecursionError):
            raise BadRecord(f"{name!r} cannot be written to the output, which is JSON; drop that field") from None
    return Prompt(record.value, messages, list(example.tools) or None, example.options, record.line, record.unit)
