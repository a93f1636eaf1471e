"""OpenAI's `/v1/completions`."""

from collections.abc import Mapping, Sequence
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, Field

from lmkin.generation.model import TextModel
from lmkin.generation.request import Progress, Reply, Request
from lmkin.generation.sampling import Score
from lmkin.serving.protocol import Json, Refusal
from lmkin.serving.protocols.choices import MAX_ALTERNATIVES, ChoicesBody, ChoicesResponder

MAX_REPLIES = 256
_DEFAULT_TOKENS = 16  # OpenAI's.

_Ids = Annotated[list[int], Field(fail_fast=True)]


def _listed(prompt: Any) -> Any:
    is_ids = isinstance(prompt, list) and prompt and isinstance(prompt[0], int | float)
    return [prompt] if is_ids or isinstance(prompt, str) else prompt


class CompletionBody(ChoicesBody):
    max_values: ClassVar[int] = 2**20
    names: ClassVar[Mapping[str, str]] = {"text": "prompt", "json_schema": "response_format"}

    prompt: Annotated[
        list[_Ids | str], Field(min_length=1, max_length=MAX_REPLIES, fail_fast=True), BeforeValidator(_listed)
    ]
    max_tokens: int | None = Field(None, ge=0)
    logprobs: int | None = Field(None, ge=0, le=MAX_ALTERNATIVES)
    echo: bool = False
    best_of: int | None = None
    suffix: Literal[""] = ""

    def requests(self, model: TextModel) -> list[Request]:
        if self.best_of not in (None, 1, self.n):
            raise Refusal(400, "best_of cannot be honoured unless it equals n.", param="best_of")
        if len(self.prompt) * self.n > MAX_REPLIES:
            raise Refusal(400, f"The number of prompts times n may be at most {MAX_REPLIES}.", param="n")
        limit = self.token_limit
        return [
            Request(
                text=text,
                max_tokens=_DEFAULT_TOKENS if limit is None else limit,
                stops=self.stop,
                json_schema=self.response_format.schema_,
                logprobs=self.logprobs,
                score_prompt=self.echo and self.logprobs is not None,
            )
            for text in self.prompt
        ]


class CompletionResponder(ChoicesResponder):
    id_prefix, whole_kind, chunk_kind = "cmpl", "text_completion", "text_completion"
    _body: CompletionBody

    def __init__(self, body: CompletionBody, name: str, model: TextModel, replies: Sequence[Reply]) -> None:
        super().__init__(body, name, model, replies)
        self.slow = self.slow or body.echo
        self._begun: set[int] = set()
        self._sent = [0] * len(replies)
        """For each choice, how many characters its stream has had."""

    def _choice(self, index: int, progress: Progress, *, whole: bool) -> Json:
        body, reply, echo = self._body, self._replies[index], ""
        scores: list[tuple[int, Score | None]] = [*progress.scores]
        if body.echo and index not in self._begun:
            given = body.prompt[index // body.n]
            echo = given if isinstance(given, str) else self._tokenizer.decode(given, skip_special_tokens=False)
            scores[:0] = zip(reply.prompt_ids, [None, *reply.prompt_scores], strict=False)
            if body.logprobs is not None:
                # Counted back from the prompt's end, as a start token and its space are not in the text.
                spelt = (self._bytes_of(token) for token in reply.prompt_ids)
                self._sent[index] = len(echo) - sum(map(_characters_begun, spelt))
        self._begun.add(index)
        logprobs = None if body.logprobs is None else self._logprobs(index, scores)
        return {
            "index": index,
            "text": echo + progress.parts.text,
            "logprobs": logprobs,
            "finish_reason": progress.finish,
        }

    def _logprobs(self, index: int, scores: Sequence[tuple[int, Score | None]]) -> Json:
        columns: Json = {"tokens": [], "token_logprobs": [], "top_logprobs": [], "text_offset": []}
        for token, score in scores:
            own = self._token(token, score.logprob if score else 0.0)
            # Where two tokens read the same, the likelier one stays.
            listed = [*(self._token(*other) for other in score.likeliest), own] if score else []
            top = {one["token"]: one["logprob"] for one in sorted(listed, key=lambda one: one["logprob"])}
            columns["tokens"].append(own["token"])
            columns["token_logprobs"].append(own["logprob"] if score else None)
            columns["top_logprobs"].append(dict(reversed(top.items())) or None)
            raw = bytes(own["bytes"])
            opens_inside_character = bool(raw) and not _characters_begun(raw[:1])
            columns["text_offset"].append(max(0, self._sent[index] - opens_inside_character))
            self._sent[index] += _characters_begun(raw)
        return columns


def _characters_begun(utf8: bytes) -> int:
    return sum(not 0x80 <= byte < 0xC0 for byte in utf8)
