"""Records of every common shape, as conversations or plain text."""

import logging
import re
import unicodedata
from collections.abc import Set
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from lmkin.data.records import BadRecord, parse_cell, read_file, read_records
from lmkin.errors import UsageError

logger = logging.getLogger(__name__)

_LISTS = ("messages", "conversations", "conversation")
_PAIRS = (
    ("instruction", "output"),
    ("instruction", "response"),
    ("prompt", "completion"),
    ("prompt", "response"),
    ("query", "response"),
    ("question", "answer"),
    ("input", "output"),
)
_PAIR_NAMES = {name for pair in _PAIRS for name in pair}
_CONTEXTS = ("input", "context")
_SYSTEMS = ("system", "system_prompt")
_TOOLS = ("tools", "tool_calls", "function_call")
_KNOWN = {*_LISTS, *_PAIR_NAMES, *_CONTEXTS, *_SYSTEMS, *_TOOLS, "history", "text"}
_ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "bot", "model"), "assistant"),
}
_SHAPES = "messages, conversations, instruction and output, prompt and completion, query and response, or text"
_PROBLEMS_SHOWN = 5


@dataclass(frozen=True)
class Message:
    role: str
    content: str
    trained: bool = True
    """False for a reply that is only context."""


@dataclass(frozen=True)
class Example:
    """A conversation, or else plain text."""

    messages: tuple[Message, ...] = ()
    text: str = ""
    line: int = field(default=0, compare=False)


def read_examples(path: Path, *, encoding: str | None = None, skip_bad: bool = False) -> list[Example]:
    """Every example in the file. Bad records are reported together, each with its line."""
    text = read_file(path, encoding)
    records = read_records(text, path, _is_header) if text.strip() else iter(())
    if records is None:
        first_line = text.lstrip().partition("\n")[0][:60]
        raise UsageError(
            f"{path} is neither JSON nor CSV with known column names; it opens with {first_line!r}. "
            f"The columns must include {_SHAPES}."
        )
    examples, problems, names = [], [], set()
    for record in records:
        try:
            examples.append(_example(record.value, record.line))
            names.update(record.value)
        except BadRecord as problem:
            problems.append((record.line, str(problem)))
    report_bad_records(path, problems, skip=skip_bad and bool(examples))
    if not examples:
        raise UsageError(f"{path} holds no examples.")
    if unused := sorted(names - _KNOWN):
        logger.info("Not trained on: %s.", ", ".join(map(repr, unused[:20])))
    return examples


def report_bad_records(path: Path, problems: list[tuple[int, str]], *, skip: bool) -> None:
    """Raise for these lines and causes, or with `skip` only warn."""
    if not problems:
        return
    lines = [f"{path}, line {line}: {cause}" for line, cause in problems[:_PROBLEMS_SHOWN]]
    if len(problems) > len(lines):
        lines.append(f"and {len(problems) - len(lines)} more")
    count = f"{len(problems)} bad record{'s' if len(problems) > 1 else ''}"
    if not skip:
        raise UsageError("\n".join([*lines, f"Mend the {count}, or train on the rest with --skip-bad."]))
    logger.warning("%s", "\n".join([f"skipped {count}:", *lines]))


def _is_header(names: Set[str]) -> bool:
    return not names.isdisjoint((*_LISTS, "text")) or any(names >= set(pair) for pair in _PAIRS)


def _is_blank(value: Any) -> bool:
    return value is None or value == [] or (isinstance(value, str) and not value.strip())


def _example(record: Any, line: int) -> Example:
    if isinstance(record, BadRecord):
        raise record
    if not isinstance(record, dict):
        raise BadRecord(f"expected an object with {_SHAPES}")
    # A table has every column in every row, so an empty field counts as an absent one.
    fields = {name: value for name, value in record.items() if name in _KNOWN and not _is_blank(value)}
    for value in fields.values():
        if isinstance(value, BadRecord):
            raise value
    _refuse_tools(fields)
    readings = {name: _messages(fields[name], name) for name in _LISTS if name in fields}
    pairs = [pair for pair in _PAIRS if fields.keys() >= set(pair)]
    for ask, answer in pairs:
        # Beside an instruction, `input` is its context and not the question.
        if ask != "input" or len(pairs) == 1:
            readings[f"{ask} and {answer}"] = _exchange(fields, ask, answer)
    if not readings:
        if "text" in fields and fields.keys().isdisjoint(_PAIR_NAMES):
            return Example(text=_text(fields["text"], "text"), line=line)
        raise BadRecord(_what_is_missing(record, fields))
    conversations = {_conversation(messages, fields) for messages in readings.values()}
    if len(conversations) > 1:
        raise BadRecord(f"two different conversations, in {' and in '.join(readings)}; keep one")
    return Example(messages=conversations.pop(), line=line)


