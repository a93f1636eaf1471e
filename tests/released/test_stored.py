"""What a release stored, and a plugin written against it, open today."""

import json
import shutil
import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file

import lmkin
from lmkin.chat import Conversation
from lmkin.host.resolve import resolve
from lmkin.lowbit import AutoModelForCausalLM, runtime_info
from lmkin.modeling.lowbit.matrix import CompactMatrix, PackedMatrix
from lmkin.testing import write_tiny_checkpoint
from tests.lowbit.support import assert_same_logits
from tests.support import ROOT, checkpoint, load_for_inference, read

RELEASE = ROOT / "tests/data/released/0443394"
EXPECTED = load_file(RELEASE / "expected.safetensors")
SECOND_RELEASE = ROOT / "tests/data/released/a1f58ab"
REPLIES = read(SECOND_RELEASE / "replies.json")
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


@pytest.mark.parametrize("name", REPLIES)
@torch.no_grad()
def test_an_iq4_nl_folder_gives_the_logits_and_the_reply_that_it_gave(name, tmp_path, monkeypatch):
    """The kernels round inputs in other steps than that release did. So it also computed the logits with exact ones."""
    expected = load_file(SECOND_RELEASE / "expected.safetensors")
    exact = load_file(SECOND_RELEASE / "unrounded.safetensors")[name]
    with monkeypatch.context() as unrounded:
        unrounded.setenv("LMKIN_FAST_PATH", "0")
        unrounded.setattr(PackedMatrix, "multiply", CompactMatrix.multiply)
        found = AutoModelForCausalLM.load_low_bit(SECOND_RELEASE / name)(expected["ids"]).logits
    torch.testing.assert_close(found, exact, atol=1e-4, rtol=0)
    model = AutoModelForCausalLM.load_low_bit(SECOND_RELEASE / name)
    # Its steps are a sixth larger on average.
    assert (model(expected["ids"]).logits - exact).std() < 1.5 * (expected[name] - exact).std()
    model.save_low_bit(tmp_path / "again")
    for folder in (SECOND_RELEASE / name, tmp_path / "again"):
        assert Conversation.open(folder).reply("Hello", max_new_tokens=6, do_sample=False).text == REPLIES[name]


def test_a_saved_tokenizer_still_lets_a_chat_start_without_transformers():
    script = (
        "import sys; from lmkin.chat import Conversation;"
        "print(Conversation.open(sys.argv[1]).reply('Hello', max_new_tokens=6, do_sample=False).text);"
        "print('transformers' in sys.modules)"
    )
    found = subprocess.check_output([sys.executable, "-c", script, SECOND_RELEASE / "low-bit-chatglm3"], text=True)
    assert found.splitlines() == [REPLIES["low-bit-chatglm3"], "False"]


def test_an_unfinished_batch_goes_on_and_keeps_its_replies(tmp_path, register, caplog):
    class Stored:
        """The file names its model. A name, unlike a path, is the same on every machine."""

        @lmkin.hookimpl
        def model_specs(self):
            return [lmkin.ModelSpec(name="stored")]

        @lmkin.hookimpl
        def resolve_model_id(self):
            return lmkin.ModelSource(model_id=str(SECOND_RELEASE / "low-bit-mixtral"))

    register(Stored())
    run = shutil.copytree(SECOND_RELEASE / "batch", tmp_path / "batch")
    stored = dict(map(json.loads, (run / "answers.jsonl.unfinished").read_bytes().splitlines()[1:]))
    options = {"max_new_tokens": 6, "temperature": 0.8, "seed": 3, "system": "Be brief."}
    with caplog.at_level("INFO", "lmkin"):
        answers = lmkin.batch("stored", run / "questions.jsonl", run / "answers.jsonl", **options)
    records = [json.loads(line) for line in answers.read_bytes().splitlines()]
    assert "after the 2 of 4 replies" in caplog.text and len(records) == 4
    assert all(records[index].items() >= fields.items() for index, fields in stored.items())
