"""Continuous batching: which tokens of which sequences go into each step. docs/serving.md explains it."""

import math
from collections import deque
from collections.abc import Callable, Collection, Hashable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Protocol

import numpy as np

from lmkin.architecture import Architecture
from lmkin.engine.step import Feed, SequenceState
from lmkin.errors import LmkinError
from lmkin.generation.drafts import MAX_DRAFT, Drafter
from lmkin.generation.prefixes import Prefix, Prefixes, frequency_kind
from lmkin.generation.prompt_cache import PromptCache, Shelf
from lmkin.generation.sampling import Sampler, Score, score

_PREFILL_BESIDE_DECODING = 128


class Backend(Protocol):
    """As much of a `Stepper` as scheduling needs."""

    @property
    def architecture(self) -> Architecture | None: ...

    def new_cache(self, dtype: str) -> SequenceState: ...

    def step(self, feeds: Sequence[Feed]) -> list[np.ndarray]: ...


@dataclass(eq=False, kw_only=True)
class Generation:
    """What is asked for, and what has come of it so far."""

    prompt: Sequence[int]
    forks: Sequence[int] = ()
    """The lengths at which later prompts are likely to part from this one."""
    max_tokens: int
    sampler: Sampler
    stop_ids: Collection[int] = ()
    read: Callable[[int], bool] = lambda token: False
    """Gets each token but a stop token, and says whether the reply ends with it."""
    adapter: object | None = None
    owner: str = ""
    logprobs: int | None = None
    """Score each token, with this many alternatives."""
    score_prompt: bool = False

    tokens: list[int] = field(default_factory=list)
    """The new ones, with the stop token if one came."""
    scores: list[Score] = field(default_factory=list)
    prompt_scores: list[Score] = field(default_factory=list)
    """From the second token on."""
    reused: int = 0
    """How many of the prompt's tokens were in a cache already."""
    finish: str | None = None
    """`stop`, `length`, `cancelled` or `error`."""
    error: Exception | None = None

    def take(self, token: int) -> None:
        self.tokens.append(token)
        if token in self.stop_ids or self.read(token):
            self.finish = "stop"
        elif len(self.tokens) == self.max_tokens:
            self.finish = "length"


class _Sequence:
    def __init__(self, generation: Generation, speculate: bool) -> None:
        self.generation = generation
        self.tokens = list(generation.prompt)
        self.prompt_length = len(self.tokens)
        self.drafter = Drafter(self.tokens) if speculate else None
        self.cache: SequenceState | None = None
        self.forks = set(generation.forks)
        self.shelf: Shelf | None = None
        self.peak_bytes = self.has_room_until = 0
        self.latest = 1
        """How many tokens came since its last step: the chosen one, and those that were forced after it."""

    def take(self, token: int) -> None:
        self.tokens.append(token)
        self.generation.take(token)
        if self.drafter:
            self.drafter.add(token)

    @property
    def unfed(self) -> int:
        return len(self.tokens) - (self.cache.length if self.cache else 0)

    @property
    def is_decoding(self) -> bool:
        return self.cache is not None and self.unfed <= self.latest and bool(self.generation.tokens)


