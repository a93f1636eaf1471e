"""The one way to a reply: request, prompt ids, steps, sampling, stopping, text, parts."""

import re
import time
from collections.abc import Callable
from functools import partial
from typing import Any

from lmkin.generation.capacity import ONE_CONVERSATION, Capacity
from lmkin.generation.model import TextModel
from lmkin.generation.options import as_sampling, only_in_generate, settings_for
from lmkin.generation.prompts import Prompt, begun_for, format_for, is_conversation, prompt_for
from lmkin.generation.request import Progress, Reply, Request, RequestError
from lmkin.generation.sampling import Sampler
from lmkin.generation.scheduler import Generation, Scheduler
from lmkin.text.encoding import control_ids, encode_text, family_format
from lmkin.text.formats import ReplyFormat
from lmkin.text.profile import as_ids, as_strings
from lmkin.text.reply_parts import ReplySorter, stage
from lmkin.text.spelling import any_of
from lmkin.text.streaming import TextStream


class Answer:
    """A request that has been checked, and its `reply` as it grows. Several may share one `prompt`."""

    def __init__(self, model: TextModel, request: Request, prompt: Prompt | None = None) -> None:
        prompt = prompt or prompt_for(model, request)
        ids, settings = list(prompt.ids), settings_for(model, request.options)
        form = format_for(model, request)
        begun = begun_for(model, request, form, ids)
        ends = () if "eos_token_id" in request.options else form.ends
        controls = control_ids(model.tokenizer, [*ends, *request.stops])
        sampling = as_sampling(settings)
        stop_ids = frozenset(as_ids(settings["eos_token_id"], [controls.get(end) for end in ends]))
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
        self._budget = request.reasoning_budget or 0
        self._closer = [] if request.reasoning_budget is None else _closer_ids(model, form)
        if self._closer and self.through_generate:
            raise RequestError(
                "This model's settings need `generate`, which cannot limit reasoning.", "reasoning_budget"
            )
        self._constraint, self._is_bound = None, request.is_bound
        if request.is_constrained:
            from lmkin.generation.constraint import GrammarConstraint

            self._constraint = GrammarConstraint(model, request, form, stage(form, begun), stop_ids)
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

        self._is_reply, self._asked_stops = is_conversation(model, request), request.stops
        # A request's stop strings end only the answer, unless they name a control token. The format's end anything.
        in_answer = [stop for stop in request.stops if self._is_reply and stop not in controls]
        stops = [*(stop for stop in request.stops if stop not in in_answer), *as_strings(settings.get("stop_strings"))]
        if self._is_reply and not request.is_bound:
            family = family_format(model.tokenizer)
            stops += [*(end for end in ends if end not in controls), *(family.stop_strings if family else ())]
        self._stream = TextStream(model.tokenizer.backend_tokenizer, ids, stops, form.controls)
        schemas = {name: function.get("parameters") for name, function in request.functions.items()}
        is_json = request.json_schema is not None
        self._sorter = ReplySorter(
            form, schemas, begun=begun, stops=in_answer, one_call=request.one_call, json_answer=is_json
        )
        self._news = Progress()
        self._began = self._first_came = time.perf_counter()
        self.reply = Reply(token_ids=self.generation.tokens, prompt_ids=ids)

    def advance(self) -> Progress:
        """Add to the reply what has come since the last call, and give that."""
        generation, reply, news = self.generation, self.reply, self._news
        if finish := generation.finish:
            self._sort(self._stream.finish(), last=True, cut=finish != "stop")
            found = self._sorter.stops.found or self._stream.stops.found
            reply.stop_string = found if found in self._asked_stops else None
            # A stop string ends a prescribed reply before it is what was prescribed.
            if finish == "stop" and self._is_bound and self._constraint and (found or not self._constraint.is_met):
                finish = "length"
            if self._sorter.fault and not generation.error:
                finish, generation.error = "error", RequestError(self._sorter.fault)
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
        was_reasoning, known = self._sorter.in_reasoning, len(self._news.parts.reasoning)
        self._sort(piece := self._stream.add(token), control=self._stream.shown.get(token, ""))
        self.reply.reasoning_tokens += was_reasoning or self._sorter.in_reasoning
        is_spent = self._closer and self.reply.reasoning_tokens + len(self._closer) >= self._budget
        # Not within a character, nor within what may be the model's own closer: those are held back.
        if is_spent and piece.strip() and self._news.parts.reasoning[known:].endswith(piece.strip()):
            self.generation.sampler.dictate(self._closer)
        if self._constraint and self._constraint.is_met:
            return True
        return self._stream.stopped or (self._sorter.is_over and not self._awaits_closer)

    @property
    def _awaits_closer(self) -> bool:
        """A single call that is prescribed ends where its grammar does."""
        return self._is_bound and self._sorter.stops.found is None and not self._sorter.fault

    def _sort(self, piece: str, **circumstances: Any) -> None:
        if self._is_reply:
            self._news.parts.extend(parts := self._sorter.add(piece, **circumstances))
            for call in parts.calls:
                self._sorter.fault = self._sorter.fault or (self._constraint.fault_in(call) if self._constraint else "")
            self._news.text += self._sorter.transcript()
        else:
            self._news.parts.text += piece
            self._news.text += piece


def _closer_ids(model: TextModel, form: ReplyFormat) -> list[int]:
    """The tokens that end reasoning, if the model has any."""
    controls, ids = control_ids(model.tokenizer, form.controls), []
    closer = form.reasoning[1].rstrip() if form.reasoning else ""
    for text in filter(None, re.split(f"({any_of(controls).pattern})", closer)):
        ids += [controls[text]] if text in controls else encode_text(model.tokenizer, text, add_special_tokens=False)
    return ids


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
