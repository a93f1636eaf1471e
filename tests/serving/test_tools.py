"""Calls of tools and reasoning, from replies that are written as each family writes them."""

import json

import pytest

from lmkin.generation.opening import open_models
from lmkin.host.resolve import resolve
from lmkin.text.loading import load_tokenizer
from tests.families.modern import write_modern
from tests.serving.support import CALL as TAGGED_CALL
from tests.serving.support import HELLO, THOUGHT, last_prompt, send, serving, writing
from tests.support import checkpoint

SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}}
TOOLS = [{"type": "function", "function": {"name": "weather", "description": "Is it raining?", "parameters": SCHEMA}}]
CALL = '{"name": "weather", "arguments": {"city": "北京"}}'
# It shows what it is given, and names the markers by which a plugin knows the format.
TEMPLATE = (
    "{# MARKERS #}{{ tools | tojson }}{% for message in messages %}{{ message.role }}: {{ message.content }}"
    "{% for call in message.tool_calls %}{{ call.function | tojson }}{% endfor %}{% endfor %}"
)
STOCK = {
    "qwen3": (["<tool_call>", "</tool_call>", "<think>", "</think>"], f"<tool_call>\n{CALL}\n</tool_call>"),
    "qwen2": (["<tool_call>", "</tool_call>"], f"<tool_call>\n{CALL}\n</tool_call>"),
    "llama3": (["ipython", "<|python_tag|>"], "<|python_tag|>" + CALL.replace("arguments", "parameters")),
    "mistral": (["[TOOL_CALLS]"], f"[TOOL_CALLS][{CALL}]"),
}
OWN = {
    "chatglm3-6b": "weather\n```python\ntool_call(city='北京')\n```<|observation|>",
    "glm-4-9b-chat": 'weather\n{"city": "北京"}<|observation|>',
    "internlm2-7b": f"<|action_start|><|plugin|>\n{CALL.replace('arguments', 'parameters')}<|action_end|>",
}


def family(name, folder):
    if name in OWN:
        return open_models(checkpoint(name), dtype="float32")[0], OWN[name]
    markers, reply = STOCK[name]
    tokenizer = load_tokenizer(resolve(checkpoint("qwen-7b")))
    tokenizer.add_tokens([marker for marker in markers if marker != "ipython"], special_tokens=True)
    write_modern(folder, name, vocab_size=len(tokenizer))
    tokenizer.backend_tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "<|im_end|>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    (folder / "chat_template.jinja").write_text(TEMPLATE.replace("MARKERS", " ".join(markers)))
    return open_models(folder)[0], reply


def streamed(client, **asked):
    with client.chat.completions.stream(**asked) as stream:
        return [event for event in stream if event.type == "chunk"][-1].snapshot


@pytest.mark.parametrize("name", [*STOCK, *OWN])
def test_a_call_comes_back_in_its_own_field_and_its_result_goes_in(name, tmp_path):
    model, reply = family(name, tmp_path)
    models = {"calls": writing(model, reply), "talks": writing(model, "weather is fine")}
    asked = {"model": "calls", "messages": HELLO, "tools": TOOLS, "temperature": 0}
    with serving(models) as client:
        for answer in (client.chat.completions.create(**asked), streamed(client, **asked)):
            message = answer.choices[0].message
            (call,) = message.tool_calls
            assert (call.function.name, json.loads(call.function.arguments)) == ("weather", {"city": "北京"})
            assert answer.choices[0].finish_reason == "tool_calls" and not message.content
        turns = [*HELLO, message, {"role": "tool", "tool_call_id": call.id, "content": "Heavy rain"}]
        client.chat.completions.create(**asked | {"messages": turns})
        prompt = last_prompt(models["calls"])
        assert all(part in prompt for part in ("Is it raining?", "北京", "Heavy rain"))
        assert client.chat.completions.create(**asked, tool_choice="none").choices[0].message.tool_calls is None
        assert "raining" not in last_prompt(models["calls"])
    with serving({"calls": models["talks"]}) as client:
        assert client.chat.completions.create(**asked).choices[0].message.content == "weather is fine"


