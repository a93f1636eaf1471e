"""`lmkin.batch`: a reply for every record of a file."""

import hashlib
import json
import logging
import time
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

from lmkin.batching.journal import Journal
from lmkin.checkpoints.atomic import atomic_file, check_target
from lmkin.checkpoints.claim import claim, stamp
from lmkin.data.examples import report_bad_records
from lmkin.data.messages import is_blank
from lmkin.data.prompts import Prompt as Record
from lmkin.data.prompts import read_prompts
from lmkin.data.records import as_json
from lmkin.data.tables import split_suffix
from lmkin.errors import UsageError
from lmkin.generation.capacity import DEFAULT_CACHE_SIZE, DEFAULT_PARALLEL, Capacity
from lmkin.generation.model import TextModel
from lmkin.generation.opening import open_models
from lmkin.generation.options import asked_options, with_seed_moved
from lmkin.generation.pipeline import Answer, Pipeline
from lmkin.generation.prompts import Prompt, check_template_options, prompt_for
from lmkin.generation.request import Progress, Reply, Request, message_fields
from lmkin.host.resolve import Location
from lmkin.progress import progress_bar, shows_bars

logger = logging.getLogger(__name__)

_FIELD_NAMES = {"content": "reply", "reasoning_content": "reply_reasoning", "tool_calls": "reply_tool_calls"}
_OTHER_FORMATS = (".csv", ".tsv", ".xlsx", ".parquet", ".gz")
_MODEL_FILES = (".safetensors", ".bin", ".gguf", ".jinja", "config.json")
_SECONDS_BETWEEN_REPORTS = 10


def batch(
    model: Location,
    data: Location,
    out: Location,
    *,
    system: str | None = None,
    adapter: Location | None = None,
    low_bit: str | None = None,
    max_new_tokens: int = 512,
    temperature: float | None = None,
    top_k: int | None = None,
    top_p: float | None = None,
    min_p: float | None = None,
    repetition_penalty: float | None = None,
    seed: int | None = None,
    template_options: Mapping[str, Any] | None = None,
    speculate: bool = True,
    parallel: int = DEFAULT_PARALLEL,
    cache_size: int | str = DEFAULT_CACHE_SIZE,
    encoding: str | None = None,
    columns: str | Mapping[str, str] | None = None,
    overwrite: bool = False,
    dtype: str | None = None,
    hub: str | None = None,
    revision: str | None = None,
    model_dir: Location | None = None,
    trust_remote_code: bool = False,
) -> Path:
    """Write each record of `data` to `out` as JSON Lines, in order, with its `reply`, and return the path.

    The options are those of `lmkin chat`. `system` is for records that have no system message, and record i is sampled
    with `seed + i`. The same call goes on where an interrupted one stopped.
    """
    capacity, path = Capacity.of(parallel, cache_size), Path(data).expanduser()
    narrowing = {"top_k": top_k, "top_p": top_p, "min_p": min_p, "repetition_penalty": repetition_penalty}
    asked = asked_options(temperature=temperature, seed=seed, **narrowing)
    if max_new_tokens < 1:
        raise UsageError(f"max_new_tokens must be 1 or more, not {max_new_tokens}.")
    if str(out) == "-":
        raise UsageError("The output must be a file, so that a run that is stopped can go on.")
    if str(out).lower().endswith(_OTHER_FORMATS):
        name = Path(out).with_name(Path(out).stem.removesuffix(".jsonl") + ".jsonl")
        raise UsageError(f"The output is plain JSON Lines, so call it {name}.")
    inputs = [split_suffix(path)[0], *(Path(one).expanduser() for one in (model, adapter, model_dir) if one)]
    target = check_target(str(out), overwrite=overwrite, inputs=inputs, folder=False)
    records = read_prompts(path, encoding=encoding, columns=columns)
    added = _FIELD_NAMES.values()
    taken = [(_place(one), name) for one in records for name in added if not is_blank(one.record.get(name))]
    problems = [(place, f"it has a {name!r} already, which would be lost; rename that field") for place, name in taken]
    report_bad_records(path, problems, skip=False, way_out="")

    loading: dict[str, Any] = {"low_bit": low_bit, "dtype": dtype, "hub": hub}
    loading |= {"revision": revision, "model_dir": model_dir}
    choices = [asked, system, max_new_tokens, template_options, loading, *map(_identity, (model, adapter, model_dir))]
    with claim(target.with_name(target.name + ".unfinished")):
        journal = Journal(target, _digest(choices, records), overwrite=overwrite)
        (opened,) = capacity.fit(open_models(model, [adapter], trust_remote_code=trust_remote_code, **loading))
        check_template_options(opened, template_options or {})
        requests = [
            Request(
                messages=_with_system(record.messages, system),
                tools=record.tools or (),
                template_options={**(template_options or {}), **record.options},
                max_tokens=max_new_tokens,
                options=with_seed_moved(asked, index),
            )
            for index, record in enumerate(records)
        ]
        prompts = _encode_all(opened, path, records, requests)
        places = (index for index in range(len(records)) if index not in journal.replies)
        left = ((index, Answer(opened, requests[index], prompts[index])) for index in places)
        _run(Pipeline(opened, capacity, speculate=speculate), left, journal, len(records), parallel)
        with atomic_file(target, overwrite=overwrite, inputs=inputs) as staging, staging.open("wb") as stream:
            for index, one in enumerate(records):
                line = as_json(one.record | journal.replies[index]) + "\n"
                stream.write(line.encode(errors="backslashreplace"))
        journal.path.unlink()
    return target


