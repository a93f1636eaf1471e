"""The scheduler, on a toy model whose logits depend on every token in its cache and on how each was turned."""

import copy
import zlib
from dataclasses import dataclass, field
from itertools import takewhile

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lmkin.architecture import Architecture, DynamicNtk, LongRope, Rotary
from lmkin.generation.drafts import MAX_DRAFT, Drafter
from lmkin.generation.sampling import Sampler, Sampling
from lmkin.generation.scheduler import Generation, Scheduler

VOCABULARY, POISON, NOT_A_NUMBER = 6, 98, 99
ROTARIES = [
    Rotary(dims=4),
    Rotary(dims=4, ntk_length=20),
    Rotary(dims=4, long_rope=LongRope(length=20, short=(1, 1), long=(2, 3))),
    Rotary(dims=4, dynamic=DynamicNtk(factor=2, length=20)),
]


@dataclass
class ToyCache:
    entries: list = field(default_factory=list)
    length = property(lambda self: len(self.entries))
    nbytes, needs_snapshots = length, False

    def bytes_for(self, length):
        return length

    def advance(self, entries, tentative=0):
        self.entries += entries

    def snapshot(self):
        pass

    def nearest(self, length):
        return min(length, self.length)

    def go_back(self, length):
        del self.entries[self.nearest(length) :]

    def copy(self):
        return copy.deepcopy(self)


class Recurrent(ToyCache):
    """It goes back only to its start, to its last few snapshots, or to a guess of its latest feed."""

    needs_snapshots = True
    snapshots = guesses = ()

    def advance(self, entries, tentative=0):
        super().advance(entries)
        self.guesses = range(self.length - tentative, self.length)

    def snapshot(self):
        self.snapshots = (*self.snapshots, self.length)[-8:]

    def nearest(self, length):
        return max(one for one in (0, self.length, *self.snapshots, *self.guesses) if one <= length)

    def go_back(self, length):
        super().go_back(length)
        self.snapshots, self.guesses = tuple(one for one in self.snapshots if one <= self.length), ()


class Toy:
    def __init__(self, rotary=ROTARIES[0], noise=0.5, state=ToyCache):
        sizes = dict.fromkeys(("vocab_size", "hidden_size", "head_dim", "mlp_size"), 8)
        counts = dict.fromkeys(("num_layers", "num_heads", "num_kv_heads"), 1)
        self.architecture = Architecture(**sizes, **counts, norm_eps=0.1, max_positions=9999, positions=rotary)
        self.noise, self.steps, self.held, self.state = noise, [], 0, state

    def new_cache(self, dtype):
        return self.state()

    def entry(self, token, position, prompt_length, adapter):
        turn = self.architecture.positions.frequencies(prompt_length, max(prompt_length, position + 1))
        return token, turn.tobytes(), adapter

    def logits(self, entries):
        """It mostly counts upwards, so that drafts are often right and sometimes wrong."""
        row = np.random.default_rng(zlib.crc32(repr(entries).encode())).standard_normal(VOCABULARY) * self.noise
        row[(entries[-1][0] + 1) % VOCABULARY] += np.nan if entries[-1][0] == NOT_A_NUMBER else 1
        return row.astype(np.float32)

    def step(self, feeds):
        self.steps.append([len(feed.tokens) for feed in feeds])
        results = []
        for feed in feeds:
            if POISON in feed.tokens:
                raise MemoryError
            entries = feed.cache.entries
            places = enumerate(feed.tokens, len(entries))
            new = [self.entry(token, place, feed.prompt_length, feed.adapter) for place, token in places]
            feed.cache.advance(new, feed.tentative)
            ends = range(len(entries) - feed.wanted + 1, len(entries) + 1)
            results.append(np.array([self.logits(entries[:end]) for end in ends]))
        self.held = max(self.held, sum(feed.cache.nbytes for feed in feeds))
        return results

    def alone(self, generation):
        """With no cache at all. Long-rope turns all tokens by the sequence's present length."""
        tokens, sampler = list(generation.prompt), Sampler(generation.sampling, generation.prompt)
        for _ in range(generation.max_tokens):
            length = len(tokens if self.architecture.positions.long_rope else generation.prompt)
            entries = [self.entry(token, place, length, generation.adapter) for place, token in enumerate(tokens)]
            tokens.append(sampler.choose(self.logits(entries)))
            if tokens[-1] in generation.stop_ids:
                break
        return tokens[len(generation.prompt) :]


def asking(prompt, sampling=None, constraint=None, **fields):
    sampling = sampling or Sampling()
    generation = Generation(prompt=prompt, sampler=Sampler(sampling, prompt, (), constraint), **fields)
    generation.sampling = sampling
    return generation


def finish(scheduler, *generations):
    for generation in generations:
        scheduler.add(generation)
    while len(scheduler):
        scheduler.step()
    return generations


def counting(length):
    return [place % VOCABULARY for place in range(length)]


