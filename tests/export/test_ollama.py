"""In Ollama itself, an exported real model calls a tool, takes its result and answers."""

import json
import os
import socket
import subprocess
import time

import pytest

import lmkin
from tests.export.llama_cpp import find_program
from tests.serving.support import connect

pytestmark = pytest.mark.real_model

GRANITE = "ibm-granite/granite-4.0-350m"
SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
TOOLS = [
    {"type": "function", "function": {"name": "get_weather", "description": "Get the weather", "parameters": SCHEMA}}
]


def check_tool_loop(client):
    messages = [{"role": "user", "content": "What is the weather in Lima?"}]
    asked = {"model": "granite", "tools": TOOLS, "temperature": 0, "max_tokens": 40}
    choice = client.chat.completions.create(messages=messages, **asked).choices[0]
    (call,) = choice.message.tool_calls
    assert (choice.finish_reason, call.function.name) == ("tool_calls", "get_weather") and not choice.message.content
    assert json.loads(call.function.arguments) == {"city": "Lima"}
    messages += [choice.message, {"role": "tool", "tool_call_id": call.id, "content": '{"celsius": 23}'}]
    assert "23" in client.chat.completions.create(messages=messages, **asked).choices[0].message.content


def test_exported_to_ollama(tmp_path):
    ollama = find_program("ollama")
    modelfile = lmkin.export_model(GRANITE, tmp_path / "granite.gguf", "gguf", low_bit="sym_int8")[1]
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    environment = os.environ | {"OLLAMA_HOST": address, "HOME": str(tmp_path), "OLLAMA_NO_CLOUD": "1"}
    with subprocess.Popen([ollama, "serve"], env=environment, stderr=subprocess.DEVNULL) as server:
        try:
            while server.poll() is None and subprocess.run([ollama, "list"], env=environment, check=False).returncode:
                time.sleep(0.2)
            subprocess.run([ollama, "create", "granite", "-f", modelfile], env=environment, check=True)
            with connect(f"http://{address}/v1") as client:
                check_tool_loop(client)
        finally:
            server.terminate()
