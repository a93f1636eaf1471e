"""Every kind of peft adapter against its live self."""

import dataclasses
import re

import pytest
import torch
from safetensors.torch import load_file, save_file

from lmkin import merge_adapter
from lmkin.adapters import lora_config
from lmkin.checkpoints.reader import Checkpoint
from lmkin.merging import recipe
from tests.merging.models import (
    IDS,
    VOCABULARY,
    LoraConfig,
    assert_same,
    load,
    load_merged,
    outputs,
    train,
    write_base,
)
from tests.support import edit_json, read

QV = ["q_proj", "v_proj"]
ENDS = ["embed_tokens", "lm_head"]
KINDS = {
    "plain": ("llama", {"target_modules": "all-linear"}),
    "rslora": ("llama", {"use_rslora": True}),
    "dora": ("biased", {"use_dora": True, "target_modules": [*QV, "down_proj", *ENDS]}),
    "patterns": ("llama", {"rank_pattern": {"1.self_attn.q_proj": 2, "q_proj": 6}, "alpha_pattern": {"v_.*": 1.5}}),
    "rslora patterns": ("llama", {"use_rslora": True, "rank_pattern": {"^model.layers.0.*": 9}}),
    "some layers": ("llama", {"target_modules": QV, "layers_to_transform": [1], "layers_pattern": "layers"}),
    "layer zero": ("llama", {"target_modules": QV, "layers_to_transform": 0}),
    "excluded": ("llama", {"target_modules": r".*\.[qv]_proj", "exclude_modules": ["0.self_attn.v_proj"]}),
    "embedding and head": ("llama", {"target_modules": ENDS}),
    "lora_bias": ("biased", {"lora_bias": True}),
    "lora_bias without biases": ("llama", {"lora_bias": True, "target_modules": ["q_proj", "up_proj"]}),
    "all biases": ("biased", {"bias": "all"}),
    "own biases": ("biased", {"bias": "lora_only", "lora_bias": True}),
    "saved modules": ("llama", {"modules_to_save": [*ENDS, "norm", "mlp"]}),
    "tokens": ("llama", {"trainable_token_indices": [47, 5]}),
    "tokens at both ends": ("llama", {"trainable_token_indices": {"embed_tokens": [5, 7], "lm_head": [9]}}),
    "replication": ("llama", {"layer_replication": [(0, 2), (1, 2), (0, 1)]}),
    "replication with layer types": ("qwen2", {"layer_replication": [(1, 2), (0, 1)], "bias": "all"}),
    "pissa": ("llama", {"init_lora_weights": "pissa", "rank_pattern": {"v_proj": 2}}),
    "pissa dora": ("llama", {"init_lora_weights": "pissa", "use_dora": True}),
    "pissa tied head": ("tied", {"init_lora_weights": "pissa", "target_modules": ["lm_head"]}),
    "olora": ("llama", {"init_lora_weights": "olora", "target_modules": "all-linear", "use_rslora": True}),
    "gaussian": ("llama", {"init_lora_weights": "gaussian"}),
    "orthogonal": ("llama", {"init_lora_weights": "orthogonal"}),
    "mica": ("llama", {"init_lora_weights": "mica"}),
    "nora": ("llama", {"init_lora_weights": "nora"}),
    "velora": ("llama", {"velora_config": {"num_groups": 4}}),
    "monteclora": ("llama", {"monteclora_config": {"num_samples": 2}}),
    "block diagonal": (
        "llama",
        {"use_bdlora": {"target_modules_bd_a": ["q_proj"], "target_modules_bd_b": ["v_proj"], "nblocks": 2}},
    ),
    "parameter": ("llama", {"target_modules": [], "target_parameters": ["up_proj.weight"]}),
    "tied": ("tied", {}),
    "tied head": ("tied", {"target_modules": ["lm_head"]}),
    "tied embedding": ("tied", {"target_modules": ["embed_tokens"]}),
    "tied both": ("tied", {"target_modules": ENDS}),
    "tied saved head": ("tied", {"modules_to_save": ["lm_head"]}),
    "tied saved embedding": ("tied", {"modules_to_save": ["embed_tokens"]}),
    "tied saved both": ("tied", {"modules_to_save": ENDS}),
    "kept tied": ("tied", {"target_modules": [*QV, "embed_tokens"], "ensure_weight_tying": True}),
    "kept tied saved": ("tied", {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}),
    "kept tied tokens": ("tied", {"trainable_token_indices": [47, 5]}),
    "kept tied listed tokens": ("tied", {"trainable_token_indices": {"embed_tokens": [5], "lm_head": [5]}}),
    "tied other tokens": ("tied", {"trainable_token_indices": {"embed_tokens": [5, 7], "lm_head": [9]}}),
    "tied head tokens": ("tied", {"trainable_token_indices": {"lm_head": [9]}}),
    "qwen2": ("qwen2", {"target_modules": "all-linear"}),
    "scaled embedding": ("gemma", {"target_modules": ["embed_tokens", "q_proj"], "use_dora": True}),
    "transposed": ("gpt2", {"target_modules": ["c_attn", "c_proj", "c_fc"], "lora_bias": True}),
    "transposed and plain": ("gpt2", {"target_modules": ["c_proj", "wpe", "lm_head"], "bias": "all"}),
    "transposed dora": ("gpt2", {"target_modules": ["c_attn", "c_proj"], "use_dora": True}),
    "transposed pissa": ("gpt2", {"target_modules": ["c_attn", "c_proj"], "init_lora_weights": "pissa"}),
    "transposed olora": ("gpt2", {"target_modules": ["c_attn", "c_proj"], "init_lora_weights": "olora"}),
    "neox": ("neox", {"target_modules": ["query_key_value", "embed_out", "lm_head"]}),
    "linear subclass": ("falcon", {"target_modules": ["query_key_value", "dense"]}),
    "stacked on load": ("mixtral", {"target_modules": "all-linear"}),
    "stacked parameters": ("mixtral", {"target_modules": QV, "target_parameters": ["down_proj", "gate_up_proj"]}),
    "stacked saved": ("mixtral", {"target_modules": QV, "modules_to_save": ["experts"]}),
    "stacked on disk": ("gpt_oss", {"target_modules": QV, "target_parameters": ["down_proj", "gate_up_proj"]}),
    "split on load": ("nomic", {"target_modules": ["k_proj", "v_proj", "o_proj"]}),
    "infinity in the config": ("mamba2", {"target_modules": ["in_proj"]}),
    "masked lm": ("bert", {"target_modules": ["query", "word_embeddings"], "bias": "all"}),
    "t5": ("t5", {"target_modules": ["q", "wo"], "task_type": "SEQ_2_SEQ_LM"}),
    "t5 head": ("t5", {"target_modules": ["q", "lm_head"]}),
    "t5 tokens": ("t5", {"target_modules": ["q"], "trainable_token_indices": [5]}),
    "bart head": ("bart", {"target_modules": ["q_proj"], "modules_to_save": ["lm_head"]}),
    "speech": ("whisper", {"target_modules": [*QV, "proj_out"]}),
    "conv1d": ("wav2vec2", {"target_modules": r".*conv_layers.\d.conv", "use_dora": True}),
    "conv2d": ("clip_vision", {"target_modules": ["patch_embedding", "fc1"]}),
    "conv2d dora": ("clip_vision", {"target_modules": ["patch_embedding"], "use_dora": True}),
    "renamed on load": ("vit", {"target_modules": "all-linear", "modules_to_save": ["classifier"]}),
    "attention module": ("siglip", {"target_modules": ["head.attention"]}),
    "whole clip": ("clip", {"target_modules": [*QV, "visual_projection"]}),
}


