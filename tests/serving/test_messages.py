"""Anthropic's protocol, through the real client, which checks each answer against its types."""

import anthropic
import pytest

from tests.serving.support import CALL, CITY, HELLO, THOUGHT, claude, each_writing, last_prompt, serving, writing

WEATHER = {"name": "weather", "description": "Is it raining?", "input_schema": CITY}
ASK = {"model": "talks", "messages": HELLO, "max_tokens": 32000}
CACHED = {"cache_control": {"type": "ephemeral"}}


@pytest.fixture(scope="module")
def models(agent):
    replies = {"talks": "Heavy rain, 北京.", "calls": f"{THOUGHT}One moment.\n{CALL}\n{CALL}"}
    return each_writing(agent, replies)


@pytest.fixture(scope="module")
def client(models):
    with serving(models) as client, claude(client) as own:
        yield own


def both_ways(client, **asked):
    with client.messages.stream(**ASK | asked) as stream:
        return stream.get_final_message(), client.messages.create(**ASK | asked)


def test_a_reply_its_ending_and_its_tokens(client, models):
    counted = client.messages.count_tokens(model="talks", messages=HELLO, system="Be brief.").input_tokens
    for message in both_ways(client, system="Be brief."):
        assert ([block.text for block in message.content], message.stop_reason) == (["Heavy rain, 北京."], "end_turn")
        assert message.usage.input_tokens + message.usage.cache_read_input_tokens == counted
        assert message.usage.output_tokens == len(models["talks"].adapter)
    assert len(models["talks"].backend.prompts[-1]) == counted and message.usage.input_tokens == 1
    assert [message.stop_reason for message in both_ways(client, max_tokens=2)] == ["max_tokens"] * 2
    for message in both_ways(client, stop_sequences=["snow", "rain"]):
        assert (message.content[0].text, message.stop_reason, message.stop_sequence) == (
            "Heavy ",
            "stop_sequence",
            "rain",
        )


def test_a_prompt_that_is_too_long_is_still_counted(client):
    messages = [{"role": "user", "content": "rain " * 5000}]
    short, long = (
        client.messages.count_tokens(model="talks", messages=[{"role": "user", "content": "rain " * count}])
        for count in (5000, 10000)
    )
    assert short.input_tokens > 4096 and long.input_tokens == pytest.approx(2 * short.input_tokens, abs=30)
    with pytest.raises(anthropic.BadRequestError, match="prompt is too long"):
        client.messages.create(**ASK | {"messages": messages})


@pytest.mark.parametrize("display", ["summarized", "omitted"])
def test_reasoning_and_calls_are_blocks_and_go_back_in(client, models, display):
    asked = {"tools": [WEATHER], "thinking": {"type": "enabled", "budget_tokens": 1024, "display": display}}
    for message in both_ways(client, model="calls", **asked):
        thought, text, *calls = message.content
        assert (thought.thinking, text.text) == ("" if display == "omitted" else "Hm, rain?", "One moment.")
        assert [(call.name, call.input) for call in calls] == [("weather", {"city": "北京"})] * 2
        assert message.stop_reason == "tool_use" and len({call.id for call in calls}) == 2
        results = [
            {"type": "tool_result", "tool_use_id": calls[0].id, "content": [{"type": "text", "text": "Rain"}]},
            {"type": "tool_result", "tool_use_id": calls[1].id, "content": "No such city", "is_error": True},
            {"type": "text", "text": "So?"},
        ]
        turns = [*HELLO, {"role": "assistant", "content": message.content}, {"role": "user", "content": results}]
        client.messages.create(**ASK | asked | {"messages": turns})
        expected = [
            f"assistant\n{THOUGHT}One moment.{CALL}{CALL}",
            "tool\nRain",
            "tool\nError: No such city",
            "user\nSo?",
        ]
        assert "<|im_end|>\n<|im_start|>".join(expected) in last_prompt(models["talks"])
    one = {"type": "auto", "disable_parallel_tool_use": True}
    assert len(client.messages.create(**ASK | asked | {"model": "calls"}, tool_choice=one).content) == 3


@pytest.mark.parametrize("stream", [False, True])
def test_the_clients_own_tool_runner_goes_on_without_a_thread(client, models, stream):
    @anthropic.beta_tool
    def weather(city: str) -> str:
        """Is it raining?"""
        return f"Rain in {city}"

    asked = ASK | {"model": "calls", "tools": [weather], "stream": stream, "max_iterations": 2}
    assert client.beta.messages.tool_runner(**asked).until_done().stop_reason == "tool_use"
    assert last_prompt(models["talks"]).count("Rain in 北京") == 2


