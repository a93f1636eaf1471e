"""Telling what a folder holds from its files alone."""

import json
import subprocess
import sys

import pytest
import torch

import lmkin
from lmkin.host.resolve import resolve
from tests.support import (
    ALL_VARIANTS,
    checkpoint,
    copy_of,
    edit_json,
    expected_tensors,
    real_folder,
    reference,
)


def identity(variant):
    return variant.removesuffix("-aug2023").removesuffix("-chat")


@pytest.mark.parametrize("variant", ALL_VARIANTS)
def test_a_folder_under_a_misleading_name(variant, tmp_path):
    folder = copy_of(variant, tmp_path / "chatglm2-6b-baichuan-7b")
    assert resolve(folder).model_type.removesuffix("-chat") == identity(variant)


@pytest.mark.parametrize("variant", ALL_VARIANTS)
def test_the_real_files(variant, tmp_path):
    # The configs at hand are the 20B's, and one of InternLM2 that has the scaling of 2.5.
    wanted = {"internlm-7b": "internlm-20b", "internlm2_5-7b": "internlm2-7b"}.get(variant, identity(variant))
    assert resolve(real_folder(variant, tmp_path)).model_type.removesuffix("-chat") == wanted


def test_baichuan_without_a_vocabulary_asks_for_the_name(tmp_path):
    folder = copy_of("baichuan2-7b", tmp_path / "model")
    edit_json(folder / "config.json", vocab_size=64000)
    assert resolve(folder).model_type == "baichuan2-7b-chat"
    edit_json(folder / "config.json", vocab_size=64008)
    (folder / "tokenizer.model").unlink()
    with pytest.raises(ValueError, match="Baichuan 1 or 2"):
        resolve(folder)
    assert resolve("baichuan2-7b", model_dir=folder).architecture.normalized_head


def test_chatglm_saved_under_transformers_4(tmp_path):
    folder = copy_of("chatglm3-6b-32k", tmp_path / "chatglm2-6b-32k")
    edit_json(folder / "config.json", _name_or_path="/data/chatglm2-6b-experiments/base")
    assert resolve(folder).model_type == "chatglm3-6b-32k"
    edit_json(folder / "config.json", _name_or_path="/data/base")
    edit_json(folder / "tokenizer_config.json", "name_or_path", "chat_template")
    with pytest.raises(ValueError, match=r"ChatGLM2 or ChatGLM3.*model_dir"):
        lmkin.get_model_tokenizer(folder)
    model, expected = (
        lmkin.get_model_tokenizer("chatglm3-6b-32k", "float32", model_dir=folder)[0],
        expected_tensors("chatglm3-6b-32k"),
    )
    torch.testing.assert_close(model(expected["input_ids"]).logits, expected["logits"], atol=1e-4, rtol=0)
    (folder / "tokenization_chatglm.py").write_text('roles = ["[sMASK]", "<|user|>", "<|observation|>"]')
    assert resolve(folder).model_type == "chatglm3-6b-32k"


def test_a_name_wins_and_is_remembered(tmp_path, caplog):
    model = lmkin.get_model_tokenizer("chatglm3-6b-32k", model_dir=checkpoint("chatglm2-6b-32k"))[0]
    assert model.architecture.positions.position_divisor == 1 and "looks like chatglm2-6b-32k" in caplog.text
    model.save_pretrained(tmp_path)
    assert resolve(tmp_path).model_type == "chatglm3-6b-32k"


