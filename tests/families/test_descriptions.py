"""A description is compared with its family's own class before anything relies on it."""

from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import lmkin
from lmkin import lowbit
from lmkin.architecture import Experts, Rotary, llama_style
from lmkin.checkpoints.jsonfile import write_json
from lmkin.host import dispatch
from lmkin.host.resolve import resolve
from lmkin.modeling.description_check import why_untrusted
from lmkin.testing import write_tiny_checkpoint
from tests.families.modern import CONFIGS, SIZES, write_modern
from tests.support import ROOT, edit_json, read

REAL_CONFIGS = read(ROOT / "tests" / "data" / "modern-configs.json")
SCALINGS = [{"rope_type": kind, "factor": 3.0} for kind in ("linear", "dynamic", "yarn")]


def with_config(folder, config, name=None):
    write_json(folder / "config.json", config)
    return resolve(name, model_dir=folder) if name else resolve(folder)


def describing(describe):
    class Plugin:
        @lmkin.hookimpl
        def model_specs(self):
            return [lmkin.ModelSpec(name="planted")]

        @lmkin.hookimpl
        def describe_decoder(self, config):
            return describe(config)

    return Plugin


@pytest.mark.parametrize("name", CONFIGS)
def test_a_family_is_what_its_plugin_says_in_both_spellings(name, tmp_path):
    from transformers import AutoConfig

    resolved = with_config(tmp_path, CONFIGS[name])
    assert resolved.entry.spec.generic and resolved.dtype is None
    assert why_untrusted(resolved) is None
    AutoConfig.from_pretrained(tmp_path).save_pretrained(tmp_path)
    assert resolve(tmp_path).architecture == resolved.architecture


@pytest.mark.parametrize("name", [name for name in CONFIGS if name not in ("qwen2", "glm")])  # Like their successors.
def test_a_key_that_only_some_classes_follow_is_refused_by_name_or_described_as_the_class_reads_it(name, tmp_path):
    layers, window = CONFIGS[name]["num_hidden_layers"], {"sliding_window": 4, "use_sliding_window": True}
    for keys in (
        {"partial_rotary_factor": 0.5},
        window | {"use_sliding_window": False},
        window | {"max_window_layers": 1},
        window | {"layer_types": ["full_attention"] + ["sliding_attention"] * (layers - 1)},
    ):
        if name != "phi3" or "partial_rotary_factor" not in keys:  # It has one already, which its factors fit.
            doubt = why_untrusted(with_config(tmp_path, CONFIGS[name] | keys))
            assert doubt is None or any(f"{key}=" in doubt for key in keys), keys


@pytest.mark.parametrize("name", REAL_CONFIGS)
def test_a_real_config_has_the_published_size_and_is_trusted(name, tmp_path):
    resolved = with_config(tmp_path, REAL_CONFIGS[name], name)
    assert resolved.architecture.parameter_count() == pytest.approx(resolved.entry.spec.parameters, rel=0.005)
    assert why_untrusted(resolved) is None


@pytest.mark.parametrize(
    ("name", "fault", "said"),
    [
        ("qwen3", {"qk_norms": False}, "leaves out model.layers.0.self_attn.k_norm.weight"),
        ("qwen3", {"positions": Rotary(dims=32)}, "block 0's attention"),
        ("qwen3", {"norm_eps": 1e-5}, "block 0's first norm"),
        ("qwen3", {"activation": "gelu"}, "block 0's MLP"),
        ("qwen3", {"tied_head": True}, "lm_head.weight"),
        ("llama3", {"positions": Rotary(dims=16, base=500.0)}, "attention"),
        ("phi3", {"positions": Rotary(dims=12)}, "attention"),
        ("mistral", {"windows": ()}, "window"),
        ("gemma2", {"embedding_scale": 1.0}, "the embeddings"),
        ("gemma2", {"attention_softcap": 0.0}, "cap"),
        ("gemma2", {"logit_softcap": 0.0}, "first in the logits"),
        ("gemma3_text", {"window_positions": None}, "attention"),
        ("qwen3_moe", {"experts": Experts(count=6, chosen=2, renormalized=False)}, "what block 0's MLP adds"),
    ],
)
def test_a_planted_fault_is_found_and_placed(name, fault, said, tmp_path, register):
    right = with_config(tmp_path, CONFIGS[name]).entry
    register(describing(lambda config: replace(right.ask("describe_decoder", config=config), **fault)))
    assert said in why_untrusted(resolve("planted", model_dir=tmp_path))


