"""The scheduler's tokens as text, reasoning and calls of tools."""

import secrets
import string
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import Any

from lmkin.generation.model import TextModel
from lmkin.generation.sampling import Sampling, Score
from lmkin.generation.scheduler import Generation, Scheduler
from lmkin.text.reply_parts import Parts, ReplySorter
from lmkin.text.streaming import TextStream


@dataclass
class Progress:
    """What one step added to an answer."""

    parts: Parts = field(default_factory=Parts)
    scores: list[tuple[int, Score]] = field(default_factory=list)
    finish: str | None = None
    """`stop`, `length`, `tool_calls` or `error`."""


class Answer:
    """One reply to a conversation, or else one continuation of a text."""

    def __init__(
        self,
        model: TextModel,
        prompt: Sequence[int],
        max_tokens: int,
        sampling: Sampling,
        *,
        is_reply: bool,
        stops: Sequence[str] = (),
        tool_names: Collection[str] = (),
        one_call: bool = False,
        logprobs: int | None = None,
        score_prompt: bool = False,
    ) -> None:
        self.generation = Generation(
            prompt=prompt,
            max_tokens=min(max_tokens, model.context_length - len(prompt)),
            sampling=sampling,
            stop_ids=frozenset(model.stop_ids),
            adapter=model.adapter,
            logprobs=logprobs,
            score_prompt=score_prompt,
        )
        self.whole = Progress()
        self.token_count = 0
        """Drafted tokens that came after its end are not counted."""
        tokenizer, form = model.tokenizer.backend_tokenizer, model.chat_format if is_reply else None
        reasoning, calls = (form.reasoning, form.tool_calls) if form else (None, None)
        prompt_end = tokenizer.decode(prompt[-8:], skip_special_tokens=False)
        self._sorter = ReplySorter(reasoning, calls, tool_names, prompt_end=prompt_end)
        stops = [*stops, *(model.stop_strings if is_reply else ())]
        self._stream = TextStream(tokenizer, () if is_reply else prompt, stops, self._sorter.markers)
        self._one_call = one_call

    def advance(self) -> Progress:
        generation, progress = self.generation, Progress()
        for token in generation.tokens[self.token_count :]:
            self.token_count += 1
            if token in generation.stop_ids:
                break
            if generation.scores:
                progress.scores.append((token, generation.scores[self.token_count - 1]))
            progress.parts.extend(self._sorter.add(self._stream.add(token)))
            if self._stream.stopped or (self._one_call and progress.parts.calls):
                progress.finish = "stop"
                break
        if finish := progress.finish or generation.finish:
            progress.parts.extend(self._sorter.add(self._stream.finish(), last=True))
            del progress.parts.calls[1 if self._one_call else len(progress.parts.calls) :]
            has_calls = self.whole.parts.calls or progress.parts.calls
            self.whole.finish = progress.finish = "tool_calls" if has_calls and finish == "stop" else finish
        self.whole.parts.extend(progress.parts)
        self.whole.scores += progress.scores
        return progress


class Answering:
    """Answers in the making, for the models of one base. The options are the `Scheduler`'s."""

    def __init__(self, model: TextModel, *, speculate: bool = True, **options: Any) -> None:
        self._scheduler = new_scheduler(model, speculate=speculate, **options)
        self._answers: dict[Generation, Answer] = {}

    def __len__(self) -> int:
        return len(self._answers)

    def add(self, answer: Answer) -> None:
        self._answers[answer.generation] = answer
        self._scheduler.add(answer.generation)

    def cancel(self, answer: Answer) -> None:
        if self._answers.pop(answer.generation, None):
            self._scheduler.cancel(answer.generation)

    def step(self) -> list[tuple[Answer, Progress]]:
        news = []
        for generation in self._scheduler.step():
            answer = self._answers[generation]
            if generation.tokens or generation.finish:
                news.append((answer, progress := answer.advance()))
                if progress.finish:
                    self.cancel(answer)
        return news


def new_scheduler(model: TextModel, *, speculate: bool = True, **options: Any) -> Scheduler:
    """Only the engine drafts, since only its logits are the same however many tokens go at once."""
    options |= {"token_bytes": model.token_bytes, "cache_dtype": model.cache_dtype}
    return Scheduler(model.backend, speculate=speculate and model.module is None, **options)


def reply_fields(parts: Parts) -> dict[str, Any]:
    """Those of an assistant's message that are not empty."""
    calls = [
        {"id": _call_id(), "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
        for call in parts.calls
    ]
    fields = {"content": parts.text, "reasoning_content": parts.reasoning, "tool_calls": calls}
    return {name: value for name, value in fields.items() if value}


def _call_id() -> str:
    """Nine letters and digits, since some templates take no other id back."""
    return "".join(secrets.choice(string.ascii_letters + string.digits) for _ in range(9))
