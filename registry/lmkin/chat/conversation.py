"""A conversation with a model, which streams its replies and continues on its cache."""

from __future__ import annotations

import logging
from bisect import bisect_left
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from os import PathLike
from queue import SimpleQueue
from threading import Event, Thread
from typing import TYPE_CHECKING, Any

from lmkin.errors import UsageError
from lmkin.generation.capacity import ONE_CONVERSATION
from lmkin.generation.flags import DEFAULT_PROMPT_CACHE_SIZE
from lmkin.generation.model import TextModel
from lmkin.generation.opening import open_models
from lmkin.generation.options import check_limit, stated_in
from lmkin.generation.pipeline import Answer, Pipeline
from lmkin.generation.prompts import check_template_options, prompt_ids
from lmkin.generation.request import Progress, Reply, Request, message_fields
from lmkin.generation.schemas import read_schema
from lmkin.host.resolve import Location
from lmkin.text.encoding import family_format
from lmkin.text.profile import as_strings, family_sampling
from lmkin.text.reply_parts import Parts

if TYPE_CHECKING:
    from transformers import PreTrainedModel, PreTrainedTokenizerBase

logger = logging.getLogger(__name__)

_LEAST_ROOM = 512


class Conversation:
    """What the vendors' `model.chat()` does. Without a chat template, each text is continued on its own."""

    def __init__(
        self,
        model: PreTrainedModel | TextModel,
        tokenizer: PreTrainedTokenizerBase,
        *,
        system: str | None = None,
        template_options: Mapping[str, Any] | None = None,
        json_schema: Any = None,
        speculate: bool = True,
    ) -> None:
        """`template_options` are variables of the chat template, such as `{"enable_thinking": False}`.

        Every answer fits `json_schema`, which is a dict, a pydantic model or a file.
        """
        if system and not tokenizer.chat_template:
            raise UsageError("This model has no chat template, so it cannot take a system message.")
        self._model = model if isinstance(model, TextModel) else _wrapped(model, tokenizer)
        check_template_options(self._model, template_options or {})
        self.model, self.tokenizer = self._model.module, tokenizer
        self.template_options = dict(template_options or {})
        self._json_schema = read_schema(json_schema)
        self.messages: list[dict[str, Any]] = [{"role": "system", "content": system}] if system else []
        self.reply_ids: list[int] = []
        """The latest reply's tokens, as far as it has come."""
        self._pipeline = Pipeline(self._model, speculate=speculate)
        self._latest: Answer | None = None

    @classmethod
    def open(
        cls,
        model: Location,
        *,
        adapter: Location | None = None,
        system: str | None = None,
        template_options: Mapping[str, Any] | None = None,
        json_schema: Any = None,
        speculate: bool = True,
        prompt_cache: str | PathLike[str] | None = None,
        prompt_cache_size: int | str = DEFAULT_PROMPT_CACHE_SIZE,
        **loading: Any,
    ) -> Conversation:
        """What `lmkin chat` does: the model runs on the engine if it can, and then `.model` is `None`.

        `loading` takes `low_bit`, `dtype`, `hub`, `revision`, `model_dir` and `trust_remote_code`.
        """
        schema, capacity = read_schema(json_schema), ONE_CONVERSATION.with_prompt_cache(prompt_cache, prompt_cache_size)
        (opened,) = capacity.fit(open_models(model, [adapter], **loading))
        conversation = cls(
            opened, opened.tokenizer, system=system, template_options=template_options, json_schema=schema
        )
        conversation._pipeline = Pipeline(opened, capacity, speculate=speculate)
        return conversation

    @property
    def runs_on(self) -> str:
        """On the engine or in low bits: its type, the instruction set, the threads and the path."""
        return self._model.runs_on

    @property
    def context_length(self) -> int:
        """How many tokens a prompt and its reply may have together."""
        return self._model.context_length

    def reply(
        self,
        text: str | Mapping[str, Any],
        on_text: Callable[[str], object] = lambda piece: None,
        *,
        max_new_tokens: int | None = None,
        **generate_options: Any,
    ) -> Reply:
        """Answer `text`, or a whole message, passing each new piece to `on_text`.

        Without `max_new_tokens`, only the context limits it. An interrupted reply is remembered as far as it came.
        `json_schema` holds for this reply in place of the conversation's.
        """
        return self._reply(text, on_text, Event(), max_new_tokens, generate_options)

    def stream(
        self, text: str | Mapping[str, Any], *, max_new_tokens: int | None = None, **generate_options: Any
    ) -> Iterator[str]:
        """`reply` as a generator of pieces. The model waits while a piece is being used, and stops if it is closed."""
        pieces: SimpleQueue[str | BaseException | None] = SimpleQueue()
        turns: SimpleQueue[None] = SimpleQueue()
        closed = Event()

        def hand_over(piece: str) -> None:
            if not closed.is_set():
                pieces.put(piece)
                turns.get()

        def run() -> None:
            try:
                self._reply(text, hand_over, closed, max_new_tokens, generate_options)
                pieces.put(None)
            except BaseException as error:
                pieces.put(error)

        thread = Thread(target=run, daemon=True)
        thread.start()
        try:
            while isinstance(piece := pieces.get(), str):
                yield piece
                turns.put(None)
            if piece is not None:
                raise piece
        finally:
            closed.set()
            turns.put(None)
            thread.join()

    def clear(self) -> None:
        """Forget everything but the system message."""
        self.messages = [message for message in self.messages if message["role"] == "system"]

    def _reply(
        self,
        text: str | Mapping[str, Any],
        on_text: Callable[[str], object],
        closed: Event,
        max_new_tokens: int | None,
        options: dict[str, Any],
    ) -> Reply:
        check_limit(max_new_tokens)
        question = {"role": "user", "content": text} if isinstance(text, str) else dict(text)
        schema = read_schema(options.pop("json_schema")) if "json_schema" in options else self._json_schema
        request = Request(
            json_schema=schema,
            messages=[*self.messages, question],
            template_options=self.template_options,
            max_tokens=max_new_tokens,
            stops=as_strings(options.pop("stop_strings", None)),
            options=options,
        )
        request = self._fitted(request)
        answer = Answer(self._model, request)
        if unseen := len(self.messages) + 1 - len(request.messages):
            length = self.context_length
            logger.warning("To stay within %d tokens, the prompt leaves out the %d oldest messages.", length, unseen)

        def hear(progress: Progress) -> None:
            if progress.text:
                on_text(progress.text)
            if closed.is_set():
                self._pipeline.cancel(answer)

        if self._latest:  # A stream may have been left open.
            self._pipeline.cancel(self._latest)
        self._latest, self.reply_ids = answer, answer.reply.token_ids
        self._pipeline.add(answer, hear)
        try:
            while not (answer.generation.finish or closed.is_set()):
                self._pipeline.step()
        finally:
            self._pipeline.cancel(answer)
            if self.tokenizer.chat_template and answer.reply.token_ids and answer is self._latest:
                self.messages += _exchange(question, answer.reply.parts)
        if answer.reply.error:
            raise answer.reply.error
        return answer.reply

    def _fitted(self, request: Request) -> Request:
        """Without as many of the oldest turns as it takes to leave room for the reply."""
        messages, context = request.messages, self.context_length
        longest = context - min(request.max_tokens or max(_LEAST_ROOM, context // 4), context // 2)

        def from_turn(start: int) -> Request:
            kept = (message for message in messages[:start] if message["role"] == "system")
            return replace(request, messages=[*kept, *messages[start:]])

        def fits(start: int) -> bool:
            return len(prompt_ids(self._model, from_turn(start))) <= longest

        turns = [place for place, message in enumerate(messages) if message.get("role") != "system"]
        starts = [place for place in turns[1:] if messages[place].get("role") == "user"]
        if not starts or fits(0):
            return request
        return from_turn(starts[bisect_left(starts, True, hi=len(starts) - 1, key=fits)])


def _exchange(question: dict[str, Any], parts: Parts) -> list[dict[str, Any]]:
    """What a reply adds to the history. A message of the assistant's has been continued."""
    reply = {"role": "assistant", "content": ""} | message_fields(parts)
    if question.get("role") != "assistant":
        return [question, reply]
    texts = (key for key in ("content", "reasoning_content") if key in reply)
    return [question | reply | {key: (question.get(key) or "") + reply[key] for key in texts}]


def _wrapped(module: PreTrainedModel, tokenizer: PreTrainedTokenizerBase) -> TextModel:
    from lmkin.generation.transformers_models import text_models
    from lmkin.modeling.lowbit.model import described_as

    architecture = getattr(module, "architecture", None) or described_as(module)
    sampling = family_sampling(family_format(tokenizer), stated_in(getattr(module, "generation_config", None)))
    return text_models([module], [{"tokenizer": tokenizer, "settings": sampling}], architecture)[0]
