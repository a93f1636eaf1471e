"""Bodies that are too much or malformed, long lists, and long waits."""

import copy
import json
import tracemalloc

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lmkin.serving import app
from lmkin.serving.protocol import MAX_BODY_BYTES, MAX_VALUES, Refusal
from lmkin.serving.reading import parse
from tests.serving.support import CALL, CITY, HELLO, THOUGHT, claude, scripted, send, serving, writing

FUNCTION = {"name": "weather", "description": "Rain?", "parameters": CITY, "strict": True}
SAMPLING = {"temperature": 1, "top_k": 3, "seed": 1, "logit_bias": {"5": 1}, "user": "u", "stream": False}
FORMAT = {"type": "json_schema", "schema": CITY}
BODIES = {
    "/v1/completions": {"prompt": [[5, 6], "a"], "echo": True, "logprobs": 1, "stop": ["x"], "n": 2, "max_tokens": 2},
    "/v1/chat/completions": {
        "messages": [
            {"role": "system", "content": [{"type": "text", "text": "Hi"}], "name": "a"},
            {
                "role": "assistant",
                "reasoning": "Hm",
                "tool_calls": [{"id": "1", "function": {"name": "weather", "arguments": "{}"}}],
            },
            {"role": "tool", "tool_call_id": "1", "content": "Rain"},
        ],
        "tools": [{"type": "function", "function": FUNCTION}],
        "tool_choice": {
            "type": "allowed_tools",
            "allowed_tools": {"mode": "auto", "tools": [{"function": {"name": "weather"}}]},
        },
        "response_format": {"type": "json_schema", "json_schema": {"schema": CITY}},
        "chat_template_kwargs": {"enable_thinking": True, "reasoning_effort": "high"},
    },
    "/v1/responses": {
        "input": [
            *HELLO,
            {"type": "reasoning", "summary": [], "content": [{"type": "reasoning_text", "text": "Hm"}]},
            {"type": "function_call", "call_id": "1", "name": "weather", "namespace": "sky", "arguments": "{}"},
            {"type": "function_call_output", "call_id": "1", "output": "Rain"},
        ],
        "tools": [{"type": "namespace", "name": "sky", "tools": [{"type": "function", **FUNCTION}]}],
        "tool_choice": {"type": "function", "name": "weather", "namespace": "sky"},
        "text": {"format": FORMAT},
        "reasoning": {"effort": "high"},
        "metadata": {"a": "b"},
        "include": ["a"],
    },
    "/v1/messages": {
        "system": [{"type": "text", "text": "Hi"}],
        "messages": [
            {
                "role": "assistant",
                "content": [
                    {"type": "thinking", "thinking": "Hm"},
                    {"type": "tool_use", "id": "1", "name": "weather", "input": {"city": "a"}},
                ],
            },
            {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "1", "content": "Rain"}]},
        ],
        "tools": [{"name": "weather", "input_schema": CITY}],
        "tool_choice": {"type": "any"},
        "thinking": {"type": "adaptive"},
        "output_config": {"format": FORMAT},
    },
}
NESTED = '{"a":' * 500 + "1" + "}" * 500
# The last ones stand for what only the text of JSON can say.
ODD = [
    None,
    True,
    0,
    -1,
    2**70,
    0.5,
    "",
    " ",
    "\0",
    "<|im_end|>",
    NESTED,
    '{"a": "\\ud800"}',
    "{",
    [],
    [[]],
    [None],
    [{}],
]
ODD += [{}, {"type": []}, {"": None}, {"type": "function"}, "\ud800", "INFINITE", "DEEP"]


def places(value, path=()):
    inner = value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list) else ()
    return [place for key, item in inner for place in [(*path, key), *places(item, (*path, key))]]


def changed(body, place, value):
    parent = body = copy.deepcopy(body)
    for step in place[:-1]:
        parent = parent[step]
    parent[place[-1]] = value
    return json.dumps(body).replace('"INFINITE"', "1e999").replace('"DEEP"', '{"a":' * 185 + "1" + "}" * 185).encode()


@pytest.mark.parametrize("path", BODIES)
def test_no_mistake_gets_a_500(agent, path):
    body = BODIES[path] | SAMPLING | {"max_output_tokens" if "responses" in path else "max_tokens": 2}

    @settings(max_examples=100)
    @given(st.sampled_from(places(body)), st.sampled_from(ODD))
    def check(place, value):
        status, _, answer = send(client, path, changed(body, place, value))
        assert status == 200 or (status == 400 and json.loads(answer)["error"]["message"]), answer

    with serving({"m": writing(agent, THOUGHT + CALL)}) as client:
        assert send(client, path, body)[0] == 200
        check()


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [(NESTED, "nested"), ('{"a": "\\ud800"}', "not valid"), ("[]", "object"), ("{}{}", "not valid")],
    ids=range(4),
)
def test_bad_arguments_of_an_earlier_call_are_named(agent, arguments, cause):
    place = ("messages", 1, "tool_calls", 0, "function", "arguments")
    with serving({"m": writing(agent, "Hi")}) as client:
        status, _, answer = send(
            client, "/v1/chat/completions", changed(BODIES["/v1/chat/completions"], place, arguments)
        )
    assert status == 400 and cause.encode() in answer


