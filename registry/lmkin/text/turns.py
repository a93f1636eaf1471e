"""Putting messages in an order that a template takes, so that none is refused or lost."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

Turn = tuple[int, dict[str, Any]]
"""A message, beside the index of the one that it came from."""

_INSTRUCTING = ("system", "developer")


def one_call_at_a_time(turns: Sequence[tuple[int, Mapping[str, Any]]]) -> list[tuple[int, Mapping[str, Any]]]:
    """Each call becomes a reply of its own, followed by its result."""
    ordered: list[tuple[int, Mapping[str, Any]]] = []
    waiting = list(reversed(turns))
    while waiting:
        index, message = waiting.pop()
        if len(calls := message.get("tool_calls") or ()) < 2:
            ordered.append((index, message))
            continue
        results: dict[Any, list[tuple[int, Mapping[str, Any]]]] = {}
        ids = {str(call.get("id")) for call in calls if isinstance(call, Mapping) and call.get("id")}
        while waiting and waiting[-1][1].get("role") == "tool":
            answers = str(waiting[-1][1].get("tool_call_id"))
            results.setdefault(answers if answers in ids else None, []).append(waiting.pop())
        unnamed = iter(results.pop(None, []))
        for place, call in enumerate(calls):
            ordered.append((index, {**({"role": "assistant"} if place else message), "tool_calls": [call]}))
            own = results.pop(str(call.get("id")), None) if isinstance(call, Mapping) else None
            ordered += own or filter(None, [next(unnamed, None)])
        ordered += unnamed
    return ordered


def in_accepted_order(turns: list[Turn], shows_all: Callable[..., bool]) -> list[Turn]:
    """`shows_all` says whether the template writes every message of a conversation with the given roles."""
    if not all(isinstance(message["content"], str | None) for _, message in turns):
        return turns
    return _alternating(_with_instructions_placed(turns, shows_all), shows_all)


def _with_instructions_placed(turns: list[Turn], shows_all: Callable[..., bool]) -> list[Turn]:
    """A system message that has no place of its own goes before the next question, or else after the last message."""
    placed: list[Turn] = []
    waiting: list[Turn] = []
    # Some templates give it to the last question, but only while that is the last message.
    after_result = ("call", "tool") if turns and turns[-1][1].get("role") == "tool" else ()
    is_opening = True
    for index, message in turns:
        if message.get("role") == "developer" and not shows_all("developer", "user"):
            message = message | {"role": "system"}
        is_opening &= (role := message.get("role")) in _INSTRUCTING
        if role not in _INSTRUCTING:
            placed.append((index, _joined(*waiting, (index, message)) if waiting and role == "user" else message))
            waiting = [] if role == "user" else waiting
        elif is_opening and placed and not shows_all(placed[-1][1]["role"], role, "user"):
            placed[-1] = placed[-1][0], placed[-1][1] | {"content": _text(placed[-1], (index, message))}
        elif "tools" in message or (
            shows_all(role, "user", *after_result if shows_all("user") and after_result else ())
            if is_opening
            else shows_all("system", "user", "assistant", role, "user") and shows_all("user", role)
        ):
            placed.append((index, message))
        elif placed and placed[-1][1].get("role") in ("user", "tool"):
            placed[-1] = placed[-1][0], placed[-1][1] | {"content": _text(placed[-1], (index, message))}
        else:
            waiting.append((index, message))
    return [*placed, (waiting[0][0], {"role": "user", "content": _text(*waiting)})] if waiting else placed


def _alternating(turns: list[Turn], shows_all: Callable[..., bool]) -> list[Turn]:
    """Where speakers must take turns, what one says twice is said at once."""
    examples = {
        ("user", "user"): ("user", "user"),
        ("assistant", "assistant"): ("user", "assistant", "assistant", "user"),
        ("tool", "user"): ("user", "call", "tool", "user"),
    }
    runs: list[list[Turn]] = []
    for turn in turns:
        last = runs[-1][-1][1] if runs else {}
        example = examples.get((last.get("role", ""), turn[1].get("role", "")))
        is_plain = last.keys().isdisjoint(("tool_calls", "metadata")) and "metadata" not in turn[1]
        if example and is_plain and not shows_all(*example) and shows_all("user"):
            runs[-1].append(turn)
        else:
            runs.append([turn])
    return [run[0] if len(run) == 1 else (run[-1][0], _joined(*run) | _as_result(run[0][1])) for run in runs]


def _as_result(message: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in message.items() if key != "content"} if message["role"] == "tool" else {}


def _joined(*turns: Turn) -> dict[str, Any]:
    """The last message, with the text of all."""
    return turns[-1][1] | {"content": _text(*turns)}


def _text(*turns: Turn) -> str:
    return "\n\n".join(message["content"] for _, message in turns if message["content"])
