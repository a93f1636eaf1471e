"""GGUF files, loaded by the real llama.cpp."""

import shutil
import unicodedata

import gguf
import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

import lmkin
from lmkin import lowbit
from lmkin.host.resolve import resolve
from lmkin.modeling.classes import load_config
from tests.export.llama_cpp import serve
from tests.support import (
    ALL_VARIANTS,
    accepting,
    checkpoint,
    copy_of,
    edit_json,
    expected_tensors,
    read,
    real_folder,
    reference,
    write_llama,
)

ROTARY = [variant for variant in ALL_VARIANTS if "13b" not in variant and variant != "chatglm-6b"]
TYPES = {"sym_int4": "Q4_0", "asym_int4": "Q4_1", "sym_int5": "Q5_0", "asym_int5": "Q5_1", "sym_int8": "Q8_0"}


def export(model, tmp_path, **options):
    return lmkin.export_model(model, tmp_path / "model.gguf", "gguf", **accepting(model) | options)[0]


def assert_same_distribution(llama, ids, logits, tokenizer, tolerance):
    """`tolerance` is a share of the logits' spread."""
    for length in (1, len(ids) // 2, len(ids)):
        theirs = llama.log_probabilities(ids[:length], logits.shape[-1], tokenizer.encode("a")[-1])
        ours = logits[length - 1]
        assert (theirs - theirs.mean() - (ours - ours.mean())).std() < tolerance * ours.std()


def assert_same_ids(llama, variant, expected):
    for case in expected["tokenizer"]["cases"]:
        text = case["text"]
        # What the docs list as llama.cpp's limits: it normalises nothing, and cannot keep Baichuan 1's markup whole.
        normalised = variant.startswith("qwen") and text != unicodedata.normalize("NFC", text)
        normalised |= variant.startswith("baichuan-") and (text != case["decode"] or "<p>" in text)
        if case["group"] != "special-literal" and not normalised:
            assert llama.encode(text) == case["ids"], text
    for case in expected.get("chat", {}).get("cases", ()):
        assert llama.chat_ids(case["messages"]) == case["ids"]


def with_random_weights(folder, **changes):
    edit_json(folder / "config.json", **changes)
    for path in folder.glob("*model*.*"):
        if path.name != "tokenizer.model":
            path.unlink()
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(load_config(resolve(folder)), dtype=torch.float16)
    save_file(model.state_dict(), folder / "model.safetensors")
    return folder


@pytest.mark.parametrize("variant", ROTARY)
def test_llama_cpp_gives_the_vendors_ids_and_logits(variant, tmp_path):
    tensors, expected = expected_tensors(variant), read(reference(variant) / "expected.json")
    tokenizer, file = (
        lmkin.get_model_tokenizer(checkpoint(variant), load_model=False)[1],
        export(checkpoint(variant), tmp_path),
    )
    with serve(file) as llama:
        assert_same_ids(llama, variant, expected)
        assert_same_distribution(llama, tensors["input_ids"][0].tolist(), tensors["logits"][0], tokenizer, 0.005)
    fields = gguf.GGUFReader(file).fields
    stops = {
        fields[key].contents() for name in ("eos", "eot", "eom") if (key := f"tokenizer.ggml.{name}_token_id") in fields
    }
    assert stops == set(expected["chat"]["stop_token_ids"] or [2])


@pytest.mark.parametrize("variant", ["baichuan-7b", "baichuan2-7b", "chatglm3-6b", "qwen-7b", "internlm2-7b"])
def test_the_real_vocabularies(variant, tmp_path):
    small = {
        "hidden_size": 16,
        "num_attention_heads": 2,
        "kv_channels": 8,
        "intermediate_size": 16,
        "ffn_hidden_size": 16,
    }
    depth = {"num_layers": 1} if "glm" in variant else {"num_hidden_layers": 1, "num_key_value_heads": 2}
    folder = with_random_weights(real_folder(variant, tmp_path / "model"), **small, **depth)
    with serve(export(folder, tmp_path)) as llama:
        assert_same_ids(llama, variant, read(folder / "tokenizer_cases.json"))


@pytest.mark.parametrize("tied", [False, True])
def test_llama2(tmp_path, tied):
    folder = write_llama(tmp_path / "model", tie_word_embeddings=tied)
    model, tokenizer, _ = lmkin.get_model_tokenizer("llama2-7b-chat", "float32", model_dir=folder)
    messages = [{"role": role, "content": f"the {role}"} for role in ("system", "user", "assistant", "user")]
    ids = tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    with serve(export("llama2-7b-chat", tmp_path, model_dir=folder)) as llama:
        assert llama.chat_ids(messages) == ids
        assert llama.encode("   people  here", add_special=True) == tokenizer.encode("   people  here")
        assert_same_distribution(llama, ids, model(torch.tensor([ids])).logits[0].detach(), tokenizer, 0.005)


def test_alibi_goes_over_at_the_one_depth_at_which_llama_cpp_applies_it(tmp_path):
    with pytest.raises(ValueError, match=r"ALiBi.*40 layers"):
        export(checkpoint("baichuan2-13b"), tmp_path)
    assert not any(tmp_path.iterdir())
    changes = {"num_hidden_layers": 40, "hidden_size": 96, "num_attention_heads": 6, "initializer_range": 0.1}
    folder = with_random_weights(copy_of("baichuan2-13b", tmp_path / "model"), **changes)
    model, tokenizer, _ = lmkin.get_model_tokenizer(folder, "float32")
    ids = expected_tensors("baichuan2-13b")["input_ids"]
    with serve(export(folder, tmp_path)) as llama:
        assert_same_distribution(llama, ids[0].tolist(), model(ids).logits[0].detach(), tokenizer, 0.005)


@pytest.mark.parametrize(
    ("variant", "low_bit"),
    list(zip(["baichuan2-7b", "chatglm3-6b", "qwen-7b", "baichuan-7b", "chatglm2-6b"], TYPES, strict=True)),
)
def test_low_bit_blocks_go_over_unchanged(variant, low_bit, tmp_path):
    model = lowbit.AutoModelForCausalLM.from_pretrained(checkpoint(variant), load_in_low_bit=low_bit)
    model.save_low_bit(tmp_path / "low")
    file = export(tmp_path / "low", tmp_path)
    direct = lmkin.export_model(
        checkpoint(variant), tmp_path / "direct.gguf", "gguf", low_bit=low_bit, **accepting(checkpoint(variant))
    )[0]

    def rows(path):
        tensors = [tensor for tensor in gguf.GGUFReader(path).tensors if tensor.tensor_type.name == TYPES[low_bit]]
        return sorted(row.tobytes() for tensor in tensors for row in tensor.data)

    # GGUF has no rows that end in part of a block, so those go over as float32.
    layers = [(name, layer.in_features) for name, layer in model.named_modules() if hasattr(layer, "in_features")]
    stored = load_file(tmp_path / "low" / "model.safetensors")
    saved = [stored[f"{name}.weight"] for name, width in layers if width % 32 == 0]
    assert rows(file) == rows(direct) == sorted(row.tobytes() for tensor in saved for row in tensor.numpy()) != []
    ids, tokenizer = (
        expected_tensors(variant)["input_ids"],
        lmkin.get_model_tokenizer(tmp_path / "low", load_model=False)[1],
    )
    with serve(file) as llama:  # Both sides round their activations to 8 bits, each in its own way.
        assert_same_distribution(llama, ids[0].tolist(), model(ids).logits[0].detach(), tokenizer, 0.05)
    with pytest.raises(ValueError, match="already"):
        export(tmp_path / "low", tmp_path, low_bit="sym_int4" if low_bit != "sym_int4" else "sym_int8", overwrite=True)


def test_the_vendors_4_bit_weights_go_over_exactly(tmp_path):
    tensors = {
        t.name: t for t in gguf.GGUFReader(export(checkpoint("chatglm2-6b-int4"), tmp_path, low_bit="sym_int4")).tensors
    }
    exported = tensors["blk.0.attn_output.weight"]
    layer = lmkin.get_model_tokenizer(checkpoint("chatglm2-6b-int4"), "float32")[0].transformer.encoder.layers[0]
    weight = layer.self_attention.dense(torch.eye(layer.self_attention.dense.in_features)).T
    np.testing.assert_array_equal(gguf.dequantize(exported.data, exported.tensor_type), weight.detach().numpy())


def test_qwens_length_is_capped_and_said(tmp_path, run_cli):
    status, output, warning = run_cli("export", checkpoint("qwen-7b"), tmp_path / "qwen.gguf", "--to", "gguf")
    length = read(checkpoint("qwen-7b") / "config.json")["seq_length"]
    assert status == 0 and f"capped at {length} tokens" in warning and "Modelfile" in output
    assert gguf.GGUFReader(tmp_path / "qwen.gguf").fields["qwen2.context_length"].contents() == length
    recipe = (tmp_path / "Modelfile").read_text()
    assert recipe.startswith("FROM ./qwen.gguf\n") and f"num_ctx {length}" in recipe and 'stop "<|im_end|>"' in recipe


def test_nothing_is_overwritten_and_a_failure_leaves_nothing(tmp_path):
    out = tmp_path / "out"
    out.mkdir()
    (out / "Modelfile").write_text("FROM mine")
    assert lmkin.export_model(checkpoint("qwen-7b"), out / "a.gguf", "gguf")[1] == out / "a.gguf.Modelfile"
    assert (out / "Modelfile").read_text() == "FROM mine"
    with pytest.raises(ValueError, match="exists"):
        lmkin.export_model(checkpoint("qwen-7b"), out / "a.gguf", "gguf")
    shutil.rmtree(out)
    out.mkdir()
    path = write_llama(tmp_path / "model") / "model.safetensors"
    save_file({**load_file(path), "lm_head.weight": torch.full((608, 64), 1e6)}, path)
    with pytest.raises(ValueError, match=r"lm_head\.weight holds values too large"):
        export(path.parent, out)
    assert not any(out.iterdir())