@pytest.mark.parametrize("count", [MAX_VALUES - 20, None], ids=["just few enough", "as many as fit"])
@pytest.mark.parametrize(
    ("path", "param", "item"),
    [
        *(("/v1/chat/completions", name, "{}") for name in ("tools", "messages", "stop", "modalities")),
        *(("/v1/completions", "prompt", item) for item in ("1.5", "[]")),
        ("/v1/responses", "input", "1"),
        ("/v1/messages", "system", "{}"),
    ],
)
def test_a_long_list_is_refused_by_name_in_little_memory(path, param, item, count):
    count = count // (1 + (item in ("{}", "[]"))) if count else (MAX_BODY_BYTES - 200) // (len(item) + 1)
    body = {"prompt": "a"} if param == "prompt" else {"input": "a"} if param == "input" else {"messages": HELLO}
    text = json.dumps(body | {param: "LIST"}).replace('"LIST"', f"[{','.join([item] * count)}]").encode()
    tracemalloc.start()
    try:
        with pytest.raises(Refusal, check=lambda refusal: (refusal.status, refusal.param) == (400, param)):
            parse(app.PROTOCOLS[path][0], text)
        assert tracemalloc.get_traced_memory()[1] < 128 * 2**20
    finally:
        tracemalloc.stop()


def test_values_are_counted_inside_arguments_but_not_inside_other_text(agent):
    crowd = json.dumps({"a": [{}] * (MAX_VALUES // 3), 'b\\"': "\\"})
    calls = [{"type": "function_call", "call_id": "1", "name": "f", "arguments": crowd}] * 2
    with serving({"m": writing(agent, "Hi")}) as client:
        assert b"values in all" in send(client, "/v1/responses", {"input": calls})[2]
        assert b"context_length_exceeded" in send(client, "/v1/responses", {"input": ('\\"' + crowd) * 3})[2]


def test_the_event_loop_goes_on_while_a_body_is_read(agent, monkeypatch):
    def read_with_a_visitor(*arguments):
        assert send(client, "/health", method="GET")[0] == 200
        return parse(*arguments)

    monkeypatch.setattr(app, "parse", read_with_a_visitor)
    with serving({"m": writing(agent, "Hi")}) as client:
        assert send(client, "/v1/messages", {"messages": HELLO})[0] == 200


def test_a_list_of_prompts_waits_its_turn_and_lets_others_in(agent):
    model = writing(agent, "one two three")
    model.backend.gate.clear()
    with serving({"m": model}, parallel=2, max_queue=1, speculate=False) as client:
        lenient = client.with_options(_extra_kwargs={"_strict_response_validation": False})
        listed = lenient.completions.create(model="m", prompt=[[5, 6]] * 20, stream=True)
        other = client.chat.completions.create(model="m", messages=HELLO, stream=True)
        model.backend.gate.set()
        assert list(other)[-1].choices[0].finish_reason
        assert sorted(one.choices[0].index for one in listed if one.choices[0].finish_reason) == [*range(20)]
    assert [prompt == [5, 6] for prompt in model.backend.prompts].index(False) < 10


def test_a_stream_shows_signs_of_life_while_it_has_nothing_to_say(agent, monkeypatch):
    monkeypatch.setattr(app, "SILENCE_SECONDS", 0.01)
    model = writing(agent, "Hi")
    model.backend.gate.clear()
    with serving({"m": model}, speculate=False) as client:
        assert b"\n\n: waiting\n\n" in send(client, "/v1/chat/completions", {"messages": HELLO, "stream": True})[2]
        assert b"event: ping" in send(client, "/v1/messages", {"messages": HELLO, "stream": True})[2]
        with client.responses.stream(model="m", input="Hello") as stream:
            assert [event.type for event in stream].count("response.in_progress") > 1
            assert stream.get_final_response().output_text == "Hi"


def test_a_failure_in_a_stream_reaches_each_client_as_its_own_error(agent):
    with serving({"m": scripted(agent, [300, None])}) as client:
        with pytest.raises(Exception, match="NaN", check=lambda error: type(error).__module__.startswith("openai")):
            list(client.responses.create(model="m", input="Hello", stream=True))
        with pytest.raises(Exception, match="NaN", check=lambda error: error.body["error"]["type"] == "api_error"):
            list(claude(client).messages.create(model="m", messages=HELLO, max_tokens=9, stream=True))
