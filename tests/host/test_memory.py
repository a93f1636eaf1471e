"""A model that does not fit is right, or is refused with advice."""

from types import SimpleNamespace

import psutil
import pytest
import torch

import lmkin
from lmkin.errors import UsageError
from lmkin.host.resolve import resolve
from lmkin.modeling import devices
from tests.support import FAMILIES, checkpoint, copy_of, edit_json, expected_tensors, load_for_inference


@pytest.fixture
def little_memory(monkeypatch):
    memory = psutil.virtual_memory()._replace(available=200_000)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: memory)


def test_an_offloaded_model_is_right_and_says_that_it_is_slow(little_memory, caplog):
    model, _ = load_for_inference(resolve(checkpoint("qwen-7b")), dtype="float32")
    expected = expected_tensors("qwen-7b")
    assert "disk" in model.hf_device_map.values() and "offloaded" in caplog.text
    torch.testing.assert_close(model(expected["input_ids"]).logits, expected["logits"], atol=1e-4, rtol=0)


def test_an_adapter_on_an_offloaded_base_is_refused(little_memory, run_cli, through_transformers):
    adapter = FAMILIES / "qwen-7b" / "lora-default"
    status, reply, errors = run_cli(
        "chat", checkpoint("qwen-7b"), "--adapter", adapter, "--dtype", "float32", "--prompt", "Hi"
    )
    assert (status, reply) == (1, "") and "lmkin merge" in errors and "--low-bit" in errors


def test_bin_files_that_hold_their_tied_head_can_be_offloaded(little_memory, tmp_path):
    model, *_ = lmkin.get_model_tokenizer(checkpoint("codeshell-7b"), "float32", offload_folder=tmp_path)
    expected = expected_tensors("codeshell-7b")
    assert model.lm_head.weight.is_meta
    torch.testing.assert_close(model(expected["input_ids"]).logits, expected["logits"], atol=1e-4, rtol=0)


def test_bin_files_that_leave_out_their_tied_head_are_not_offloaded(little_memory, tmp_path):
    with pytest.raises(UsageError, match=r"tied lm_head\.weight .* cannot be offloaded.*safetensors"):
        lmkin.get_model_tokenizer(checkpoint("minicpm-2b"), "float32", offload_folder=tmp_path)


def test_a_model_that_cannot_be_offloaded_gets_advice(little_memory):
    with pytest.raises(UsageError, match=r"does not fit in memory.*--low-bit"):
        load_for_inference(resolve(checkpoint("baichuan-7b")), dtype="float32")


@pytest.mark.parametrize("allocate", [lambda: torch.empty(2**60, dtype=torch.uint8), lambda: bytearray(2**60)])
def test_a_command_that_runs_out_of_memory_says_so(run_cli, monkeypatch, allocate):
    monkeypatch.setattr("lmkin.host.resolve.resolve", lambda *_, **__: allocate())
    status, _, errors = run_cli("download", "qwen-7b")
    assert status == 1 and "memory ran out" in errors


def test_16_bits_are_taken_where_only_they_fit_the_free_memory(little_memory):
    assert devices.fast_dtype(resolve(checkpoint("qwen-7b"))) == torch.bfloat16


@pytest.mark.parametrize(("native", "expected"), [(True, torch.bfloat16), (False, torch.float16)])
def test_a_gpu_without_bfloat16_gets_float16(tmp_path, monkeypatch, native, expected):
    folder = copy_of("qwen-7b", tmp_path / "model")
    edit_json(folder / "config.json", torch_dtype="bfloat16")
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda **_: SimpleNamespace(type="cuda"))
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda including_emulation=True: native or including_emulation)
    assert devices.fast_dtype(resolve(folder)) == expected
