"""Token ids for conversations and for plain text. Only the template can write a control token, and a reply its markup.

A tokenizer is transformers' or the light one. It needs `backend_tokenizer`, `chat_template` and `special_tokens_map`.
"""

import json
import re
import weakref
from bisect import bisect_left, bisect_right
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from lmkin.errors import UsageError
from lmkin.text.dialect import THINK_TAGS, Dialect, Message
from lmkin.text.replies import closed, closing_tokens, find_replies, shared_length
from lmkin.text.spelling import Disguise, Encoder, Token, any_of
from lmkin.text.template import Span

__all__ = ["EncodedConversation", "dialect_of", "encode_conversation", "encode_prompt", "encode_text", "shared_length"]

_MARKUP = re.compile("think|thought|reason|call|action|plugin|interpreter|python|arg", re.IGNORECASE)
_RESULT_MARKUP = re.compile("response|result|output|observation", re.IGNORECASE)


@dataclass(frozen=True)
class Reply:
    start: int
    end: int
    """Counted in tokens. Where the format has a token that closes a reply, it is the last."""
    message: int | None
    """Its index, unless the template marks more or fewer replies than there are."""


@dataclass(frozen=True)
class EncodedConversation:
    ids: list[int]
    replies: list[Reply]

    @property
    def assistant_mask(self) -> list[bool]:
        mask = [False] * len(self.ids)
        for reply in self.replies:
            mask[reply.start : reply.end] = [True] * (reply.end - reply.start)
        return mask


def encode_prompt(
    tokenizer: Any,
    messages: Sequence[Message],
    *,
    tools: Sequence[Any] | None = None,
    options: Mapping[str, Any] | None = None,
    max_tokens: int | None = None,
) -> list[int]:
    """The ids after which the model writes its next reply. The arguments are those of `encode_conversation`."""
    return [index for index, _, _ in _Rendering(tokenizer, messages, tools, options, True).tokens(max_tokens)]


def encode_conversation(
    tokenizer: Any,
    messages: Sequence[Message],
    *,
    add_generation_prompt: bool = False,
    tools: Sequence[Any] | None = None,
    options: Mapping[str, Any] | None = None,
    max_tokens: int | None = None,
    stop_ids: Collection[int] = (),
) -> EncodedConversation:
    """The ids of `apply_chat_template`, except that a control token that a message spells is encoded as text.

    Messages and tools are in OpenAI's shape, and `options` are variables of the template, such as `enable_thinking`.
    A longer conversation than `max_tokens` is left unfinished somewhere beyond that many. One of `stop_ids` that
    follows a reply belongs to it, even if it also opens the next turn. Where the template moves the system prompt or
    the tools to the last question, only the last reply is found.
    """
    rendering = _Rendering(tokenizer, messages, tools, options, add_generation_prompt)
    tokens = rendering.tokens(max_tokens)
    starts, ends = [start for _, start, _ in tokens], [max(end, start + 1) for _, start, end in tokens]
    replies: list[Reply] = []
    for message, (first, last) in rendering.replies(stop_ids):
        # A message with several calls may have become several replies, all of which the model writes in one go.
        continues = message is not None and replies and replies[-1].message == message
        start = replies.pop().start if continues else bisect_right(ends, first)
        replies.append(Reply(start, max(start, bisect_left(starts, last)), message))
    return EncodedConversation([index for index, _, _ in tokens], replies)


def encode_text(
    tokenizer: Any, text: str, *, add_special_tokens: bool = True, max_tokens: int | None = None
) -> list[int]:
    """The ids of `text` with no control token recognised in it, and those that the tokenizer puts around it."""
    encoder = _knowledge(tokenizer).encoder
    before, after = encoder.around_a_text() if add_special_tokens else ([], [])
    return [*before, *encoder.plain_ids(text, max_tokens), *after]


def dialect_of(tokenizer: Any, *, with_tools: bool = False) -> Dialect:
    return _knowledge(tokenizer).format(with_tools).dialect


class _Format:
    """One template with one vocabulary."""

    def __init__(self, dialect: Dialect, encoder: Encoder) -> None:
        self.dialect, self.encoder = dialect, encoder

    @cached_property
    def closers(self) -> set[str]:
        return closing_tokens(self.dialect, self.encoder.control_pattern)

    @cached_property
    def markup(self) -> frozenset[str]:
        """The control tokens that a model writes inside its reply, and that neither open nor close a turn."""
        turns = [{"role": role, "content": "a"} for role in ("system", "user", "assistant", "user")]
        frame = self.dialect.probe(*turns, prompt=True) or self.dialect.probe(*turns[1:], prompt=True)
        never = self.encoder.special | set(self.encoder.control_pattern.findall(frame))
        spellings = (spelling for spelling in self.encoder.controls.values() if not _RESULT_MARKUP.search(spelling))
        return frozenset(spelling for spelling in spellings if _MARKUP.search(spelling) or spelling not in never)


