"""Each family through load, LoRA, QLoRA, merge and chat on CUDA: `pytest -m gpu`.

Without a GPU two families take the same steps on the CPU, and LMKIN_GPU_TESTS_ON_CPU=1 has all of them do so.
"""

import pytest
import torch

import lmkin
from lmkin.host.resolve import resolve
from tests.families.modern import CONFIGS, write_modern
from tests.support import ALL_VARIANTS, checkpoint, load_for_inference

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
ALWAYS = ("qwen-7b", "llama3")
TEXT = "The swallow flies south before the winter."


@pytest.fixture(
    scope="module",
    params=[
        pytest.param(name, marks=pytest.mark.gpu(also_on_cpu=name in ALWAYS)) for name in (*ALL_VARIANTS, *CONFIGS)
    ],
)
def folder(request, tmp_path_factory):
    name = request.param
    return checkpoint(name) if name in ALL_VARIANTS else write_modern(tmp_path_factory.mktemp(name), name)


def logits(model, tokenizer):
    with torch.no_grad():
        return model(tokenizer(TEXT, return_tensors="pt").input_ids.to(model.device)).logits.float().cpu()


def distance(found, expected):
    return ((found - expected).norm() / expected.norm()).item()


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-4), ("float16", 0.03), ("bfloat16", 0.2)])
def test_it_computes_what_the_cpu_computes(folder, dtype, tolerance):
    model, tokenizer, _ = lmkin.get_model_tokenizer(folder, dtype)
    assert model.device.type == DEVICE
    on_cpu = lmkin.get_model_tokenizer(folder, "float32", device_map="cpu")[0]
    assert distance(logits(model, tokenizer), logits(on_cpu, tokenizer)) < tolerance


@pytest.mark.parametrize("qlora", [False, True], ids=["lora", "qlora"])
def test_tune_merge_and_chat(folder, qlora, tmp_path, run_cli, monkeypatch):
    # Keeps 4-bit layers off a CPU kernel that rounds to bfloat16, and so can tip a close choice of token.
    monkeypatch.setattr("bitsandbytes.nn.modules.has_avx512bf16", lambda: False)
    data, adapter, merged = tmp_path / "data.jsonl", tmp_path / "adapter", tmp_path / "merged"
    data.write_text(f'{{"text": "{TEXT}"}}\n' * 2)
    settings = {"qlora": qlora, "max_steps": 6, "learning_rate": 5e-3, "dtype": "float32"}
    if qlora and resolve(folder).config.get("quantization_bit"):
        with pytest.raises(lmkin.LmkinError, match="already"):
            lmkin.tune(folder, data, adapter, **settings)
        return
    losses = lmkin.tune(folder, data, adapter, **settings).losses
    assert losses[-1] < losses[0]

    live, tokenizer = load_for_inference(resolve(folder), adapter=adapter, dtype="float32")
    assert live.device.type == DEVICE
    expected = logits(live, tokenizer)
    with live.disable_adapter():
        effect = distance(logits(live, tokenizer), expected)
    lmkin.merge_adapter(folder, adapter, merged, dtype="float32", device=DEVICE)
    assert distance(logits(lmkin.get_model_tokenizer(merged, "float32")[0], tokenizer), expected) < 0.02 * effect

    options = "--prompt", "The swallow", "--max-new-tokens", 4, "--temperature", 0, "--dtype", "float32"
    with_adapter, alone = run_cli("chat", folder, "--adapter", adapter, *options), run_cli("chat", merged, *options)
    assert with_adapter[0] == alone[0] == 0
    assert with_adapter[1] == alone[1] != ""


def test_it_trains_and_chats_in_the_dtype_that_it_picks(folder, tmp_path, run_cli):
    (tmp_path / "data.jsonl").write_text(f'{{"text": "{TEXT}"}}\n' * 2)
    losses = lmkin.tune(folder, tmp_path / "data.jsonl", tmp_path / "out", max_steps=4, learning_rate=5e-3).losses
    assert losses[-1] < losses[0]
    assert run_cli("chat", folder, "--adapter", tmp_path / "out", "--prompt", "Hi", "--max-new-tokens", 4)[0] == 0
