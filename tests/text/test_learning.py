"""Formats are learned from templates, and whatever a template writes is read back, however it is cut into pieces."""

import functools
import json
import os
import re
from pathlib import Path

import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from lmkin import ToolCallFormat
from lmkin.text.call_learning import as_call_format
from lmkin.text.formats import ReplyFormat
from lmkin.text.learning import TOOLS, learn_calls, learn_replies, up_to_end, without_empty_block
from lmkin.text.reply_parts import Parts, ReplySorter, ToolCall
from tests.text.support import READABLE, UNREADABLE, learned, read, template

TEXT = st.text("ab1 \n\"'\\<>/{}:,é🙂", max_size=12)
WORDS = TEXT.map(lambda text: f"x{text}y")
KEYS = st.sampled_from(["a", "city", "name", "x_1", "max-age"])
LEAVES = TEXT | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | st.booleans() | st.none()
VALUES = st.recursive(
    LEAVES, lambda inner: st.lists(inner, max_size=2) | st.dictionaries(KEYS, inner, max_size=2), max_leaves=4
)
CALLS = st.lists(st.dictionaries(KEYS, VALUES, max_size=3), max_size=2)
WIDTHS = st.lists(st.integers(1, 9), min_size=1, max_size=4)
TYPES = {
    str: "string",
    int: "integer",
    float: "number",
    bool: "boolean",
    list: "array",
    dict: "object",
    type(None): "null",
}
NAMES = ("get", "get.all-2")


@functools.cache
def format_of(name):
    return learned(READABLE[name])


def check_round_trip(samples, form, thought, words, arguments, widths):
    arguments = arguments[: 2 if samples.dialect.takes_several_calls else 1]
    calls = [{"name": name, "arguments": one} for name, one in zip(NAMES, arguments, strict=False)]
    schemas = {
        call["name"]: {
            "type": "object",
            "properties": {k: {"type": TYPES[type(v)]} for k, v in call["arguments"].items()},
        }
        for call in calls
    }
    words = words if not calls or (form.calls.after_text is not None and not form.has_channels) else ""
    message = {"role": "assistant", "content": words, "reasoning_content": thought, "tool_calls": calls}
    text = up_to_end(form, samples.with_tools(TOOLS).written(message))[0]
    parts = read(form, text if thought else without_empty_block(form, text), schemas, widths)
    assert (parts.reasoning, parts.text.strip()) == (thought or "", words), text
    found = [{"name": call.name, "arguments": json.loads(call.arguments)} for call in parts.calls]
    assert json.dumps(found, sort_keys=True) == json.dumps(calls, sort_keys=True), text
    for index, call in enumerate(parts.calls):
        pieces = [piece for piece in parts.call_pieces if piece.index == index]
        assert [piece.name for piece in pieces] == [call.name] + [""] * (len(pieces) - 1)
        assert "".join(piece.arguments for piece in pieces) == call.arguments


@pytest.mark.parametrize("name", READABLE)
@settings(max_examples=30, deadline=None, derandomize=True)
@given(thought=st.none() | WORDS, words=WORDS, arguments=CALLS, widths=WIDTHS)
def test_what_a_template_writes_is_read_back(name, thought, words, arguments, widths):
    samples, form = format_of(name)
    assert form.calls, form.refusal
    check_round_trip(samples, form, thought, words, arguments, widths)


@pytest.mark.parametrize("name", UNREADABLE)
def test_calls_that_cannot_be_read_back_are_refused(name):
    form = learned(UNREADABLE[name])[1]
    assert form.calls is None and "does not offer the model tools" in form.refusal


@pytest.mark.skipif("LMKIN_TEMPLATES" not in os.environ, reason="LMKIN_TEMPLATES names no folder of real templates")
@settings(max_examples=12, deadline=None, derandomize=True, phases=[Phase.generate])
@given(
    words=WORDS,
    arguments=st.lists(
        st.dictionaries(KEYS, WORDS | st.integers() | st.lists(st.booleans(), max_size=2), max_size=3), max_size=2
    ),
    widths=WIDTHS,
)
def test_no_real_template_is_misread(words, arguments, widths):
    for samples, form in real_formats():
        check_round_trip(samples, form, None, words, arguments, widths)


