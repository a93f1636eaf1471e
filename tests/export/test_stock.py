"""Exports to transformers' own architectures, loaded by a process that cannot import lmkin."""

import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

import lmkin
from lmkin import lowbit
from lmkin.export import model as exported
from tests.support import ALL_VARIANTS, checkpoint, expected_tensors, read, reference, write_llama

ROTARY = [variant for variant in ALL_VARIANTS if "13b" not in variant and variant != "chatglm-6b"]
WITHOUT_LMKIN = """
import json, sys
sys.modules["lmkin"] = None
from pathlib import Path
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer

for reference in map(Path, sys.argv[2:]):
    folder = Path(sys.argv[1], reference.name)
    tensors = load_file(reference / "expected.safetensors")
    expected = json.loads((reference / "expected.json").read_bytes())
    model, report = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, output_loading_info=True)
    assert not any(report.values()), report
    # Four-bit integers times their scale are rounded once to float16, by up to 2**-11 of their size.
    tolerance = 2**-11 * tensors["logits"].abs().max().item() if "int4" in folder.name else 1e-4
    torch.testing.assert_close(model(tensors["input_ids"]).logits, tensors["logits"], atol=tolerance, rtol=0)
    if folder.name == "internlm2_5-7b":
        logits = model(tensors["long_input_ids"]).logits[:, -1]
        torch.testing.assert_close(logits, tensors["long_step_logits"][:, 0], atol=1e-4, rtol=0)
    tokenizer = AutoTokenizer.from_pretrained(folder)
    for case in expected["tokenizer"]["cases"]:
        if case["group"] != "special-literal":
            assert tokenizer.encode(case["text"]) == case["ids_with_special"], case
            # CodeShell's and InternLM's own code drops the space before punctuation.
            is_spoilt = case["group"] == "spaces" and case["decode"] == "so, it's done. Isn't it?"
            assert tokenizer.decode(case["ids"]) == (case["text"] if is_spoilt else case["decode"]), case
    for case in expected["chat"]["cases"]:
        assert tokenizer.apply_chat_template(case["messages"], add_generation_prompt=True)["input_ids"] == case["ids"]
    if tokenizer.chat_template:
        assert "\\ufdd0" not in tokenizer.apply_chat_template([{"role": "user", "content": "\\n"}], tokenize=False)
    stops = torch.tensor(model.generation_config.eos_token_id).view(-1).tolist()
    assert sorted(stops) == (expected["chat"]["stop_token_ids"] or [2])
    print(folder.name, type(model).__name__)
"""


def test_stock_transformers_gives_the_vendors_results(tmp_path, monkeypatch):
    monkeypatch.setattr(exported, "_CHUNK_ELEMENTS", 1000)
    for variant in ROTARY:
        lmkin.export_model(checkpoint(variant), tmp_path / variant, "transformers", max_shard_size="100KB")
    command = [sys.executable, "-c", WITHOUT_LMKIN, tmp_path, *map(reference, ROTARY)]
    result = subprocess.run(command, capture_output=True, text=True, stdin=subprocess.DEVNULL, check=False)
    classes = {"baic": "LlamaForCausalLM", "chat": "GlmForCausalLM", "qwen": "Qwen2ForCausalLM"}
    classes |= {"inte": "LlamaForCausalLM", "glm-": "GlmForCausalLM", "mini": "GraniteForCausalLM"}
    classes["code"] = "Starcoder2ForCausalLM"
    wanted = [f"{variant} {classes[variant[:4]]}" for variant in ROTARY]
    assert result.stdout.splitlines() == wanted, result.stderr[-1500:]


def test_alibi_is_refused(tmp_path, run_cli):
    status, _, message = run_cli("export", checkpoint("baichuan-13b"), tmp_path / "out", "--to", "transformers")
    assert status == 1 and "ALiBi" in message and not any(tmp_path.iterdir())


@pytest.mark.parametrize("to", ["transformers", "gguf"])
def test_a_prompt_that_is_not_causal_is_refused(to, tmp_path, run_cli):
    status, _, message = run_cli("export", checkpoint("chatglm-6b"), tmp_path / "out", "--to", to)
    assert status == 1 and "causal" in message and not any(tmp_path.iterdir())


def test_vllm_would_read_the_models_own_limits(tmp_path):
    for variant in ("chatglm2-6b-32k", "qwen-7b"):
        lmkin.export_model(checkpoint(variant), tmp_path / variant, "transformers")
    config, length = read(tmp_path / "chatglm2-6b-32k" / "config.json"), 32768
    assert config["max_position_embeddings"] * config["rope_scaling"]["factor"] == length
    assert read(tmp_path / "chatglm2-6b-32k" / "tokenizer_config.json")["model_max_length"] == length
    assert "max_new_tokens" in read(checkpoint("qwen-7b") / "generation_config.json")
    assert "max_new_tokens" not in read(tmp_path / "qwen-7b" / "generation_config.json")


def test_qwen_is_capped_at_its_training_length(tmp_path, caplog):
    lmkin.export_model(checkpoint("qwen-7b"), tmp_path, "transformers")
    length = read(checkpoint("qwen-7b") / "config.json")["seq_length"]
    assert f"capped at {length}" in caplog.text
    assert read(tmp_path / "config.json")["max_position_embeddings"] == length
    assert read(tmp_path / "tokenizer_config.json")["model_max_length"] == length


@pytest.mark.parametrize("variant", ["baichuan2-7b", "chatglm3-6b"])
def test_a_low_bit_folder_becomes_floats(variant, tmp_path):
    model = lowbit.AutoModelForCausalLM.from_pretrained(checkpoint(variant), load_in_4bit=True)
    model.save_low_bit(tmp_path / "low")
    lmkin.export_model(tmp_path / "low", tmp_path / "out", "transformers")
    ids = expected_tensors(variant)["input_ids"]
    ours, stock = model(ids).logits, AutoModelForCausalLM.from_pretrained(tmp_path / "out", dtype="float32")(ids).logits
    assert (stock - ours).norm() < 0.05 * ours.norm()


@pytest.mark.parametrize("fault", ["missing", "extra", "misshapen", "nan"])
def test_a_wrong_tensor_is_named(tmp_path, fault):
    path, name = write_llama(tmp_path / "model") / "model.safetensors", "model.layers.1.mlp.up_proj.weight"
    tensors = load_file(path)
    weight = tensors.pop(name)
    name = name.replace("weight", "bias") if fault == "extra" else name
    changes = {"missing": {}, "extra": {name: weight[0].clone(), name.replace("bias", "weight"): weight}}
    changes |= {"misshapen": {name: weight[1:].clone()}, "nan": {name: torch.full_like(weight, torch.nan)}}
    save_file(tensors | changes[fault], path)
    with pytest.raises(ValueError, match=name):
        lmkin.export_model(path.parent, tmp_path / "out", "transformers")
    assert [path.name for path in tmp_path.iterdir()] == ["model"]


def test_mistakes(tmp_path):
    folder = write_llama(tmp_path / "model")
    for out, to, options, message in (
        (folder, "transformers", {"overwrite": True}, "is the input"),
        (tmp_path / "out", "onnx", {}, "transformers or gguf"),
        (tmp_path / "out", "transformers", {"low_bit": "sym_int4"}, "goes with --to gguf"),
        (tmp_path / "out", "gguf", {"low_bit": "nf4"}, "sym_int4"),
    ):
        with pytest.raises(ValueError, match=message):
            lmkin.export_model(folder, out, to, **options)
