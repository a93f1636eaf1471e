"""One item of a conversation, in the spellings of OpenAI, ShareGPT, the vendors and other tuning tools."""

import json
import re
import unicodedata
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from lmkin.data.records import BadRecord, Number, fields_of, parse_cell
from lmkin.errors import UsageError
from lmkin.text.formats import THINK_TAGS
from lmkin.text.thoughts import REASONING_KEYS
from lmkin.text.tool_messages import as_call, as_tool

_ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "bot", "model"), "assistant"),
    **dict.fromkeys(("function_call", "function-call", "tool_call", "tool_calls"), "call"),
    **dict.fromkeys(("tool", "function", "observation", "ipython", "tool_response", "tool_result"), "tool"),
    **dict.fromkeys(("function_response", "function-response", "tool_results"), "tool"),
    "environment": "environment",
}
# Each says whether a reply is trained. `masked` says the opposite.
_SWITCHES = ("weight", "loss", "loss_scale", "loss_mask", "step_loss_mask", "train", "training", "trainable", "masked")
_TEXT_PARTS = ("text", "input_text", "output_text")


@dataclass(frozen=True)
class Message:
    role: str
    content: str
    trained: bool = True
    """False for a reply that is only context."""
    extras: Mapping[str, Any] = field(default_factory=dict, hash=False)
    """What else the template gets, under OpenAI's names: `reasoning_content`, `tool_calls` and the like."""

    def for_template(self) -> dict[str, Any]:
        return {"role": self.role, "content": self.content, **self.extras}

    @property
    def is_empty(self) -> bool:
        """A tool may well have nothing to say."""
        has_more = not self.extras.keys().isdisjoint(("tool_calls", "tools"))
        return not (self.content.strip() or has_more or self.role == "tool")


def add_message(messages: list[Message], fields: dict[str, Any]) -> None:
    """Append what one item says. The fields that have been honoured are taken out of `fields`."""
    speaker = text_of(fields.pop("role") if "role" in fields else fields.pop("from"), "role").strip()
    if (role := _ROLES.get(speaker.lower())) is None:
        raise BadRecord(f"unknown role {speaker[:40]!r}; the roles are system, user (human), assistant (gpt) and tool")
    keys = [key for key in ("content", "value", "text") if key in fields] or ["content"]
    key = next((key for key in keys if not is_blank(fields.get(key))), keys[0])
    content = fields.pop(key, None)
    if role == "call":
        _add_calls(messages, _call_message(content, key), is_trained(fields))
    elif role == "assistant":
        messages.append(reply(content, key, fields))
    elif role == "tool" and "observation" in fields:  # The call and its result in one.
        call = {"name": fields.pop("name", None), "arguments": fields.pop("parameters", None)}
        _add_calls(messages, Message("assistant", "", extras={"tool_calls": _calls(call)}), is_trained(fields))
        messages.append(Message("tool", _result(fields.pop("observation"))))
    elif role == "tool":
        messages.append(Message(role, _result(content), extras=_texts(fields, "name", "tool_call_id")))
    else:
        _add_context(messages, role, content, key, fields)


def reply(content: Any, name: str, fields: dict[str, Any]) -> Message:
    extras: dict[str, Any] = _texts(fields, "name", "metadata")
    thoughts = list(_texts(fields, *REASONING_KEYS).values())[:1]
    calls = [call for key in ("tool_calls", "function_call") for call in _calls(fields.pop(key, None))]
    if isinstance(content, list):
        kinds = [part.get("type") if isinstance(part, dict) else None for part in content]
        typed = list(zip(kinds, content, strict=True))
        thoughts += [text_of(p.get("thinking") or p.get("text"), name) for kind, p in typed if kind == "thinking"]
        calls += _calls([part for kind, part in typed if kind == "tool_use"])
        content = [part for kind, part in typed if kind not in ("thinking", "tool_use")]
    extras |= {"reasoning_content": "\n".join(thoughts)} if thoughts else {}
    extras |= {"tool_calls": calls} if calls else {}
    text = "" if calls and content is None else _content(content, name)
    return Message("assistant", text, is_trained(fields), extras)


def is_trained(fields: dict[str, Any]) -> bool:
    answers = set()
    for name in _SWITCHES:
        if not is_blank(value := fields.pop(name, None)):
            if (answer := as_truth(value)) is None:
                raise BadRecord(f"a message's {name!r} must be 0 or 1, or false or true")
            answers.add(answer != (name == "masked"))
    if len(answers) > 1:
        raise BadRecord("one field of a message says to train it, and another says not to")
    return answers != {False}


def as_truth(value: Any) -> bool | None:
    spelling = str(value).strip().lower()
    return True if spelling in ("1", "1.0", "true") else False if spelling in ("0", "0.0", "false") else None


def tools_of(value: Any, name: str) -> list[Any]:
    """Definitions as they are written."""
    listed = _parsed(value)
    tools = [_parsed(tool) for tool in (listed if isinstance(listed, list) else [listed])]
    if not all(isinstance(tool, dict) and "type" in as_tool(tool) for tool in tools):
        raise BadRecord(f"{name!r} must be a list of tool definitions, each with its 'name'")
    for tool in tools:
        # Where every row must have one schema, the parameters are often stored as text.
        function = tool["function"] if isinstance(tool.get("function"), dict) else tool
        if isinstance(function.get("parameters"), str):
            function["parameters"] = _parsed(function["parameters"])
    return list(plain(tools, name))


