"""Mixtures of experts in blocks, against transformers' classes."""

import copy

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM as Stock

from lmkin.errors import CheckpointError
from lmkin.lowbit import AutoModelForCausalLM
from lmkin.testing import write_tiny_checkpoint
from tests.families.modern import CONFIGS, SIZES, make_routing_decisive

IDS = torch.randint(256, (2, 24), generator=torch.Generator().manual_seed(0))
_SHARED = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 48}
MIXTURES = {
    "qwen3_moe": CONFIGS["qwen3_moe"],
    "mixtral": CONFIGS["mixtral"],
    # No plugin describes the first, which has a layer of one row. transformers renames the second's stacks.
    "qwen2_moe": {**SIZES, **_SHARED, "model_type": "qwen2_moe", "shared_expert_intermediate_size": 64},
    "granitemoe": {**SIZES, "model_type": "granitemoe", "num_local_experts": 4},
}


def write(folder, name, **saving):
    make_routing_decisive(write_tiny_checkpoint(folder, MIXTURES[name]))
    model = Stock.from_pretrained(folder, dtype=torch.bfloat16)
    for layer in model.model.layers:  # Sharp random attention would magnify the rounding, and hide the experts'.
        getattr(layer.self_attn, "q_norm", layer.self_attn.q_proj).weight.data /= 4
    model.save_pretrained(folder, **saving)
    return folder


def logits(model):
    with torch.no_grad():
        return model(IDS, use_cache=False).logits


def worst_error(found, wanted):
    return ((found - wanted).norm(dim=-1) / wanted.norm(dim=-1)).max()


def size(folder):
    return sum(file.stat().st_size for file in folder.glob("*.safetensors"))


@pytest.mark.parametrize(("name", "as_stacks"), [*((name, False) for name in MIXTURES), ("mixtral", True)])
def test_experts_are_quantised_saved_and_reloaded(name, as_stacks, tmp_path):
    folder = write(tmp_path / "float", name, save_original_format=not as_stacks)
    model = AutoModelForCausalLM.from_pretrained(folder, load_in_low_bit="sym_int8")
    assert worst_error(logits(model), logits(Stock.from_pretrained(folder, dtype=torch.float32))) < 0.04
    model.save_low_bit(tmp_path / "saved")
    assert size(tmp_path / "saved") < 0.7 * size(folder)
    assert torch.equal(logits(AutoModelForCausalLM.load_low_bit(tmp_path / "saved")), logits(model))
    assert torch.equal(logits(copy.deepcopy(model)), logits(model))


def test_experts_left_in_float_do_not_grow(tmp_path):
    folder = write(tmp_path / "float", "mixtral")
    model = AutoModelForCausalLM.from_pretrained(folder, load_in_4bit=True, modules_to_not_convert=["experts"])
    model.save_low_bit(tmp_path / "saved")
    assert size(tmp_path / "saved") < size(folder)
    assert torch.equal(logits(AutoModelForCausalLM.load_low_bit(tmp_path / "saved")), logits(model))


def test_gradients_pass_through_the_experts(tmp_path):
    folder, gradients = write(tmp_path, "qwen3_moe"), []
    low = AutoModelForCausalLM.from_pretrained(folder, load_in_low_bit="sym_int8")
    for model in (low, Stock.from_pretrained(folder, dtype=torch.float32)):
        hidden = torch.randn(1, 24, 64, generator=torch.Generator().manual_seed(0)).requires_grad_()
        model.model.layers[0].mlp(hidden).square().sum().backward()
        gradients.append(hidden.grad)
    assert worst_error(*gradients) < 0.04


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("model.layers.1.mlp.experts.2.up_proj.weight", None),
        ("model.layers.1.mlp.experts.2.up_proj.weight", torch.ones(32, 64)),
        ("model.layers.1.mlp.experts.6.up_proj.weight", torch.ones(64, 64)),
        ("model.layers.1.mlp.experts.2.down_proj.weight", torch.full((64, 64), torch.nan)),
        ("model.layers.0.mlp.gate.weight", torch.full((6, 64), torch.nan)),
        ("model.layers.1.self_attn.q_norm.weight", torch.full((32,), torch.inf)),
        ("model.embed_tokens.weight", torch.full((288, 64), torch.nan, dtype=torch.bfloat16)),
    ],
)
def test_damage_is_named(name, value, tmp_path):
    file = write_tiny_checkpoint(tmp_path, MIXTURES["qwen3_moe"]) / "model.safetensors"
    tensors = load_file(file) | {name: value}
    save_file({key: one for key, one in tensors.items() if one is not None}, file)
    with pytest.raises(CheckpointError, match=name):
        AutoModelForCausalLM.from_pretrained(tmp_path, load_in_4bit=True)