def _what_is_missing(record: dict[str, Any], fields: dict[str, Any]) -> str:
    for shape in [*((name,) for name in _LISTS), *_PAIRS, ("text",)]:
        if record.keys() >= set(shape):
            return f"{next(name for name in shape if name not in fields)!r} is empty"
    for pair in _PAIRS:
        for present, absent in (pair, pair[::-1]):
            if present in fields:
                return f"{present!r} has no {absent!r} beside it"
    return f"expected {_SHAPES}; found {', '.join(map(repr, list(record)[:8])) or 'no fields'}"


def _refuse_tools(fields: dict[str, Any]) -> None:
    for name in _TOOLS:
        if not _is_blank(fields.get(name)) and fields[name] != "[]":
            raise BadRecord(f"{name!r} cannot be trained on; write tool definitions and calls into the messages' text")


def _exchange(fields: dict[str, Any], ask: str, answer: str) -> list[Message]:
    if isinstance(fields[ask], list) and isinstance(fields[answer], list):
        context = [replace(message, trained=message.role != "assistant") for message in _messages(fields[ask], ask)]
        return context + _messages(fields[answer], answer)
    parts = [ask, *(name for name in _CONTEXTS if name in fields and name != ask)]
    question = "\n\n".join(_text(fields[name], name) for name in parts)
    history = _history(fields.get("history", []))
    return [*history, Message("user", question), Message("assistant", _text(fields[answer], answer))]


def _history(value: Any) -> list[Message]:
    messages = []
    for turn in _list(value, "history"):
        if isinstance(turn, dict):
            pair = next((pair for pair in (*_PAIRS, ("user", "assistant")) if turn.keys() >= set(pair)), None)
            if pair is None:
                messages.append(_message(turn, "history"))
                continue
            turn = [turn[name] for name in pair]
        if not isinstance(turn, list) or len(turn) != 2:
            raise BadRecord("'history' must be a list of [question, answer] pairs")
        messages += [Message("user", _text(turn[0], "history")), Message("assistant", _text(turn[1], "history"))]
    return messages


def _list(value: Any, name: str) -> list[Any]:
    value = parse_cell(value) if isinstance(value, str) else value
    if not isinstance(value, list):
        raise BadRecord(f"{name!r} must be a list")
    return value


def _messages(value: Any, name: str) -> list[Message]:
    return [_message(item, name) for item in _list(value, name)]


def _message(item: Any, name: str) -> Message:
    if not isinstance(item, dict) or item.keys().isdisjoint(("role", "from")):
        raise BadRecord(f"each item of {name!r} needs 'role' and 'content', or 'from' and 'value'")
    _refuse_tools(item)
    speaker = _text(item.get("role", item.get("from")), "role").strip()
    if speaker.lower() not in _ROLES:
        raise BadRecord(f"unknown role {speaker[:40]!r}; the roles are system, user (human) and assistant (gpt)")
    key = next((key for key in ("content", "value", "text") if key in item), "content")
    weight = item.get("weight")
    if weight not in (None, "0", "1", "0.0", "1.0"):
        raise BadRecord("a message's 'weight' must be 0 or 1")
    return Message(_ROLES[speaker.lower()], _content(item.get(key), key), trained=weight not in ("0", "0.0"))


def _content(value: Any, name: str) -> str:
    if not isinstance(value, list):
        return _text(value, name)
    if not all(isinstance(part, dict) and part.get("type") == "text" for part in value):
        raise BadRecord(f"{name!r} has a part that is not text")
    return "".join(_text(part.get("text"), name) for part in value)


def _conversation(messages: list[Message], fields: dict[str, Any]) -> tuple[Message, ...]:
    messages = [message for message in messages if message.role != "system" or message.content.strip()]
    for name in _SYSTEMS:
        if name in fields and messages:
            system = Message("system", _text(fields[name], name))
            if messages[0].role != "system":
                messages.insert(0, system)
            elif messages[0].content != system.content:
                raise BadRecord(f"{name!r} and the first message give two different system prompts; keep one")
    for number, message in enumerate(messages, 1):
        if not message.content.strip():
            raise BadRecord(f"message {number} ({message.role}) is empty")
    replies = [index for index, message in enumerate(messages) if message.role == "assistant" and message.trained]
    if not replies:
        raise BadRecord("no assistant message to learn from")
    # What follows the last reply teaches nothing.
    return tuple(messages[: replies[-1] + 1])


def _text(value: Any, name: str) -> str:
    if isinstance(value, BadRecord):
        raise value
    if value is None:
        raise BadRecord(f"{name!r} is missing")
    if not isinstance(value, str):
        kind = "a list" if isinstance(value, list) else "an object" if isinstance(value, dict) else str(value).lower()
        raise BadRecord(f"{name!r} must be text, not {kind}")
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