class Scheduler:
    """Sequences join and leave between steps. It is for one thread.

    Each sequence's tokens are those that it would get alone and without drafts, because a step's logits do not depend
    on what else is in the step.
    """

    def __init__(
        self,
        backend: Backend,
        *,
        speculate: bool = True,
        leaps: Callable[[Any, int], bool] = lambda cache, neighbours: True,
        max_running: int = 1,
        kept_caches: int = 1,
        prefill: int = 256,
        cache_bytes: float = math.inf,
        cache_dtype: str = "float16",
        prompt_cache: PromptCache | None = None,
    ) -> None:
        """`leaps` says whether a cache should get forced tokens together, beside so many other sequences."""
        self._backend, self._speculate, self._leaps, self._max_running = backend, speculate, leaps, max_running
        self._cache_bytes, self._cache_dtype = cache_bytes, cache_dtype
        self._prefill_alone, self._rotaries = prefill, backend.architecture.rotaries if backend.architecture else ()
        self._long_rope_lengths = sorted(rotary.long_rope.length for rotary in self._rotaries if rotary.long_rope)
        self._prefixes, self._prompt_cache = Prefixes(kept_caches), prompt_cache
        self._waiting: deque[_Sequence] = deque()
        self._running: list[_Sequence] = []
        """The oldest first."""

    def __len__(self) -> int:
        return len(self._waiting) + len(self._running)

    def add(self, generation: Generation) -> None:
        self._waiting.append(_Sequence(generation, self._speculate))

    def cancel(self, generation: Generation) -> None:
        for sequence in (*self._running, *self._waiting):
            if sequence.generation is generation:
                self._end(sequence, "cancelled")

    def step(self) -> list[Generation]:
        """Run one step, and give the generations that took part in it."""
        self._fit_memory()
        planned = self._plan()
        sizes = (one.peak_bytes if one.is_decoding else self._size(one) for one in self._running)
        self._prefixes.shrink_to(self._cache_bytes - sum(sizes))
        if planned:
            self._run(planned)
        return [sequence.generation for sequence in planned]

    def _size(self, sequence: _Sequence) -> int:
        """Asking a cache costs as much as the rest of a sequence's turn, so one with room to grow is asked seldom."""
        if (length := len(sequence.tokens)) > sequence.has_room_until or not sequence.is_decoding:
            cache = sequence.cache or self._backend.new_cache(self._cache_dtype)
            sequence.peak_bytes = max(sequence.peak_bytes, cache.nbytes, cache.bytes_for(length))
            has_room = cache.bytes_for(length + 2 * MAX_DRAFT) <= sequence.peak_bytes and sequence.is_decoding
            sequence.has_room_until = length + MAX_DRAFT if has_room else 0
        return sequence.peak_bytes

    def _fit_memory(self) -> None:
        """When caches outgrow the limit, the youngest sequence gives its own up, and computes it again later."""
        free = self._cache_bytes - sum(map(self._size, self._running))
        while free < 0 and len(self._running) > 1:
            youngest = self._running.pop()
            free, youngest.cache = free + youngest.peak_bytes, None
            self._waiting.appendleft(youngest)
        while self._waiting and len(self._running) < self._max_running:
            free -= self._size(self._waiting[0])
            if free < 0 and self._running:
                break
            self._running.append(self._waiting.popleft())

    def _plan(self) -> dict[_Sequence, Feed]:
        for sequence in self._running:
            if self._room_before_new_frequencies(sequence) < 0:
                sequence.cache, sequence.prompt_length = None, len(sequence.tokens)
        decoding = [sequence for sequence in self._running if sequence.is_decoding]
        prefilling = [sequence for sequence in self._running if not sequence.is_decoding]
        planned = {sequence: self._decode(sequence, len(decoding) - 1) for sequence in decoding}
        if not prefilling:
            return planned
        # Short prompts go first, so that a long one holds up nobody. A share is kept for the oldest, lest it starve.
        budget, oldest = _PREFILL_BESIDE_DECODING if decoding else self._prefill_alone, prefilling[0]
        reserved = budget // 4
        for sequence in sorted(prefilling, key=lambda sequence: sequence.unfed):
            if sequence is oldest:
                reserved = 0
            if budget > reserved:
                planned[sequence] = feed = self._prefill(sequence, budget - reserved)
                budget -= len(feed.tokens)
        return planned

    def _room_before_new_frequencies(self, sequence: _Sequence) -> float:
        """Past its length, long-rope turns every token otherwise, the cached ones too."""
        for length in self._long_rope_lengths:
            if length >= sequence.prompt_length:
                return length - len(sequence.tokens)
        return math.inf

    def _decode(self, sequence: _Sequence, neighbours: int) -> Feed:
        assert sequence.cache is not None
        generation = sequence.generation
        room = min(generation.max_tokens - len(generation.tokens) - 1, self._room_before_new_frequencies(sequence))
        draft = []
        if sequence.drafter:
            room = int(min(room, MAX_DRAFT))
            draft = generation.sampler.expected()[:room] or sequence.drafter.draft(room, neighbours)
        tokens = sequence.tokens[sequence.cache.length :] + draft
        return Feed(sequence.cache, tokens, 1 + len(draft), generation.adapter, sequence.prompt_length, len(draft))

    def _prefill(self, sequence: _Sequence, budget: int) -> Feed:
        generation = sequence.generation
        scoring = generation.score_prompt and not generation.tokens
        if sequence.cache is None and not scoring:
            in_use = [self._as_prefix(other, other.cache) for other in self._running if other.cache]
            sequence.cache, seen = self._prefixes.cache_for(self._kind(sequence), sequence.tokens[:-1], in_use)
            sequence.forks.add(seen)  # Where two prompts have parted, a third may.
            self._open_shelf(sequence)
            if sequence.cache and not generation.tokens:
                generation.reused = sequence.cache.length
        if sequence.cache is None:
            sequence.cache = self._backend.new_cache(self._cache_dtype)
            if not generation.tokens:
                generation.reused, generation.prompt_scores = 0, []
        start = sequence.cache.length
        forks = [fork for fork in sequence.forks if fork > start] if sequence.cache.needs_snapshots else []
        forks += [stop for stop in sequence.shelf.stops if stop > start] if sequence.shelf else []
        tokens = sequence.tokens[start : min([start + budget, *forks])]
        wanted = len(tokens) if scoring else int(len(tokens) == sequence.unfed)
        return Feed(sequence.cache, tokens, wanted, generation.adapter, sequence.prompt_length)

    def _open_shelf(self, sequence: _Sequence) -> None:
        if self._prompt_cache:
            generation, forks = sequence.generation, sequence.forks
            kind = generation.owner, frequency_kind(self._rotaries, sequence.prompt_length)
            sequence.shelf = self._prompt_cache.shelf(generation.adapter, kind, generation.prompt[:-1], forks)
            sequence.cache = (
                sequence.shelf.longer_than(sequence.cache.length if sequence.cache else 0) or sequence.cache
            )

    def _run(self, planned: dict[_Sequence, Feed]) -> None:
        starts = [feed.cache.length for feed in planned.values()]
        try:
            results = self._backend.step(list(planned.values()))
        except Exception as error:
            # Tried one by one, only the sequence that is at fault fails.
            for (sequence, feed), start in zip(planned.items(), starts, strict=True):
                if len(planned) == 1:
                    self._end(sequence, "error", error)
                else:
                    if feed.cache.length > start:
                        feed.cache.go_back(start)
                    lost = sequence.tokens[feed.cache.length : start]
                    self._run({sequence: replace(feed, tokens=[*lost, *feed.tokens])})
            return
        for (sequence, feed), start, logits in zip(planned.items(), starts, results, strict=True):
            if feed.cache.length in sequence.forks and not feed.tentative:
                feed.cache.snapshot()
            if sequence.shelf and start < len(sequence.generation.prompt):
                sequence.shelf.save(feed.cache)
            try:
                self._take(sequence, feed, start + len(feed.tokens) - len(logits) + 1, logits)
            except LmkinError as error:
                self._end(sequence, "error", error)

    def _take(self, sequence: _Sequence, feed: Feed, first: int, logits: np.ndarray) -> None:
        """Row i of `logits` is for the token at `first + i`. A draft holds for as long as the choices agree with it."""
        generation = sequence.generation
        for place, row in enumerate(logits, first):
            if place < len(sequence.tokens):
                generation.prompt_scores.append(score(row, sequence.tokens[place], generation.logprobs or 0))
                continue
            if not generation.max_tokens:
                generation.finish = "length"
                break
            token = generation.sampler.choose(row)
            if generation.logprobs is not None:
                generation.scores.append(score(row, token, generation.logprobs))
            sequence.take(token)
            rows_left = first + len(logits) - place - 1
            if rows_left and (generation.finish or token != feed.tokens[-rows_left]):
                feed.cache.go_back(place)
                break
        if generation.sampler.is_constrained and sequence.unfed == 1 and generation.tokens:
            self._leap(sequence)
        if generation.finish:
            self._end(sequence, generation.finish)

    def _leap(self, sequence: _Sequence) -> None:
        """Forced tokens join the reply at once, and the cache in the next step."""
        generation, sequence.latest = sequence.generation, 1
        may_leap = generation.logprobs is None and self._leaps(sequence.cache, len(self._running) - 1)
        while may_leap and not generation.finish and sequence.latest <= MAX_DRAFT:
            if (token := generation.sampler.take_forced()) is None:
                break
            sequence.take(token)
            sequence.latest += 1

    def _end(self, sequence: _Sequence, finish: str, error: Exception | None = None) -> None:
        (self._running if sequence in self._running else self._waiting).remove(sequence)
        sequence.generation.finish, sequence.generation.error = finish, error
        if sequence.cache is not None and error is None:
            if sequence.unfed < 1:  # An interruption can leave drafted tokens behind the last choice.
                sequence.cache.go_back(len(sequence.tokens) - 1)
            self._prefixes.keep(self._as_prefix(sequence, sequence.cache))

    def _kind(self, sequence: _Sequence) -> Hashable:
        generation = sequence.generation
        return generation.owner, id(generation.adapter), frequency_kind(self._rotaries, sequence.prompt_length)

    def _as_prefix(self, sequence: _Sequence, cache: SequenceState) -> Prefix:
        return Prefix(self._kind(sequence), np.array(sequence.tokens[: cache.length], np.int32), cache)
