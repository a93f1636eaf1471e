"""Token ids for conversations and for plain text. Only the template can write a control token, and a reply its markup.

A tokenizer is transformers' or the light one. It needs `backend_tokenizer`, `chat_template` and `special_tokens_map`.
"""

import json
import re
import weakref
from bisect import bisect_left, bisect_right
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from typing import Any, Literal

from lmkin.errors import UsageError
from lmkin.hookspecs import ChatFormat
from lmkin.text import last_reply
from lmkin.text.dialect import Dialect, Message
from lmkin.text.formats import THINK_TAGS, ReplyFormat
from lmkin.text.formatted_text import TurnOpenings
from lmkin.text.learning import learn_calls, learn_replies
from lmkin.text.replies import closed, closing_tokens, find_replies
from lmkin.text.samples import USER, Samples
from lmkin.text.spelling import Disguise, Encoder, Token, any_of
from lmkin.text.template import Span
from lmkin.text.tool_messages import check_json

FAMILY = "lmkin_chat_format"
"""The attribute in which a tokenizer keeps its plugin's `ChatFormat`, so that it converses alike wherever it goes."""

_MARKUP = re.compile("think|thought|reason|call|action|plugin|interpreter|python|arg", re.IGNORECASE)
_RESULT_MARKUP = re.compile("response|result|output|observation", re.IGNORECASE)
_Ending = Literal["prompt", "history", "as served", "continued"]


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
    continues: bool = False,
) -> list[int]:
    """The ids after which the model writes its next reply, or with `continues` the rest of the last message.

    The other arguments are those of `encode_conversation`.
    """
    rendering = _Rendering(tokenizer, messages, tools, options, "continued" if continues else "prompt")
    return [index for index, _, _ in rendering.tokens(max_tokens)]


def encode_conversation(
    tokenizer: Any,
    messages: Sequence[Message],
    *,
    add_generation_prompt: bool = False,
    tools: Sequence[Any] | None = None,
    options: Mapping[str, Any] | None = None,
    max_tokens: int | None = None,
    stop_ids: Collection[int] = (),
    as_served: bool = False,
) -> EncodedConversation:
    """The ids of `apply_chat_template`, except that a control token that a message spells is encoded as text.

    Messages and tools are in OpenAI's shape, and `options` are variables of the template, such as `enable_thinking`.
    A longer conversation than `max_tokens` is left unfinished somewhere beyond that many. One of `stop_ids` that
    follows a reply belongs to it, even if it also opens the next turn. With `as_served`, and where the template moves
    the system prompt or the tools to the last question, only the last reply is found. It then follows the very prompt
    that the model would be served.
    """
    ending: _Ending = "prompt" if add_generation_prompt else "as served" if as_served else "history"
    rendering = _Rendering(tokenizer, messages, tools, options, ending)
    tokens = rendering.tokens(max_tokens)
    starts, ends = [start for _, start, _ in tokens], [max(end, start + 1) for _, start, end in tokens]
    replies: list[Reply] = []
    for message, (first, last) in rendering.replies(stop_ids):
        # A message with several calls may have become several replies, all of which the model writes in one go.
        continues = rendering.joins_calls and message is not None and replies and replies[-1].message == message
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


def encode_turns(tokenizer: Any, text: str, *, max_tokens: int | None = None) -> list[int] | None:
    """The ids of a text that the model's own template has formatted, with its control tokens. `None` for any other."""
    if not tokenizer.chat_template:
        return None
    form = _knowledge(tokenizer).format(False)
    turns = form.openings.as_turns(text)
    return None if turns is None else [index for index, _, _ in form.encoder.encode(turns, [], max_tokens)]


def dialect_of(tokenizer: Any, *, with_tools: bool = False) -> Dialect:
    return _knowledge(tokenizer).format(with_tools).dialect


def uses_tools(messages: Sequence[Message], tools: Sequence[Any] | None) -> bool:
    """Of several templates, such a conversation gets the one for tools."""
    return bool(tools) or any(message.get("tool_calls") for message in messages)


