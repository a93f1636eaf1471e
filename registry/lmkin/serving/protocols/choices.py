"""What OpenAI's completions and chat completions have in common: a list of choices, whole or in chunks."""

import secrets
import time
from collections.abc import Iterator, Sequence
from functools import cache, partial
from typing import Any, ClassVar

from pydantic import Field

from lmkin.generation.model import TextModel
from lmkin.generation.request import Progress, Reply
from lmkin.serving.orders import OutputFormat
from lmkin.serving.protocol import Body, Json, Responder, Stops, Strict, event
from lmkin.text.streaming import token_bytes

MAX_CHOICES = 16
MAX_ALTERNATIVES = 20
_LOWEST_LOGPROB = -9999.0  # OpenAI's stand-in for minus infinity, which JSON lacks.


class _StreamOptions(Strict):
    hints: ClassVar[Sequence[str]] = ("include_obfuscation",)

    include_usage: bool = False


class ChoicesBody(Body):
    max_tokens: int | None = Field(None, ge=1)
    max_completion_tokens: int | None = Field(None, ge=1)
    n: int = Field(1, ge=1, le=MAX_CHOICES)
    stop: Stops = []
    stream_options: _StreamOptions = _StreamOptions()
    response_format: OutputFormat = OutputFormat(type="text")

    @property
    def choices_each(self) -> int:
        return self.n

    @property
    def token_limit(self) -> int | None:
        limit: int | None = self.either("max_tokens", "max_completion_tokens")
        return limit


class ChoicesResponder(Responder):
    id_prefix: str
    whole_kind: str
    chunk_kind: str

    def __init__(self, body: Any, name: str, model: TextModel, replies: Sequence[Reply]) -> None:
        super().__init__(body, name, model, replies)
        self.slow, self._tokenizer = bool(body.logprobs), model.tokenizer.backend_tokenizer
        self._bytes_of = cache(partial(token_bytes, self._tokenizer))
        self._head = {"id": f"{self.id_prefix}-{secrets.token_hex(12)}", "created": int(time.time()), "model": name}

    def whole(self) -> Json:
        choices = [self._choice(index, reply, whole=True) for index, reply in enumerate(self._replies)]
        return {**self._head, "object": self.whole_kind, "choices": choices, "usage": self._usage()}

    def events(self, index: int, progress: Progress) -> Iterator[bytes]:
        parts = progress.parts
        if parts.text or parts.reasoning or parts.call_pieces or progress.scores or progress.finish:
            yield self._chunk([self._choice(index, progress, whole=False)])

    def closing(self) -> Iterator[bytes]:
        if self._body.stream_options.include_usage:
            yield self._chunk([], self._usage())
        yield b"data: [DONE]\n\n"

    def _choice(self, index: int, progress: Progress, *, whole: bool) -> Json:
        raise NotImplementedError

    def _chunk(self, choices: list[Json], usage: Json | None = None) -> bytes:
        counted = {"usage": usage} if self._body.stream_options.include_usage else {}
        return event({**self._head, "object": self.chunk_kind, "choices": choices, **counted})

    def _usage(self) -> Json:
        asked = self._replies[:: self._body.n]
        prompt = sum(len(reply.prompt_ids) for reply in asked)
        completion = sum(len(reply.token_ids) for reply in self._replies)
        return {
            "prompt_tokens": prompt,
            "completion_tokens": completion,
            "total_tokens": prompt + completion,
            "prompt_tokens_details": {"cached_tokens": sum(reply.reused for reply in asked)},
            "completion_tokens_details": {"reasoning_tokens": sum(reply.reasoning_tokens for reply in self._replies)},
        }

    def _token(self, token: int, logprob: float) -> Json:
        raw = self._bytes_of(token)
        return {
            "token": raw.decode(errors="backslashreplace"),
            "logprob": max(logprob, _LOWEST_LOGPROB),
            "bytes": [*raw],
        }
