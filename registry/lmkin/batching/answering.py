"""From a file's records to the pipeline's requests, and from its replies to the journal."""

import logging
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import islice
from pathlib import Path

from lmkin.batching.journal import RELEASED_LIMIT, Journal
from lmkin.data.examples import report_bad_records
from lmkin.data.messages import is_blank
from lmkin.data.prompts import Prompt as Record
from lmkin.errors import UsageError
from lmkin.generation.model import TextModel
from lmkin.generation.options import with_seed_moved
from lmkin.generation.pipeline import Answer, Pipeline
from lmkin.generation.prompts import check_template_options, prompt_for
from lmkin.generation.request import Progress, Reply, Request, RequestError, message_fields
from lmkin.progress import progress_bar, shows_bars
from lmkin.text.encoding import encode_text

logger = logging.getLogger(__name__)

_FIELD_NAMES = {"content": "reply", "reasoning_content": "reply_reasoning", "tool_calls": "reply_tool_calls"}
_FINISH, _ERROR = "reply_finish_reason", "reply_error"
_SECONDS_BETWEEN_REPORTS = 10


def check_field_names(path: Path, records: Sequence[Record]) -> None:
    added = [*_FIELD_NAMES.values(), _FINISH, _ERROR]
    taken = [(_place(one), name) for one in records for name in added if not is_blank(one.record.get(name))]
    problems = [(place, f"it has a {name!r} already, which would be lost; rename that field") for place, name in taken]
    report_bad_records(path, problems, skip=False, way_out="")


def answers_for(
    model: TextModel, path: Path, records: Sequence[Record], shared: Request, system: str | None, journal: Journal
) -> Iterator[tuple[int, Answer]]:
    """Those that the journal lacks, each with its place. Every prompt is checked before the first is answered."""
    check_template_options(model, shared.template_options)
    ready, problems = {}, []
    for index, record in enumerate(progress_bar("Checking", records, unit="record")):
        opening = [{"role": "system", "content": system}] if system and record.messages[0]["role"] != "system" else []
        request = replace(
            shared,
            messages=[*opening, *record.messages],
            tools=record.tools or (),
            template_options={**shared.template_options, **record.options},
            options=with_seed_moved(shared.options, index),
        )
        try:
            ready[index] = request, prompt_for(model, request)
            Answer(model, *ready[index])  # Only for its checks: a file's worth of them would fill the memory.
        except UsageError as error:
            if getattr(error, "about", "") == "json_schema":  # That is no fault of the record.
                raise
            problems.append((_place(record), str(error)))
    report_bad_records(path, problems, skip=False, way_out="")
    _add_finish_reasons(model, journal, shared.max_tokens)
    return ((index, Answer(model, *ready[index])) for index in ready if index not in journal.replies)


def _add_finish_reasons(model: TextModel, journal: Journal, limit: int | None) -> None:
    """For replies from version 1, their length tells. One that its default limit may have cut is written again."""
    for index, fields in [item for item in journal.replies.items() if _FINISH not in item[1]]:
        # With reasoning or calls, the marks around them counted too.
        texts = [str(text) for text in fields.values()]
        length = len(encode_text(model.tokenizer, "\n\n".join(texts), add_special_tokens=False)) + 2 * (len(texts) - 1)
        if limit is None and length > 0.9 * RELEASED_LIMIT:
            del journal.replies[index]
        elif "reply_tool_calls" in fields:
            fields[_FINISH] = "tool_calls"
        else:
            fields[_FINISH] = "length" if length >= (limit or RELEASED_LIMIT) else "stop"


def answer_all(
    pipeline: Pipeline, left: Iterator[tuple[int, Answer]], journal: Journal, total: int, parallel: int
) -> None:
    if journal.replies:
        logger.info("Going on after the %d of %d replies in %s.", len(journal.replies), total, journal.path)
    reported = time.monotonic()

    def hear(index: int, reply: Reply, _: Progress) -> None:
        # What is wrong with one reply would be so again in the next run, and must not hold up the other records.
        if reply.error and not isinstance(reply.error, RequestError):
            raise reply.error
        if reply.finish:
            fields = {_FIELD_NAMES[name]: value for name, value in message_fields(reply.parts).items()}
            fields |= {_FINISH: reply.finish} | ({_ERROR: str(reply.error)} if reply.error else {})
            journal.add(index, {"reply": ""} | fields)
            bar.update()

    with progress_bar("Answering", total=total, initial=len(journal.replies), unit="record") as bar:
        while (joining := list(islice(left, parallel - len(pipeline)))) or pipeline:
            for index, answer in joining:
                pipeline.add(answer, partial(hear, index, answer.reply))
            pipeline.step()
            if not shows_bars() and time.monotonic() - reported > _SECONDS_BETWEEN_REPORTS:
                logger.info("Answered %d of %d records.", len(journal.replies), total)
                reported = time.monotonic()
    finishes = Counter(fields[_FINISH] for fields in journal.replies.values())
    notes = {"length": "hit the token limit", "error": f"failed, and {_ERROR} says why"}
    told = "".join(f"; {finishes[finish]} {note}" for finish, note in notes.items() if finishes[finish])
    logger.info("Answered %d of %d records%s.", total - finishes["error"], total, told)


def _place(record: Record) -> str:
    return f"{record.unit} {record.line}"
