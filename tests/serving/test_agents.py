"""A real small model behind real clients with their default settings: tool loops, and replies that fit a schema."""

import asyncio
import json

import agents
import openai
import pytest
from langchain_openai import ChatOpenAI, OpenAI
from pydantic import BaseModel

from lmkin.generation.opening import open_models
from tests.serving.support import CITY, claude, serving

pytestmark = pytest.mark.real_model

ABOUT = "Get the current weather in a city."
QUESTION = "What is the weather in Paris?"
ASKED = [{"role": "user", "content": QUESTION}]
FACT = [{"role": "user", "content": "Ada is 36 years old. Give her name and her age."}]
FUNCTION = {"name": "get_weather", "description": ABOUT, "parameters": CITY}


class Person(BaseModel):
    """A person's name and age."""

    name: str
    age: int


ADA = Person(name="Ada", age=36)


def get_weather(city: str) -> str:
    """Get the current weather in a city."""
    return json.dumps({"city": city, "sky": "sunny", "celsius": 23 if city == "Paris" else -40})


@pytest.fixture(scope="module")
def client():
    (model,) = open_models("ibm-granite/granite-4.0-350m", low_bit="sym_int8")
    with pytest.MonkeyPatch.context() as patch, serving({"granite": model}) as client:
        for name in ("LANGSMITH_TRACING", "LANGCHAIN_TRACING_V2"):
            patch.setenv(name, "false")
        agents.set_tracing_disabled(True)
        yield client


def langchain(client, kind=ChatOpenAI, **options):
    direct = openai.DefaultHttpxClient(trust_env=False)
    return kind(model="granite", base_url=client.server.url, api_key="none", http_client=direct, **options)


def test_a_tool_loop_through_chat_completions(client):
    asked = {"model": "granite", "tools": [{"type": "function", "function": FUNCTION}]}
    message = client.chat.completions.create(messages=ASKED, **asked).choices[0].message
    (call,) = message.tool_calls
    result = {"role": "tool", "tool_call_id": call.id, "content": get_weather(**json.loads(call.function.arguments))}
    answer = client.chat.completions.create(messages=[*ASKED, message, result], **asked).choices[0]
    assert "23" in answer.message.content and answer.finish_reason == "stop"


def test_a_tool_loop_through_messages(client):
    messages = claude(client).messages
    asked = {
        "model": "granite",
        "max_tokens": 200,
        "tools": [{"name": "get_weather", "description": ABOUT, "input_schema": CITY}],
    }
    with messages.stream(messages=ASKED, **asked) as stream:
        (call,) = stream.get_final_message().content
    result = {"type": "tool_result", "tool_use_id": call.id, "content": get_weather(**call.input)}
    turns = [*ASKED, {"role": "assistant", "content": [call]}, {"role": "user", "content": [result]}]
    answer = messages.create(messages=turns, **asked)
    assert "23" in answer.content[0].text and answer.stop_reason == "end_turn"


@pytest.mark.parametrize("protocol", [agents.OpenAIResponsesModel, agents.OpenAIChatCompletionsModel])
def test_the_agents_sdk_runs_a_strict_tool_and_gets_a_typed_result(client, protocol):
    async def run():
        direct = openai.DefaultAsyncHttpxClient(trust_env=False)
        async with openai.AsyncOpenAI(base_url=client.server.url, api_key="none", http_client=direct) as own:
            model = protocol("granite", own)
            forecaster = agents.Agent(name="Forecaster", model=model, tools=[agents.function_tool(get_weather)])
            streamed = agents.Runner.run_streamed(forecaster, QUESTION)
            async for _ in streamed.stream_events():
                pass
            typed = await agents.Runner.run(agents.Agent(name="Clerk", model=model, output_type=Person), FACT)
            return streamed.final_output, typed.final_output

    forecast, person = asyncio.run(run())
    assert "23" in forecast and person == ADA


def test_each_client_parses_a_reply_into_its_type(client):
    asked = {"model": "granite", "messages": FACT}
    assert client.chat.completions.parse(**asked, response_format=Person).choices[0].message.parsed == ADA
    assert client.responses.parse(model="granite", input=FACT, text_format=Person).output_parsed == ADA
    assert claude(client).messages.parse(**asked, max_tokens=99, output_format=Person).parsed_output == ADA


@pytest.mark.parametrize("responses", [False, True], ids=["chat", "responses"])
def test_every_form_of_langchains_structured_output(client, responses):
    model = langchain(client, use_responses_api=responses)
    for method in ("json_schema", "function_calling"):
        assert model.with_structured_output(Person, method=method).invoke(FACT) == ADA
    in_json = FACT[0]["content"] + ' Answer in JSON, with the keys "name" and "age".'
    assert model.with_structured_output(Person, method="json_mode").invoke(in_json) == ADA


def test_langchain_sends_its_prompts_twenty_at_a_time(client):
    texts = langchain(client, OpenAI, max_tokens=2, temperature=0).batch(["The capital of France is"] * 20)
    assert [text[:6] for text in texts] == [" Paris"] * 20


def test_a_call_can_be_forced_through_each_protocol(client):
    asked = {"model": "granite", "messages": [{"role": "user", "content": "Say hello to Rome."}]}
    tools = [{"type": "function", "function": FUNCTION}]
    (chat,) = client.chat.completions.create(**asked, tools=tools, tool_choice="required").choices
    named = {"type": "function", "name": "get_weather"}
    response = client.responses.create(
        model="granite", input=asked["messages"], tools=[named | FUNCTION], tool_choice=named
    )
    tools = [{"name": "get_weather", "description": ABOUT, "input_schema": CITY}]
    message = claude(client).messages.create(**asked, max_tokens=99, tools=tools, tool_choice={"type": "any"})
    calls = (chat.message.tool_calls[0].function, response.output[0], message.content[0])
    assert [call.name for call in calls] == ["get_weather"] * 3
