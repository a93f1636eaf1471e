"""The one way to a reply: request, prompt ids, steps, sampling, stopping, text, parts."""

import time
from collections.abc import Callable
from functools import partial
from typing import Any

from lmkin.generation.capacity import ONE_CONVERSATION, Capacity
from lmkin.generation.model import TextModel
from lmkin.generation.options import as_sampling, only_in_generate, settings_for
from lmkin.generation.prompts import Prompt, is_conversation, prompt_for
from lmkin.generation.request import Progress, Reply, Request, RequestError
from lmkin.generation.sampling import Sampler
from lmkin.generation.scheduler import Generation, Scheduler
from lmkin.text.profile import as_ids, as_strings
from lmkin.text.reply_parts import ReplySorter
from lmkin.text.streaming import TextStream


class Answer:
    """A request that has been checked, and its `reply` as it grows. Several may share one `prompt`."""

    def __init__(self, model: TextModel, request: Request, prompt: Prompt | None = None) -> None:
        prompt = prompt or prompt_for(model, request)
        ids, settings = list(prompt.ids), settings_for(model, request.options)
        sampling, stop_ids = as_sampling(settings), frozenset(as_ids(settings["eos_token_id"]))
        if not all(0 <= token < model.vocabulary for token in sampling.logit_bias):
            raise RequestError(f"logit_bias names a token beyond the model's {model.vocabulary}.", "logit_bias")
        room, history = model.context_length - len(ids), ids
        self.through_generate: Callable[[Generation, Callable[[], object]], None] | None = None
        """Writes the reply in place of the scheduler."""
        if model.module is not None:
            from lmkin.generation.transformers_backend import decoder_start
            from lmkin.generation.transformers_generate import seeded, writer

            self.through_generate = writer(model.module, request, settings)
            sampling = seeded(sampling)
            if model.module.config.is_encoder_decoder:  # Its penalties look only at what the decoder has read.
                history = [decoder_start(model.module)]
        elif lacking := only_in_generate(settings, request.options):
            raise RequestError(f"The engine has no option {lacking!r}. Only a transformers model takes that.")
        self._constraint, self._is_bound = None, request.is_bound
        if request.is_constrained:
            from lmkin.generation.constraint import GrammarConstraint
            from lmkin.text.formats import CallFormat, ReplyFormat

            call = '<tool_call>\n{"name": "⟦name⟧", "arguments": ⟦arguments⟧}\n</tool_call>'
            tags = model.chat_format and model.chat_format.tool_calls and model.chat_format.tool_calls.start
            known = ReplyFormat(calls=CallFormat(call=call, separator="\n") if tags == "<tool_call>" else None)
            self._constraint = GrammarConstraint(model, request, known, "start", stop_ids)
        self.generation = Generation(
            prompt=ids,
            forks=prompt.forks,
            max_tokens=room if request.max_tokens is None else min(request.max_tokens, room),
            sampler=Sampler(sampling, history, stop_ids, self._constraint),
            stop_ids=stop_ids,
            read=self._read,
            adapter=model.adapter,
            owner=request.owner,
            logprobs=request.logprobs,
            score_prompt=request.score_prompt,
        )

        is_reply, tokenizer = is_conversation(model, request), model.tokenizer.backend_tokenizer
        form = model.chat_format if is_reply else None
        reasoning, calls, own_stops = (form.reasoning, form.tool_calls, form.stop_strings) if form else (None, None, ())
        prompt_end = tokenizer.decode(ids[-8:], skip_special_tokens=False)
        self._sorter = ReplySorter(reasoning, calls, list(request.functions), prompt_end=prompt_end)
        stops = [*request.stops, *as_strings(settings.get("stop_strings")), *own_stops]
        self._stream = TextStream(tokenizer, () if is_reply else ids, stops, self._sorter.markers)
        self._one_call, self._news = request.one_call, Progress()
        self._began = self._first_came = time.perf_counter()
        self.reply = Reply(token_ids=self.generation.tokens, prompt_ids=ids)

    def advance(self) -> Progress:
        """Add to the reply what has come since the last call, and give that."""
        generation, reply, news = self.generation, self.reply, self._news
        if finish := generation.finish:
            self._sort(self._stream.finish(), last=True)
            del news.parts.calls[1 if self._one_call else len(news.parts.calls) :]
            if finish == "stop" and self._is_cut_short():
                finish = "length"
            has_calls = reply.parts.calls or news.parts.calls
            reply.finish = news.finish = "tool_calls" if has_calls and finish == "stop" else finish
        reply.text += news.text
        reply.parts.extend(news.parts)
        reply.scores += news.scores
        reply.prompt_scores, reply.reused, reply.error = generation.prompt_scores, generation.reused, generation.error
        now, self._news = time.perf_counter(), Progress()
        if not reply.seconds_to_first_token:
            self._first_came, reply.seconds_to_first_token = now, now - self._began
        elif len(reply.token_ids) > 1 and now > self._first_came:
            reply.tokens_per_second = (len(reply.token_ids) - 1) / (now - self._first_came)
        return news

    def _read(self, token: int) -> bool:
        if self.generation.scores:
            self._news.scores.append((token, self.generation.scores[-1]))
        self._sort(self._stream.add(token))
        if self._constraint and self._constraint.is_met:
            return True
        return self._stream.stopped or (self._one_call and bool(self._news.parts.calls))

    def _is_cut_short(self) -> bool:
        """A stop string ends a prescribed reply before it is what was prescribed."""
        return self._constraint is not None and self._is_bound and (self._stream.stopped or not self._constraint.is_met)

    def _sort(self, piece: str, *, last: bool = False) -> None:
        self._news.text += piece
        self._news.parts.extend(self._sorter.add(piece, last=last))