def family_format(tokenizer: Any) -> ChatFormat | None:
    return getattr(tokenizer, FAMILY, None) if tokenizer.chat_template else None


def reply_format(tokenizer: Any, *, with_tools: bool = False, options: Mapping[str, Any] | None = None) -> ReplyFormat:
    """How the model writes its reply under these options of its template. Calls are learned only `with_tools`."""
    template = _knowledge(tokenizer).format(with_tools)
    form = template.learned(options, with_tools)[1]
    return replace(form, answers=((" ", form.answers[0][1]), *form.answers[1:])) if template.adds_space(form) else form


def samples_of(tokenizer: Any, *, with_tools: bool = False) -> Samples:
    return _knowledge(tokenizer).format(with_tools).learned(None, False)[0]


def control_ids(tokenizer: Any, spellings: Collection[str]) -> dict[str, int]:
    """Of those among `spellings` that are control tokens, in their order."""
    ids = _knowledge(tokenizer).control_ids
    return {spelling: ids[spelling] for spelling in spellings if spelling in ids}


def replies_stand_alone(
    tokenizer: Any, messages: Sequence[Message], tools: Sequence[Any] | None, options: Mapping[str, Any] | None
) -> bool:
    """Whether a reply may be written otherwise, or see another past, once later turns follow it."""
    template = _knowledge(tokenizer).format(uses_tools(messages, tools))
    samples, form = template.learned(options, False)
    replies = (message for message in messages if message.get("role") == "assistant")
    return (
        template.dialect.moves_context(messages, tools)
        or last_reply.differs_in_history(samples, form)
        or any(last_reply.parted(form, message)[0] for message in replies)
    )


class _Format:
    """One template with one vocabulary."""

    def __init__(self, dialect: Dialect, encoder: Encoder, family: ChatFormat | None) -> None:
        self.dialect, self.encoder, self._family = dialect, encoder, family
        self._learned = lru_cache(maxsize=64)(self._learn)

    def learned(self, options: Mapping[str, Any] | None, with_calls: bool) -> tuple[Samples, ReplyFormat]:
        check_json(options, "the template's options")
        return self._learned(json.dumps(dict(options or {}), default=str), with_calls)

    def _learn(self, options: str, with_calls: bool) -> tuple[Samples, ReplyFormat]:
        if not with_calls:
            samples = Samples(self.dialect, self.encoder.control_pattern, json.loads(options))
            return samples, learn_replies(samples)
        samples, plain = self._learned(options, False)
        return samples, learn_calls(samples, plain, self._family.tool_calls if self._family else None)

    def adds_space(self, form: ReplyFormat) -> bool:
        """Some tokenizers put one before the text after a control token, so the model learned to write it."""
        return not form.answers[0][0] and self._has_space_after_prompt

    @cached_property
    def _has_space_after_prompt(self) -> bool:
        prompt, backend = self.dialect.probe(USER, prompt=True)[-200:], self.encoder.backend
        before, after = (
            backend.decode(backend.encode(prompt + more, add_special_tokens=False).ids) for more in ("", "a")
        )
        return after == before + " a"

    @cached_property
    def openings(self) -> TurnOpenings:
        return TurnOpenings(self.learned(None, False)[0])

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
        ending: _Ending,
    ) -> None:
        self._format, self._prompt = _knowledge(tokenizer).format(uses_tools(messages, tools)), ending == "prompt"
        dialect, encoder = self._format.dialect, self._format.encoder
        check_json(options, "the template's options")
        ends_in_reply = not self._prompt and bool(messages) and messages[-1].get("role") == "assistant"
        self._is_spliced = ends_in_reply and (ending != "history" or dialect.moves_context(messages, tools))
        adapted, given_tools = dialect.adapt(messages[:-1] if self._is_spliced else messages, tools)
        variables = {**(options or {}), "tools": given_tools}
        last = dialect.adapt(messages[-1:], None)[0] if self._is_spliced else []
        check_json([{**message, "tool_calls": None} for message in messages], "the messages")
        everything = json.dumps([adapted, last, variables, dialect.template], ensure_ascii=False, default=str)
        self._disguise = Disguise(encoder.control_pattern, everything)
        self._sources = [source for source, _ in adapted] + [len(messages) - 1] * self._is_spliced
        self._messages = [self._disguised(message) for _, message in adapted]
        self._variables = self._disguise.apply(variables)
        if self._is_spliced:
            self._put_after_prompt(messages[-1], tools, options, continues=ending == "continued")
            return
        if ends_in_reply:
            self._keep_last_reply_whole()
        self._text, self._marked = dialect.render(self._messages, self._prompt, **self._variables)

    @property
    def joins_calls(self) -> bool:
        has_calls = any(message.get("metadata") for message in self._messages)
        return has_calls and bool((style := self._format.dialect.call_style) and style.in_metadata)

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
        if "reasoning_content" not in last:
            self._hide_closer(last)
        if last.get("metadata") and self.joins_calls:
            self._messages.append({"role": "observation", "content": "."})

    def _hide_closer(self, reply: dict[str, Any]) -> None:
        """Some templates cut all before it out of every reply."""
        closer = (self._format.dialect.tags or THINK_TAGS)[1]
        if isinstance(reply["content"], str) and closer in reply["content"]:
            reply["content"] = reply["content"].replace(closer, self._disguise.hide(closer, as_text=False))

    def _put_after_prompt(
        self, reply: Message, tools: Sequence[Any] | None, options: Mapping[str, Any] | None, *, continues: bool
    ) -> None:
        def prompting(more: Mapping[str, Any]) -> str:
            return self._format.dialect.render(self._messages, True, **self._variables | dict(more))[0]

        samples, form = self._format.learned(options, _is_call(reply))
        thought, bare = last_reply.parted(form, reply)
        thought, bare = self._disguise.apply(thought), self._disguised({**bare, "content": bare.get("content") or ""})
        if continues:
            self._text = last_reply.continued_reply(samples, form, prompting, thought, str(bare["content"]))
            return
        self._hide_closer(bare)
        samples = samples.with_tools(tools) if tools and _is_call(reply) else samples
        context, written = last_reply.whole_reply(samples, form, prompting, thought, bare)
        self._text, self._marked = context + written, [(len(context), len(context + written))]


