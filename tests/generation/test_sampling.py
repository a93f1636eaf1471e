"""Sampling, against transformers' processors."""

import numpy as np
import pytest
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st

from lmkin.errors import CheckpointError, UsageError
from lmkin.generation.options import as_sampling, asked_options
from lmkin.generation.sampling import Sampler, Sampling, score


def random_logits(seed, size, spread=3.0):
    return (np.random.default_rng(seed).standard_normal(size) * spread).astype(np.float32)


@settings(max_examples=120)
@given(
    seed=st.integers(0, 2**16),
    size=st.sampled_from([7, 500, 151_936]),
    temperature=st.sampled_from([0.1, 0.7, 1.0, 1.9]),
    top_k=st.sampled_from([0, 1, 5, 50]),
    top_p=st.sampled_from([0.0, 0.3, 0.9, 1.0]),
    min_p=st.sampled_from([0.0, 0.05, 1.0]),
    penalty=st.sampled_from([1.0, 0.8, 1.3]),
)
def test_the_distribution_is_that_of_transformers(seed, size, temperature, top_k, top_p, min_p, penalty):
    logits = random_logits(seed, size)
    prompt = [0, 3, 3, int(logits.argmax())]
    processors = transformers.LogitsProcessorList(
        [
            transformers.RepetitionPenaltyLogitsProcessor(penalty),
            transformers.TemperatureLogitsWarper(temperature),
            transformers.TopKLogitsWarper(top_k or size),
            *([transformers.TopPLogitsWarper(top_p)] if top_p < 1 else []),
            transformers.MinPLogitsWarper(min_p),
        ]
    )
    expected = processors(torch.tensor([prompt]), torch.tensor(logits).double()[None]).softmax(-1)[0].numpy()
    sampling = Sampling(temperature=temperature, top_k=top_k, top_p=top_p, min_p=min_p, repetition_penalty=penalty)
    untouched = logits.copy()
    tokens, weights = Sampler(sampling, prompt).candidates(logits)
    found = np.zeros(size)
    found[tokens] = weights / weights.sum(dtype=np.float64)
    assert np.abs(found - expected).sum() < 1e-4
    assert (logits == untouched).all()


@settings(max_examples=60)
@given(
    seed=st.integers(0, 2**16),
    typical_p=st.sampled_from([1.0, 0.2, 0.9]),
    epsilon=st.sampled_from([0.0, 0.01, 0.9]),
    eta=st.sampled_from([0.0, 0.02, 0.9]),
)
def test_typical_sampling_and_the_cutoffs_are_those_of_transformers(seed, typical_p, epsilon, eta):
    logits, processors = random_logits(seed, 300, spread=2.0), [transformers.TopKLogitsWarper(50)]
    processors += [transformers.TypicalLogitsWarper(typical_p)] if typical_p < 1 else []
    processors += [transformers.EpsilonLogitsWarper(epsilon)] if epsilon else []
    processors += [transformers.EtaLogitsWarper(eta)] if eta else []
    expected = transformers.LogitsProcessorList(processors)(torch.tensor([[0]]), torch.tensor(logits)[None])[0]
    sampling = Sampling(temperature=1.0, top_k=50, typical_p=typical_p, epsilon_cutoff=epsilon, eta_cutoff=eta)
    assert sorted(Sampler(sampling, []).candidates(logits)[0]) == expected.isfinite().nonzero()[:, 0].tolist()


RUNS = st.lists(st.lists(st.integers(0, 4), min_size=1, max_size=3), min_size=1, max_size=2, unique_by=tuple)


