"""From a request to its prompt's ids, and to the places where later prompts are likely to part from it."""

import re
from array import array
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from typing import Any

from lmkin.errors import UsageError
from lmkin.generation.model import TextModel
from lmkin.generation.request import Request, RequestError
from lmkin.text.encoding import dialect_of, encode_prompt, encode_text, reply_format
from lmkin.text.formats import ReplyFormat
from lmkin.text.last_reply import parted
from lmkin.text.replies import shared_length
from lmkin.text.reply_parts import begun_in
from lmkin.text.template import template_variables

_SET_BY_LMKIN = ("messages", "tools", "add_generation_prompt", "bos_token", "eos_token")
_PROMPT_END = 128
"""How many tokens surely hold the markers with which a prompt opens its reply."""
_OTHER_TEXT = "~ Something else."
_MEDIA = re.compile("(input_)?(image|audio|video|file)(_url)?")


@dataclass(frozen=True)
class Prompt:
    ids: Sequence[int]
    forks: Sequence[int] = ()
    """The lengths at which a snapshot is worth taking. There are none for a model that needs no snapshots."""


def prompt_for(model: TextModel, request: Request) -> Prompt:
    """Raises `RequestError` for one that the model cannot take."""
    ids = prompt_ids(model, request)
    _check_ids(model, ids, "messages" if request.text is None else "text")
    needs_snapshots = model.backend.new_cache(model.cache_dtype).needs_snapshots
    return Prompt(array("i", ids), _forks(model, request, ids) if needs_snapshots else ())


def prompt_ids(model: TextModel, request: Request) -> Sequence[int]:
    """Unchecked. A prompt that is too long gets only enough of them to tell."""
    tokenizer, limit, text = model.tokenizer, model.context_length, request.text
    tools, options = request.tools or None, request.template_options
    _refuse_media(request.messages)
    if is_conversation(model, request):
        check_template_options(model, options, with_tools=bool(tools))
        with _blaming("tools"):
            dialect_of(tokenizer, with_tools=bool(tools)).adapt([], tools)
        if refusal := format_for(model, request).refusal:
            raise RequestError(refusal, "tools")
        with _blaming("messages"):
            continues = _is_continued(request)
            return encode_prompt(
                tokenizer, request.messages, tools=tools, options=options, max_tokens=limit, continues=continues
            )
    if text is None:
        if tools or options or [message["role"] for message in request.messages] != ["user"]:
            raise RequestError("This model has no chat template, so it can only continue a text.", "messages")
        text = request.messages[0]["content"]
    with _blaming("text"):
        return encode_text(tokenizer, text, max_tokens=limit) if isinstance(text, str) else text


def _refuse_media(messages: Sequence[Mapping[str, Any]]) -> None:
    """A wrapper's template would write the place of an image, and the model would answer without having seen it."""
    contents = (message["content"] for message in messages if isinstance(message.get("content"), list | tuple))
    kinds = (part.get("type") for content in contents for part in content if isinstance(part, Mapping))
    if kind := next((kind for kind in kinds if _MEDIA.fullmatch(str(kind))), None):
        raise RequestError(f"A message has a part of type {kind!r}, and lmkin reads only text.", "messages")


def is_conversation(model: TextModel, request: Request) -> bool:
    return request.text is None and bool(model.tokenizer.chat_template)


def format_for(model: TextModel, request: Request) -> ReplyFormat:
    """A text that is only continued has no markup."""
    if not is_conversation(model, request):
        return ReplyFormat()
    with _blaming("template_options"):
        return reply_format(model.tokenizer, with_tools=bool(request.tools), options=request.template_options)


def begun_for(model: TextModel, request: Request, form: ReplyFormat, ids: Sequence[int]) -> str:
    """As much of the reply as the prompt has written."""
    if not is_conversation(model, request):
        return ""
    thought, bare = parted(form, request.messages[-1]) if _is_continued(request) else ("", {})
    if bare.get("content"):
        return form.answers[0][0] + str(bare["content"])
    if thought and form.reasoning:
        return form.reasoning[0] + thought
    return begun_in(form, model.tokenizer.backend_tokenizer.decode(list(ids[-_PROMPT_END:]), skip_special_tokens=False))


def _is_continued(request: Request) -> bool:
    """A final message of the assistant's is the start of the reply."""
    last = request.messages[-1] if request.messages else {}
    return last.get("role") == "assistant" and not (last.get("tool_calls") or last.get("metadata"))


def check_template_options(model: TextModel, options: Mapping[str, Any], *, with_tools: bool = False) -> None:
    if not options:
        return
    read = template_variables(dialect_of(model.tokenizer, with_tools=with_tools).template)
    known = sorted(read.difference(_SET_BY_LMKIN, model.tokenizer.special_tokens_map))
    for name in options.keys() - known:
        message = f"The chat template has no option {name!r}. It reads {', '.join(known) or 'none'}."
        raise RequestError(message, "template_options")


def _check_ids(model: TextModel, ids: Sequence[int], about: str) -> None:
    length = model.context_length
    if not 0 < len(ids) < length:
        count = f"more than {length}" if len(ids) > length else len(ids)
        message = f"The prompt has {count} tokens, and this model takes 1 to {length - 1}."
        raise RequestError(message, about, too_long=bool(ids))
    if min(ids) < 0 or max(ids) >= model.vocabulary:
        index = min(ids) if min(ids) < 0 else max(ids)
        token = model.tokenizer.backend_tokenizer.id_to_token(index) if 0 <= index < 2**32 else None
        named = f"The token {token!r}" if token else "A token"
        message = f"{named} has id {index}, but the model's embedding has only {model.vocabulary} rows."
        raise RequestError(message, about)


def _forks(model: TextModel, request: Request, ids: Sequence[int]) -> list[int]:
    """The template is asked, since it may write a turn otherwise once that lies in the past."""
    if not is_conversation(model, request):
        return [len(ids) - 1]
    messages, question = request.messages, {"role": "user", "content": _OTHER_TEXT}
    same_system = [*(message for message in messages if message["role"] == "system"), question]
    edited = [*messages[:-1], {**messages[-1], "content": _OTHER_TEXT}]
    next_turn = [*messages, {"role": "assistant", "content": _OTHER_TEXT}, question]
    forks = set()
    for later in (same_system, edited, next_turn):
        with suppress(UsageError):
            # Another text could melt the last shared token into its first.
            forks.add(shared_length(ids, prompt_ids(model, replace(request, messages=later))) - 1)
    return sorted(forks)


@contextmanager
def _blaming(about: str) -> Iterator[None]:
    try:
        yield
    except UsageError as error:
        raise RequestError(str(error), about) from None
