"""The families whose blocks have more parts than a Llama's, on the engine, against transformers' classes."""

import functools
import itertools

import numpy as np
import peft
import pytest
import torch
from torch.testing import assert_close

import lmkin
from lmkin import lowbit
from lmkin.adapters.peft_adapter import LoraAdapter
from lmkin.engine import native
from lmkin.engine.adapter import read_adapter
from lmkin.engine.opening import open_stepper
from lmkin.engine.step import Feed, NotCovered
from lmkin.host.resolve import resolve
from lmkin.tuning.targets import aimed
from lmkin.weights.folder import open_weights
from tests.families.current import CONFIGS, stock_model, write_current, write_mxfp4
from tests.families.test_current import IDS, LAYOUTS, logits, worst_error

TOKENS = IDS[0].tolist()
# No size is a whole number of vectors.
_ODD_DELTA = {"linear_key_head_dim": 21, "linear_value_head_dim": 37, "linear_conv_kernel_dim": 3}
ODD = {
    "qwen3_next": _ODD_DELTA | {"head_dim": 24, "linear_num_value_heads": 6, "shared_expert_intermediate_size": 45},
    "qwen3_5_text": _ODD_DELTA,
    "gemma4_small": {"hidden_size_per_layer_input": 13, "head_dim": 20, "global_head_dim": 40},
    "lfm2": {"hidden_size": 168, "conv_bias": True, "conv_L_cache": 5},
}


@pytest.fixture(scope="module")
def published(tmp_path_factory):
    return functools.cache(
        lambda name, decisive=False: write_current(tmp_path_factory.mktemp(name), name, decisive=decisive)
    )


def opened(folder, low_bit=None):
    return open_stepper(open_weights(resolve(folder)), low_bit, threads=1)


def in_pieces(stepper, adapter=None):
    cache = stepper.new_cache("float32")
    pieces = (TOKENS[start:stop] for start, stop in itertools.pairwise([0, 2, 21, 22, 41, 48]))
    found = [stepper.step([Feed(cache, piece, len(piece), adapter, len(TOKENS))])[0] for piece in pieces]
    return torch.from_numpy(np.concatenate(found))[None]


@pytest.mark.parametrize("name", CONFIGS)
def test_every_token_has_the_logits_of_the_class(name, published):
    assert_close(in_pieces(opened(published(name))), logits(stock_model(published(name))), atol=2e-4, rtol=0)


@pytest.mark.parametrize("name", ODD)
def test_odd_sizes_on_every_instruction_set(name, tmp_path, monkeypatch):
    wanted = logits(stock_model(folder := write_current(tmp_path, name, **ODD[name])))
    for instruction_set in native.instruction_sets()[:-1]:
        monkeypatch.setenv("LMKIN_INSTRUCTION_SET", instruction_set)
        assert_close(in_pieces(opened(folder)), wanted, atol=2e-4, rtol=0)


