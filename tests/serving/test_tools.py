"""Calls of tools and reasoning, from replies that are written as each family writes them."""

import json

import pytest

from lmkin.generation.opening import open_models
from lmkin.host.resolve import resolve
from lmkin.text.loading import load_tokenizer
from tests.families.modern import write_modern
from tests.serving.support import HELLO, scripted, serving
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


def writing(model, reply):
    ids = model.tokenizer.backend_tokenizer.encode(reply, add_special_tokens=False).ids
    return scripted(model, [*ids, model.stop_ids[0]], context_length=4096)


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
        prompt = model.tokenizer.decode(models["calls"].backend.prompts[-1])
        assert all(part in prompt for part in ("Is it raining?", "北京", "Heavy rain"))
        assert client.chat.completions.create(**asked, tool_choice="none").choices[0].message.tool_calls is None
        assert "raining" not in model.tokenizer.decode(models["calls"].backend.prompts[-1])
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
