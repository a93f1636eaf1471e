"""Which configs the newer families' plugins take, and how they refuse the others."""

import importlib
import math
from dataclasses import replace

import pytest
import torch
from transformers import AutoConfig

import lmkin
from lmkin import lowbit
from lmkin.architecture import llama_style
from lmkin.host import dispatch
from lmkin.host.resolve import locate, resolve
from lmkin.kit.jobs import jobs_for_config
from lmkin.modeling.classes import stock_class
from lmkin.modeling.description_check import why_untrusted
from tests.families.current import CONFIGS, write_current
from tests.families.modern import SIZES
from tests.families.test_descriptions import describing, with_config
from tests.support import ROOT, read

REAL = read(ROOT / "tests" / "data" / "current-configs.json")


def changed(name, **changes):
    config = CONFIGS[name]
    return config | ({"text_config": config["text_config"] | changes} if "text_config" in config else changes)


@pytest.mark.parametrize("name", REAL)
def test_a_real_config_is_described_with_the_size_that_its_class_has(name, tmp_path):
    resolved = with_config(tmp_path, REAL[name], dispatch.find_name(name) and name)
    network, config = resolved.architecture, AutoConfig.from_pretrained(tmp_path)
    assert network is not None, resolved.description
    with torch.device("meta"):
        state = stock_class(config)(config).state_dict(keep_vars=True)
    used = {id(one): one.shape for key, one in state.items() if not network.names.is_unused(key)}
    assert network.parameter_count() == sum(map(math.prod, used.values()))
    assert jobs_for_config(resolved).gguf.works
    if published := resolved.entry.spec.parameters:  # It counts the towers and the head for several tokens too.
        assert (0.85 if network.names.unused else 0.995) < network.parameter_count() / published < 1.005


@pytest.mark.parametrize(
    ("name", "changes", "said"),
    [
        ("qwen3_5", {"attn_output_gate": False}, "attn_output_gate"),
        ("qwen3_5", {"output_gate_type": "sigmoid"}, "output_gate_type"),
        ("qwen3_5", {"hidden_act": "gelu"}, "hidden_act"),
        ("qwen3_5_moe", {"norm_topk_prob": False}, "norm_topk_prob"),
        ("qwen3_next", {"layer_types": ["sliding_attention"] * 4}, "layer_types"),
        ("qwen3_next", {"is_causal": False}, "is_causal"),
        ("gemma4_small", {"use_bidirectional_attention": "all"}, "use_bidirectional_attention"),
        ("gemma4_small", {"vocab_size_per_layer_input": 256}, "vocab_size_per_layer_input"),
        ("gemma4_small", {"num_kv_shared_layers": 4}, "num_kv_shared_layers"),
        ("gemma4_dense", {"per_layer_config": {"1": {"sliding_window": 8}}}, "sliding_window"),
        ("gemma4_dense", {"attn_logit_softcapping": 50.0}, "attn_logit_softcapping"),
        ("gemma4_unified", {"enable_moe_block": True}, "enable_moe_block"),
        ("gpt_oss", {"swiglu_limit": 0}, "swiglu_limit"),
        ("granite4", {"layer_types": ["mamba", "attention"]}, "Mamba"),
        ("lfm2", {"use_pos_enc": False}, "use_pos_enc"),
        ("smollm3", {"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ("olmo3", {"clip_qkv": 8.0}, "clip_qkv"),
        ("olmo3", {"rope_parameters": {"rope_type": "linear", "factor": 2.0}}, "rope_parameters"),
        ("ministral3", {"model_type": "mistral4", "kv_lora_rank": 16}, "latent attention"),
        ("smollm3", {"model_type": "deepseek_v3", "kv_lora_rank": 16}, "latent attention"),
        ("smollm3", {"model_type": "mamba2", "state_size": 16}, "Mamba"),
    ],
)
def test_what_cannot_be_computed_exactly_is_refused_by_name(name, changes, said, tmp_path):
    resolved = with_config(tmp_path, changed(name, **changes))
    assert resolved.architecture is None and said in resolved.description


@pytest.mark.parametrize(
    ("name", "huggingface", "modelscope"),
    [
        ("qwen3.5-2b", "Qwen/Qwen3.5-2B", "Qwen/Qwen3.5-2B"),
        ("gemma-4-e2b-it", "google/gemma-4-E2B-it", "google/gemma-4-E2B-it"),
        ("gemma-3-4b-it", "google/gemma-3-4b-it", "LLM-Research/gemma-3-4b-it"),
        ("gpt-oss-20b", "openai/gpt-oss-20b", "openai-mirror/gpt-oss-20b"),
        ("granite-3.3-2b-base", "ibm-granite/granite-3.3-2b-base", "AI-ModelScope/granite-3.3-2b-base"),
        ("granite-4.0-350m", "ibm-granite/granite-4.0-350m", None),
        ("lfm2-350m", "LiquidAI/LFM2-350M", "LiquidAI/LFM2-350M"),
        ("ministral-3-3b-base", "mistralai/Ministral-3-3B-Base-2512", "mistralai/Ministral-3-3B-Base-2512"),
    ],
)
def test_names_and_ids(name, huggingface, modelscope):
    entry = dispatch.find_name(name)
    assert [source.model_id for source in entry.sources().values()] == [*filter(None, (huggingface, modelscope))]
    assert dispatch.find_hub_id(huggingface) == entry
    _, sources = locate(huggingface, ownerless_ids=False, hub="modelscope")
    assert sources["modelscope"].model_id == (modelscope or huggingface)


def test_the_released_readmes_plugin_still_owns_its_name_and_its_folders(register, tmp_path, monkeypatch):
    folder = write_current(tmp_path / "model", "granite")
    monkeypatch.syspath_prepend(ROOT / "tests" / "data" / "released" / "a1f58ab")
    register(importlib.import_module("lmkin_granite"), "granite")
    assert resolve(folder).entry.plugin.name == resolve("granite", model_dir=folder).entry.plugin.name == "granite"
    saved = lmkin.quantize(folder, tmp_path / "low", low_bit="sym_int8").folder
    assert (
        resolve(saved).model_type == "granite" and resolve("ibm:granite", model_dir=saved).model_type == "ibm:granite"
    )
    assert lowbit.runtime_info(lowbit.AutoModelForCausalLM.load_low_bit(saved)).path == "fast"


@pytest.mark.parametrize("fault", [{}, {"residual_scale": 0.5}])
def test_the_engine_checks_an_outside_description_that_the_shared_decoder_cannot(fault, register, tmp_path):
    right = with_config(tmp_path, CONFIGS["granitemoe"]).entry
    register(describing(lambda config: replace(right.ask("describe_decoder", config=config), **fault)))
    doubt = why_untrusted(resolve("planted", model_dir=tmp_path))
    assert "off those of GraniteMoeForCausalLM" in doubt if fault else doubt is None


def test_a_field_for_all_blocks_cannot_be_changed_under_own_blocks():
    network = llama_style(SIZES).with_blocks(lambda index, block: replace(block, post_norms=bool(index)))
    assert replace(network, logit_scale=2.0).blocks == network.blocks
    with pytest.raises(lmkin.LmkinError, match="own_blocks"):
        replace(network, qk_norms=True)
