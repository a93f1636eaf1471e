"""What a template writes for made-up replies, from where the model would start writing to where it would stop."""

import re
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

from lmkin.errors import UsageError
from lmkin.text.dialect import Dialect, Message
from lmkin.text.formats import MARKER, units
from lmkin.text.replies import shared_length
from lmkin.text.thoughts import THOUGHT_WORD

QUESTION, ANSWER, THOUGHT = "QuestionProbe", "AnswerProbe", "ThoughtProbe"
USER, REPLY = {"role": "user", "content": QUESTION}, {"role": "assistant", "content": ANSWER}

_THOUGHT_MARKER = rf"<[^<>\n]*{THOUGHT_WORD}[^<>\n]*>|\[/?THINK\]|<[^<>\n]+>{THOUGHT_WORD}\w*<[^<>\n]+>"
THOUGHT_MARKER = re.compile(_THOUGHT_MARKER)
_OPEN_THOUGHT = re.compile(rf"(?:(?:{_THOUGHT_MARKER})\s*)+\Z")


class Samples:
    def __init__(
        self,
        dialect: Dialect,
        controls: re.Pattern[str],
        options: Mapping[str, Any],
        tools: Sequence[Any] | None = None,
    ) -> None:
        self.dialect, self.controls, self.options, self._tools = dialect, controls, options, tools

    def with_tools(self, tools: Sequence[Any]) -> "Samples":
        return Samples(self.dialect, self.controls, self.options, tools)

    def with_reasoning_on(self) -> "Samples":
        options = {**self.options, **dict.fromkeys(self.dialect.switches, True)}
        return Samples(self.dialect, self.controls, options, self._tools)

    def written(self, *messages: Message) -> str:
        """A reply to a question, and whatever the template puts after it. It is empty if the template refuses."""
        return self.from_turn_start(self._after_question(*messages))

    def from_turn_start(self, after_question: str) -> str:
        if after_question.startswith(self._turn_start):
            return after_question[len(self._turn_start) :]
        return after_question.partition(self._anchor)[2] if self._anchor else ""

    @cached_property
    def prompted(self) -> str:
        """What the prompt has of a reply."""
        return "" if self._is_displaced else self._prompt[len(self._turn_start) :]

    @cached_property
    def end(self) -> str:
        """The control token that ends an answer, or else a marker, or else nothing."""
        tail = self.without_next_turn(self.written(REPLY).partition(ANSWER)[2])
        in_history = self.written(REPLY, USER).partition(ANSWER)[2]
        if not tail.strip():  # The next speaker's token ends the turn.
            return self.first_token(in_history)
        tokens = self.controls.findall(shared_start(tail, in_history)) or self.controls.findall(tail)
        if (stated := self.dialect.special_tokens.get("eos_token")) in tokens:
            return str(stated)
        return str(tokens[-1]) if tokens else tail.strip() * bool(MARKER.search(tail))

    def without_next_turn(self, tail: str) -> str:
        """Some templates always end in a prompt. That starts with what closes a turn, which stays."""
        if self._prompt != self._after_question():
            return tail
        prompt = shared_end(tail, self._prompt)
        closer = self.controls.search(prompt)
        return tail[: len(tail) - len(prompt) + closer.end()] if closer else tail

    def first_token(self, text: str) -> str:
        """The control token that `text` starts with, if it does."""
        token = self.controls.match(text.lstrip())
        return token[0] if token else ""

    @cached_property
    def _prompt(self) -> str:
        return self._after_question(prompt=True)

    @cached_property
    def _answered(self) -> str:
        return self._after_question(REPLY).partition(ANSWER)[0]

    @cached_property
    def _is_displaced(self) -> bool:
        """Instructions stand between the question and the reply's turn in a prompt, but not in a history."""
        shared = len(shared_start(self._prompt, self._answered))
        return bool(self._anchor) and all(self._anchor in text[shared:] for text in (self._prompt, self._answered))

    @cached_property
    def _anchor(self) -> str:
        """The last marker of a prompt."""
        return next((unit for unit in reversed(units(_OPEN_THOUGHT.sub("", self._prompt))) if MARKER.match(unit)), "")

    @cached_property
    def _turn_start(self) -> str:
        if self._is_displaced:
            return "".join(self._answered.rpartition(self._anchor)[:2])
        return _OPEN_THOUGHT.sub("", shared_start(self._prompt, self._answered))

    def _after_question(self, *messages: Message, prompt: bool = False) -> str:
        try:
            adapted, tools = self.dialect.adapt([USER, *messages], self._tools)
        except UsageError:
            return ""
        variables = {**self.options, "tools": tools, "prompt": prompt}
        return self.dialect.probe(*(message for _, message in adapted), **variables).partition(QUESTION)[2]


def shared_start(first: str, second: str) -> str:
    ours = units(first)
    return "".join(ours[: shared_length(ours, units(second))])


def shared_end(first: str, second: str) -> str:
    ours = units(first)
    return "".join(ours[len(ours) - shared_length(ours[::-1], units(second)[::-1]) :])
