"""What agents need, beside llama-server: replies under a schema, and a long system prompt after a restart."""

import argparse
import json
import statistics
import tempfile
import time
from contextlib import ExitStack, closing
from http.client import HTTPConnection
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import jsonschema

from benchmarks.engine_serving import LMKIN, listening
from lmkin.chat import Conversation
from lmkin.text.encoding import encode_text


def _record(**fields: dict[str, Any]) -> dict[str, Any]:
    return {"type": "object", "properties": fields, "required": list(fields), "additionalProperties": False}


_TEXT, _WHOLE, _FLAG = ({"type": name} for name in ("string", "integer", "boolean"))
TASKS = {
    "a person, 6 fields": (
        "Describe the person in JSON. Maria Lopez, 34, is a nurse in Lisbon. She is married and has two children.",
        _record(name=_TEXT, age=_WHOLE, occupation=_TEXT, city=_TEXT, is_married=_FLAG, number_of_children=_WHOLE),
    ),
    "a ticket, 5 choices": (
        "Classify this support ticket in JSON: I was charged twice for my order, and I want my money back today!",
        _record(
            department={"enum": ["billing", "shipping", "technical"]},
            priority={"enum": ["low", "medium", "high"]},
            sentiment={"enum": ["positive", "neutral", "negative"]},
            wants_refund=_FLAG,
            language={"enum": ["English", "German", "French"]},
        ),
    ),
    "free text": (
        "Write a long story about a lighthouse keeper who finds a message in a bottle.",
        _record(story={"type": "string", "minLength": 2000}),
    ),
}


def _post(port: int, path: str, body: dict[str, Any]) -> tuple[float, float, list[bytes]]:
    """The seconds to the first text and from there to the end, and the lines of the response."""
    with closing(HTTPConnection("127.0.0.1", port)) as connection:
        begun = time.perf_counter()
        connection.request("POST", path, json.dumps(body), {"Content-Type": "application/json"})
        response = connection.getresponse()
        lines = [(time.perf_counter(), line) for line in response]
    if response.status != 200:
        raise RuntimeError(b"".join(line for _, line in lines).decode(errors="replace"))
    has_text = (when for when, line in lines if b'"content":"' in line.replace(b'"content":""', b""))
    first = next(has_text, lines[-1][0])
    return first - begun, lines[-1][0] - first, [line for _, line in lines]


def _ask(port: int, messages: list[dict[str, str]], limit: int, schema: Any = None) -> tuple[float, float, str]:
    """The seconds to the first token, the tokens a second after it, and the text."""
    body = {"messages": messages, "max_tokens": limit, "temperature": 0, "stream": True}
    body |= {"stream_options": {"include_usage": True}}
    if schema:
        body["response_format"] = {"type": "json_schema", "json_schema": {"name": "reply", "schema": schema}}
    first, rest, lines = _post(port, "/v1/chat/completions", body)
    events = [json.loads(line[6:]) for line in lines if line.startswith(b"data: {")]
    choices = [choice for event in events for choice in event["choices"]]
    text = "".join(choice["delta"].get("content") or "" for choice in choices)
    if schema and any(choice.get("finish_reason") == "stop" for choice in choices):
        jsonschema.validate(json.loads(text), schema)
    return first, (events[-1]["usage"]["completion_tokens"] - 1) / max(rest, 1e-9), text


def _peer(gguf_file: Path, options: argparse.Namespace, context: int, *more: str | Path) -> list[str | Path]:
    return [options.llama_server, "-m", gguf_file, "-np", "1", "-c", str(context), "-t", str(options.threads), *more]


def schemas(folder: Path, gguf_file: Path, options: argparse.Namespace) -> None:
    """The same question with and without its schema."""
    commands = {"lmkin": [*LMKIN, "serve", folder]}
    commands["lmkin, no speculation"] = [*commands["lmkin"], "--no-speculate"]
    commands |= {"llama-server": _peer(gguf_file, options, 1024)} if options.llama_server else {}
    print("| task | server | free | with the schema | ratio |\n" + "|---" * 5 + "|")
    with ExitStack() as stack:
        ports = {name: stack.enter_context(listening(command)) for name, command in commands.items()}
        for task, (question, schema) in TASKS.items():
            asked, limit = [{"role": "user", "content": question}], options.new_tokens or 64
            turns = [(port, one) for port in ports.values() for one in (None, schema)]
            rounds = [[_ask(port, asked, limit, one)[1] for port, one in turns] for _ in range(options.rounds + 1)]
            speeds = [statistics.median(column) for column in zip(*rounds[1:], strict=True)]
            for name, free, bound in zip(ports, speeds[::2], speeds[1::2], strict=True):
                print(f"| {task} | {name} | {free:.1f} | {bound:.1f} | {bound / free:.2f} |", flush=True)


def prompt_cache(folder: Path, gguf_file: Path, options: argparse.Namespace) -> None:
    """A first request to a new server, twice. llama-server's slot is saved and restored by requests of their own."""
    tokenizer = Conversation.open(folder).tokenizer
    ids = encode_text(tokenizer, "\n".join(topics.values())[: 12 * options.system], add_special_tokens=False)
    system = tokenizer.backend_tokenizer.decode(ids[: options.system])
    asked = [{"role": "system", "content": system}, {"role": "user", "content": "What does assert do?"}]
    print("| server | first start | later start | share | MB on disk |\n" + "|---" * 5 + "|")
    for name in ("lmkin", "llama-server") if options.llama_server else ("lmkin",):
        with tempfile.TemporaryDirectory(dir=options.work) as place:
            command, results = [*LMKIN, "serve", folder, "--prompt-cache", place], []
            if name != "lmkin":
                command = _peer(gguf_file, options, options.system + 256, "--slot-save-path", place)
            for start in range(options.rounds + 1):
                with listening(command) as port:
                    slot = {"filename": "slot"}
                    restoring = _post(port, "/slots/0?action=restore", slot)[0] if start and name != "lmkin" else 0
                    first, _, text = _ask(port, asked, 8)
                    results.append((restoring + first, text))
                    if not start and name != "lmkin":
                        _post(port, "/slots/0?action=save", slot)
            size = sum(file.stat().st_size for file in Path(place).iterdir()) / 1e6
        if name == "lmkin" and len({text for _, text in results}) > 1:
            raise RuntimeError("the prompt cache changed the reply")
        cold, warm = results[0][0], statistics.median(seconds for seconds, _ in results[1:])
        print(f"| {name} | {cold:.2f} s | {warm:.2f} s | 1/{cold / warm:.0f} | {size:.0f} |", flush=True)
