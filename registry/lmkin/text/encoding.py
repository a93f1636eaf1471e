"""Token ids for conversations and for plain text, in which only the template can write a control token."""

from __future__ import annotations

import json
import re
import uuid
import weakref
from bisect import bisect_left
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import count
from typing import TYPE_CHECKING, Any

from jinja2 import TemplateError
from tokenizers import AddedToken, Tokenizer

from lmkin.errors import UsageError

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

Message = Mapping[str, Any]
Span = tuple[int, int]
_Token = tuple[int, int, int]  # Its id, and where it starts and ends in the text.

_PRIVATE_USE = 0xF0000


@dataclass(frozen=True)
class EncodedConversation:
    ids: list[int]
    assistant_mask: list[bool]
    """True on each reply and, where the format has one, on the token that closes it."""


def encode_conversation(
    tokenizer: PreTrainedTokenizerBase, messages: Sequence[Message], *, add_generation_prompt: bool = False
) -> EncodedConversation:
    """The ids of `apply_chat_template`, except that a control token that a message spells is encoded as text."""
    encoder = _encoder(tokenizer)
    disguise = _Disguise(
        encoder.control_pattern, json.dumps([messages, tokenizer.chat_template], ensure_ascii=False, default=str)
    )
    disguised = [disguise.apply(message) for message in messages]
    rendered, replies = _render(tokenizer, disguised, add_generation_prompt)
    text, spelled = disguise.remove(rendered)
    tokens = encoder.encode(text, spelled)
    if not replies:
        replies = list(_find_replies(tokenizer, disguised, rendered, encoder, tokens))
    mask = [any(start < last and first < max(end, start + 1) for first, last in replies) for _, start, end in tokens]
    return EncodedConversation([index for index, _, _ in tokens], mask)


def encode_text(tokenizer: PreTrainedTokenizerBase, text: str, *, add_special_tokens: bool = True) -> list[int]:
    """The ids of `text` with no control token recognised in it, and those that the tokenizer puts around it."""
    encoder = _encoder(tokenizer)
    ids = encoder.real_ids(encoder.plain.encode(text, add_special_tokens=False).ids)
    if not add_special_tokens:
        return ids
    probe = tokenizer("a", return_special_tokens_mask=True)
    added, around = probe["special_tokens_mask"], probe["input_ids"]
    before, after = added.index(0), len(added) - added[::-1].index(0)
    return [*around[:before], *ids, *around[after:]]


def _render(tokenizer: PreTrainedTokenizerBase, messages: list[Message], prompt: bool) -> tuple[str, list[Span]]:
    """The text, and the replies' places in it if the template marks them."""
    from transformers.utils.chat_template_utils import render_jinja_template

    if not tokenizer.chat_template:
        raise UsageError("This tokenizer has no chat template.")
    template = tokenizer.get_chat_template()
    marks_replies = re.search(r"\{%-?\s*generation\s*-?%\}", template) is not None
    try:
        texts, spans = render_jinja_template(
            conversations=[messages],
            chat_template=template,
            add_generation_prompt=prompt,
            return_assistant_tokens_mask=marks_replies,
            **tokenizer.special_tokens_map,
        )
    except TemplateError as error:
        raise UsageError(f"The chat template does not accept this conversation: {error}") from error
    return texts[0], spans[0] if marks_replies else []


def _find_replies(
    tokenizer: PreTrainedTokenizerBase, messages: list[Message], rendered: str, encoder: _Encoder, tokens: list[_Token]
) -> Iterator[Span]:
    """For a template that marks nothing: a reply is the stretch of the text that changes with its content."""
    closers = sorted((start, end) for index, start, end in tokens if index in encoder.control_ids)
    prompted = _render(tokenizer, messages, False)[0] != rendered
    for place, message in enumerate(messages):
        if message.get("role") != "assistant":
            continue
        # Two stand-ins, since the reply might itself begin or end like one of them.
        others = [
            _render(tokenizer, [*messages[:place], {**message, "content": other}, *messages[place + 1 :]], prompted)[0]
            for other in ("0", "1")
        ]
        start = shared_length(*others)
        end = max(start, len(rendered) - shared_length(*(other[::-1] for other in others)))
        # The model also writes whatever stands between the generation prompt and the content.
        prompt = _render(tokenizer, messages[:place], True)[0] if place else ""
        if prompt and rendered.startswith(prompt):
            start = min(start, len(prompt))
        following = [closer for closer in closers if closer[1] > end][:1]
        if following and not rendered[end : following[0][0]].strip():
            end = following[0][1]
        yield start, end


