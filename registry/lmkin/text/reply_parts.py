"""Sorting a reply, as it arrives, into reasoning, text and calls of tools. The plugin says how they are written."""

import json
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any

from lmkin.errors import UsageError
from lmkin.hookspecs import ToolCallFormat
from lmkin.text.dialect import as_call
from lmkin.text.streaming import sure_length


@dataclass(frozen=True)
class ToolCall:
    name: str
    arguments: str
    """A JSON object."""


@dataclass
class Parts:
    reasoning: str = ""
    text: str = ""
    calls: list[ToolCall] = field(default_factory=list)

    def extend(self, more: "Parts") -> None:
        self.reasoning += more.reasoning
        self.text += more.text
        self.calls += more.calls


class ReplySorter:
    """Holds text back while it may still turn out to be markup. What looks like a call but is none stays text."""

    def __init__(
        self,
        reasoning: tuple[str, str] | None = None,
        calls: ToolCallFormat | None = None,
        tool_names: Collection[str] = (),
        *,
        prompt_end: str = "",
    ) -> None:
        self._opener, self._closer = reasoning or ("", "")
        self._calls, self._names = calls if tool_names else None, tool_names
        self._pending, self._marker, self._said = "", "", False
        # Some templates open the reasoning themselves.
        opened = reasoning is not None and prompt_end.rstrip().endswith(self._opener)
        self._read = self._reasoning if opened else self._start if reasoning else self._answer_start

    @property
    def markers(self) -> list[str]:
        calls = (self._calls.start, self._calls.end) if self._calls else ()
        return [marker for marker in (self._opener, self._closer, *calls) if marker]

    def add(self, piece: str, *, last: bool = False) -> Parts:
        parts, read = Parts(), None
        self._pending += piece
        while read != self._read:
            read = self._read
            read(parts, last)
        return parts

    def _start(self, parts: Parts, last: bool) -> None:
        text = self._pending.lstrip()
        if text.startswith(self._opener):
            self._pending, self._read = text.removeprefix(self._opener), self._reasoning
        elif last or not self._opener.startswith(text):
            self._read = self._answer_start

    def _reasoning(self, parts: Parts, last: bool) -> None:
        thought, closed = self._take_until(self._closer, last)
        parts.reasoning += thought
        if closed:
            self._said, self._read = False, self._after_reasoning

    def _after_reasoning(self, parts: Parts, last: bool) -> None:
        self._pending = self._pending.lstrip()
        if self._pending:
            self._read = self._answer_start

    def _answer_start(self, parts: Parts, last: bool) -> None:
        calls, text = self._calls, self._pending.lstrip()
        if calls is None or (calls.start and not calls.opens_reply):
            self._read = self._text
            return
        openings = ["{", "[{"] if calls.syntax == "json" else [name + "\n" for name in self._names]
        if text.startswith(tuple(openings)):
            self._marker, self._read = "", self._call
        elif last or not any(opening.startswith(text) for opening in openings):
            self._read = self._text

    def _text(self, parts: Parts, last: bool) -> None:
        if self._calls is None or not self._calls.start:
            parts.text, self._pending = parts.text + self._pending, ""
            return
        text, opened = self._take_until(self._calls.start, last)
        parts.text += text
        if opened:
            self._marker, self._read = self._calls.start, self._call

    def _call(self, parts: Parts, last: bool) -> None:
        assert self._calls is not None
        syntax, start, end = self._calls.syntax, self._calls.start, self._calls.end
        closer, cut, found = end or start, -1, None
        # The closer may also stand inside a string of the arguments, so a later one gets its chance.
        while found is None and closer and (cut := self._pending.find(closer, cut + 1)) >= 0:
            found = _read_calls(self._pending[:cut], syntax)
        if found is None and last:
            cut, found = len(self._pending), _read_calls(self._pending, syntax)
        # With no marker before it, only the name tells a call from an answer in JSON.
        if found and (self._marker or all(call.name in self._names for call in found)):
            parts.calls += found
            self._pending, self._said, self._read = self._pending[cut + len(end) :], False, self._text
        elif found or last:
            parts.text += self._marker
            self._said, self._read = True, self._text

    def _take_until(self, marker: str, last: bool) -> tuple[str, bool]:
        """The text that surely comes before `marker`, without the white space around it all, and whether that came."""
        pending = self._pending if self._said else self._pending.lstrip()
        text, found, rest = pending.partition(marker)
        if found:
            text = text.rstrip()
        elif not last:
            text = text[: sure_length(text, [marker])].rstrip()
            rest = pending[len(text) :]
        self._pending, self._said = rest, self._said or bool(text)
        return text, bool(found)


def _read_calls(body: str, syntax: str) -> list[ToolCall] | None:
    try:
        if syntax == "json":
            listed = _json_values(body)
        else:
            name, _, arguments = body.strip().partition("\n")
            listed = [{"name": name.strip(), "arguments": arguments}] if arguments else []
        functions = [as_call(call)["function"] for call in listed]
        as_json = json.JSONEncoder(ensure_ascii=False, allow_nan=False).encode
        return [ToolCall(function["name"], as_json(function["arguments"])) for function in functions] or None
    except (UsageError, ValueError, TypeError, RecursionError):
        return None


def _json_values(body: str) -> list[Any]:
    """A list's items, or values one after another."""
    values: list[Any] = []
    while body := body.lstrip(" \n\r\t;,"):
        value, end = json.JSONDecoder(strict=False).raw_decode(body)
        values += value if isinstance(value, list) else [value]
        body = body[end:]
    return values