@functools.cache
def real_formats():
    tokens = re.compile(
        r"<[|｜][^<>\s]*[|｜]>|<\|\w+>|<\w+\|>|\[[A-Z_]+\]|<(?:seed:eos|sep|SPECIAL_\d+|end_of_\w+)>|\[e~\["
    )
    found = [
        learned(file.read_text("utf-8"), controls=tokens)
        for file in Path(os.environ["LMKIN_TEMPLATES"]).glob("*.jinja")
    ]
    return [(samples, form) for samples, form in found if form.calls]


def test_a_stated_format_counts_only_if_it_reads_the_templates_calls():
    samples = learned(READABLE["json in tags"])[0]
    right, wrong = (ToolCallFormat(start=f"<{tag}>", end=f"</{tag}>") for tag in ("tool_call", "call"))
    assert learn_calls(samples, learn_replies(samples), right, guess=False).calls == as_call_format(right)
    assert "is not read back" in learn_calls(samples, learn_replies(samples), wrong, guess=False).refusal
    assert learned(UNREADABLE["no calls"], right)[1].refusal


@pytest.mark.parametrize(
    ("source", "reasoning", "ends"),
    [
        (READABLE["xml"], ("<think>\n", "\n</think>\n\n"), ("<|close|>",)),
        (
            READABLE["channels"],
            ("<|channel|>analysis<|message|>", "<|end|><|start|>assistant"),
            ("<|return|>", "<|call|>"),
        ),
        (template("", thought="", prompt="<think>\n"), ("<think>\n", "\n</think>\n\n"), ("<|close|>",)),
        (template("", thought="{# [THINK] #}"), ("[THINK]", "[/THINK]"), ("<|close|>",)),
        (
            template("", thought="{{ '<|a|>' ~ m.thinking ~ '<|b|>' if m.thinking }}"),
            ("<|a|>", "<|b|>"),
            ("<|close|>",),
        ),
        ("{% for m in messages %}<|{{ m.role }}|>{{ m.content }}{% endfor %}", None, ("<|user|>",)),
        ("{% for m in messages %}<{{ m.role }}>{{ m.content }}</{{ m.role }}>{% endfor %}", None, ("</assistant>",)),
    ],
)
def test_the_markers_of_reasoning_and_the_ends_of_a_turn(source, reasoning, ends):
    form = learned(source)[1]
    assert (form.reasoning, form.ends) == (reasoning, ends)


CALL, WRITTEN = ToolCall("add", '{"a": "é"}'), '{"name": "add", "arguments": {"a": "é"}}'
TAGGED = f"<tool_call>{WRITTEN}</tool_call>"
ANALYSIS = "<|channel|>analysis<|message|>Hm<|end|><|start|>assistant"
SCHEMAS = {
    "add": {
        "properties": {"a": {"$ref": "#/$defs/A"}, "n": {"anyOf": [{"type": "integer"}, {"type": "null"}]}},
        "$defs": {"A": {"enum": ["1", "é"]}},
    }
}


def xml(**values):
    written = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in values.items())
    return f"<tool_call>\n<function=add>\n{written}</function>\n</tool_call>"


def calling(**arguments):
    return Parts(calls=[ToolCall("add", json.dumps(arguments))])


