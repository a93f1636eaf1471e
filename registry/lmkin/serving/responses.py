"""Replies in OpenAI's shapes, whole and in chunks."""

import secrets
import time
from collections.abc import Iterator, Sequence
from typing import Any

from lmkin.generation.model import TextModel
from lmkin.generation.request import Progress, Reply, message_fields
from lmkin.generation.sampling import Score
from lmkin.serving.protocol import ChatBody, CompletionBody
from lmkin.text.streaming import token_bytes

Json = dict[str, Any]

_LOWEST_LOGPROB = -9999.0  # OpenAI's stand-in for minus infinity, which JSON lacks.


class Responder:
    id_prefix, whole_kind, chunk_kind = "cmpl", "text_completion", "text_completion"

    def __init__(self, request: Any, name: str, model: TextModel, replies: Sequence[Reply]) -> None:
        self._request, self._replies, self._tokenizer = request, replies, model.tokenizer.backend_tokenizer
        self._head = {"id": f"{self.id_prefix}-{secrets.token_hex(12)}", "created": int(time.time()), "model": name}
        self._sent = [0] * len(replies)
        """For each choice, how far its stream has come, in whatever the shape counts."""

    def whole(self) -> Json:
        choices = [self._choice(index, reply, whole=True) for index, reply in enumerate(self._replies)]
        return {**self._head, "object": self.whole_kind, "choices": choices, "usage": self._usage()}

    def first_chunks(self) -> Iterator[Json]:
        return iter(())

    def chunks(self, index: int, progress: Progress) -> Iterator[Json]:
        if progress != Progress(progress.text):
            yield self._chunk(self._choice(index, progress, whole=False))

    def last_chunks(self) -> Iterator[Json]:
        if self._request.stream_options.include_usage:
            yield self._chunk() | {"usage": self._usage()}

    def _choice(self, index: int, progress: Progress, *, whole: bool) -> Json:
        raise NotImplementedError

    def _chunk(self, *choices: Json) -> Json:
        usage = {"usage": None} if self._request.stream_options.include_usage else {}
        return {**self._head, "object": self.chunk_kind, "choices": list(choices), **usage}

    def _usage(self) -> Json:
        asked = self._replies[:: self._request.n]
        prompt = sum(len(reply.prompt_ids) for reply in asked)
        completion = sum(len(reply.token_ids) for reply in self._replies)
        return {
            "prompt_tokens": prompt,
            "completion_tokens": completion,
            "total_tokens": prompt + completion,
            "prompt_tokens_details": {"cached_tokens": sum(reply.reused for reply in asked)},
        }

    def _token(self, token: int, logprob: float) -> Json:
        raw = token_bytes(self._tokenizer, token)
        return {
            "token": raw.decode(errors="backslashreplace"),
            "logprob": max(logprob, _LOWEST_LOGPROB),
            "bytes": [*raw],
        }


class ChatResponder(Responder):
    id_prefix, whole_kind, chunk_kind = "chatcmpl", "chat.completion", "chat.completion.chunk"
    _request: ChatBody

    def first_chunks(self) -> Iterator[Json]:
        for index in range(len(self._replies)):
            delta = {"role": "assistant", "content": ""}
            yield self._chunk({"index": index, "delta": delta, "logprobs": None, "finish_reason": None})

    def _choice(self, index: int, progress: Progress, *, whole: bool) -> Json:
        message = message_fields(progress.parts)
        if "reasoning_content" in message:  # Clients are divided over its name.
            message["reasoning"] = message["reasoning_content"]
        if whole:
            message = {"role": "assistant", "content": None if progress.parts.calls else "", "refusal": None} | message
        for call in message.get("tool_calls", ()) if not whole else ():
            call["index"] = self._sent[index]
            self._sent[index] += 1
        scored = [
            self._token(token, score.logprob) | {"top_logprobs": [self._token(*other) for other in score.likeliest]}
            for token, score in progress.scores
        ]
        logprobs = {"content": scored, "refusal": None} if self._request.logprobs else None
        body = "message" if whole else "delta"
        return {"index": index, body: message, "logprobs": logprobs, "finish_reason": progress.finish}


class CompletionResponder(Responder):
    _request: CompletionBody

    def __init__(self, request: CompletionBody, name: str, model: TextModel, replies: Sequence[Reply]) -> None:
        super().__init__(request, name, model, replies)
        self._begun: set[int] = set()

    def _choice(self, index: int, progress: Progress, *, whole: bool) -> Json:
        request, reply, echo = self._request, self._replies[index], ""
        scores: list[tuple[int, Score | None]] = [*progress.scores]
        if request.echo and index not in self._begun:
            given = request.prompt[index // request.n]
            echo = given if isinstance(given, str) else self._tokenizer.decode(given, skip_special_tokens=False)
            scores[:0] = zip(reply.prompt_ids, [None, *reply.prompt_scores], strict=False)
            if request.logprobs is not None:
                # Counted back from the prompt's end, as a start token and its space are not in the text.
                spelt = (token_bytes(self._tokenizer, token) for token in reply.prompt_ids)
                self._sent[index] = len(echo) - sum(map(_characters_begun, spelt))
        self._begun.add(index)
        logprobs = None if request.logprobs is None else self._logprobs(index, scores)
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