class _Rendering:
    """A conversation as its template writes it, with the spelled tokens disguised."""

    def __init__(
        self,
        tokenizer: Any,
        messages: Sequence[Message],
        tools: Sequence[Any] | None,
        options: Mapping[str, Any] | None,
        prompt: bool,
    ) -> None:
        self._format, self._prompt = _knowledge(tokenizer).format(bool(tools)), prompt
        dialect, encoder = self._format.dialect, self._format.encoder
        adapted, tools = dialect.adapt(messages, tools)
        variables = {**(options or {}), "tools": tools}
        everything = json.dumps([adapted, variables, dialect.template], ensure_ascii=False, default=str)
        self._disguise = Disguise(encoder.control_pattern, everything)
        self._sources = [source for source, _ in adapted]
        self._messages = [self._disguised(message) for _, message in adapted]
        ends_in_reply = not prompt and bool(self._messages) and self._messages[-1].get("role") == "assistant"
        if ends_in_reply:
            self._keep_last_reply_whole()
        self._variables = self._disguise.apply(variables)
        self._text, self._marked = dialect.render(self._messages, prompt, **self._variables)
        self._is_spliced = ends_in_reply and dialect.moves_context(self._messages, tools)
        if self._is_spliced:
            self._put_last_reply_after_its_prompt()

    def tokens(self, enough: int | None) -> list[Token]:
        return self._format.encoder.encode(*self._disguise.remove(self._text), enough)

    def replies(self, stop_ids: Collection[int]) -> list[tuple[int | None, Span]]:
        if self._is_spliced:
            return [(self._sources[-1], self._marked[0])]
        encoder = self._format.encoder
        stops = {encoder.controls[index] for index in stop_ids if index in encoder.controls}
        places = [place for place, message in enumerate(self._messages) if message.get("role") == "assistant"]
        if not self._format.dialect.marks_replies:
            closers = any_of(self._format.closers | stops)
            found = find_replies(
                self._messages, self._text, self._render, self._prompt, closers, encoder.control_pattern
            )
            return [(self._sources[place], span) for place, span in zip(places, found, strict=True)]
        places = places[-1:] if self._format.dialect.marks_only_last_reply else places
        if len(places) != len(self._marked):
            return [(None, span) for span in self._marked]
        replies: list[tuple[int | None, Span]] = []
        for place, (start, end) in zip(places, self._marked, strict=True):
            if self._text.endswith(space := self._format.dialect.space_before_reply, 0, start):
                start -= len(space)
            # A model asks for a call to be run by opening the turn of its result.
            if _is_call(self._messages[place]) and not self._text.endswith(tuple(stops), start, end):
                end = closed(self._text, end, any_of(stops))
            replies.append((self._sources[place], (start, end)))
        return replies

    def _render(self, messages: Sequence[Message], prompt: bool) -> str:
        return self._format.dialect.render(messages, prompt, **self._variables)[0]

    def _disguised(self, message: Message) -> dict[str, Any]:
        hidden = self._disguise.apply({key: value for key, value in message.items() if key != "content"})
        content, is_reply = message.get("content"), message.get("role") == "assistant"
        has_tokens = is_reply and self._format.encoder.control_pattern.search(str(content))
        return {**hidden, "content": self._disguise.apply(content, self._format.markup if has_tokens else frozenset())}

    def _keep_last_reply_whole(self) -> None:
        """Templates write a history, which is not always what the model wrote at the time."""
        last = self._messages[-1]
        if isinstance(last["content"], str) and "reasoning_content" not in last:
            # Some cut the reasoning out of every reply.
            last["content"] = re.sub(
                THINK_TAGS[1], lambda tag: self._disguise.hide(tag[0], as_text=False), last["content"]
            )
        if last.get("metadata") and (style := self._format.dialect.call_style) and style.in_metadata:
            self._messages.append({"role": "observation", "content": "."})

    def _put_last_reply_after_its_prompt(self) -> None:
        """A template that gives the system prompt to the last question has no place for it once that is answered."""
        turns = [message for message in self._messages if message.get("role") != "system"]
        render, variables = self._format.dialect.render, {**self._variables, "tools": None}
        asked, answered = render(turns[:-1], True, **variables)[0], render(turns, False, **variables)[0]
        prompt = self._render(self._messages[:-1], True)
        self._text = prompt + answered[shared_length(asked, answered) :]
        self._marked = [(len(prompt), len(self._text.rstrip()))]


def _is_call(message: Message) -> bool:
    return bool(message.get("tool_calls") or message.get("metadata"))


class _Knowledge:
    """What has been worked out about a tokenizer."""

    def __init__(self, tokenizer: Any, state: Any) -> None:
        self.state, self._templates = state, tokenizer.chat_template
        self._special_tokens = dict(tokenizer.special_tokens_map)
        self.encoder = Encoder(tokenizer.backend_tokenizer, str(self._templates or ""))
        self._formats: dict[str, _Format] = {}

    def format(self, with_tools: bool) -> _Format:
        template = self._templates
        if isinstance(template, Mapping):
            template = (with_tools and template.get("tool_use")) or template.get("default")
        if not template:
            raise UsageError("This tokenizer has no chat template.")
        if template not in self._formats:
            self._formats[template] = _Format(Dialect(template, self._special_tokens), self.encoder)
        return self._formats[template]


_known: weakref.WeakKeyDictionary[Any, _Knowledge] = weakref.WeakKeyDictionary()


def _knowledge(tokenizer: Any) -> _Knowledge:
    if not hasattr(tokenizer, "backend_tokenizer"):
        raise UsageError(f"{type(tokenizer).__name__} is no fast tokenizer, so users' text cannot be kept as text.")
    added = len(tokenizer.backend_tokenizer.get_added_tokens_decoder())
    state = (added, str(tokenizer.chat_template), str(tokenizer.special_tokens_map))
    if tokenizer not in _known or _known[tokenizer].state != state:
        _known[tokenizer] = _Knowledge(tokenizer, state)
    return _known[tokenizer]