@pytest.fixture(autouse=True)
def several_chunks(monkeypatch):
    monkeypatch.setattr(recipe, "CHUNK_ELEMENTS", 500)


@pytest.mark.parametrize("kind", KINDS)
def test_merged_model_is_the_live_adapter(kind, base, tmp_path):
    name, settings = KINDS[kind]
    model = load(base(name))
    without = outputs(model)
    live = train(model, tmp_path / "adapter", **{"target_modules": QV, **settings})

    report = merge_adapter(base(name), tmp_path / "adapter", tmp_path / "out", verify=True)

    assert_same(outputs(load_merged(tmp_path / "out")), outputs(live), without)
    assert report.verification.as_written < 1e-4 < report.verification.without_adapter
    if name == "tied":
        stays_tied = kind == "tied" or kind.startswith("kept tied")
        assert read(tmp_path / "out" / "config.json")["tie_word_embeddings"] is stays_tied
        assert ("lm_head.weight" not in Checkpoint(tmp_path / "out").tensors) is stays_tied


GROWN = {
    "only resized": {},
    "saved modules": {"modules_to_save": ENDS},
    "saved head": {"modules_to_save": ["lm_head"]},
    "lora on both": {"target_modules": ENDS},
    "tokens": {"trainable_token_indices": [48, 49, 50]},
}