def _is_call(message: Message) -> bool:
    return bool(message.get("tool_calls") or message.get("metadata"))


class _Knowledge:
    """What has been worked out about a tokenizer."""

    def __init__(self, tokenizer: Any, state: Any) -> None:
        self.state, self._templates = state, tokenizer.chat_template
        self._special_tokens, self._family = dict(tokenizer.special_tokens_map), family_format(tokenizer)
        self.encoder = Encoder(tokenizer.backend_tokenizer, str(self._templates or ""))
        self.control_ids = {spelling: index for index, spelling in self.encoder.controls.items()}
        self._formats: dict[str, _Format] = {}

    def format(self, with_tools: bool) -> _Format:
        template = self._templates
        if isinstance(template, Mapping):
            template = (with_tools and template.get("tool_use")) or template.get("default")
        if not template:
            raise UsageError("This tokenizer has no chat template.")
        if template not in self._formats:
            dialect = Dialect(template, self._special_tokens, self._family.reasoning if self._family else None)
            self._formats[template] = _Format(dialect, self.encoder, self._family)
        return self._formats[template]


_known: weakref.WeakKeyDictionary[Any, _Knowledge] = weakref.WeakKeyDictionary()


def _knowledge(tokenizer: Any) -> _Knowledge:
    if not hasattr(tokenizer, "backend_tokenizer"):
        raise UsageError(f"{type(tokenizer).__name__} is no fast tokenizer, so users' text cannot be kept as text.")
    added = len(tokenizer.backend_tokenizer.get_added_tokens_decoder())
    state = (added, str(tokenizer.chat_template), str(tokenizer.special_tokens_map), family_format(tokenizer))
    if tokenizer not in _known or _known[tokenizer].state != state:
        _known[tokenizer] = _Knowledge(tokenizer, state)
    return _known[tokenizer]
