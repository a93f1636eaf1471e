"""Tools, calls and their results in OpenAI's shape, whatever shape they came in."""

import ast
import json
import re
from collections.abc import Mapping
from typing import Any

from lmkin.errors import UsageError

MAX_NESTING = 128
_SURROGATE = re.compile("[\ud800-\udfff]")


def as_tool(tool: Any) -> Any:
    """A definition in OpenAI's shape, from a bare function or Anthropic's."""
    if not isinstance(tool, Mapping) or "function" in tool or "name" not in tool:
        return tool
    renamed = {"parameters" if key == "input_schema" else key: value for key, value in tool.items() if key != "type"}
    return {"type": "function", "function": renamed}


def as_shown(tool: Any) -> Any:
    """Without `strict`, which speaks to a server. A small model that reads it may no longer call the tool."""
    if not isinstance(tool, Mapping) or not isinstance(tool.get("function"), Mapping):
        return tool
    return {**tool, "function": {key: value for key, value in tool["function"].items() if key != "strict"}}


def as_call(call: Any) -> dict[str, Any]:
    """A call in OpenAI's shape, but with its arguments as an object."""
    function = call.get("function") or call if isinstance(call, Mapping) else None
    if not isinstance(function, Mapping) or not isinstance(function.get("name"), str) or not function["name"].strip():
        raise UsageError("a tool call needs a 'name' and its 'arguments'")
    arguments: Any = next((function[key] for key in ("arguments", "parameters", "input") if function.get(key)), {})
    arguments = _parse_arguments(arguments) if isinstance(arguments, str) else arguments
    if not isinstance(arguments, Mapping):
        raise UsageError(f"the arguments of the call to {function['name'][:60]!r} are not a JSON object")
    check_json(arguments, f"the arguments of the call to {function['name'][:60]!r}")
    identity = {"id": call["id"]} if call.get("id") else {}
    return {**identity, "type": "function", "function": {"name": function["name"], "arguments": arguments}}


def _parse_arguments(text: str) -> Any:
    """JSON, or a Python call with keywords in a code fence, as some models write."""
    try:
        return json.loads(text)
    except RecursionError:
        raise UsageError(f"a call's arguments are nested more than {MAX_NESTING} deep") from None
    except ValueError:
        pass
    try:
        call = ast.parse(text.strip().removeprefix("```python").removesuffix("```").strip(), mode="eval").body
        if isinstance(call, ast.Call) and not call.args:
            return {keyword.arg: ast.literal_eval(keyword.value) for keyword in call.keywords}
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        pass
    return None


def check_json(value: Any, what: str) -> None:
    """Templates recurse, and tokenizers take only whole characters."""
    level = [value]
    for _ in range(MAX_NESTING + 2):
        if any(isinstance(one, str) and not one.isascii() and _SURROGATE.search(one) for one in level):
            raise UsageError(f"{what} hold half of a character (a lone surrogate)")
        objects = (item for one in level if isinstance(one, Mapping) for pair in one.items() for item in pair)
        level = [*objects, *(item for one in level if isinstance(one, list | tuple) for item in one)]
        if not level:
            return
    raise UsageError(f"{what} are nested more than {MAX_NESTING} deep")


def link_results(messages: list[dict[str, Any]], *, keep_ids: bool) -> None:
    """Some templates insist on an id of nine characters for each call, and on that id and the name in its result."""
    waiting: dict[str, dict[str, Any]] = {}
    number = 0
    for message in messages:
        if "tool_calls" in message:
            waiting = {}
            for call in message["tool_calls"]:
                number += 1
                given = str(call.setdefault("id", f"call{number:05}"))
                if not keep_ids and len(given) != 9:
                    call["id"] = f"call{number:05}"
                waiting[given] = call
        elif message.get("role") == "tool" and waiting:
            answered = waiting.pop(str(message.get("tool_call_id", next(iter(waiting)))), None)
            if answered is not None:
                message["tool_call_id"] = answered["id"]
                message.setdefault("name", answered["function"]["name"])
