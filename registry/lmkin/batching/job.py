"""`lmkin.batch`: a reply for every record of a file."""

import hashlib
import json
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Annotated, Any

from lmkin.batching.journal import RELEASED_LIMIT, Journal
from lmkin.checkpoints.atomic import atomic_file, check_target
from lmkin.checkpoints.claim import claim, stamp
from lmkin.data.prompts import Prompt, read_prompts
from lmkin.data.records import as_json
from lmkin.data.sources import data_path
from lmkin.data.tables import split_suffix
from lmkin.errors import UsageError
from lmkin.flags import Flag
from lmkin.generation import flags
from lmkin.host.resolve import Location

_OWN = "the model's"
_OTHER_FORMATS = (".csv", ".tsv", ".xlsx", ".parquet", ".gz")
_MODEL_FILES = (".safetensors", ".bin", ".gguf", ".jinja", "config.json")


def batch(
    model: Location,
    data: Location,
    out: Location,
    *,
    system: Annotated[str | None, Flag("A system message.", metavar="TEXT")] = None,
    adapter: Annotated[Location | None, Flag("A LoRA adapter's folder or hub id.", metavar="DIR", repeats=True)] = None,
    low_bit: flags.LowBit = None,
    max_new_tokens: Annotated[int | None, Flag("The longest reply.", unset="the end of the context")] = None,
    temperature: Annotated[float | None, Flag("0 always takes the likeliest token.", unset=_OWN)] = None,
    top_k: Annotated[int | None, Flag("Sample among this many tokens, or 0.", unset=_OWN)] = None,
    top_p: Annotated[float | None, Flag("Sample within this much probability.", unset=_OWN)] = None,
    min_p: Annotated[float | None, Flag("Skip tokens under this share of the best.", unset=_OWN)] = None,
    repetition_penalty: Annotated[float | None, Flag("Over 1 makes used tokens less likely.", unset=_OWN)] = None,
    seed: Annotated[int | None, Flag("Makes sampling repeatable.")] = None,
    json_schema: Annotated[Any, Flag("Each reply is JSON that fits this schema.", metavar="FILE")] = None,
    template_options: Annotated[
        Mapping[str, Any] | None,
        Flag(
            "Such as enable_thinking=false. May be repeated.",
            metavar="NAME=VALUE",
            also="--template-option",
            repeats=True,
        ),
    ] = None,
    speculate: flags.Speculate = True,
    parallel: flags.Parallel = flags.DEFAULT_PARALLEL,
    cache_size: flags.CacheSize = flags.DEFAULT_CACHE_SIZE,
    prompt_cache: flags.PromptCache = None,
    prompt_cache_size: flags.PromptCacheSize = flags.DEFAULT_PROMPT_CACHE_SIZE,
    encoding: Annotated[str | None, Flag("Of the input, such as gbk.", unset="UTF-8")] = None,
    columns: Annotated[str | Mapping[str, str] | None, Flag("Which of IN's fields is which, as for `tune`.")] = None,
    overwrite: Annotated[bool, Flag("Replace OUT if it is there.")] = False,
    dtype: flags.Dtype = None,
    hub: str | None = None,
    revision: str | None = None,
    model_dir: Location | None = None,
    trust_remote_code: bool = False,
) -> Path:
    """Write each record of `data` to `out` as JSON Lines, in order, with its `reply`, and return the path.

    The options are those of `lmkin chat`. `system` is for records that have no system message, and record i is sampled
    with `seed + i`. `json_schema` is a file, a dict or a pydantic model. The same call goes on where an interrupted
    one stopped.
    """
    from lmkin.batching.answering import answer_all, answers_for, check_field_names
    from lmkin.generation.capacity import Capacity
    from lmkin.generation.opening import open_models
    from lmkin.generation.options import asked_options, check_limit
    from lmkin.generation.pipeline import Pipeline
    from lmkin.generation.request import Request
    from lmkin.generation.schemas import read_schema

    capacity, path = Capacity.of(parallel, cache_size), data_path(data)
    narrowing = {"top_k": top_k, "top_p": top_p, "min_p": min_p, "repetition_penalty": repetition_penalty}
    asked = asked_options(temperature=temperature, seed=seed, **narrowing)
    check_limit(max_new_tokens)
    schema = read_schema(json_schema)
    if str(out) == "-":
        raise UsageError("The output must be a file, so that a run that is stopped can go on.")
    if str(out).lower().endswith(_OTHER_FORMATS):
        name = Path(out).with_name(Path(out).stem.removesuffix(".jsonl") + ".jsonl")
        raise UsageError(f"The output is plain JSON Lines, so call it {name}.")
    inputs = [split_suffix(path)[0], *(Path(one).expanduser() for one in (model, adapter, model_dir) if one)]
    if isinstance(json_schema, str | Path) and not str(json_schema).lstrip().startswith("{"):
        inputs.append(Path(json_schema).expanduser())
    target = check_target(str(out), overwrite=overwrite, inputs=inputs, folder=False)
    unfinished = target.with_name(target.name + ".unfinished")
    check_target(unfinished, overwrite=True, inputs=inputs, folder=False)
    records = read_prompts(path, encoding=encoding, columns=columns)
    check_field_names(path, records)

    loading: dict[str, Any] = {"low_bit": low_bit, "dtype": dtype, "hub": hub}
    loading |= {"revision": revision, "model_dir": model_dir}
    others = [template_options, loading, *map(_identity, (model, adapter, model_dir))]
    others += [] if schema is None else [schema]
    capacity = capacity.with_prompt_cache(prompt_cache, prompt_cache_size)

    def run(limit: int | None) -> str:
        return _digest([asked, system, limit, *others], records)

    with claim(unfinished):
        released = partial(run, max_new_tokens or RELEASED_LIMIT)
        journal = Journal(unfinished, run(max_new_tokens), released, overwrite=overwrite)
        (opened,) = capacity.fit(open_models(model, [adapter], trust_remote_code=trust_remote_code, **loading))
        shared = Request(
            template_options=template_options or {}, max_tokens=max_new_tokens, options=asked, json_schema=schema
        )
        answers = answers_for(opened, path, records, shared, system, journal)
        answer_all(Pipeline(opened, capacity, speculate=speculate), answers, journal, len(records), parallel)
        with atomic_file(target, overwrite=overwrite, inputs=inputs) as staging, staging.open("wb") as stream:
            for index, one in enumerate(records):
                line = as_json(one.record | journal.replies[index]) + "\n"
                stream.write(line.encode(errors="backslashreplace"))
        journal.path.unlink()
    return target


def _identity(location: Location | None) -> Any:
    """Changes when the model at this place does."""
    if location is None or not (path := Path(location).expanduser()).exists():
        return location
    files = sorted(path.iterdir()) if path.is_dir() else [path]
    return [path.resolve(), *(stamp(file) for file in files if file.name.endswith(_MODEL_FILES))]


def _digest(choices: Any, records: Sequence[Prompt]) -> str:
    digest = hashlib.sha256()
    for part in (choices, *([one.messages, one.tools, one.options] for one in records)):
        digest.update(json.dumps(part, default=str).encode())
    return digest.hexdigest()