@settings(max_examples=200)
@given(
    rotary=st.sampled_from(ROTARIES),
    state=st.sampled_from([ToyCache, Recurrent]),
    parallel=st.integers(1, 4),
    kept=st.sampled_from([1, 4]),
    memory=st.sampled_from([45, 70, 10_000]),
    arrivals=st.lists(
        st.tuples(
            st.integers(1, 26),
            st.lists(st.integers(0, 5), max_size=2),
            st.integers(1, 16),
            st.sampled_from([0.0, 0.3]),
            st.sampled_from([None, "adapter"]),
            st.integers(0, 12),
        ),
        min_size=1,
        max_size=6,
    ),
)
def test_each_sequence_gets_what_it_would_get_alone(rotary, state, parallel, kept, memory, arrivals):
    toy, generations = Toy(rotary, state=state), []
    scheduler = Scheduler(toy, max_running=parallel, kept_caches=kept, cache_bytes=memory)
    for seed, (length, tail, limit, temperature, adapter, pause) in enumerate(arrivals):
        sampling = Sampling(temperature=temperature, seed=seed, repetition_penalty=1.1)
        asked = {"max_tokens": limit, "adapter": adapter, "stop_ids": tail[:1], "forks": [pause, length - 1]}
        generations.append(asking(prompt=counting(length) + tail, sampling=sampling, **asked))
        scheduler.add(generations[-1])
        for _ in range(pause):
            scheduler.step()
    finish(scheduler)
    for generation in generations:
        assert generation.tokens == toy.alone(generation)
        assert generation.finish == ("stop" if generation.tokens[-1] in generation.stop_ids else "length")


def test_drafts_save_steps_where_the_text_repeats_and_cost_nothing_where_it_does_not():
    def run(noise, **options):
        toy = Toy(noise=noise)
        finish(Scheduler(toy, **options), asking(prompt=counting(12), max_tokens=200))
        return len(toy.steps), sum(map(sum, toy.steps))

    assert run(0.0, speculate=False) == (200, 211)
    steps, fed = run(0.0)
    assert steps < 30 and fed == 211
    drafter, drafted = Drafter([0]), 0
    for token in np.random.default_rng(0).integers(0, 40, 600).tolist():
        drafted += len(drafter.draft(MAX_DRAFT))
        drafter.add(token)
    assert drafted < 10


def test_a_draft_follows_the_longest_match_and_respects_its_room():
    drafter = Drafter([*range(100, 130), 7, 119, 8, *range(100, 120)])
    assert drafter.draft(3) == [120, 121, 122] and drafter.draft(0) == []
    assert len(drafter.draft(MAX_DRAFT, neighbours=15)) < len(drafter.draft(MAX_DRAFT))


def test_earlier_turns_and_a_shared_opening_are_not_computed_again():
    scheduler = Scheduler(Toy(), max_running=4, kept_caches=4)
    (first,) = finish(scheduler, asking(prompt=counting(50), max_tokens=20))
    (other,) = finish(scheduler, asking(prompt=[*counting(30), 0, 0, 0], max_tokens=2))
    (second,) = finish(scheduler, asking(prompt=[*first.prompt, *first.tokens, 1, 1], max_tokens=2))
    (adapted,) = finish(scheduler, asking(prompt=second.prompt, max_tokens=2, adapter="adapter"))
    assert (first.reused, other.reused, second.reused, adapted.reused) == (0, 31, 69, 0)


def test_different_owners_share_no_cache_whether_it_is_kept_or_in_use():
    scheduler = Scheduler(Toy(), max_running=4, kept_caches=4)
    scheduler.add(asking(counting(40), max_tokens=200, owner="ann"))
    scheduler.step()
    for stranger in ("bob", ""):
        others = [asking(counting(40), max_tokens=1, owner=owner) for owner in ("ann", stranger)]
        assert [one.reused for one in finish(scheduler, *others)] == [39, 0]


def test_a_long_prompt_holds_up_neither_a_reply_nor_a_short_prompt():
    toy = Toy()
    scheduler = Scheduler(toy, max_running=3, speculate=False)
    writing, long, short = (asking(prompt=[n % 5] * n, max_tokens=99) for n in (3, 1001, 9))
    scheduler.add(writing)
    scheduler.step()
    scheduler.add(long)
    scheduler.add(short)
    for _ in range(4):
        scheduler.step()
    assert (len(writing.tokens), len(long.tokens), len(short.tokens)) == (5, 0, 4)
    assert max(map(sum, toy.steps)) <= 130


def test_caches_stay_within_their_memory():
    toy = Toy()
    scheduler = Scheduler(toy, max_running=8, kept_caches=8, cache_bytes=100, speculate=False)
    done = finish(scheduler, *(asking(prompt=[n] * 10, max_tokens=40) for n in range(6)))
    assert all(one.tokens == toy.alone(one) for one in done)
    assert 60 < toy.held <= 100


