"""Strict and forced calls in each style of arguments, as the reader of replies and a validator judge them."""

import functools
import json

import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from lmkin.generation.model import TextModel
from lmkin.generation.request import RequestError
from lmkin.text.encoding import reply_format, samples_of
from lmkin.text.learning import up_to_end
from lmkin.text.light_tokenizer import LightTokenizer
from tests.generation.noise import HELLO, babbling, objects, reply_to, schemas, validate, whole
from tests.text.support import CONTROLS, READABLE, template

NAMES = st.sampled_from(["a", "name", "max-age", "é"])
PARAMETERS = objects(schemas(NAMES), NAMES).map(whole)
TRIP = {
    "type": "object",
    "properties": {
        "city": {"type": "string"},
        "days": {"type": "integer", "minimum": 1},
        "by": {"enum": ["train", "bus"]},
        "note": {"type": ["string", "null"]},
        "with": {"type": "array", "items": {"type": "integer"}},
        "sure": {"type": "boolean"},
    },
    "required": ["city", "days"],
}
BACK = {"type": "object", "properties": {"any": {"type": "string"}}}
GOOD = {"city": "São Paulo's 42", "days": 12, "by": "bus", "note": "a b", "with": [1, 2]}


def byte_model(source, controls=CONTROLS):
    backend = Tokenizer(models.BPE({text: n for n, text in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}, []))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    backend.add_tokens(
        [
            "</think>",
            "</parameter>",
            "</value>",
            "</p>",
            "</a>",
            "</note>",
            "</name>",
            "</max-age>",
            "</é>",
            '", "',
            "},",
        ]
    )
    backend.add_special_tokens(["<|bos|>", "<|eos|>", *sorted(set(controls.findall(source)))])
    tokenizer = LightTokenizer(backend, source, {"bos_token": "<|bos|>", "eos_token": "<|eos|>"})
    sizes = {"vocabulary": backend.get_vocab_size(), "context_length": 0}
    model = TextModel(backend=None, tokenizer=tokenizer, stop_ids=[tokenizer.eos_token_id], **sizes)
    return babbling(model, ('"', "}", "]", ",", ")", "</", "<|"))


@functools.cache
def model_for(name):
    return byte_model(READABLE[name])


def tool(name, parameters, strict=True):
    return {
        "type": "function",
        "function": {"name": name, "description": "A", "parameters": parameters, "strict": strict},
    }


def written(model, *arguments, name="trip", **message):
    """What the template makes of such a reply, with the token that ends it."""
    calls = [{"name": name, "arguments": one} for one in arguments]
    text = samples_of(model.tokenizer, with_tools=True).written(
        {"role": "assistant", "content": "", "tool_calls": calls} | message
    )
    return "".join(up_to_end(reply_format(model.tokenizer, with_tools=True), text))


def wanting(model, text, **asked):
    model.backend.wanted = text
    try:
        return reply_to(
            model, **{"tools": [tool("trip", TRIP), tool("trip_back", BACK, False)], "max_tokens": 999} | asked
        )
    finally:
        model.backend.wanted = ""


def calls_of(reply):
    return [(call.name, json.loads(call.arguments)) for call in reply.parts.calls]


def check_generated_calls(model, count):
    finishes = []

    @settings(max_examples=count, phases=[Phase.generate])
    @given(first=PARAMETERS, second=PARAMETERS, seed=st.integers(0, 999), names=st.sampled_from([["f"], ["f", "f2"]]))
    def check(first, second, seed, names):
        known = {"f": first, "f2": second}
        tools = [tool(name, parameters) for name, parameters in known.items()]
        reply = reply_to(model, seed + len(finishes), 900, tools=tools, must_call=names, one_call=bool(seed % 2))
        finishes.append(reply.finish)
        assert reply.finish == "length" or (reply.finish == "tool_calls" and not reply.parts.text), reply.text
        for call in reply.parts.calls:
            assert call.name in names
            validate(call.arguments, known[call.name])

    check()
    assert finishes.count("tool_calls") > len(finishes) / 2


def check_its_own_way(model):
    """The grammar lets through what the template writes, and mends what does not fit."""
    form = reply_format(model.tokenizer, with_tools=True)
    twice = [GOOD, {"city": "a", "days": 1}][: 1 if form.calls.separator is None else 2]
    thought = {"reasoning_content": 'A {"trip": 1} it is.'} if form.reasoning else {}
    for must_call in ((), ["trip"]):
        reply = wanting(model, written(model, *twice, **thought), must_call=must_call)
        assert (calls_of(reply), reply.finish) == ([("trip", one) for one in twice], "tool_calls"), repr(reply.text)
        assert reply.parts.reasoning == thought.get("reasoning_content", "")
    reply = wanting(model, written(model, {"city": "Oslo", "days": -3}), one_call=True)
    (call,) = reply.parts.calls
    assert validate(call.arguments, TRIP if call.name == "trip" else {})["city"] == "Oslo"
    for text in ("A trip? [Not] {now}.", '{"name": "Bob"}'):
        reply = wanting(model, written(model, content=text))
        assert (reply.parts.text, reply.finish) == (text, "stop")
    assert calls_of(wanting(model, written(model, {"any": "a"}, name="trip_back"))) == [("trip_back", {"any": "a"})]
    reply = wanting(model, written(model, content=json.dumps(GOOD), **thought), json_schema=TRIP, tools=())
    assert (json.loads(reply.parts.text), reply.finish) == (GOOD, "stop")


