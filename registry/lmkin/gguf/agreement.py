"""Whether llama.cpp, given a vocabulary's keys, turns text into the ids that the tokenizer does."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from typing import Any

from jinja2 import TemplateError

from lmkin.gguf import vocabulary as keys
from lmkin.gguf.vocabulary import CONTROL, NEVER_STRIPPING, SPACE, USER_DEFINED

_TRIED_OF_EACH_KIND = 8
# It is in NFC, as typed text is, so a tokenizer that only asks for that passes.
_EASILY_CHANGED = "Aé， Ｂ ﬁ\r\n\t1  b "
# Vendors leave some control tokens unmarked, such as Phi-3's `</s>`.
_MARK = re.compile(r"<.+>|\[.+\]")
_CONVERSATION = [{"role": role, "content": "a b"} for role in ("user", "assistant", "user")]


def other_ids(tokenizer: Any, vocabulary: Mapping[str, Any], *, strips_spaces: bool) -> str | None:
    """Which text gets other ids there, and why. With `strips_spaces`, llama.cpp drops those after whole tokens."""
    normalizer = tokenizer.backend_tokenizer.normalizer
    if normalizer and normalizer.normalize_str(_EASILY_CHANGED).replace(SPACE, " ").lstrip(" ") != _EASILY_CHANGED:
        return (
            "text that this tokenizer normalises, such as full-width punctuation or carriage returns, since it "
            "normalises nothing"
        )
    added, adds_space = _added(tokenizer, vocabulary), bool(vocabulary.get(keys.PREFIX + keys.ADDS_SPACE))
    theirs = _llama_cpp(tokenizer, added, adds_space, strips_spaces)
    for what, text in _samples(tokenizer, added, adds_space):
        if theirs(text) != tokenizer.encode(text, add_special_tokens=False):
            return f"{what}, since it treats the spaces beside an added token otherwise"
    return None


def fit_templates(tokenizer: Any, vocabulary: Mapping[str, Any], *, strips_spaces: bool) -> None:
    """Leave out the spaces after a chat's control tokens, if llama.cpp then gets the model's ids by adding its own."""
    if not vocabulary.get(keys.PREFIX + keys.ADDS_SPACE) or (chat := _chat(tokenizer)) is None:
        return
    added, own = _added(tokenizer, vocabulary), tokenizer.chat_template
    theirs, wanted = _llama_cpp(tokenizer, added, True, strips_spaces), tokenizer.encode(chat, add_special_tokens=False)
    marks = [token.content for token in added.values() if f"{token.content} " in chat]
    if theirs(chat) == wanted or not marks:
        return
    filters = "".join(f" | replace({f'{mark} '!r}, {mark!r})" for mark in marks)

    def fitted(template: str) -> str:
        return "{% set written %}" + template.removesuffix("\n") + "{% endset %}{{ written" + filters + " }}"

    tokenizer.chat_template = fitted(own) if isinstance(own, str) else {name: fitted(own[name]) for name in own}
    if theirs(_chat(tokenizer) or "") != wanted:
        tokenizer.chat_template = own


def _added(tokenizer: Any, vocabulary: Mapping[str, Any]) -> dict[int, Any]:
    types = vocabulary[keys.PREFIX + keys.TYPES]
    added = {index: one for index, one in tokenizer.added_tokens_decoder.items() if index < len(types)}
    return {index: one for index, one in added.items() if types[index] in (CONTROL, USER_DEFINED)}


def _chat(tokenizer: Any) -> str | None:
    with suppress(TemplateError, TypeError, ValueError):
        return str(tokenizer.apply_chat_template(_CONVERSATION, tokenize=False, add_generation_prompt=True))
    return None


def _samples(tokenizer: Any, added: Mapping[int, Any], adds_space: bool) -> Iterator[tuple[str, str]]:
    """A word may stand anywhere. A control token stands where the template puts it.

    With `adds_space`, llama.cpp starts a new word after a control token in anybody's file, so those are not tried.
    """
    kinds = defaultdict(list)
    for token in added.values():
        if not token.special and not (adds_space and not token.normalized and _MARK.fullmatch(token.content)):
            kinds[token.lstrip, token.rstrip, token.normalized, token.single_word].append(token.content)
    for word in (word for words in kinds.values() for word in words[-_TRIED_OF_EACH_KIND:]):
        yield from ((f"text with {word!r}", f"a{gap}{word}{gap}b") for gap in (" ", ""))
    if not adds_space and (chat := _chat(tokenizer)):
        yield "a chat", chat


def _llama_cpp(tokenizer: Any, added: Mapping[int, Any], adds_space: bool, strips: bool) -> Callable[[str], list[int]]:
    """It cuts the added tokens out wherever they are spelled, and starts each stretch between them anew."""
    ids = {token.content: index for index, token in added.items()}
    whole = re.compile(f"({'|'.join(map(re.escape, sorted(ids, key=len, reverse=True))) or '(?!)'})")

    def plain(text: str) -> list[int]:
        return list(tokenizer.encode(text, add_special_tokens=False))

    # Some tokenizers add their space only to a text that has none. llama.cpp always does.
    space = " " if adds_space and plain(" a") == plain("a") else ""

    def encode(text: str) -> list[int]:
        first, *rest = whole.split(text)
        found = plain(space + first) if first else []
        for token, stretch in zip(rest[::2], rest[1::2], strict=True):
            stretch = stretch.lstrip() if strips and token not in NEVER_STRIPPING else stretch
            found += [ids[token], *(plain(space + stretch) if stretch else [])]
        return found

    return encode