@pytest.mark.parametrize(
    ("name", "kind"),
    [*((name, kind) for name in ("llama", "tied") for kind in GROWN), ("bart", "only resized"), ("gemma", "tokens")],
)
def test_grown_vocabulary(name, kind, base, tmp_path):
    model, ids = load(base(name)), torch.cat([IDS, torch.tensor([[48, 50]])], dim=1)
    model.resize_token_embeddings(VOCABULARY + 3, mean_resizing=False)
    save = {"save_embedding_layers": True}
    live = train(model, tmp_path / "adapter", save, **{"target_modules": QV, **GROWN[kind]})

    merge_adapter(base(name), tmp_path / "adapter", tmp_path / "out", verify=True)

    assert_same(outputs(load_merged(tmp_path / "out"), ids), outputs(live, ids))
    assert read(tmp_path / "out" / "config.json")["vocab_size"] == VOCABULARY + 3


def test_new_tokens_need_no_saved_embedding_if_all_are_trained(base, tmp_path):
    model, ids = load(base("tied")), torch.tensor([[3, 48, 49]])
    model.resize_token_embeddings(VOCABULARY + 2, mean_resizing=False)
    save = {"save_embedding_layers": False}
    live = train(model, tmp_path / "adapter", save, target_modules=QV, trainable_token_indices=[49, 3, 48])
    merge_adapter(base("tied"), tmp_path / "adapter", tmp_path / "out")
    assert_same(outputs(load_merged(tmp_path / "out"), ids), outputs(live, ids))


@pytest.mark.parametrize(
    ("name", "class_name", "task", "labels"),
    [
        ("llama", "LlamaForSequenceClassification", "SEQ_CLS", 3),
        ("tied", "LlamaForSequenceClassification", "SEQ_CLS", 1),
        ("bert_body", "BertForSequenceClassification", "SEQ_CLS", 2),
        ("bert", "BertForTokenClassification", "TOKEN_CLS", 5),
    ],
)
def test_new_head_makes_a_classifier(name, class_name, task, labels, base, tmp_path):
    live = train(load(base(name), class_name, num_labels=labels), tmp_path / "adapter", task_type=task)
    merge_adapter(base(name), tmp_path / "adapter", tmp_path / "out", verify=True)
    merged = load_merged(tmp_path / "out")
    assert type(merged).__name__ == class_name
    assert_same(outputs(merged), outputs(live))


@pytest.mark.parametrize(("name", "class_name"), [("llama", "LlamaModel"), ("clip", "CLIPVisionModel")])
def test_adapter_of_a_part_of_the_base(name, class_name, base, tmp_path):
    live = train(load(base(name), class_name), tmp_path / "adapter", target_modules=QV)
    merge_adapter(base(name), tmp_path / "adapter", tmp_path / "out", verify=True)
    assert_same(outputs(load_merged(tmp_path / "out", class_name)), outputs(live))
    assert Checkpoint(tmp_path / "out").tensors.keys() == Checkpoint(base(name)).tensors.keys()


def respell(file, change):
    save_file({change(key): tensor for key, tensor in load_file(file).items()}, file, {"format": "pt"})


SPELLINGS = {
    "no prefix": lambda key: key.removeprefix("base_model.model."),
    "prefix twice": lambda key: f"base_model.model.{key}",
    "data parallel": lambda key: f"module.{key}",
    "compiled": lambda key: f"_orig_mod.{key}".replace(".self_attn", "._checkpoint_wrapped_module.self_attn"),
    "adapter name": lambda key: re.sub(r"(lora_\w+)", r"\1.default", key),
    "old saved modules": lambda key: key.replace("lm_head.", "lm_head.modules_to_save.default."),
    "old biases": lambda key: key.replace(".base_layer", ""),
    "magnitude with weight": lambda key: key.replace("magnitude_vector", "magnitude_vector.weight"),
}


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_key_spellings(spelling, base, tmp_path):
    settings = {"target_modules": QV, "use_dora": True, "bias": "lora_only", "modules_to_save": ["lm_head"]}
    live = train(load(base("biased")), tmp_path / "adapter", **settings)
    respell(tmp_path / "adapter" / "adapter_model.safetensors", SPELLINGS[spelling])
    merge_adapter(base("biased"), tmp_path / "adapter", tmp_path / "out", verify=True)
    assert_same(outputs(load_merged(tmp_path / "out")), outputs(live))