@pytest.mark.parametrize(
    ("name", "reply", "expected"),
    [
        ("json in tags", "a < b <too ", Parts(text="a < b <too ")),
        ("json in tags", "\n\n    x = 1\n", Parts(text="    x = 1\n")),
        ("json in tags", "<think>\nHm,\n\nso.\n</think>\n\n  Yes <think>", Parts("Hm,\n\nso.", "  Yes <think>")),
        ("json in tags", f"<think>{TAGGED}", Parts(TAGGED)),
        ("json in tags", f"Wait.\n{TAGGED}\n{TAGGED}\nDone", Parts("", "Wait.Done", [CALL, CALL])),
        ("json in tags", f"<tool_call>[{WRITTEN}, {WRITTEN}]</tool_call>", Parts(calls=[CALL, CALL])),
        ("json in tags", """<tool_call>{'arguments': {'a': 'é',}, "name": "add"}""", Parts(calls=[CALL])),
        ("json in tags", r'<tool_call>{"name": "add", "arguments": "{\"a\": \"é\"}"}</tool_call>', Parts(calls=[CALL])),
        ("json in tags", TAGGED.replace("é", "</tool_call>"), calling(a="</tool_call>")),
        ("json in tags", TAGGED.replace("é", r"\ud83d\ude42\d"), Parts(calls=[ToolCall("add", r'{"a": "🙂\\d"}')])),
        (
            "json in tags",
            f"<tool_call>{{broken</tool_call>{TAGGED}",
            Parts("", "<tool_call>{broken</tool_call>", [CALL]),
        ),
        ("json in tags", TAGGED.replace('"é"', "NaN"), Parts(text=TAGGED.replace('"é"', "NaN"))),
        ("json in tags", TAGGED.replace("arguments", "argz"), Parts(text=TAGGED.replace("arguments", "argz"))),
        ("json in tags", WRITTEN, Parts(text=WRITTEN)),
        ("bare json", f"{WRITTEN}; {WRITTEN}", Parts(calls=[CALL, CALL])),
        ("bare json", '{"name": "Ada", "age": 36}', Parts(text='{"name": "Ada", "age": 36}')),
        ("bare json", '{"name": "add", "age": 36}', Parts(text='{"name": "add", "age": 36}')),
        ("bare json", f"{WRITTEN} is a call", Parts(text=f"{WRITTEN} is a call")),
        ("bare python", "[add(1, 2)] or [other(a=1)]", Parts(text="[add(1, 2)] or [other(a=1)]")),
        ("python", "<|py|>[add(a=exit())]<|yp|>", Parts(text="<|py|>[add(a=exit())]<|yp|>")),
        ("python", "<|py|>[add(a='''x'y\\x41''', n=(1, None),)]<|yp|>", calling(a="x'yA", n=[1, None])),
        ("name then json", '[CALL]add[ARGS]{"a": "é"}', Parts(calls=[CALL])),
        ("xml", xml(a=1, n=1, other="[1]"), calling(a="1", n=1, other=[1])),
        ("xml", xml(a="  </parameter> x\n", n="None"), calling(a="  </parameter> x\n", n=None)),
        ("xml", xml(n="many"), calling(n="many")),
        ("xml", xml(n=1).removeprefix("<tool_call>"), calling(n=1)),
        ("channels", f"{ANALYSIS}<|channel|>final<|message|>Yes", Parts("Hm", "Yes")),
        (
            "channels",
            f"{ANALYSIS}<|channel|>commentary<|message|>Wait.<|end|><|start|>assistant"
            '<|channel|>commentary to=functions.add <|constrain|>json<|message|>{"a":"é"}',
            Parts("Hm", "Wait.", [CALL]),
        ),
    ],
)
@pytest.mark.parametrize("width", [1, 3, 999])
def test_replies_as_models_really_write_them(name, reply, expected, width):
    assert read(format_of(name)[1], reply, SCHEMAS, [width]) == expected


@pytest.mark.parametrize("name", READABLE)
def test_a_call_is_streamed_while_it_is_written_and_half_a_call_is_no_text(name):
    samples, form = format_of(name)
    message = {"role": "assistant", "tool_calls": [{"name": "add", "arguments": {"a": "one two three"}}]}
    parts = read(form, samples.written(message).partition("three")[0], SCHEMAS, [2], cut=True)
    assert parts == Parts()
    if name != "arguments first":
        assert "".join(piece.arguments for piece in parts.call_pieces).startswith('{"a": "one two')


@pytest.mark.parametrize(("value", "cause"), [("[" * 500 + "]" * 500, "nested"), (r'["\ud800"]', "surrogate")])
@pytest.mark.parametrize("name", ["json in tags", "xml"])
def test_arguments_that_no_client_could_take_are_a_fault(name, value, cause):
    sorter = ReplySorter(format_of(name)[1], SCHEMAS)
    parts = sorter.add(xml(n=value) if name == "xml" else TAGGED.replace('"é"', value), last=True)
    assert parts == Parts() and cause in sorter.fault and sorter.is_over


def test_text_is_not_held_back_longer_than_it_must_be():
    form = format_of("bare python")[1]
    assert ReplySorter(form, SCHEMAS).add("Hello").text == "Hello"
    assert ReplySorter(form, begun="<think>\n").add("Hm</think>Yes") == Parts("Hm", "Yes")
    assert ReplySorter(ReplyFormat()).add("a <b ").text == "a <b "
    assert ReplySorter(format_of("json in tags")[1]).add(TAGGED).calls == []


@given(widths=WIDTHS)
def test_a_stop_string_ends_only_the_answer(widths):
    form = format_of("json in tags")[1]
    assert read(form, f"<think>é\n\nb</think>\n\n{TAGGED}c\n\ndé", SCHEMAS, widths, stops=["\n\n", "é"]) == Parts(
        "é\n\nb", "c", [CALL]
    )
