"""The numbers in a config.json, with or without a plugin that describes the model."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st
from transformers import CONFIG_MAPPING

import lmkin
from lmkin.architecture.limits import check_config
from lmkin.errors import CheckpointError
from lmkin.generation.opening import open_models
from lmkin.host.resolve import resolve
from lmkin.testing import write_tiny_checkpoint
from tests.families.modern import CONFIGS, SIZES
from tests.support import REAL, edit_json


@pytest.mark.parametrize("model_type", ["llama", "mixtral", "olmoe", "gpt2"])
@pytest.mark.parametrize(
    "changes",
    [
        {"num_key_value_heads": 0},
        {"num_key_value_heads": 3},
        {"num_attention_heads": -4},
        {"num_hidden_layers": 10**9},
        {"hidden_size": "64"},
        {"vocab_size": 2.5},
        {"num_local_experts": 10**9},
        {"num_experts": -1},
        {"num_experts_per_tok": 9, "num_experts": 8},
        {"num_experts_per_tok": 0, "num_experts": 8},
        {"num_experts": 4096, "num_hidden_layers": 9999},
        {"rms_norm_eps": -1e-5},
        {"rope_theta": 0},
        {"sliding_window": -1},
        {"embedding_multiplier": float("nan")},
    ],
    ids=str,
)
def test_an_impossible_number_is_named(model_type, changes, tmp_path):
    for config in (SIZES | changes, {"text_config": SIZES | changes}):
        (tmp_path / "config.json").write_text(json.dumps(config | {"model_type": model_type}))
        with pytest.raises(CheckpointError, match=rf"config.json, {next(iter(changes))} "):
            resolve(tmp_path)


def test_real_configs_pass():
    configs = [json.loads(path.read_text("utf-8")) for path in REAL.glob("*/config.json")]
    kinds = ("gpt2", "falcon", "bloom", "mamba", "jamba", "granitemoehybrid", "gemma3", "qwen3_5_moe", "t5", "xlnet")
    for config in (*configs, *CONFIGS.values(), *(CONFIG_MAPPING[kind]().to_dict() for kind in kinds)):
        check_config(config, config.get("model_type"))


@given(
    st.dictionaries(st.sampled_from([*SIZES, "num_experts", "rope_scaling"]), st.from_type(int | float | str | None))
)
def test_any_values_pass_or_get_a_message(config):
    try:
        check_config(config, "config.json")
    except CheckpointError as error:
        assert any(key in str(error) for key in config)


@pytest.mark.parametrize(("model_type", "low_bit"), [("qwen2", None), ("qwen2", "sym_int8"), ("olmo2", None)])
def test_yarn_lengthens_the_context_for_every_job(model_type, low_bit, tmp_path):
    yarn = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32}
    config = SIZES | {"model_type": model_type, "max_position_embeddings": 32, "rope_scaling": yarn}
    folder = write_tiny_checkpoint(tmp_path / "model", config)
    (model,) = open_models(folder, [None], low_bit=low_bit)
    assert resolve(folder).context_length == model.context_length == 128
    (tmp_path / "in.jsonl").write_text(json.dumps({"prompt": "a" * 100}))
    lmkin.batch(folder, tmp_path / "in.jsonl", tmp_path / "out.jsonl", low_bit=low_bit, max_new_tokens=4)
    assert (tmp_path / "out.jsonl").read_text()


@pytest.mark.parametrize(
    "changes", [{"intermediate_size": 2**28}, {"hidden_size": 2**17}, {"head_dim": 2**22}], ids=str
)
@pytest.mark.parametrize("load", [lambda one: open_models(one, [None]), lambda one: lmkin.quantize(one, one / "out")])
def test_a_config_far_larger_than_its_weights_takes_no_memory(load, changes, tmp_path):
    edit_json(write_tiny_checkpoint(tmp_path, CONFIGS["mixtral"]) / "config.json", **changes)
    with pytest.raises(CheckpointError, match=f"describes|{max(changes.values())}"):
        load(tmp_path)


def test_an_impossible_number_of_beams_is_named(tmp_path):
    edit_json(write_tiny_checkpoint(tmp_path, CONFIGS["qwen3"]) / "generation_config.json", num_beams=0)
    with pytest.raises(CheckpointError, match=r"generation_config\.json, num_beams"):
        open_models(tmp_path, [None])