@settings(max_examples=100)
@given(
    prompt=st.lists(st.integers(0, 4), min_size=1, max_size=6),
    favoured=RUNS,
    bad=RUNS,
    tokens=st.lists(st.integers(0, 40), min_size=2, max_size=2),
    ngram=st.integers(1, 3),
    shortest=st.integers(1, 6),
)
def test_biases_and_bans_are_those_of_transformers(prompt, favoured, bad, tokens, ngram, shortest):
    bias, ids, bad = [[run, 1.5] for run in favoured], list(prompt), [*bad, [20]]
    processors = transformers.LogitsProcessorList(
        [
            transformers.SequenceBiasLogitsProcessor(bias),
            transformers.RepetitionPenaltyLogitsProcessor(1.2),
            transformers.NoRepeatNGramLogitsProcessor(ngram),
            transformers.NoBadWordsLogitsProcessor(bad, 2),
            transformers.MinNewTokensLengthLogitsProcessor(len(prompt), shortest, 2),
            transformers.SuppressTokensLogitsProcessor(tokens[:1]),
            transformers.SuppressTokensAtBeginLogitsProcessor(tokens[1:], len(prompt)),
        ]
    )
    rules = {"sequence_bias": bias, "bad_words_ids": bad, "no_repeat_ngram_size": ngram, "min_new_tokens": shortest}
    rules |= {"suppress_tokens": tokens[:1], "begin_suppress_tokens": tokens[1:], "repetition_penalty": 1.2}
    sampler = Sampler(Sampling(temperature=1.0, seed=0, **rules), prompt, [2])
    for step in range(8):
        logits = random_logits(step, 30, spread=1.0) + 5 * (np.arange(30) < 5).astype(np.float32)
        expected = processors(torch.tensor([ids]), torch.tensor(logits)[None]).softmax(-1)[0].numpy()
        found, (places, weights) = np.zeros(30), sampler.candidates(logits)
        found[places] = weights / weights.sum()
        assert found == pytest.approx(expected, abs=1e-6)
        ids.append(sampler.choose(logits))


def test_settings_that_make_no_sense_are_named():
    for name, value in (("bad_words_ids", [5]), ("suppress_tokens", 5), ("sequence_bias", [[5, 1.0]])):
        with pytest.raises(UsageError, match=name):
            Sampler(Sampling(**{name: value}), [])
    with pytest.raises(UsageError, match="leave no token"):
        Sampler(Sampling(suppress_tokens=[0, 1]), []).choose(np.zeros(2, np.float32))


def test_draws_follow_the_weights_and_the_seed():
    logits = np.log(np.array([0.5, 1e-30, 0.3, 0.2], np.float32))

    def draws(seed):
        sampler = Sampler(Sampling(temperature=1.0, seed=seed), [])
        return [sampler.choose(logits) for _ in range(4000)]

    assert np.bincount(draws(-1)) / 4000 == pytest.approx([0.5, 0, 0.3, 0.2], abs=0.025)
    assert draws(1) == draws(1) != draws(2)


def test_openais_penalties_count_the_reply_alone():
    logits = np.array([3.0, 1.9, 0.0], np.float32)

    def choices(**options):
        sampler = Sampler(Sampling(**options), [0, 0, 0])
        return [sampler.choose(logits) for _ in range(5)]

    assert choices(frequency_penalty=0.5) == [0, 0, 0, 1, 0]
    assert choices(presence_penalty=1.5) == [0, 1, 0, 0, 0]
    assert choices(logit_bias={2: 3.5}) == [2] * 5


def test_scores_are_the_log_softmax():
    logits = random_logits(0, 300)
    expected = torch.tensor(logits).log_softmax(-1)
    found = score(logits, 7, 3)
    assert found.logprob == pytest.approx(expected[7].item(), abs=1e-5)
    assert [token for token, _ in found.likeliest] == expected.topk(3).indices.tolist()


@pytest.mark.parametrize("temperature", [0.0, 1.0])
@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_logits_that_are_not_numbers_are_an_error(temperature, bad):
    with pytest.raises(CheckpointError, match="NaN or infinite"):
        Sampler(Sampling(temperature=temperature), []).choose(np.array([1.0, bad, 2.0], np.float32))


def test_a_users_options_lie_over_the_models():
    own = {"do_sample": True, "temperature": 0.7, "top_p": 0.8, "repetition_penalty": 1.1}
    assert as_sampling(own | asked_options(temperature=0, top_p=0.5)) == Sampling()
    assert as_sampling(own | asked_options(top_k=3)).temperature == 0.7
    assert as_sampling({"temperature": 0.7}) == Sampling()
    assert as_sampling(asked_options(top_p=0.5)) == Sampling(temperature=1.0, top_p=0.5)
    for name, value in (("temperature", float("nan")), ("top_p", 1.5), ("repetition_penalty", 0)):
        with pytest.raises(UsageError, match=name):
            asked_options(**{name: value})