class Pipeline:
    """Answers in the making, for the models of one base. It is for one thread at a time."""

    def __init__(self, model: TextModel, capacity: Capacity = ONE_CONVERSATION, *, speculate: bool = True) -> None:
        backend: Any = model.backend
        padding = 0 if model.module is None else backend.set_aside(capacity.cache_bytes)
        self._scheduler = Scheduler(
            backend,
            # Only the engine's logits are the same however many tokens go at once.
            speculate=speculate and model.module is None,
            max_running=capacity.parallel,
            kept_caches=capacity.kept_caches,
            prefill=capacity.prefill,
            cache_bytes=capacity.cache_bytes - padding,
            cache_dtype=model.cache_dtype,
            prompt_cache=capacity.prompt_cache,
            **({} if model.module is None else {"leaps": backend.leaps}),
        )
        self._open: dict[Generation, tuple[Answer, Callable[[Progress], object]]] = {}

    def __len__(self) -> int:
        return len(self._open)

    def add(self, answer: Answer, listener: Callable[[Progress], object] = lambda progress: None) -> None:
        """`listener` is called from `step`. A failure reaches it as the finish `error`, with `reply.error` set."""
        self._open[answer.generation] = answer, listener
        if not answer.through_generate:
            self._scheduler.add(answer.generation)

    def cancel(self, answer: Answer) -> None:
        if self._open.pop(answer.generation, None):
            self._scheduler.cancel(answer.generation)
            answer.generation.finish = "cancelled"

    def step(self) -> None:
        """One step for all that the scheduler has, and one whole reply of those that need `generate`."""
        for generation in self._scheduler.step():
            self._report(generation)
        for generation, (answer, _) in self._open.items():
            if answer.through_generate:
                answer.through_generate(generation, partial(self._report, generation))
                break

    def _report(self, generation: Generation) -> None:
        if generation in self._open and (generation.tokens or generation.finish):
            answer, listener = self._open.pop(generation) if generation.finish else self._open[generation]
            listener(answer.advance())
