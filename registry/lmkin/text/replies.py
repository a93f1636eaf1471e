"""Where the replies are in the text of a template that does not mark them.

The conversation is rendered once more with a pin at the end of each message. A reply starts where the generation prompt
would end after the pin before it, and ends at its own pin or at the token that closes it. So the time is linear in the
number of turns, which rendering each beginning of the conversation would not be.
"""

import re
import secrets
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from lmkin.errors import UsageError
from lmkin.text.dialect import Dialect, Message
from lmkin.text.template import Span

Render = Callable[[Sequence[Message], bool], str]
"""The text of some messages, with or without the generation prompt."""

# Digits pass through every filter and escape unchanged.
_PIN = str(10**23 + secrets.randbelow(10**23))
_PINS = re.compile(rf"{_PIN}(\d{{9}})")


def closing_tokens(dialect: Dialect, controls: re.Pattern[str]) -> set[str]:
    """The control tokens that end a reply. One that follows a reply only to open the user's turn is not among them."""
    user, reply = {"role": "user", "content": "QuestionProbe"}, {"role": "assistant", "content": "AnswerProbe"}
    before, _, after = dialect.probe(user).partition(user["content"])
    openers = set(controls.findall(before)) - set(controls.findall(after))
    _, *followers = dialect.probe(user, reply, user, reply).split(reply["content"])
    first_tokens = [controls.match(text.lstrip()) for text in followers]
    return {token[0] for token in first_tokens if token and (token is first_tokens[-1] or token[0] not in openers)}


def find_replies(
    messages: Sequence[Message], text: str, render: Render, prompt: bool, closers: re.Pattern[str], controls: Any
) -> Iterator[Span]:
    """One span for each of the assistant's messages. `text` is what `render` makes of `messages`."""
    pins = _find_pins(messages, text, render, prompt)
    starts = _Starts(messages, text, render, controls)
    for place, message in enumerate(messages):
        if message.get("role") != "assistant":
            continue
        if place not in pins:
            if _pinned(message, place) is not message:
                raise UsageError("The model's chat template leaves out one of the assistant's replies.")
            start = starts.find(place, pins.get(place - 1), len(text))
            # Reasoning with no answer after it, or nothing at all.
            limit = pins.get(place + 1, len(text)) if message.get("reasoning_content") else start
            closer = closers.search(text, start, limit)
            yield (
                start,
                closer.end() if closer else closed(text, start if place + 1 < len(messages) else limit, closers),
            )
        elif message.get("tool_calls"):
            limit = pins.get(place + 1, len(text))
            closer = closers.search(text, pins[place], limit)
            if closer is None and place + 1 < len(messages):
                raise UsageError("The chat template puts no token after a tool call, so its end cannot be learned.")
            yield starts.find(place, pins.get(place - 1), pins[place]), closer.end() if closer else limit
        else:
            space = _trailing_space(message)
            end = pins[place] + (len(space) if text.startswith(space, pins[place]) else 0)
            yield starts.find(place, pins.get(place - 1), pins[place]), closed(text, end, closers)


def closed(text: str, end: int, closers: re.Pattern[str]) -> int:
    """`end`, or the end of a closing token that only white space parts from it."""
    space = re.compile(r"\s*").match(text, end)
    closer = closers.match(text, space.end() if space else end)
    return closer.end() if closer else end


def shared_length(first: Sequence[Any], second: Sequence[Any]) -> int:
    """How long a prefix the two have in common."""
    differences = (place for place, (one, other) in enumerate(zip(first, second, strict=False)) if one != other)
    return next(differences, min(len(first), len(second)))


class _Starts:
    """Finds where replies start. What leads from a message to a reply is worked out once for each role."""

    def __init__(self, messages: Sequence[Message], text: str, render: Render, controls: re.Pattern[str]) -> None:
        self._messages, self._text, self._render, self._controls = messages, text, render, controls
        self._leads: dict[Any, list[str]] = {}
        self._first_reply = next((place for place, m in enumerate(messages) if m.get("role") == "assistant"), 0)

    def find(self, place: int, previous_pin: int | None, limit: int) -> int:
        if previous_pin is None:
            return min(self._without_pin(place), limit)
        previous = self._messages[place - 1]
        known = self._leads.get((previous.get("role"), _trailing_space(previous)), [])
        lead = next((lead for lead in known if self._text.startswith(lead, previous_pin)), None)
        if lead is None:
            whole = self._lead(place)
            lead = self._matching_part(whole, previous_pin)
            self._leads[previous.get("role"), _trailing_space(previous)] = [whole, lead]
        return min(previous_pin + len(lead), limit)

    def _lead(self, place: int) -> str:
        """What follows the message before `place` in a prompt. The turns in the middle make no difference to it."""
        earlier = (index for index in range(place - 1, -1, -1) if self._messages[index].get("role") == "assistant")
        recent = self._messages[next(earlier, self._first_reply) : place]
        *context, last = [*self._messages[: self._first_reply], *recent]
        return _PINS.split(self._render([*context, _pinned(last, 0)], True))[-1]

    def _matching_part(self, lead: str, position: int) -> str:
        """A prompt may go on, say into a think block, where the conversation does not."""
        length = shared_length(lead, self._text[position : position + len(lead)])
        split_tokens = (
            token.start() for token in self._controls.finditer(lead) if token.start() < length < token.end()
        )
        return lead[: next(split_tokens, length)]

    def _without_pin(self, place: int) -> int:
        if place:
            return shared_length(self._text, self._render(self._messages[:place], True))
        first, *rest = self._messages
        return shared_length(*(self._render([{**first, "content": other}, *rest], False) for other in "01"))


def _find_pins(messages: Sequence[Message], text: str, render: Render, prompt: bool) -> dict[int, int]:
    """Where each message ends in `text`. If a pin changes what the template does, only the replies get one."""
    for everyone in (True, False):
        pinned = [
            _pinned(m, place) if everyone or m.get("role") == "assistant" else m for place, m in enumerate(messages)
        ]
        pieces = _PINS.split(render(pinned, prompt))
        if "".join(pieces[::2]) == text:
            pins: dict[int, int] = {}
            position = 0
            for piece, place in zip(pieces[::2], pieces[1::2], strict=False):
                position += len(piece)
                pins.setdefault(int(place), position)
            return pins
    raise UsageError("The replies cannot be told apart in what the chat template makes of them.")


def _pinned(message: Message, place: int) -> Message:
    """The message itself if it has no text to put a pin after."""
    pin = f"{_PIN}{place:09}"
    if calls := message.get("tool_calls"):
        function = calls[-1]["function"]
        last = {**calls[-1], "function": {**function, "name": function["name"] + pin}}
        return {**message, "tool_calls": [*calls[:-1], last]}
    content = message.get("content")
    if not isinstance(content, str) or not content.strip():
        return message
    return {**message, "content": content.rstrip() + pin + _trailing_space(message)}


def _trailing_space(message: Message) -> str:
    content = message.get("content")
    return content[len(content.rstrip()) :] if isinstance(content, str) else ""