@pytest.mark.parametrize(
    ("name", "variant", "change", "cause"),
    [
        ("baichuan-13b", "baichuan-7b", {}, "ALiBi"),
        ("chatglm2-6b", "chatglm2-6b", {"pre_seq_len": 128}, "pre_seq_len"),
        ("chatglm2-6b", "chatglm2-6b", {"position_encoding_2d": True}, "position_encoding_2d"),
        ("chatglm2-6b", "chatglm2-6b", {"rmsnorm": False}, "rmsnorm"),
        ("chatglm2-6b", "chatglm2-6b-int4", {"quantization_bit": 0}, "int8"),
        ("qwen-7b", "qwen-7b", {"layer_norm_epsilon": float("nan")}, "norm_eps"),
        ("chatglm-6b", "chatglm-6b", {"pre_seq_len": 128}, "pre_seq_len"),
        ("chatglm-6b", "chatglm-6b", {"quantization_bit": 4}, "quantization_bit"),
        ("chatglm-6b", "chatglm-6b", {"vocab_size": 150528}, "March 2023"),
        ("codeshell-7b", "codeshell-7b", {"position_embedding_type": "learned_absolute"}, "position_embedding_type"),
        ("internlm2-7b", "internlm-7b", {}, "Leave the name out|does not end in"),
        ("minicpm-2b", "minicpm-2b", {"num_experts": 8}, "num_experts"),
        ("qwen-7b", "qwen-7b", {"no_bias": False}, "no_bias"),
        ("qwen-7b", "qwen-7b", {"kv_channels": "16"}, "kv_channels"),
    ],
)
def test_another_network_is_refused(name, variant, change, cause, tmp_path):
    folder = copy_of(variant, tmp_path / "model")
    edit_json(folder / "config.json", **change)
    with pytest.raises(ValueError, match=cause):
        lmkin.get_model_tokenizer(name, model_dir=folder)


def test_base_or_chat(tmp_path):
    def has_template(folder):
        return bool(lmkin.get_model_tokenizer(folder, load_model=False)[1].chat_template)

    for variant, removed, changed in (
        ("qwen-7b", (), {"chat_format": "raw"}),
        ("baichuan2-7b", ("user_token_id",), {}),
    ):
        folder = copy_of(variant, tmp_path / variant)
        edit_json(folder / "generation_config.json", *removed, **changed)
        assert not has_template(folder)
        (folder / "generation_config.json").unlink()
        assert has_template(folder)


@pytest.mark.parametrize(
    ("variant", "base"),
    [
        *(("qwen-7b", "qwen-7b"), ("baichuan2-13b", "baichuan2-13b"), ("chatglm3-6b", "chatglm3-6b-base")),
        *(("internlm-7b", "internlm-7b"), ("codeshell-7b", "codeshell-7b")),
    ],
)
def test_a_guess_at_base_or_chat_is_said(variant, base, tmp_path, caplog):
    folder = copy_of(variant, tmp_path / "model")
    (folder / "generation_config.json").unlink(missing_ok=True)
    edit_json(folder / "config.json", _name_or_path="/data/chatglm3-6b")
    assumed = resolve(folder).model_type
    resolve(folder)
    assert caplog.text.count(f"taken as {assumed}.") == 1 and f"give the name {base}," in caplog.text
    caplog.clear()
    assert not lmkin.get_model_tokenizer(base, load_model=False, model_dir=folder)[1].chat_template
    folder = folder.rename(tmp_path / "with-template")
    (folder / "chat_template.jinja").write_text("{{ messages[0].content }}")
    assert resolve(folder).model_type == assumed and not caplog.text


@pytest.mark.parametrize("variant", ["qwen-7b", "baichuan2-13b", "chatglm3-6b", "glm-4-9b-chat", "internlm2-7b"])
def test_files_that_tell_get_no_warning(variant, caplog):
    assert resolve(checkpoint(variant)).entry and not caplog.text


@pytest.mark.parametrize(
    ("variant", "change", "name"),
    [
        ("internlm2-7b", {"model_type": "internlm"}, "internlm2-7b-chat"),
        ("codeshell-7b", {"model_type": "kclgpt"}, "codeshell-7b"),
        ("glm-4-9b-chat", {"_name_or_path": "/data/chatglm3-6b"}, "glm-4-9b-chat"),
        ("minicpm-2b", {"model_type": "minicpm", "architectures": None}, "minicpm-2b"),
    ],
)
def test_other_spellings_of_a_config(variant, change, name, tmp_path):
    folder, expected = copy_of(variant, tmp_path / "model"), expected_tensors(variant)
    edit_json(folder / "config.json", **change)
    assert resolve(folder).model_type == name
    model = lmkin.get_model_tokenizer(folder, "float32")[0]
    torch.testing.assert_close(model(expected["input_ids"]).logits, expected["logits"], atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("change", "name"),
    [
        ({}, "llama2-7b-chat"),
        ({"_name_or_path": "meta-llama/Llama-2-7b-hf"}, "llama2-7b"),
        ({"max_position_embeddings": 2048}, "llama"),
        ({"vocab_size": 128256}, "llama"),
    ],
)
def test_llama2_among_other_llamas(change, name, tmp_path):
    shape = {"hidden_size": 4096, "num_hidden_layers": 32, "intermediate_size": 11008, "vocab_size": 32000}
    config = {"model_type": "llama", "max_position_embeddings": 4096, **shape, **change}
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert resolve(tmp_path).model_type == name