@pytest.mark.parametrize(
    ("name", "fault"), [("gemma-2-2b", "attention_softcap"), ("gemma-2-2b", "logit_softcap"), ("llama3.2-1b", "llama3")]
)
def test_a_subtle_fault_is_found_at_real_settings(name, fault, tmp_path, register):
    def describe(config):
        right = dispatch.find_name(name).ask("describe_decoder", config=config)
        changes = {"positions": replace(right.positions, llama3=None)} if fault == "llama3" else {fault: 0.0}
        return replace(right, **changes)

    register(describing(describe))
    narrow = REAL_CONFIGS[name] | {"hidden_size": 256, "num_attention_heads": 4, "num_key_value_heads": 2}
    assert "% off" in why_untrusted(with_config(tmp_path, narrow, "planted"))


def test_granite_as_a_plain_decoder_takes_the_ordinary_path_and_is_not_exported(tmp_path, register):
    multipliers = {"embedding_multiplier": 12.0, "residual_multiplier": 0.22, "attention_multiplier": 0.1}
    folder = write_tiny_checkpoint(tmp_path / "model", {**SIZES, "model_type": "granite", **multipliers})
    register(describing(lambda config: llama_style(config, known=multipliers)))
    model = lowbit.AutoModelForCausalLM.from_pretrained("planted", model_dir=folder, load_in_4bit=True)
    assert "off those of GraniteForCausalLM" in lowbit.runtime_info(model).reason
    model.save_low_bit(tmp_path / "saved")
    assert not resolve(tmp_path / "saved").description_is_checked
    with pytest.raises(lmkin.LmkinError, match="GraniteForCausalLM"):
        lmkin.export_model("planted", tmp_path / "model.gguf", "gguf", model_dir=folder)


def test_a_saved_folder_records_the_check_until_its_config_changes(tmp_path):
    folder = write_modern(tmp_path / "model", "qwen3")
    assert not resolve(folder).description_is_checked
    lowbit.AutoModelForCausalLM.from_pretrained(folder, load_in_4bit=True).save_low_bit(tmp_path / "saved")
    assert resolve(tmp_path / "saved").description_is_checked
    edit_json(tmp_path / "saved" / "config.json", something_new=1)
    assert not resolve(tmp_path / "saved").description_is_checked


def test_an_unknown_switch_still_loads_on_the_ordinary_path(tmp_path):
    folder = write_modern(tmp_path, "qwen3_moe", router_scale=2)
    assert type(lmkin.get_model_tokenizer(folder)[0]).__name__ == "Qwen3MoeForCausalLM"
    model = lowbit.AutoModelForCausalLM.from_pretrained(folder, load_in_4bit=True)
    assert "router_scale" in lowbit.runtime_info(model).reason


@given(
    name=st.sampled_from(sorted(CONFIGS.keys() - {"phi3"})),
    changes=st.fixed_dictionaries(
        {},
        optional={
            "rope_theta": st.sampled_from([100, 1e4, 1e6]),
            "rope_scaling": st.sampled_from(SCALINGS),
            "num_key_value_heads": st.sampled_from([1, 4]),
            "num_hidden_layers": st.sampled_from([1, 9]),
            "head_dim": st.sampled_from([8, 24]),
            "tie_word_embeddings": st.booleans(),
            "rms_norm_eps": st.sampled_from([1e-5, 1e-8]),
            "hidden_act": st.sampled_from(["gelu", "gelu_new"]),
        },
    ),
)
@settings(max_examples=25)
def test_the_plugins_follow_their_classes_through_other_settings(name, changes, tmp_path):
    assert why_untrusted(with_config(tmp_path, CONFIGS[name] | changes)) is None
