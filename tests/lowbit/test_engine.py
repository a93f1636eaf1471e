"""The engine opened from files, against the transformers model's ordinary path."""

import subprocess
import sys

import numpy as np
import peft
import pytest
import torch
from safetensors.torch import load_file, save_file

from lmkin.adapters.peft_adapter import LoraAdapter
from lmkin.engine.adapter import read_adapter
from lmkin.engine.opening import open_stepper
from lmkin.engine.step import Feed, NotCovered
from lmkin.errors import CheckpointError, UsageError
from lmkin.host.resolve import resolve
from lmkin.loading.entry import get_model_tokenizer
from lmkin.lowbit import AutoModelForCausalLM
from lmkin.modeling.live_adapter import attach
from lmkin.weights.folder import open_weights
from tests.families.modern import CONFIGS, write_modern
from tests.lowbit.support import assert_same_logits, random_ids
from tests.support import ALL_VARIANTS, checkpoint, edit_json, write_llama

IDS = random_ids(1, 24)


@pytest.fixture(autouse=True)
def _no_gradients():
    with torch.no_grad():
        yield


def opened(folder, low_bit=None):
    return open_stepper(open_weights(resolve(folder)), low_bit)


def adapt(stepper, adapter):
    return stepper.adapt(read_adapter(adapter, stepper.architecture))


def logits_of(stepper, adapter=None):
    tokens = IDS[0].tolist()
    (found,) = stepper.step([Feed(stepper.new_cache("float32"), tokens, len(tokens), adapter, len(tokens))])
    return torch.from_numpy(found)[None]


@pytest.mark.parametrize("name", [name for name in (*ALL_VARIANTS, *CONFIGS) if name != "chatglm-6b"])
def test_every_family_from_a_saved_folder_a_float_one_and_a_loaded_model(tmp_path, name):
    source = write_modern(tmp_path / "float", name) if name in CONFIGS else checkpoint(name)
    model = AutoModelForCausalLM.from_pretrained(source, load_in_low_bit="sym_int4")
    model.save_low_bit(tmp_path / "saved")
    found = logits_of(opened(tmp_path / "saved"))
    with torch.no_grad():
        assert_same_logits(found, model(IDS).logits)
    assert_same_logits(logits_of(opened(source, "sym_int4")), found)
    model.use_fast_path = False
    assert_same_logits(found, model(IDS).logits)


def test_a_model_in_float_is_exact(llama):
    expected = get_model_tokenizer(llama, torch_dtype="float32")[0](IDS).logits
    torch.testing.assert_close(logits_of(opened(llama)), expected, atol=1e-4, rtol=1e-4)


def save_adapter(base, folder, **options):
    torch.manual_seed(0)
    config = peft.LoraConfig(**{"target_modules": "all-linear", "r": 4, "init_lora_weights": False} | options)
    model = peft.get_peft_model(get_model_tokenizer(base, torch_dtype="float32")[0], config)
    for name, parameter in model.named_parameters():
        if "tokens_delta" in name:
            parameter.normal_()
    model.save_pretrained(folder, save_embedding_layers=False)
    return folder


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("tied", "options"),
    [
        (False, {"use_rslora": True, "rank_pattern": {"v_proj": 9}, "alpha_pattern": {"down_proj": 1}}),
        (False, {"target_modules": ["lm_head", "up_proj"]}),
        (False, {"trainable_token_indices": {"embed_tokens": IDS[0, :2].tolist(), "lm_head": [7]}}),
        (False, {"trainable_token_indices": IDS[0, :2].tolist()}),
        (True, {"trainable_token_indices": IDS[0, :2].tolist()}),
    ],
)
def test_adapters_follow_live_peft(tmp_path, tied, options):
    base = write_llama(tmp_path / "base", tie_word_embeddings=tied)
    adapter, stepper = LoraAdapter(save_adapter(base, tmp_path / "adapter", **options)), opened(base)
    expected = attach(get_model_tokenizer(base, torch_dtype="float32")[0], adapter)(input_ids=IDS).logits
    torch.testing.assert_close(logits_of(stepper, adapt(stepper, adapter)), expected, atol=2e-4, rtol=1e-4)
    assert (logits_of(stepper) - expected).norm() > 0.05 * expected.norm()


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "options",
    [{"use_dora": True}, {"lora_bias": True}, {"modules_to_save": ["norm"]}, {"target_modules": ["embed_tokens"]}],
)
def test_other_adapters_are_not_covered(llama, tmp_path, options):
    with pytest.raises(NotCovered, match="the adapter"):
        adapt(opened(llama), LoraAdapter(save_adapter(llama, tmp_path, **options)))


@pytest.mark.parametrize(
    ("fault", "message"), [("nan", "NaN"), ("half", "missing"), ("both", "missing"), ("rank", "should be")]
)
def test_a_damaged_adapter_is_refused(llama, tmp_path, fault, message):
    file = save_adapter(llama, tmp_path) / "adapter_model.safetensors"
    tensors = load_file(file)
    first, second, *_ = sorted(tensors)
    tensors[first][0, 0] = torch.nan if fault == "nan" else 0
    dropped = {"half": [first], "both": [first, second]}.get(fault, [])
    save_file({name: tensor.clone() for name, tensor in tensors.items() if name not in dropped}, file)
    edit_json(tmp_path / "adapter_config.json", r=5 if fault == "rank" else 4)
    with pytest.raises(CheckpointError, match=message):
        adapt(opened(llama), LoraAdapter(tmp_path))


def test_a_refused_step_changes_no_cache(llama):
    stepper = opened(llama, "sym_int4")
    cache, other = stepper.new_cache(), stepper.new_cache()
    for bad in (Feed(other, [608]), Feed(other, [-1]), Feed(other, [1], 2), Feed(cache, [1]), Feed(other, [1], 1, "x")):
        with pytest.raises(UsageError):
            stepper.step([Feed(cache, [5, 6]), bad])
    assert cache.length == other.length == 0
    stepper.step([Feed(cache, [5, 6]), Feed(wide := stepper.new_cache("float32"), [5, 6])])
    assert 0 < 2 * cache.nbytes == wide.nbytes == wide.bytes_for(wide.mixers[0].capacity)


def test_neither_torch_nor_transformers_is_imported(llama, tmp_path):
    AutoModelForCausalLM.from_pretrained(llama, load_in_low_bit="iq4_nl").save_low_bit(tmp_path / "saved")
    code = """
import pathlib, sys, numpy
from lmkin.adapters.peft_adapter import LoraAdapter
from lmkin.engine.adapter import read_adapter
from lmkin.engine.opening import open_stepper
from lmkin.engine.step import Feed
from lmkin.host.resolve import resolve
from lmkin.weights.folder import open_weights
stepper = open_stepper(open_weights(resolve("saved")))
adapter = stepper.adapt(read_adapter(LoraAdapter(pathlib.Path("adapter")), stepper.architecture))
numpy.save("logits", stepper.step([Feed(stepper.new_cache(), [3, 4], 2, adapter)])[0])
assert not {"torch", "transformers"} & sys.modules.keys()
"""
    adapter, stepper = LoraAdapter(save_adapter(llama, tmp_path / "adapter")), opened(tmp_path / "saved")
    subprocess.run([sys.executable, "-c", code], cwd=tmp_path, check=True)
    (expected,) = stepper.step([Feed(stepper.new_cache(), [3, 4], 2, adapt(stepper, adapter))])
    assert np.array_equal(np.load(tmp_path / "logits.npy"), expected)