def test_reasoning_and_several_calls(tmp_path):
    model, call = family("qwen3", tmp_path)
    asked = {"model": "qwen", "messages": HELLO, "tools": TOOLS, "temperature": 0}
    with serving({"qwen": writing(model, f"<think>\nHm, rain?\n</think>\n\nOne moment.\n{call}\n{call}")}) as client:
        for answer in (client.chat.completions.create(**asked), streamed(client, **asked)):
            message = answer.choices[0].message
            assert (message.reasoning_content, message.content) == ("Hm, rain?", "One moment.")
            assert len({call.id for call in message.tool_calls}) == 2
        assert (
            len(client.chat.completions.create(**asked, parallel_tool_calls=False).choices[0].message.tool_calls) == 1
        )


def test_a_call_streams_as_it_is_written_and_half_of_one_may_come_back(agent):
    model = writing(agent, THOUGHT + TAGGED_CALL)
    asked = {"model": "m", "messages": HELLO, "tools": TOOLS}
    with serving({"m": model}) as client:

        def pieces(**options):
            chunks = client.chat.completions.create(**asked, stream=True, **options)
            return [call for chunk in chunks for call in chunk.choices[0].delta.tool_calls or ()]

        first, *rest = pieces()
        assert first.id and first.function.name == "weather" and len(rest) > 3
        assert {(call.index, call.id, call.function.name) for call in rest} == {(0, None, None)}
        usage = client.chat.completions.create(**asked).usage
        assert 0 < usage.completion_tokens_details.reasoning_tokens < usage.completion_tokens / 2

        half = "".join(call.function.arguments for call in pieces(max_tokens=usage.completion_tokens - 7))
        assert half.startswith('{"city"') and not half.endswith("}")
        call = {"id": "1", "type": "function", "function": {"name": "weather", "arguments": half}}
        turns = [*HELLO, {"role": "assistant", "tool_calls": [call]}, {"role": "tool", "content": "Not JSON"}]
        client.chat.completions.create(**asked | {"messages": turns})
        assert "Not JSON" in last_prompt(model)


def test_a_call_that_cannot_be_passed_on_is_no_500(agent):
    with serving({"m": writing(agent, TAGGED_CALL.replace("北京", "\\ud800"))}) as client:
        status, _, answer = send(client, "/v1/chat/completions", {"messages": HELLO, "tools": TOOLS})
    assert status == 400 and b"cannot be used" in answer


@pytest.mark.parametrize(
    ("ending", "expected"),
    [
        ("{{ '<think></think>' if thinking is false }}", ["</think>", "</think>", None, "assistant"]),
        ("<think>", [None, None, None, "<think>"]),
        ("{{ reasoning_effort }}", [None, "none", "low", "high"]),
        ("", ["assistant"] * 4),
    ],
    ids=["a switch", "always", "levels", "never"],
)
def test_an_effort_is_honoured_or_refused_or_a_hint(agent, monkeypatch, ending, expected):
    turns = agent.tokenizer.chat_template.partition("{% if add_generation_prompt")[0]
    template = turns + "{% if add_generation_prompt %}<|im_start|>assistant\n" + ending + "{% endif %}"
    monkeypatch.setattr(agent.tokenizer, "chat_template", template)
    asked = [{"enable_thinking": False}, *({"reasoning_effort": effort} for effort in ("none", "low", "high"))]
    with serving({"m": (model := writing(agent, "Hi"))}) as client:
        for option, end in zip(asked, expected, strict=True):
            assert send(client, "/v1/chat/completions", {"messages": HELLO, **option})[0] == (200 if end else 400)
            assert not end or last_prompt(model).rstrip().endswith(end)


def test_strict_changes_no_prompt(agent):
    prompts = []
    with serving({"m": (model := writing(agent, TAGGED_CALL))}) as client:
        for strict in (False, True):
            tools = [TOOLS[0] | {"function": TOOLS[0]["function"] | {"strict": strict}}]
            assert client.chat.completions.create(model="m", messages=HELLO, tools=tools).choices[0].message.tool_calls
            prompts.append(last_prompt(model))
    assert prompts[0] == prompts[1] and "strict" not in prompts[0] and TOOLS[0]["function"]["name"] in prompts[0]