def test_pickled_adapter(base, tmp_path):
    live = train(load(base("llama")), tmp_path / "adapter", {"safe_serialization": False})
    assert (tmp_path / "adapter" / "adapter_model.bin").exists()
    merge_adapter(base("llama"), tmp_path / "adapter", tmp_path / "out")
    assert_same(outputs(load_merged(tmp_path / "out")), outputs(live))


@pytest.mark.parametrize("name", ["clip", "clip_vision"])
def test_clip_adapter_with_the_names_of_transformers_4(name, base, tmp_path):
    live = train(load(base(name), "CLIPVisionModel"), tmp_path / "adapter", target_modules=QV)
    weights = tmp_path / "adapter" / "adapter_model.safetensors"
    assert not any("vision_model" in key for key in load_file(weights))
    respell(weights, lambda key: key.replace("base_model.model.", "base_model.model.vision_model."))
    merge_adapter(base(name), tmp_path / "adapter", tmp_path / "out", verify=True)
    assert_same(outputs(load_merged(tmp_path / "out", "CLIPVisionModel")), outputs(live))


def test_base_stored_without_its_prefix(tmp_path):
    folder = write_base("gpt2", tmp_path / "base")
    respell(folder / "model.safetensors", lambda key: key.removeprefix("transformer."))
    live = train(load(folder), tmp_path / "adapter", target_modules=["c_proj", "lm_head"], task_type="CAUSAL_LM")
    merge_adapter(folder, tmp_path / "adapter", tmp_path / "out")
    assert_same(outputs(load_merged(tmp_path / "out")), outputs(live))


def test_experts_adapted_one_by_one_under_transformers_4(base, adapter, tmp_path):
    stored, tensors = load_file(base("mixtral") / "model.safetensors"), {}
    for name, weight in stored.items():
        if re.search(r"\.w[123]\.weight", name):
            module = "base_model.model." + name.removesuffix(".weight")
            a, b = torch.randn(4, weight.shape[1]), torch.randn(len(weight), 4)
            tensors |= {f"{module}.lora_A.weight": a, f"{module}.lora_B.weight": b}
            stored[name] = weight + 6 / 4 * b @ a
    save_file(tensors, adapter / "adapter_model.safetensors")
    edit_json(adapter / "adapter_config.json", target_modules=["w1", "w2", "w3"])
    merge_adapter(base("mixtral"), adapter, tmp_path / "out")
    assert len(tensors) == 36
    torch.testing.assert_close(load_file(tmp_path / "out" / "model.safetensors"), stored)


def test_attention_module_saved_by_an_older_peft(base, tmp_path):
    train(load(base("siglip")), tmp_path / "adapter", target_modules=["head.attention"])
    edit_json(tmp_path / "adapter" / "adapter_config.json", "peft_version")
    from peft import PeftModel

    with pytest.warns(UserWarning, match="0.22"):
        live = PeftModel.from_pretrained(load(base("siglip")), tmp_path / "adapter")
    merge_adapter(base("siglip"), tmp_path / "adapter", tmp_path / "out")
    assert_same(outputs(load_merged(tmp_path / "out")), outputs(live))


@pytest.mark.parametrize("differs", [False, True])
def test_tied_config_with_a_stored_head(differs, tmp_path):
    folder = write_base("tied", tmp_path / "base")
    tensors = load_file(folder / "model.safetensors")
    tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"] + differs * torch.randn(VOCABULARY, 32)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    live = train(load(folder), tmp_path / "adapter", target_modules=["embed_tokens"])
    merge_adapter(folder, tmp_path / "adapter", tmp_path / "out")
    assert_same(outputs(load_merged(tmp_path / "out")), outputs(live))


def test_every_field_of_lora_config_is_accounted_for():
    tables = [*lora_config.USED, *lora_config.WITHOUT_EFFECT, *lora_config.REFUSED]
    assert len(tables) == len(set(tables))
    assert {field.name for field in dataclasses.fields(LoraConfig)} <= set(tables)


def test_transformers_converts_no_tensor_that_the_shortcut_for_llama_layouts_takes_as_it_is():
    from transformers.conversion_mapping import get_checkpoint_conversion_mapping
    from transformers.core_model_loading import WeightConverter
    from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

    from lmkin.architecture import ModuleNames

    names = [f"model.layers.0.{layer}.weight" for layer in ModuleNames().block_linears]
    converters = [
        transform
        for pair in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.items()
        for key in pair
        for transform in get_checkpoint_conversion_mapping(key) or ()
        if isinstance(transform, WeightConverter)
    ]
    assert converters
    assert [name for converter in converters for name in names if converter.rename_source_key(name)[1]] == []