@pytest.mark.parametrize("name", [*LAYOUTS, "olmo3"])
def test_in_blocks_from_a_folder_and_inside_a_transformers_model(name, published, tmp_path):
    source = published(name, decisive=True)
    saved = lmkin.quantize(source, tmp_path / "low", low_bit="sym_int8").folder
    found = in_pieces(opened(saved))
    assert worst_error(found, logits(stock_model(source))) < 0.08
    assert torch.equal(found, in_pieces(opened(source, "sym_int8")))
    model = lowbit.AutoModelForCausalLM.load_low_bit(saved)
    cache, pieces = None, []
    for number, piece in enumerate(IDS.split([9, 11, 1, 10, 17], dim=1)):
        model.use_fast_path = number != 3  # The two paths hand the cache over.
        with torch.no_grad():
            output = model(piece, cache=cache)
        cache, pieces = output.cache, [*pieces, output.logits]
    assert lowbit.runtime_info(model).native_passes == 4, lowbit.runtime_info(model).last_refusal
    assert worst_error(torch.cat(pieces, 1), found) < 0.06

    ids, mask = IDS.view(2, 24), torch.arange(24) >= torch.tensor([[0], [7]])
    options = {"max_new_tokens": 3, "do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    padded = model.generate(ids, attention_mask=mask.long(), **options).logits
    assert worst_error(torch.stack(padded)[:, 1:], torch.stack(model.generate(ids[1:, 7:], **options).logits)) < 0.03
    assert lowbit.runtime_info(model).native_passes == 10, lowbit.runtime_info(model).last_refusal


def test_mxfp4_runs_as_it_is_stored(tmp_path):
    floats = write_current(tmp_path / "floats", "gpt_oss")
    found = in_pieces(opened(write_mxfp4(floats, tmp_path / "mxfp4")))
    errors = (found - (wanted := logits(stock_model(floats)))).norm(dim=-1) / wanted.norm(dim=-1)
    assert errors.median() < 0.03  # A rounding may tip a choice between experts.


def save_adapter(base, folder, **options):
    torch.manual_seed(0)
    model = stock_model(base)
    config = peft.LoraConfig(**{"r": 3, "init_lora_weights": False} | options)
    live = peft.get_peft_model(model, aimed(model, config, [], text_only=True))
    live.save_pretrained(folder)
    return live


def adapted(stepper, folder):
    return stepper.adapt(read_adapter(LoraAdapter(folder), stepper.architecture))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("name", "targets"),
    [
        *((name, "all-linear") for name in LAYOUTS),
        ("gpt_oss", ["down_proj"]),
        ("qwen3_next", ["gate_proj", "up_proj"]),
    ],
)
def test_lora_on_every_layer_and_expert_follows_live_peft(name, targets, published, tmp_path):
    live, stepper = save_adapter(published(name), tmp_path, target_modules=targets), opened(published(name))
    assert bool(live.peft_config["default"].target_parameters) == bool(stepper.architecture.mixtures)
    assert_close(in_pieces(stepper, adapted(stepper, tmp_path)), logits(live), atol=5e-4, rtol=0)
    assert worst_error(in_pieces(stepper), logits(live)) > 0.01


@pytest.mark.filterwarnings("ignore")
def test_lora_on_other_parameters_is_left_to_peft(published, tmp_path):
    save_adapter(published("gpt_oss"), tmp_path, target_modules=[], target_parameters=["experts.down_proj_bias"])
    with pytest.raises(NotCovered, match="the adapter changes"):
        adapted(opened(published("gpt_oss")), tmp_path)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", ["qwen3_5_moe", "gemma4_small", "gpt_oss", "lfm2_moe"])
def test_logits_are_the_same_bits_however_tokens_are_grouped_guessed_and_taken_back(
    name, published, tmp_path, monkeypatch
):
    stepper, random = opened(published(name), "sym_int4"), np.random.default_rng(0)
    save_adapter(published(name), tmp_path, target_modules="all-linear")
    texts, adapters = random.integers(256, size=(3, 220)).tolist(), [None, adapted(stepper, tmp_path), None]
    alone = [
        np.concatenate([stepper.step([Feed(cache, [token], 1, adapter)])[0] for token in text])
        for text, adapter in zip(texts, adapters, strict=True)
        for cache in [stepper.new_cache()]
    ]
    monkeypatch.setattr("lmkin.engine.decoder._TOKENS_PER_CALL", 37)
    monkeypatch.setattr("lmkin.engine.pages._SPARE_TOKENS", 1)
    monkeypatch.setattr("lmkin.engine.window._LONG_STEP", 40)
    caches, returns = [stepper.new_cache() for _ in texts], set()
    for turn in range(60):
        stepper.threads, feeds, ends = 1 + (turn % 10 == 0), [], []
        for cache, text, adapter in zip(caches, texts, adapters, strict=True):
            true = text[cache.length :][: random.choice([0, 1, 2, 7, 33, 90])]
            wrong = [1] * random.choice([0, 0, 1, 5, 40])
            tentative = len(wrong) + int(random.integers(len(true) + 1)) * (turn % 2)
            wanted = len(wrong) + int(random.integers(len(true) + 1))
            feeds.append(Feed(cache, true + wrong, wanted, adapter, tentative=tentative))
            ends.append((cache.length + len(true), wanted - len(wrong)))
        for row, (found, (end, count)) in enumerate(zip(stepper.step(feeds), ends, strict=True)):
            assert found[:count].tobytes() == alone[row][end - count : end].tobytes()
            cache = caches[row]
            cache.go_back(end)
            assert cache.length == end
            if random.random() < 0.4:
                cache.snapshot()
            if random.random() < 0.2:
                caches[row] = cache.copy()
                cache.go_back(end // 2)
                stepper.step([Feed(cache, [2] * 40)])
            if random.random() < 0.25:
                caches[row].go_back(random.integers(end + 1))
                returns.add(caches[row].length)
    assert len(returns) > 8
