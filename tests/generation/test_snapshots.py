"""Recurrences and windows on the engine: what later prompts reuse, what is kept, and what a failed step leaves."""

import numpy as np
import pytest

from lmkin.engine import native
from lmkin.engine.snapshots import MAX_SNAPSHOTS, worth_keeping
from lmkin.engine.step import Feed
from lmkin.generation.capacity import Capacity
from lmkin.generation.opening import open_models
from lmkin.generation.pipeline import Answer, Pipeline
from lmkin.generation.request import Request
from tests.families.current import write_current
from tests.generation.support import TEMPLATE
from tests.generation.test_prompt_cache import afresh

SYSTEM = {"role": "system", "content": "Be brief, and be kind. " * 30}
QUESTION = {"role": "user", "content": "What is it that is said again and again? " * 12}


@pytest.fixture(scope="module", params=["qwen3_5_text", "gemma4_small", "lfm2"])
def model(request, tmp_path_factory):
    folder = write_current(tmp_path_factory.mktemp(request.param), request.param, max_position_embeddings=4096)
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    (opened,) = open_models(folder, low_bit="sym_int4")
    assert opened.module is None
    return opened


def ask(model, pipeline, *messages):
    pipeline.add(answer := Answer(model, Request(messages=messages, max_tokens=24, logprobs=0)))
    while pipeline:
        pipeline.step()
    assert answer.reply.error is None
    return answer.reply


def test_the_next_turn_an_edited_one_and_a_shared_system_prompt_reuse_a_snapshot(model):
    capacity, other = Capacity.of(2, "1GB"), {"role": "user", "content": "And then?"}
    pipeline, history = Pipeline(model, capacity), [SYSTEM, QUESTION, {"role": "assistant", "content": "Words."}]
    ask(model, pipeline, SYSTEM, QUESTION)
    for messages, known in (
        ([*history, QUESTION], history[:2]),
        ([*history, other], history),
        ([SYSTEM, other], [SYSTEM]),
    ):
        found, wanted = ask(model, pipeline, *messages), ask(model, Pipeline(model, capacity), *messages)
        assert found.reused >= sum(len(one["content"]) for one in known)  # A token is a byte.
        assert (found.token_ids, found.scores) == (wanted.token_ids, wanted.scores)


def test_a_prompt_comes_back_from_the_disk(model, tmp_path):
    prompt = np.random.default_rng(0).integers(256, size=700).tolist()
    first, second = (afresh(model, tmp_path, prompt) for _ in range(2))
    assert (first.reused, second.reused) == (0, 672) and first.scores == second.scores


def test_only_full_attention_grows_and_snapshots_are_counted(model):
    cache, sizes = model.backend.new_cache(), []
    for _ in range(8):
        model.backend.step([Feed(cache, [5] * 700, 0)])
        cache.snapshot()
        sizes.append(sum(mixer.nbytes for mixer in cache.mixers if mixer.needs_snapshots))
    assert sizes[1] < sizes[MAX_SNAPSHOTS] and sizes[-1] <= 1.1 * sizes[MAX_SNAPSHOTS]
    assert cache.bytes_for(cache.length) <= cache.nbytes * 1.2 and cache.nearest(750) == 700


def test_an_interrupted_step_loses_nothing(model, monkeypatch):
    stepper, kernels, calls = model.backend, native.kernels, []
    cache, twin = stepper.new_cache(), stepper.new_cache()
    stepper.step([Feed(cache, range(50)), Feed(twin, range(50))])

    class Interrupted:
        def __getattr__(self, name):
            calls.append(name)
            if calls.count("decode") == 3:
                raise KeyboardInterrupt
            return getattr(kernels, name)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(native, "kernels", Interrupted())
        stepper.step([Feed(cache, [7] * 2000)])
    assert np.array_equal(*stepper.step([Feed(cache, [8, 9]), Feed(twin, [8, 9])]))


def test_a_system_prompt_outlasts_the_turns_of_a_long_conversation():
    kept = [3, 500]
    for end in range(1500, 20_000, 1000):
        kept = worth_keeping([*kept, end - 40, end])
    assert len(kept) == MAX_SNAPSHOTS and kept[0] == 500 and kept[-2:] == [19_460, 19_500]