def shared_length(first: Sequence[Any], second: Sequence[Any]) -> int:
    """How long a prefix the two have in common."""
    differences = (place for place, (one, other) in enumerate(zip(first, second, strict=False)) if one != other)
    return next(differences, min(len(first), len(second)))


class _Disguise:
    """Hides spelled control tokens from the template by swapping one character each, which moves no offset."""

    def __init__(self, control_pattern: re.Pattern[str], taken: str) -> None:
        self._pattern = control_pattern
        self._free = (chr(code) for code in count(_PRIVATE_USE) if chr(code) not in taken)
        self._aliases: dict[str, str] = {}

    def apply(self, value: Any, *, key: str = "") -> Any:
        if isinstance(value, str) and key != "role":
            return self._pattern.sub(self._hide, value)
        if isinstance(value, Mapping):
            return {name: self.apply(item, key=name) for name, item in value.items()}
        return [self.apply(item) for item in value] if isinstance(value, list | tuple) else value

    def _hide(self, match: re.Match[str]) -> str:
        first = match[0][0]
        if first not in self._aliases:
            self._aliases[first] = next(self._free)
        return self._aliases[first] + match[0][1:]

    def remove(self, rendered: str) -> tuple[str, list[int]]:
        """The true text, and where the spelled tokens start in it."""
        originals = {ord(alias): first for first, alias in self._aliases.items()}
        places = [place for place, char in enumerate(rendered) if ord(char) in originals] if originals else []
        return rendered.translate(originals), places


class _Encoder:
    """A tokenizer, beside a twin that shares its model but knows no control tokens."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase) -> None:
        if not hasattr(tokenizer, "backend_tokenizer"):
            raise UsageError(f"{type(tokenizer).__name__} is no fast tokenizer, so users' text cannot be kept as text.")
        self.backend = backend = tokenizer.backend_tokenizer
        template, added = str(tokenizer.chat_template or ""), tokenizer.added_tokens_decoder
        controls = {
            index: token.content
            for index, token in added.items()
            if token.special or (token.content.strip() and token.content in template)
        }
        self.control_ids = set(controls)
        spellings = sorted(controls.values(), key=len, reverse=True)
        self.control_pattern = re.compile("|".join(map(re.escape, spellings)) or r"(?!)")
        self.plain = Tokenizer(backend.model)
        self.plain.normalizer, self.plain.pre_tokenizer = backend.normalizer, backend.pre_tokenizer
        ordinary = {index: token for index, token in added.items() if index not in controls}
        # Stands in for the control token before a stretch, since some tokenizers treat the start of a text specially.
        self._guard = uuid.uuid4().hex
        self.plain.add_tokens([*ordinary.values(), AddedToken(self._guard, normalized=False)])
        self._real_ids = {self.plain.token_to_id(token.content): index for index, token in ordinary.items()}

    def real_ids(self, plain_ids: list[int]) -> list[int]:
        return [self._real_ids.get(index, index) for index in plain_ids]

    def encode(self, text: str, spelled: list[int]) -> list[_Token]:
        """Encode `text`, then encode again as plain text each stretch in which a spelled token was recognised."""
        self.backend.no_truncation()
        self.backend.no_padding()
        encoding = self.backend.encode(text, add_special_tokens=False)
        tokens: list[_Token] = []
        stretch: list[_Token] = []
        stretch_start = 0
        for index, (start, end) in zip(encoding.ids, encoding.offsets, strict=True):
            if index in self.control_ids and bisect_left(spelled, start) == bisect_left(spelled, end):
                tokens += [*self._as_text(stretch, text, stretch_start, start), (index, start, end)]
                stretch, stretch_start = [], end
            else:
                stretch.append((index, start, end))
        return tokens + self._as_text(stretch, text, stretch_start, len(text))

    def _as_text(self, stretch: list[_Token], text: str, start: int, end: int) -> list[_Token]:
        if self.control_ids.isdisjoint(index for index, _, _ in stretch):
            return stretch
        guard = self._guard if start else ""
        encoding, shift = self.plain.encode(guard + text[start:end], add_special_tokens=False), start - len(guard)
        pairs = zip(self.real_ids(encoding.ids), encoding.offsets, strict=True)
        return [(index, first + shift, last + shift) for index, (first, last) in pairs][bool(guard) :]


_encoders: weakref.WeakKeyDictionary[Any, tuple[Any, _Encoder]] = weakref.WeakKeyDictionary()


def _encoder(tokenizer: PreTrainedTokenizerBase) -> _Encoder:
    state = (len(tokenizer.added_tokens_decoder), str(tokenizer.chat_template))
    if tokenizer not in _encoders or _encoders[tokenizer][0] != state:
        _encoders[tokenizer] = (state, _Encoder(tokenizer))
    return _encoders[tokenizer][1]
