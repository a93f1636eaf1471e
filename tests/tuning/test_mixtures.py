"""LoRA reaches the experts of any mixture, and nothing that text does not."""

import pytest
import torch
from peft import LoraConfig, PeftModel
from transformers import AutoModelForCausalLM

import lmkin
from tests.families.modern import write_modern
from tests.support import read
from tests.tuning.helpers import SMALL, weights, write_stock_model

IDS = torch.arange(12)[None]
_SIZES = {"intermediate_size": 48, "num_key_value_heads": 2, "head_dim": 16, "num_experts_per_tok": 2}
_FOUR = {**_SIZES, "num_local_experts": 4}
_DELTA = {"linear_key_head_dim": 16, "linear_value_head_dim": 16, "linear_num_key_heads": 2}
_QWEN = {**_SIZES, "num_experts": 4, "moe_intermediate_size": 32, "shared_expert_intermediate_size": 32}
_GEMMA = {**_SIZES, "enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 32}
_GEMMA |= {"global_head_dim": 16, "vocab_size_per_layer_input": 640, "hidden_size_per_layer_input": 16}
_MAMBA = {"mamba_n_heads": 8, "mamba_d_state": 8, "mamba_chunk_size": 8, "shared_intermediate_size": 32}
MIXTURES = {
    "gpt_oss": _FOUR,
    "mixtral": _FOUR,
    "qwen3_5_moe_text": {**_QWEN, **_DELTA, "layer_types": ["linear_attention", "full_attention"]},
    "gemma4_text": _GEMMA,
    "granitemoehybrid": {**_FOUR, **_MAMBA, "layer_types": ["mamba", "attention"]},
    "llama4_text": {**_FOUR, "intermediate_size_mlp": 48},
}


def trained_experts(model):
    model(input_ids=IDS, labels=IDS).loss.backward()
    return [
        name for name, one in model.named_parameters() if ".experts." in name and "lora_B" in name and one.grad.any()
    ]


@pytest.mark.parametrize("kind", MIXTURES)
def test_tuning_changes_every_stack_and_the_merge_is_the_live_adapter(kind, data, tmp_path):
    base, out = write_stock_model(tmp_path / "base", kind, **MIXTURES[kind]), tmp_path / "adapter"
    lmkin.tune(base, data, out, max_steps=1, batch_size=2, rank=2, dropout=0.1, learning_rate=0.02, dtype="float32")
    lmkin.merge_adapter(base, out, tmp_path / "merged")
    before, after = (AutoModelForCausalLM.from_pretrained(folder) for folder in (base, tmp_path / "merged"))
    stacks = [name for name, one in before.named_parameters() if one.ndim == 3 and "experts" in name]
    assert len(stacks) == 4 and not any(before.get_parameter(one).equal(after.get_parameter(one)) for one in stacks)
    live = PeftModel.from_pretrained(before, out)
    torch.testing.assert_close(after(IDS).logits, live(IDS).logits, atol=1e-4, rtol=0)


@pytest.mark.parametrize("name", ["qwen3_moe", "mixtral"])
@pytest.mark.parametrize("build", [lmkin.build_lora_model, lmkin.build_qlora_model])
def test_the_builders_defaults_train_the_experts_and_keep_dropout_elsewhere(name, build, tmp_path, caplog):
    model, _ = build(write_modern(tmp_path, name))
    assert len(trained_experts(model)) == 4
    assert model.get_base_model().model.layers[0].self_attn.q_proj.lora_dropout["default"].p == 0.1
    assert ("stay in float" in caplog.text) == (build is lmkin.build_qlora_model)


@pytest.mark.parametrize("kind", ["gpt_oss", "mixtral", "qwen3_5_moe_text"])
def test_the_usual_names_of_an_mlp_reach_the_experts(kind, tmp_path):
    base = write_stock_model(tmp_path, kind, **MIXTURES[kind])
    named = LoraConfig(target_modules=["gate_proj", "up_proj", "down_proj"], lora_dropout=0.05)
    assert len(trained_experts(lmkin.build_lora_model(base, named, False))) == 4
    assert not trained_experts(lmkin.build_lora_model(base, LoraConfig(target_modules=["q_proj"]), False))


@pytest.mark.parametrize("targets", ["all-linear", "q_proj,v_proj"])
def test_text_puts_no_adapter_on_a_tower(targets, data, tmp_path):
    tower = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    vision = {**tower, "num_key_value_heads": 2, "head_dim": 16, "position_embedding_size": 8}
    base = write_stock_model(tmp_path / "base", "gemma4", text_config=SMALL | _GEMMA, vision_config=vision)
    out = lmkin.tune(base, data, tmp_path / "out", max_steps=1, batch_size=2, targets=targets, dtype="float32").folder
    assert all("vision" not in name for name in weights(out)) and read(out / "adapter_config.json")["r"] == 16
    assert lmkin.merge_adapter(base, out, tmp_path / "merged", verify=True).changed == len(weights(out)) // 2