AUTO_CLASSES = """
import json, shutil, sys, torch, lmkin
from pathlib import Path
from safetensors.torch import load_file
from transformers import AutoConfig, AutoModel, AutoModelForCausalLM, AutoTokenizer, pipeline

lmkin.register_auto_classes()
lmkin.register_auto_classes()
for variant in map(Path, sys.argv[2:]):
    tensors, vendors = load_file(variant / "expected.safetensors"), variant / "checkpoint"
    expected = json.loads((variant / "expected.json").read_bytes())
    if variant.name == "minicpm-2b":  # AutoConfig finds nothing without this key, so the docs say to add it.
        vendors = Path(shutil.copytree(vendors, Path(sys.argv[1], "typed")))
        keys = json.loads((vendors / "config.json").read_bytes())
        (vendors / "config.json").write_text(json.dumps({**keys, "model_type": "minicpm"}))
    saved, case = Path(sys.argv[1], variant.name), expected["tokenizer"]["cases"][4]
    for folder, options in ((vendors, {"trust_remote_code": True}), (vendors, {}), (saved, {})):
        model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, **options)
        tokenizer = AutoTokenizer.from_pretrained(str(folder), padding_side="left", **options)
        torch.testing.assert_close(model(tensors["input_ids"]).logits, tensors["logits"], atol=1e-4, rtol=0)
        assert tokenizer.encode(case["text"]) == case["ids_with_special"] and tokenizer.padding_side == "left"
        assert AutoConfig.from_pretrained(folder, **options).num_hidden_layers == model.config.num_hidden_layers
        stops = torch.tensor(model.generation_config.eos_token_id).view(-1).tolist()
        assert set(expected["chat"]["stop_token_ids"]) <= set(stops)
        assert type(tokenizer) is type(lmkin.get_model_tokenizer(vendors, load_model=False)[1])
        if folder != saved:
            model.save_pretrained(saved)
            tokenizer.save_pretrained(saved)
    lmkin.get_model_tokenizer(vendors)
    assert AutoModel.from_pretrained(vendors).generation_config.eos_token_id == model.generation_config.eos_token_id
    stops = AutoModelForCausalLM.from_pretrained(vendors).generation_config.eos_token_id
    assert stops == model.generation_config.eos_token_id
    grown = AutoTokenizer.from_pretrained(vendors, pad_token="[PAD]", additional_special_tokens=["<x>"])
    assert (grown.pad_token_id, len(grown)) == (len(tokenizer), len(tokenizer) + 2)
    assert pipeline("text-generation", model=str(vendors))("Hello", max_new_tokens=2)
    if (variant / "lora-default").is_dir():
        adapter = json.loads((variant / "lora-default" / "adapter_config.json").read_bytes())
        tokenizer.save_pretrained(saved / "lora")
        adapter["base_model_name_or_path"] = str(vendors)
        (saved / "lora" / "adapter_config.json").write_text(json.dumps(adapter))
        assert type(AutoTokenizer.from_pretrained(saved / "lora")) is type(tokenizer)
    if variant.name.startswith(("chatglm", "minicpm")):
        assert model.chat(tokenizer, "Hello", history=[], do_sample=False, max_new_tokens=4)[1]
    print(variant.name)
"""


def test_transformers_auto_classes_after_one_call(tmp_path):
    # In another process, since the call changes transformers' tables for good.
    command = [sys.executable, "-c", AUTO_CLASSES, tmp_path, *map(reference, ALL_VARIANTS)]
    result = subprocess.run(command, capture_output=True, text=True, stdin=subprocess.DEVNULL, check=False)
    assert result.stdout.split() == ALL_VARIANTS, result.stderr[-3000:]