def _add_context(messages: list[Message], role: str, content: Any, name: str, fields: dict[str, Any]) -> None:
    extras: dict[str, Any] = _texts(fields, "name")
    if role == "system" and not is_blank(fields.get("tools")):
        extras["tools"] = tools_of(fields.pop("tools"), "tools")
        content = content or ""
    for switch in _SWITCHES:
        if as_truth(fields.get(switch)) is (switch == "masked"):
            del fields[switch]  # Not to train it is what happens anyway.
    if isinstance(content, list):
        results = [part for part in content if isinstance(part, dict) and part.get("type") == "tool_result"]
        for part in results:
            identity = {"tool_call_id": part["tool_use_id"]} if part.get("tool_use_id") else {}
            messages.append(Message("tool", _result(part.get("content")), extras=identity))
        content = [part for part in content if not isinstance(part, dict) or part.get("type") != "tool_result"]
        if results and not content:
            return
    messages.append(Message(role, _content(content, name), extras=extras))


def _call_message(value: Any, name: str) -> Message:
    """An item whose whole content is one call or several, perhaps after some reasoning."""
    extras: dict[str, Any] = {}
    if isinstance(value, str) and value.lstrip().startswith(THINK_TAGS[0]):
        thought, _, value = value.lstrip().removeprefix(THINK_TAGS[0]).partition(THINK_TAGS[1])
        extras["reasoning_content"] = text_of(thought.strip("\n"), name)
    if not (calls := _calls(value)):
        raise BadRecord(f"{name!r} holds no tool call")
    return Message("assistant", "", extras={**extras, "tool_calls": calls})


def _add_calls(messages: list[Message], calls: Message, trained: bool) -> None:
    """What the assistant says just before a call, and calls in a row, are one reply."""
    if not messages or messages[-1].role != "assistant" or messages[-1].trained != trained:
        messages.append(replace(calls, trained=trained))
        return
    last = messages[-1]
    joined = [*last.extras.get("tool_calls", ()), *calls.extras["tool_calls"]]
    messages[-1] = replace(last, extras={**calls.extras, **last.extras, "tool_calls": joined})


def _calls(value: Any) -> list[dict[str, Any]]:
    listed = [] if is_blank(value) else _parsed(value)
    try:
        calls = [as_call(_parsed(call)) for call in (listed if isinstance(listed, list) else [listed])]
    except UsageError as error:
        raise BadRecord(str(error)) from None
    return list(plain(calls, "tool_calls")) if calls else []


def _result(value: Any) -> str:
    is_text = isinstance(value, list) and all(isinstance(p, dict) and p.get("type") in _TEXT_PARTS for p in value)
    if isinstance(value, dict | list | bool) and not (is_text and value):
        return json.dumps(plain(value, "content"), ensure_ascii=False)
    return "" if value is None else _content(value, "content")


def _content(value: Any, name: str) -> str:
    if not isinstance(value, list):
        return text_of(value, name)
    if not all(isinstance(part, dict) and fields_of(part).get("type") in _TEXT_PARTS for part in value):
        raise BadRecord(f"{name!r} has a part that is not text")
    return "".join(text_of(fields_of(part).get("text", part.get("content")), name) for part in value)


def _texts(fields: dict[str, Any], *names: str) -> dict[str, str]:
    """A field of one of these names that holds something else than text stays in `fields`."""
    return {n: text_of(fields.pop(n), n) for n in names if isinstance(fields.get(n), str) and fields[n].strip()}


def _parsed(value: Any) -> Any:
    if isinstance(value, BadRecord):
        raise value
    return parse_cell(value) if isinstance(value, str) else value


def plain(value: Any, name: str) -> Any:
    """A copy in JSON's own types."""
    try:
        return json.loads(json.dumps(value, ensure_ascii=False).encode())
    except (TypeError, ValueError, RecursionError):
        raise BadRecord(f"{name!r} holds something that cannot be written as JSON") from None


def is_blank(value: Any) -> bool:
    return value is None or value in ([], {}) or (isinstance(value, str) and not value.strip())


def text_of(value: Any, name: str) -> str:
    if isinstance(value, BadRecord):
        raise value
    if value is None:
        raise BadRecord(f"{name!r} is missing")
    if isinstance(value, int | float) and not isinstance(value, bool):
        return value.spelling if isinstance(value, Number) else str(value)
    if not isinstance(value, str):
        kinds: dict[type, str] = {list: "a list", bytes: "bytes", bool: str(value is True).lower()}
        raise BadRecord(f"{name!r} must be text, not {kinds.get(type(value), 'an object')}")
    if value.isascii():
        return value
    if re.search("[\ud800-\udfff]", value):
        raise BadRecord(f"{name!r} has half of a character (a lone surrogate escape)")
    return _compose_accents(value)


def _compose_accents(text: str) -> str:
    """Join accents to their letters, as keyboards type them. Full NFC would also swap look-alike characters."""
    if unicodedata.is_normalized("NFC", text):
        return text
    kept = "".join(character for character in set(text) if not unicodedata.is_normalized("NFC", character))
    stretch = f"[^{re.escape(kept)}]+" if kept else "(?s).+"
    return re.sub(stretch, lambda match: unicodedata.normalize("NFC", match[0]), text)
