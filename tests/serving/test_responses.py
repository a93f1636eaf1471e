"""OpenAI's Responses protocol, through the real client, which checks each answer against its types."""

import json

import openai
import pytest

from tests.serving.support import CALL, CITY, HELLO, THOUGHT, each_writing, last_prompt, send, serving

WEATHER = {"type": "function", "name": "weather", "description": "Is it raining?", "parameters": CITY, "strict": False}


@pytest.fixture(scope="module")
def models(agent):
    replies = {"talks": "Heavy\u2028rain, 北京.", "calls": f"{THOUGHT}One moment.\n{CALL}\n{CALL}", "silent": ""}
    replies["codex"] = CALL.replace("weather", "sky__weather")
    return each_writing(agent, replies)


@pytest.fixture(scope="module")
def client(models):
    with serving(models) as client:
        yield client


def test_a_reply_is_that_of_chat_completions(client, models):
    chat = client.chat.completions.create(model="talks", messages=[{"role": "system", "content": "Be brief."}, *HELLO])
    prompt = last_prompt(models["talks"])
    asked = {"model": "talks", "instructions": "Be brief.", "input": "Hello"}
    response = client.responses.create(**asked, metadata={"a": "b"})
    assert (response.status, response.output_text) == ("completed", chat.choices[0].message.content)
    assert (response.instructions, response.metadata, last_prompt(models["talks"])) == ("Be brief.", {"a": "b"}, prompt)
    assert response.usage.total_tokens == chat.usage.total_tokens
    assert response.usage.input_tokens == client.responses.input_tokens.count(**asked).input_tokens
    assert response.usage.input_tokens_details.cached_tokens == response.usage.input_tokens - 1
    assert client.responses.create(model="silent", input="Hello").output[0].content[0].text == ""
    lines = send(client, "/v1/responses", asked | {"stream": True})[2].decode().splitlines()
    assert all(line.startswith(("event: response.", "data: {")) for line in lines if line)


def test_reasoning_and_calls_are_items_and_go_back_in_as_one_turn(client, models):
    asked = {"model": "calls", "input": HELLO, "tools": [WEATHER]}
    with client.responses.stream(**asked) as stream:
        stream.until_done()
    for response in (client.responses.create(**asked), stream.get_final_response()):
        thought, _, *calls = response.output
        assert (thought.content[0].text, response.output_text) == ("Hm, rain?", "One moment.")
        assert [(call.name, json.loads(call.arguments)) for call in calls] == [("weather", {"city": "北京"})] * 2
        assert len({call.call_id for call in calls}) == 2
        results = [{"type": "function_call_output", "call_id": call.call_id, "output": "Rain"} for call in calls]
        client.responses.create(**asked | {"model": "talks", "input": [*HELLO, *response.output, *results]})
        turn = f"assistant\n{THOUGHT}One moment.{CALL}{CALL}<|im_end|>\n" + "<|im_start|>tool\nRain<|im_end|>\n" * 2
        assert turn in last_prompt(models["talks"])
    assert len(client.responses.create(**asked, parallel_tool_calls=False).output) == 3


def test_a_stream_opens_fills_and_closes_each_item_in_turn(client):
    events = list(client.responses.create(model="calls", input="Hello", tools=[WEATHER], stream=True))
    assert [event.sequence_number for event in events] == [*range(len(events))]
    assert (events[0].type, events[-1].type) == ("response.created", "response.completed")
    for index, item in enumerate(events[-1].response.output):
        first, *middle, last = (event for event in events if getattr(event, "output_index", None) == index)
        assert (first.type, first.item.id, last.item) == ("response.output_item.added", item.id, item)
        assert last.sequence_number - first.sequence_number == len(middle) + 1
        deltas = [event.delta for event in middle if event.type.endswith(".delta")]
        assert "".join(deltas) == (item.arguments if item.type == "function_call" else item.content[0].text)


def test_a_reply_that_is_cut_is_incomplete(client):
    asked = {"model": "talks", "input": "Hello", "max_output_tokens": 2}
    *_, last = client.responses.create(**asked, stream=True)
    assert last.type == "response.incomplete"
    for response in (client.responses.create(**asked), last.response):
        assert (response.status, response.incomplete_details.reason) == ("incomplete", "max_output_tokens")
        assert response.output[0].status == "incomplete"


def test_what_codex_sends(client, models):
    def said(role, *texts):
        return {
            "type": "message",
            "id": "1",
            "role": role,
            "content": [{"type": "input_text", "text": one} for one in texts],
        }

    asked = {
        "model": "codex",
        "input": [said("developer", "A"), said("developer", "B", "C"), said("user", "D"), said("user", "E")],
    }
    asked |= {"tools": [WEATHER, {"type": "namespace", "name": "sky", "description": "Above us.", "tools": [WEATHER]}]}
    asked |= {"reasoning": {"summary": "auto"}, "store": False, "include": ["reasoning.encrypted_content"]}
    (call,) = client.responses.create(
        **asked, text={"verbosity": "low"}, extra_body={"client_metadata": {"a": "b"}}
    ).output
    assert (call.namespace, call.name) == ("sky", "weather")
    asked["input"] += [call, {"type": "function_call_output", "call_id": call.call_id, "output": "Rain"}]
    client.responses.create(**asked)
    expected = (
        "Above us.",
        "system\nA\nB\nC<|im_end|>",
        "user\nD\nE<|im_end|>",
        CALL.replace("weather", "sky__weather"),
    )
    assert all(part in last_prompt(models["codex"]) for part in expected)


@pytest.mark.parametrize(
    ("name", "value", "cause"),
    [
        *((name, "resp_1", "stores nothing") for name in ("previous_response_id", "conversation")),
        *((name, True, "stores nothing") for name in ("store", "background")),
        ("prompt", {"id": "p"}, "stores nothing"),
        ("input", [{"type": "item_reference", "id": "msg_1"}], "item_reference"),
        ("input", [{"role": "user", "content": [{"type": "input_image", "image_url": "cat.png"}]}], "no images"),
        ("input", [{"type": "reasoning", "summary": []}], "no text"),
        *(("tools", [{"type": kind}], kind) for kind in ("web_search", "file_search", "mcp", "custom")),
        ("tools", [WEATHER, WEATHER | {"description": "Another"}], "Two tools"),
        ("tool_choice", "required", "no tool"),
        ("tool_choice", {"type": "function", "name": "weather"}, "not among"),
        ("tool_choice", {"type": "web_search"}, "tool_choice.type"),
        ("include", ["message.output_text.logprobs"], "chat/completions"),
        ("reasoning", {"effort": "low"}, "no low effort"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(client, name, value, cause):
    with pytest.raises(openai.BadRequestError, match=cause, check=lambda error: error.param == name):
        client.responses.create(model="talks", input="Hello", extra_body={name: value})


def test_routes_that_it_lacks_say_why(client):
    for ask, cause in (
        (lambda: client.responses.retrieve("resp_1"), "stores nothing"),
        (lambda: client.embeddings.create(model="talks", input="a"), "no embeddings"),
        (lambda: client.images.generate(model="talks", prompt="a"), "no images"),
        (lambda: client.post("/v1/messages", cast_to=object), "the routes are"),
    ):
        with pytest.raises(openai.NotFoundError, match=cause):
            ask()