@pytest.mark.parametrize("name", READABLE)
def test_a_forced_call_fits_generated_parameters(name):
    check_generated_calls(model_for(name), 6)


@pytest.mark.parametrize("name", READABLE)
def test_a_model_writes_in_its_own_way(name):
    check_its_own_way(model_for(name))


@pytest.mark.parametrize("prompt", ["", "<think>\\n"], ids=["the model opens it", "the template does"])
def test_reasoning_is_free_but_cannot_be_the_end(prompt):
    model, thought = byte_model(template("<c>{{ f | tojson }}</c>", prompt="{{ '" + prompt + "' }}")), "No {JSON} here"
    for ending in ("</think>\n\nProse", "<|close|>", "<|eos|>"):
        reply = wanting(model, "<think>" * (not prompt) + thought + ending, json_schema={"const": [1]}, tools=())
        assert reply.parts.reasoning.startswith(thought)
        assert (reply.finish, reply.parts.text) == ("stop", "[1]")


@pytest.mark.parametrize("name", ["json in tags", "bare json", "channels"])
def test_with_a_schema_and_tools_a_reply_is_either(name):
    model, schema = model_for(name), {"properties": {"says": {"type": "string"}}, "required": ["says"]}
    answer = {"says": " <tool_call> a "}
    reply = wanting(model, written(model, content=json.dumps(answer)), json_schema=schema)
    assert json.loads(reply.parts.text) == answer and not reply.parts.calls
    assert calls_of(wanting(model, written(model, GOOD), json_schema=schema)) == [("trip", GOOD)]


@pytest.mark.parametrize("name", ["json in tags", "xml", "python", "own quotes"])
def test_arguments_come_in_the_models_order_and_only_once(name):
    model, backwards = model_for(name), dict(reversed(GOOD.items()))
    assert calls_of(wanting(model, written(model, backwards), one_call=True)) == [("trip", GOOD)]
    reply = wanting(model, written(model, {"days": 1, "dayz": 2}).replace("dayz", "days"), one_call=True)
    assert reply.parts.calls[0].arguments.count('"days": ') == 1 and validate(reply.parts.calls[0].arguments, TRIP)


@pytest.mark.parametrize("must_call", [(), ["trip"]])
def test_a_model_that_wants_to_talk_after_its_call_is_not_pressed_into_another(must_call):
    model = model_for("json in tags")
    text = written(model, GOOD).removesuffix("<|close|>") + "\nDone."
    assert all(calls_of(wanting(model, text, seed=seed, must_call=must_call)) == [("trip", GOOD)] for seed in range(4))


def test_a_call_that_the_grammar_did_not_see_coming_is_checked_afterwards():
    model, text = model_for("bare json"), '{"parameters": {"days": %d, "city": "a"}, "name": "trip"}<|close|>'
    assert calls_of(wanting(model, text % 2)) == [("trip", {"days": 2, "city": "a"})]
    with pytest.raises(RequestError, match="do not fit"):
        wanting(model, text % 0)


def test_only_a_strict_tool_is_refused_for_its_parameters():
    model, odd = model_for("xml"), {"type": "object", "properties": {"a": {"type": "array", "uniqueItems": True}}}
    assert calls_of(
        wanting(model, written(model, {"a": "b"}, name="f"), tools=[tool("f", odd, False)], must_call=["f"])
    )
    unions = {str(n): {"anyOf": [{"$ref": f"#/$defs/{n + 1}"}] * 2} for n in range(30)} | {"30": {"type": "null"}}
    for asked, message in (
        ({"tools": [tool("f", {"properties": {"a": {"$ref": "#/$defs/0"}}, "$defs": unions})]}, "multiply"),
        ({"tools": [tool("f", odd)]}, "In the tool 'f': the schema's 'uniqueItems' at #/properties/a"),
        ({"tools": [tool("f", {"properties": {"a": {"type": "string", "pattern": "(?=a)"}}})]}, "'pattern'"),
        ({"tools": [tool("f", {"patternProperties": {"a": {}}})]}, "'patternProperties'"),
        ({"tools": [tool("f", {})], "must_call": ["g"]}, "'g' must be called"),
        ({"json_schema": {}, "messages": [*HELLO, {"role": "assistant", "content": "{"}]}, "continued"),
    ):
        with pytest.raises(RequestError, match=message):
            reply_to(model, **asked)
