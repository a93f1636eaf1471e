"""What a release stored, and a plugin written against it, open today."""

import shutil
import sys

import pytest
import torch
from safetensors.torch import load_file

import lmkin
from lmkin.host.resolve import resolve
from lmkin.loading.entry import load_for_inference
from lmkin.lowbit import AutoModelForCausalLM, runtime_info
from lmkin.testing import write_tiny_checkpoint
from tests.lowbit.support import assert_same_logits
from tests.support import ROOT, checkpoint

RELEASE = ROOT / "tests/data/released/0443394"
EXPECTED = load_file(RELEASE / "expected.safetensors")
BASE = checkpoint("chatglm3-6b")
RUN = {"rank": 2, "max_steps": 4, "save_steps": 2, "batch_size": 2, "learning_rate": 1e-2, "dtype": "float32"}
RUN |= {"targets": "family", "control_tokens": True}


@torch.no_grad()
def logits(model):
    return model(EXPECTED["ids"]).logits


@pytest.mark.parametrize("name", ["low-bit-qwen", "low-bit-chatglm-int4", "low-bit-baichuan2"])
def test_a_low_bit_folder_opens_saves_again_and_exports(name, tmp_path, run_cli):
    model = AutoModelForCausalLM.load_low_bit(RELEASE / name)
    assert_same_logits(logits(model), EXPECTED[name])
    model.save_low_bit(tmp_path / "again")
    assert torch.equal(logits(lmkin.get_model_tokenizer(tmp_path / "again")[0]), logits(model))
    status, reply, _ = run_cli("chat", RELEASE / name, "--prompt", "Hello", "--temperature", 0, "--max-new-tokens", 4)
    assert status == 0 and reply.strip()


def test_an_adapter_runs_and_merges_on_its_recorded_base_only(tmp_path):
    model, _ = load_for_inference(resolve(BASE), adapter=RELEASE / "adapter", dtype="float32")
    torch.testing.assert_close(logits(model), EXPECTED["adapter"], atol=1e-4, rtol=0)
    lmkin.merge_adapter(BASE, RELEASE / "adapter", tmp_path / "merged", dtype="float32")
    merged, _, _ = lmkin.get_model_tokenizer(tmp_path / "merged")
    torch.testing.assert_close(logits(merged), EXPECTED["adapter"], atol=1e-4, rtol=0)
    with pytest.raises(lmkin.LmkinError, match="wrong base"):
        lmkin.merge_adapter(checkpoint("chatglm2-6b"), RELEASE / "adapter", tmp_path / "other")


def test_a_stopped_run_resumes_to_the_weights_of_the_unbroken_one(tmp_path, caplog):
    run = shutil.copytree(RELEASE / "run", tmp_path / "run")
    with caplog.at_level("INFO", "lmkin"):
        result = lmkin.tune(BASE, RELEASE / "examples.jsonl", run, resume=True, **RUN)
    assert "checkpoint-2" in caplog.text and len(result.losses) == 4
    found, wanted = (load_file(folder / "adapter_model.safetensors") for folder in (run, RELEASE / "adapter"))
    torch.testing.assert_close(found, wanted, atol=1e-4, rtol=0)


def test_a_plugin_passes_its_checks_takes_the_fast_path_and_exports(tmp_path, monkeypatch, register, run_cli):
    monkeypatch.syspath_prepend(RELEASE)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    import lmkin_wren

    assert lmkin_wren.__file__.startswith(str(RELEASE))
    register(lmkin_wren)
    sizes = {"vocab_size": 288, "width": 64, "floors": 2, "heads": 4, "kv_heads": 2, "context": 256}
    folder = write_tiny_checkpoint(tmp_path / "wren", {"model_type": "wren", **sizes}, ("<|over|>", "<|turn|>"))
    assert run_cli("check", folder)[0] == 0
    assert runtime_info(AutoModelForCausalLM.from_pretrained(folder, load_in_4bit=True)).path == "fast"
    lmkin.export_model(folder, tmp_path / "stock", "transformers")
    stock, own = (lmkin.get_model_tokenizer(path, "float32")[0] for path in (tmp_path / "stock", folder))
    torch.testing.assert_close(logits(stock), logits(own), atol=1e-4, rtol=0)
