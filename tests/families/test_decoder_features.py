"""The shared decoder's options, each against a class of transformers that has it."""

from dataclasses import replace

import pytest
import torch
import transformers
from torch.testing import assert_close

import lmkin
from lmkin.architecture import NAME_KEY, Alibi, Experts, ModuleNames, Rotary, llama_style
from lmkin.modeling import DecoderConfig, DecoderForCausalLM
from tests.support import checkpoint, expected_tensors

SIZES = {"vocab_size": 50, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "head_dim": 8}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 64, "rms_norm_eps": 1e-5}
SIZES |= {"tie_word_embeddings": False, "pad_token_id": 0, "bos_token_id": None, "eos_token_id": None}
MIXED = {"sliding_window": 4, "layer_types": ["sliding_attention", "full_attention"]}
GEMMA = {
    "names": ModuleNames(
        attention_post_norm="post_attention_layernorm",
        mlp_norm="pre_feedforward_layernorm",
        mlp_post_norm="post_feedforward_layernorm",
    ),
    "offset_norms": True,
    "post_norms": True,
    "activation": "gelu_tanh",
    "embedding_scale": 32**0.5,
    "attention_scale": 256**-0.5,
}
FACTORS = {"short_factor": [1.0, 1.5, 2.0, 3.0], "long_factor": [2.0, 3.0, 5.0, 9.0], "factor": 8.0}


def scaled(kind, **settings):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 100.0, **settings}}


# transformers' model type, the keys that both read, those that only it reads, and the fields that stand for them.
CASES = {
    "biases": ("llama", {"attention_bias": True, "mlp_bias": True, "hidden_act": "gelu"}, {}, {}),
    "yarn": ("llama", scaled("yarn", factor=4.0, original_max_position_embeddings=16), {}, {}),
    "llama3": (
        "llama",
        scaled("llama3", factor=4.0, original_max_position_embeddings=16, low_freq_factor=1.0, high_freq_factor=4.0),
        {},
        {},
    ),
    "long-rope": ("llama", scaled("longrope", original_max_position_embeddings=4, **FACTORS), {}, {}),
    "window": ("mistral", {"sliding_window": 4}, {}, {}),
    "unused-window": ("qwen2", {"sliding_window": 4, "use_sliding_window": False}, {}, {"qkv_bias": True}),
    "caps": (
        "gemma2",
        MIXED,
        {"attn_logit_softcapping": 0.3, "final_logit_softcapping": 2.0},
        GEMMA | {"attention_softcap": 0.3, "logit_softcap": 2.0},
    ),
    "two-bases": (
        "gemma3_text",
        MIXED,
        {},
        GEMMA | {"qk_norms": True, "positions": Rotary(dims=8, base=1e6), "window_positions": Rotary(dims=8)},
    ),
    "scales": (
        "granite",
        {},
        {"embedding_multiplier": 3.0, "residual_multiplier": 0.4, "logits_scaling": 4.0, "attention_multiplier": 0.2},
        {"embedding_scale": 3.0, "residual_scale": 0.4, "logit_scale": 0.25, "attention_scale": 0.2},
    ),
    "experts": (
        "qwen3_moe",
        {},
        {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 48, "norm_topk_prob": True},
        {"experts": Experts(count=4, chosen=2), "qk_norms": True},
    ),
}


def family(**fields):
    class Config(DecoderConfig):
        model_type = "described"

        def describe(name, config):
            return replace(llama_style(config), **fields)

    class Model(DecoderForCausalLM):
        config_class = Config

    return Config, Model


@pytest.mark.parametrize("case", CASES)
def test_a_feature_computes_what_transformers_does(case, tmp_path):
    model_type, keys, own_keys, fields = CASES[case]
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(model_type, **SIZES, **keys, **own_keys)
    stock = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval()
    for parameter in stock.parameters():
        parameter.data += torch.randn_like(parameter) * 0.2
    stock.save_pretrained(tmp_path)
    config_class, model_class = family(**fields)
    ours = model_class.from_pretrained(tmp_path, config=config_class(**SIZES, **keys, **{NAME_KEY: case}))
    ids, mask = torch.randint(1, 50, (2, 10)), torch.ones(2, 10, dtype=torch.long)
    mask[1, :3] = 0
    options = {"max_new_tokens": 4, "do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    wanted = stock.generate(ids, attention_mask=mask, **options).logits
    for cache in ("dynamic", "static"):
        found = ours.generate(ids, attention_mask=mask, cache_implementation=cache, **options).logits
        assert_close(found, wanted, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("fields", "cause"),
    [({"windows": (2, 3)}, "several sizes"), ({"windows": (2, 2), "positions": Alibi()}, "alibi with windows")],
)
def test_what_it_cannot_compute_is_refused_by_name(fields, cause):
    config_class, model_class = family(**fields)
    with pytest.raises(ValueError, match=cause):
        model_class(config_class(**SIZES, **{NAME_KEY: "any"}))


def test_codeshell_drops_in_training_what_starcoder2_does(tmp_path):
    ours, *_ = lmkin.get_model_tokenizer(checkpoint("codeshell-7b"), "float32", attn_implementation="eager")
    (out,) = lmkin.export_model(checkpoint("codeshell-7b"), tmp_path / "stock", "transformers")
    stock = transformers.AutoModelForCausalLM.from_pretrained(out, dtype="float32", attn_implementation="eager")
    config, expected = stock.config, expected_tensors("codeshell-7b")
    assert config.attention_dropout == config.embedding_dropout == config.residual_dropout == 0.1
    logits = []
    for model in (ours, stock):
        torch.manual_seed(0)
        logits.append(model.train()(expected["input_ids"]).logits)
    assert_close(*logits, atol=1e-4, rtol=0)
    assert not torch.allclose(logits[0], expected["logits"], atol=1e-2)