@pytest.mark.parametrize("state", [ToyCache, Recurrent])
def test_a_failure_or_a_cancellation_harms_no_other_sequence(state):
    toy = Toy(state=state)
    scheduler = Scheduler(toy, max_running=4)
    prompts = ([1, 2], [POISON], [NOT_A_NUMBER], [3], [4])
    good, poisoned, broken, left, waiting = (asking(prompt=prompt, max_tokens=9) for prompt in prompts)
    for generation in (good, poisoned, broken, left, waiting):
        scheduler.add(generation)
    scheduler.step()
    scheduler.cancel(left)
    finish(scheduler)
    assert isinstance(poisoned.error, MemoryError) and "NaN" in str(broken.error)
    assert (left.finish, len(left.tokens)) == ("cancelled", 1)
    assert good.tokens == toy.alone(good) and waiting.tokens == toy.alone(waiting)


def test_a_prompt_is_scored_across_its_chunks():
    toy, prompt = Toy(), counting(300)
    scheduler = Scheduler(toy)
    finish(scheduler, asking(prompt=prompt, max_tokens=1))
    (scored,) = finish(scheduler, asking(prompt=prompt, max_tokens=0, score_prompt=True))
    entries = [toy.entry(token, place, 300, None) for place, token in enumerate(prompt)]
    rows = [toy.logits(entries[:end]) for end in range(1, 300)]
    expected = [row[token] - np.log(np.exp(row).sum()) for row, token in zip(rows, prompt[1:], strict=True)]
    assert [score.logprob for score in scored.prompt_scores] == pytest.approx(expected, abs=1e-5)
    assert (scored.tokens, scored.finish) == ([], "length")


def test_what_a_failed_step_costs_a_recurrent_state_is_fed_again():
    toy = Toy(state=Recurrent)
    scheduler = Scheduler(toy, max_running=2, speculate=False)
    scheduler.add(good := asking(counting(9), max_tokens=9, forks=[4]))
    for _ in range(4):
        scheduler.step()
    finish(scheduler, poisoned := asking([POISON], max_tokens=1))
    assert isinstance(poisoned.error, MemoryError) and good.tokens == toy.alone(good)
    assert [9 + 3 - 4] in toy.steps


def test_only_a_state_that_needs_snapshots_has_its_prompt_cut_at_the_forks():
    for state, steps in ((ToyCache, [[20]]), (Recurrent, [[5], [7], [8]])):
        finish(Scheduler(toy := Toy(state=state)), asking(counting(20), max_tokens=1, forks=[5, 12]))
        assert toy.steps == steps


def test_a_recurrent_state_takes_a_snapshot_where_two_prompts_have_parted():
    scheduler = Scheduler(Toy(state=Recurrent), kept_caches=4)
    asked = [finish(scheduler, asking([*counting(30), n, n, n], max_tokens=1))[0] for n in (2, 3, 4)]
    assert [one.reused for one in asked] == [0, 0, 30]


class Form:
    """A constraint: each place of the reply has its own choices."""

    def __init__(self, choices):
        self.left = list(choices)

    def allowed(self, size):
        return np.isin(range(size), self.left[0])

    def ending(self, logits):
        return None

    def likely(self):
        return []

    def forced(self):
        return [choices[0] for choices in takewhile(lambda choices: len(choices) == 1, self.left)]

    def add(self, token):
        del self.left[0]


@pytest.mark.parametrize("state", [ToyCache, Recurrent])
def test_a_constraint_is_obeyed_and_what_it_forces_takes_one_step(state):
    choices, replies = [[0, 5], [3], [3], [1], [4], [2, 4], [0], [0], [1, 2]], []
    for options, logprobs, steps in (
        ({"speculate": False, "leaps": lambda cache, neighbours: False}, None, 9),
        ({"speculate": False}, None, 3),
        ({}, None, 3),
        ({}, 0, 3),
    ):
        sampling = Sampling(temperature=2.0, seed=0)
        generation = asking([1, 2], sampling, Form(choices), max_tokens=9, logprobs=logprobs)
        finish(Scheduler(toy := Toy(state=state), **options), generation)
        assert len(generation.scores) == (0 if logprobs is None else 9)
        assert all(token in allowed for token, allowed in zip(generation.tokens, choices, strict=True))
        assert len(toy.steps) == steps
        replies.append(generation.tokens)
    assert replies == replies[:1] * 4


def test_a_crowd_gets_its_forced_tokens_in_one_step_and_needs_no_logits_for_them():
    choices, toy = [[0, 5], *[[3]] * 40, [2, 4]], Toy()
    crowd = [asking([n], Sampling(temperature=1.0, seed=n), Form(choices), max_tokens=42) for n in range(5)]
    finish(Scheduler(toy, speculate=False, max_running=5), *crowd)
    assert toy.steps == [[1] * 5, [32] * 5, [9] * 5]
    assert all(one.tokens[1:-1] == [3] * 40 and one.tokens[-1] in (2, 4) for one in crowd)
