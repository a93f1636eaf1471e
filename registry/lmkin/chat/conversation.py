"""A conversation with a model, which streams its replies and continues on its cache."""

from __future__ import annotations

import logging
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from queue import SimpleQueue
from threading import Event, Thread
from typing import TYPE_CHECKING, Any

from lmkin.chat.engine_writer import EngineWriter
from lmkin.errors import UsageError
from lmkin.generation.model import TextModel
from lmkin.generation.opening import open_models
from lmkin.host.resolve import Location
from lmkin.text.profile import as_ids
from lmkin.text.streaming import TextStream

if TYPE_CHECKING:
    from transformers import PreTrainedModel, PreTrainedTokenizerBase

    from lmkin.chat.generate_writer import GenerateWriter

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Reply:
    text: str
    token_ids: list[int]
    seconds_to_first_token: float
    tokens_per_second: float | None
    """After the first token."""
    cut_short: bool
    """It reached the limit of new tokens before the model stopped."""


class Conversation:
    """What the vendors' `model.chat()` does. Without a chat template, each text is continued on its own."""

    def __init__(
        self,
        model: PreTrainedModel | TextModel,
        tokenizer: PreTrainedTokenizerBase,
        *,
        system: str | None = None,
        template_options: Mapping[str, Any] | None = None,
        speculate: bool = True,
    ) -> None:
        """`template_options` are variables of the chat template, such as `{"enable_thinking": False}`."""
        if system and not tokenizer.chat_template:
            raise UsageError("This model has no chat template, so it cannot take a system message.")
        self._model = model if isinstance(model, TextModel) else _wrapped(model, tokenizer)
        self._model.check_options(template_options or {})
        self.model, self.tokenizer = self._model.module, tokenizer
        self.template_options = dict(template_options or {})
        self.messages: list[dict[str, Any]] = [{"role": "system", "content": system}] if system else []
        self.reply_ids: list[int] = []
        """The latest reply's tokens, as far as it has come."""
        self._writer = _writer(self._model, speculate)

    @classmethod
    def open(
        cls,
        model: Location,
        *,
        adapter: Location | None = None,
        system: str | None = None,
        template_options: Mapping[str, Any] | None = None,
        speculate: bool = True,
        **loading: Any,
    ) -> Conversation:
        """What `lmkin chat` does: a low-bit model runs on the engine, and then `.model` is `None`.

        `loading` takes `low_bit`, `dtype`, `hub`, `revision`, `model_dir` and `trust_remote_code`.
        """
        (opened,) = open_models(model, [adapter], **loading)
        return cls(opened, opened.tokenizer, system=system, template_options=template_options, speculate=speculate)

    @property
    def runs_on(self) -> str:
        """For a low-bit model, its type, the instruction set, the threads and the path."""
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
        max_new_tokens: int = 512,
        **generate_options: Any,
    ) -> Reply:
        """Answer `text`, or a whole message, passing each new piece to `on_text`.

        An interrupted reply is remembered as far as it came.
        """
        return self._reply(text, on_text, Event(), max_new_tokens, generate_options)

    def stream(
        self, text: str | Mapping[str, Any], *, max_new_tokens: int = 512, **generate_options: Any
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
        max_new_tokens: int,
        options: dict[str, Any],
    ) -> Reply:
        if max_new_tokens < 1:
            raise UsageError(f"max_new_tokens must be 1 or more, not {max_new_tokens}.")
        question = {"role": "user", "content": text} if isinstance(text, str) else dict(text)
        prompt, chats = self._prompt(question, max_new_tokens), bool(self.tokenizer.chat_template)
        stop_ids, stop_strings = self._stops(options)
        think_tags = (self._model.chat_format and self._model.chat_format.reasoning) or ()
        stream = TextStream(self.tokenizer.backend_tokenizer, () if chats else prompt, stop_strings, think_tags)
        ids: list[int] = []
        self.reply_ids, times = ids, [time.perf_counter()]

        def take(token: int) -> bool:
            if closed.is_set():
                return True
            ids.append(token)
            times.append(time.perf_counter())
            if token not in stop_ids and (piece := stream.add(token)):
                on_text(piece)
            return token in stop_ids or stream.stopped or closed.is_set()

        try:
            self._writer.write(prompt, min(max_new_tokens, self._model.context_length - len(prompt)), options, take)
            if piece := stream.finish():
                on_text(piece)
        finally:
            if chats and ids:
                self.messages += [question, {"role": "assistant", "content": stream.text}]
        first, last = times[min(1, len(ids))], times[-1]
        speed = (len(ids) - 1) / (last - first) if last > first else None
        return Reply(stream.text, ids, first - times[0], speed, not stream.stopped and stop_ids.isdisjoint(ids[-1:]))

    def _stops(self, options: dict[str, Any]) -> tuple[set[int], list[str]]:
        """The caller's, else the model's. lmkin looks for the strings itself, so they are taken out of `options`."""
        own = self.model.generation_config if self.model is not None else None
        configs = [config for config in (options.get("generation_config"), own) if config is not None]
        ids = next(filter(None, (as_ids(config.eos_token_id) for config in configs)), self._model.stop_ids)
        strings = options.pop("stop_strings", None) or next(filter(None, (one.stop_strings for one in configs)), ())
        listed = [strings] if isinstance(strings, str) else list(strings)
        return set(as_ids(options.get("eos_token_id", ids))), listed + self._model.stop_strings

    def _prompt(self, question: dict[str, Any], max_new_tokens: int) -> list[int]:
        """The prompt's ids. The oldest turns go when the reply would not fit otherwise."""
        length, forgotten = self._model.context_length, 0
        kept = [message for message in self.messages if message["role"] == "system"]
        turns = [message for message in self.messages if message["role"] != "system"]
        messages = self.messages
        while True:
            ids = self._model.encode([*messages, question], options=self.template_options)
            if len(ids) + min(max_new_tokens, length // 2) <= length or forgotten >= len(turns):
                break
            questions = (place for place in range(forgotten + 1, len(turns)) if turns[place]["role"] == "user")
            forgotten = next(questions, len(turns))
            messages = [*kept, *turns[forgotten:]]
        self._model.check_prompt(ids)
        if forgotten:
            logger.warning("To stay within %d tokens, the %d oldest messages were forgotten.", length, forgotten)
            self.messages = messages
        return ids


def _wrapped(module: PreTrainedModel, tokenizer: PreTrainedTokenizerBase) -> TextModel:
    from lmkin.generation.transformers_models import text_models

    return text_models([module], [{"tokenizer": tokenizer}], getattr(module, "architecture", None))[0]


def _writer(model: TextModel, speculate: bool) -> EngineWriter | GenerateWriter:
    if model.module is None:
        return EngineWriter(model, speculate)
    from lmkin.chat.generate_writer import GenerateWriter

    return GenerateWriter(model)