def _with_system(messages: Sequence[Mapping[str, Any]], system: str | None) -> Sequence[Mapping[str, Any]]:
    lacks_one = system and messages[0]["role"] != "system"
    return [{"role": "system", "content": system}, *messages] if lacks_one else messages


def _encode_all(model: TextModel, path: Path, records: Sequence[Record], requests: Sequence[Request]) -> list[Prompt]:
    """Every prompt is checked before the first is answered."""
    prompts, problems = [], []
    for record, request in zip(records, progress_bar("Checking", requests, unit="record"), strict=True):
        try:
            prompts.append(prompt_for(model, request))
        except UsageError as error:
            problems.append((_place(record), str(error)))
    report_bad_records(path, problems, skip=False, way_out="")
    return prompts


def _run(pipeline: Pipeline, left: Iterator[tuple[int, Answer]], journal: Journal, total: int, parallel: int) -> None:
    if journal.replies:
        logger.info("Going on after the %d of %d replies in %s.", len(journal.replies), total, journal.path)
    cut_short, reported = 0, time.monotonic()

    def hear(index: int, reply: Reply, _: Progress) -> None:
        nonlocal cut_short
        if reply.error:
            raise reply.error
        if reply.finish:
            fields = {_FIELD_NAMES[name]: value for name, value in message_fields(reply.parts).items()}
            journal.add(index, {"reply": ""} | fields)
            cut_short += reply.cut_short
            bar.update()

    with progress_bar("Answering", total=total, initial=len(journal.replies), unit="record") as bar:
        while (joining := list(islice(left, parallel - len(pipeline)))) or pipeline:
            for index, answer in joining:
                pipeline.add(answer, partial(hear, index, answer.reply))
            pipeline.step()
            if not shows_bars() and time.monotonic() - reported > _SECONDS_BETWEEN_REPORTS:
                logger.info("Answered %d of %d records.", len(journal.replies), total)
                reported = time.monotonic()
    logger.info("Answered %d of %d records%s.", total, total, f"; {cut_short} hit the token limit" if cut_short else "")


def _place(record: Record) -> str:
    return f"{record.unit} {record.line}"


def _identity(location: Location | None) -> Any:
    """Changes when the model at this place does."""
    if location is None or not (path := Path(location).expanduser()).exists():
        return location
    files = sorted(path.iterdir()) if path.is_dir() else [path]
    return [path.resolve(), *(stamp(file) for file in files if file.name.endswith(_MODEL_FILES))]


def _digest(choices: Any, records: Sequence[Record]) -> str:
    digest = hashlib.sha256()
    for part in (choices, *([one.messages, one.tools, one.options] for one in records)):
        digest.update(json.dumps(part, default=str).encode())
    return digest.hexdigest()
