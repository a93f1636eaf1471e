"""A model that babbles, and generated schemas to hold it to."""

import json
import math
from dataclasses import replace
from datetime import date, datetime, time

import jsonschema
import numpy as np
from hypothesis import strategies as st

from lmkin.generation.pipeline import Answer, Pipeline
from lmkin.generation.request import Request
from lmkin.text.streaming import tokens_bytes
from tests.generation.test_scheduler import ToyCache

HELLO = [{"role": "user", "content": "Hello"}]


class Noise:
    """A back end whose tokens are all about as likely, but for those with one of `leanings`, so that replies end."""

    architecture = None

    def __init__(self, model, leanings):
        self.spellings = spellings = tokens_bytes(model.tokenizer.backend_tokenizer, range(model.vocabulary))
        self.logits, self.ids = np.zeros(model.vocabulary, np.float32), {text: n for n, text in enumerate(spellings)}
        self.wanted = ""
        """It writes this first, for as long as it is let."""
        for leaning in leanings:
            if leant := [index for index, text in enumerate(spellings) if leaning.encode() in text]:
                self.logits[leant] = math.log(len(spellings) / len(leant) / 6)
        self.logits[list(model.stop_ids)] = math.log(len(spellings) / 20)

    def new_cache(self, dtype):
        return ToyCache()

    def step(self, feeds):
        (feed,) = feeds
        feed.cache.advance(feed.tokens)
        rows, wanted = np.tile(self.logits, (feed.wanted, 1)), self.wanted.encode()
        for row, end in zip(rows[::-1], range(feed.cache.length, 0, -1), strict=False):
            written = b"".join(self.spellings[token] for token in feed.cache.entries[feed.prompt_length : end])
            rest = wanted[len(written) :] if wanted.startswith(written) else b""
            for length in range(1, min(len(rest), 40) + 1):
                if rest[:length] in self.ids:
                    row[self.ids[rest[:length]]] += 50 * length
        return [rows]


def babbling(model, leanings=('"', "}", "]", ",", "\\")):
    return replace(model, backend=Noise(model, leanings), module=None, adapter=None, context_length=10_000, settings={})


def reply_to(model, seed=0, max_tokens=400, **asked):
    asked = {"messages": HELLO} | asked if model.tokenizer.chat_template else {"text": "Hello"} | asked
    options = {"temperature": 1.0, "top_k": 0, "seed": seed} | asked.pop("options", {})
    pipeline, answer = Pipeline(model), Answer(model, Request(max_tokens=max_tokens, options=options, **asked))
    pipeline.add(answer)
    while pipeline:
        pipeline.step()
    if answer.reply.error:
        raise answer.reply.error
    return answer.reply


FORMATS = jsonschema.FormatChecker(["uuid", "ipv4", "email"])
for name, kind in (("date", date), ("date-time", datetime), ("time", time)):
    FORMATS.checks(name, ValueError)(
        lambda text, kind=kind: not isinstance(text, str) or kind.fromisoformat(text.upper())
    )


def validate(text, schema):
    value = json.loads(text)
    json.dumps(value, allow_nan=False, ensure_ascii=False).encode()
    jsonschema.Draft202012Validator(schema, format_checker=FORMATS).validate(value)
    return value


@st.composite
def _numbers(draw):
    kind = draw(st.sampled_from(["integer", "number"]))
    low = draw(st.integers(-1000, 1000) if kind == "integer" else st.sampled_from([-7.25, -1, 0, 0.1, 0.5, 3, 1e6]))
    width = draw(st.sampled_from([4, 100, 10**12] if kind == "integer" else [0.001, 1, 99.5, 1e300]))
    bounds = {draw(st.sampled_from(["minimum", "exclusiveMinimum", "title"])): low}
    bounds[draw(st.sampled_from(["maximum", "exclusiveMaximum", "default"]))] = low + width
    steps = {"multipleOf": 3} if kind == "integer" and draw(st.booleans()) else {}
    return {"type": kind, **bounds, **steps}


WORDS = st.sampled_from(["a", "name", "two words", "é", "你好", 'q"', "\\", "<s>", "1", "null", "\n"])
_STRINGS = st.sampled_from(
    [
        {},
        {"maxLength": 3},
        {"minLength": 2, "maxLength": 5},
        {"pattern": "^[A-Z]{2}-\\d{2,4}$"},
        {"pattern": "^(yes|no)$", "minLength": 3},
        *({"format": name} for name in FORMATS.checkers),
    ]
).map(lambda more: {"type": "string", **more})
_LEAVES = st.one_of(
    _STRINGS,
    _numbers(),
    st.sampled_from([{"type": "boolean"}, {"type": "null"}, {"type": ["string", "null"]}, {"$ref": "#/$defs/Tree"}]),
    st.lists(WORDS | st.integers(-5, 5) | st.booleans(), min_size=1, max_size=4).map(lambda values: {"enum": values}),
    WORDS.map(lambda word: {"const": word}),
)
_TREE = {"type": "object", "properties": {"kids": {"type": "array", "items": {"$ref": "#/$defs/Tree"}, "maxItems": 1}}}


@st.composite
def objects(draw, parts, names=WORDS):
    properties = draw(st.dictionaries(names, parts, max_size=4))
    required = [name for name in properties if draw(st.booleans())]
    others = draw(st.sampled_from([{}, {"additionalProperties": False}, {"additionalProperties": {"type": "integer"}}]))
    return {"type": "object", "properties": properties, "required": required, **others}


def schemas(names=WORDS):
    def around(parts):
        counts = st.sampled_from([{}, {"minItems": 1}, {"minItems": 2, "maxItems": 3}, {"maxItems": 1}])
        arrays = st.builds(lambda item, counts: {"type": "array", "items": item, **counts}, parts, counts)
        tuples = st.lists(parts, min_size=1, max_size=2).map(lambda items: {"type": "array", "prefixItems": items})
        unions = st.lists(parts, min_size=2, max_size=3).map(lambda options: {"anyOf": options})
        return objects(parts, names) | arrays | tuples | unions

    return st.recursive(_LEAVES, around, max_leaves=6)


def whole(schema):
    return {**schema, "$defs": {"Tree": _TREE}}