@pytest.mark.parametrize("shape", [{}, {"format": {"type": "json_schema", "schema": {"enum": ["wet"]}}}])
def test_reasoning_is_closed_when_its_budget_is_spent(agent, shape):
    model = writing(agent, "<think>\n" + "rain 🦩 " * 40)
    longest = len(agent.tokenizer.backend_tokenizer.encode(" 🦩", add_special_tokens=False))
    with serving({"talks": model}) as server, claude(server) as client:
        for budget in range(20, 21 + longest):
            asked = {"thinking": {"type": "enabled", "budget_tokens": budget}, "output_config": shape}
            for message in both_ways(client, max_tokens=60, **asked):
                thought, answer = message.content
                assert budget <= message.usage.output_tokens_details.thinking_tokens <= budget + longest
                assert ("rain 🦩 " * 40).startswith(thought.thinking)
                assert answer.text == '"wet"' if shape else "rain" in answer.text


def test_a_budget_that_is_not_spent_changes_nothing(client):
    asked = ASK | {"model": "calls"}
    free = client.messages.create(**asked)
    spent = free.usage.output_tokens_details.thinking_tokens
    limited = client.messages.create(**asked, thinking={"type": "enabled", "budget_tokens": spent + 1})
    assert limited.content == free.content


def test_a_final_assistant_message_is_continued_and_thinking_can_be_turned_off(client, models):
    client.messages.create(**ASK | {"messages": [*HELLO, {"role": "assistant", "content": "The weather is"}]})
    assert last_prompt(models["talks"]).endswith("The weather is")
    client.messages.create(**ASK, thinking={"type": "disabled"}, output_config={"effort": "low"})
    assert last_prompt(models["talks"]).endswith("<think>\n\n</think>\n\n")


def test_what_claude_code_sends(client, models):
    def text(said):
        return {"type": "text", "text": said, **CACHED}

    later = WEATHER | {"name": "later", "description": "Found by a search.", "defer_loading": True}
    asked = ASK | {
        "system": [text("x-anthropic-billing-header: cch=1;"), text("Be brief.")],
        "tools": [WEATHER | CACHED, later],
    }
    asked |= {"thinking": {"type": "adaptive"}, "output_config": {"effort": "high"}, "metadata": {"user_id": "u"}}
    asked |= {"context_management": {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]}}

    def prompt_with(*messages):
        client.beta.messages.create(**asked | {"messages": [*HELLO, *messages]})
        return last_prompt(models["talks"])

    prompt = prompt_with({"role": "system", "content": [text("It is Monday.")]})
    assert all(part in prompt for part in ("Is it raining?", "system\nBe brief.", "It is Monday."))
    assert "cch" not in prompt and "Found by a search." not in prompt
    search = {"role": "assistant", "content": [{"type": "tool_use", "id": "1", "name": "weather", "input": {}}]}
    found = {"type": "tool_result", "tool_use_id": "1", "content": [{"type": "tool_reference", "tool_name": "later"}]}
    assert "Found by a search." in prompt_with(search, {"role": "user", "content": [found]})
    changes = [
        {"type": "tool_removal", "tool": {"type": "tool_reference", "name": "weather"}},
        {"type": "tool_addition", "tool": {"type": "tool_definition", "definition": later | {"description": "New."}}},
    ]
    prompt = prompt_with({"role": "system", "content": changes})
    assert "New." in prompt and "Is it raining?" not in prompt


@pytest.mark.parametrize(
    ("name", "value", "cause"),
    [
        ("messages", [{"role": "user", "content": [{"type": "image", "source": {}}]}], "no images"),
        (
            "messages",
            [
                {
                    "role": "user",
                    "content": [{"type": "tool_result", "tool_use_id": "1", "content": [{"type": "image"}]}],
                }
            ],
            "no images",
        ),
        ("tools", [{"type": "web_search_20250305", "name": "web_search"}], "web_search_20250305"),
        ("tools", [{"name": "weather"}], "input_schema is missing"),
        ("mcp_servers", [{"type": "url"}], "mcp_servers"),
        ("container", "c", "container"),
        ("thread", {"type": "continue", "previous_message_id": "msg_1"}, "thread.*stores nothing"),
        ("context_management", {"edits": [{"type": "compact_20260112"}]}, "context_management"),
        ("tool_choice", {"type": "tool", "name": "weather"}, "not among"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(client, name, value, cause):
    with pytest.raises(anthropic.BadRequestError, match=cause) as refused:
        client.messages.create(**ASK, extra_body={name: value})
    assert (refused.value.body["type"], refused.value.body["error"]["type"]) == ("error", "invalid_request_error")


def test_models(client):
    assert [model.id for model in client.models.list()] == ["talks", "calls"]
    for ask in (lambda: client.models.retrieve("other"), lambda: client.messages.create(**ASK | {"model": "other"})):
        with pytest.raises(anthropic.NotFoundError, match="talks", check=lambda error: error.type == "not_found_error"):
            ask()
