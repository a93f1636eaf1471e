"""Tuning, merging, quantising, exporting and chatting, from bases that are packed."""

import json
import tracemalloc

import gguf
import peft
import pytest
import torch

import lmkin
from lmkin import lowbit
from lmkin.errors import UsageError
from lmkin.host.resolve import resolve
from lmkin.loading.packed import load_packed
from lmkin.weights.folder import open_weights
from tests.export.llama_cpp import serve
from tests.families.modern import write_modern
from tests.packed.support import expected_of, folder_of, load, logits_of
from tests.support import checkpoint, write_llama

IDS = torch.randint(256, (1, 24), generator=torch.Generator().manual_seed(0))


@pytest.fixture
def base(request, tmp_path, gguf_of):
    name = request.param
    if name in ("Q4_K_M", "F16"):
        return gguf_of(name)
    if name in ("mixtral", "gemma2"):
        return lmkin.export_model(write_modern(tmp_path / name, name), tmp_path / "m.gguf", "gguf", low_bit="sym_int4")[
            0
        ]
    if name.startswith("low-bit"):
        source = (
            write_llama(tmp_path / "floats", tie_word_embeddings=True) if "tied" in name else checkpoint("baichuan2-7b")
        )
        lowbit.AutoModelForCausalLM.from_pretrained(source, load_in_4bit=True).save_low_bit(tmp_path / "low-bit")
        return tmp_path / "low-bit"
    return folder_of(name)


def with_adapter(model):
    torch.manual_seed(0)
    targets = r".*(attn|attention)\.(\w+_proj|c_attn|W_pack)"
    return peft.get_peft_model(model, peft.LoraConfig(r=4, target_modules=targets, init_lora_weights=False))


BASES = ["llama-gptq4-asym-desc-act", "qwen-gptq4-sym", "llama-awq-gemm", "llama-ct-w4a16", "Q4_K_M", "F16"]


@pytest.mark.parametrize("base", [*BASES, "mixtral", "gemma2", "low-bit", "low-bit-tied"], indirect=True)
def test_a_merge_gives_the_live_adapters_outputs(base, tmp_path):
    live = with_adapter(load_packed(resolve(base), torch.float32))
    live.save_pretrained(tmp_path / "adapter")
    report = lmkin.merge_adapter(base, tmp_path / "adapter", tmp_path / "merged", dtype="float32", verify=True)
    assert report.verification.without_adapter > 0.01
    torch.testing.assert_close(logits_of(tmp_path / "merged"), live(IDS).logits[0], atol=2e-4, rtol=0)
    assert not list((tmp_path / "merged").glob("quant*"))
    assert not open_weights(resolve(tmp_path / "merged")).stored_quant


@pytest.mark.parametrize("base", ["llama-gptq4-sym", "Q4_K_M", "mixtral"], indirect=True)
def test_gradients_are_the_float_models(base, tmp_path):
    load(base).save_pretrained(tmp_path / "floats")
    gradients = []
    for model in (load(base), type(load(base)).__bases__[0].from_pretrained(tmp_path / "floats")):
        adapted = with_adapter(model)
        adapted(IDS, labels=IDS).loss.backward()
        gradients.append([one.grad for one in adapted.parameters() if one.requires_grad])
    torch.testing.assert_close(*gradients, atol=1e-5, rtol=1e-3)


def test_peft_can_merge_into_it_and_save(tmp_path):
    live = with_adapter(load(folder_of("llama-awq-gemm")))
    expected = live(IDS).logits[0]
    live.merge_and_unload().save_pretrained(tmp_path)
    (tmp_path / "tokenizer.json").write_bytes((folder_of("llama-awq-gemm") / "tokenizer.json").read_bytes())
    (tmp_path / "tokenizer_config.json").write_bytes(
        (folder_of("llama-awq-gemm") / "tokenizer_config.json").read_bytes()
    )
    torch.testing.assert_close(logits_of(tmp_path), expected, atol=2e-4, rtol=0)


@pytest.mark.parametrize("base", ["qwen-gptq4-sym", "Q4_K_M"], indirect=True)
def test_tune_then_chat_then_merge(base, tmp_path, run_cli):
    data, adapter = tmp_path / "data.jsonl", tmp_path / "adapter"
    data.write_text((json.dumps({"prompt": "ping", "completion": "pong"}) + "\n") * 8)
    status, _, errors = run_cli("tune", base, data, adapter, "--epochs", 1, "--learning-rate", 0.01)
    assert status == 0, errors
    assert json.loads((adapter / "adapter_config.json").read_text())["base_model_name_or_path"] == str(base)
    status, _, errors = run_cli("chat", base, "--adapter", adapter, "--max-new-tokens", 2, stdin=b"ping")
    assert status == 0 and "cannot be checked" not in errors, errors
    assert run_cli("merge", base, adapter, tmp_path / "merged", "--verify")[0] == 0
    with pytest.raises(UsageError, match="wrong base"):
        lmkin.merge_adapter(checkpoint("qwen-7b"), adapter, tmp_path / "other")


@pytest.mark.parametrize("base", ["llama-awq-gemm", "qwen-gptq4-sym", "Q4_K_M", "mixtral"], indirect=True)
def test_quantize_keeps_the_blocks(base, tmp_path, run_cli):
    status, _, errors = run_cli("quantize", base, tmp_path / "saved")
    assert status == 0 and "second rounding" not in errors, errors
    direct, saved = (lowbit.AutoModelForCausalLM.from_pretrained(source) for source in (base, tmp_path / "saved"))
    with torch.no_grad():
        assert torch.equal(direct(IDS).logits, saved(IDS).logits)
    assert lowbit.runtime_info(saved).native_passes == 1


@pytest.mark.parametrize(
    ("name", "kind"), [("qwen-gptq4-sym", "Q4_0"), ("llama-awq-gemm", "Q5_0"), ("llama-gptq8", "Q8_0")]
)
def test_a_gguf_export_has_the_stored_values(name, kind, tmp_path):
    file, (ids, logits) = lmkin.export_model(folder_of(name), tmp_path / "m.gguf", "gguf")[0], expected_of(name)
    assert {one.tensor_type.name for one in gguf.GGUFReader(file).tensors if "ffn_up" in one.name} == {kind}
    torch.testing.assert_close(load(file)(ids).logits, logits, atol=1e-4, rtol=0)
    with serve(file) as llama:
        theirs = llama.log_probabilities(ids[0].tolist(), logits.shape[-1], 64)
    assert (theirs - logits[0, -1]).std() < 0.04 * theirs.std()


@pytest.mark.parametrize(("low_bit", "kind", "rounds"), [("sym_int8", "Q8_0", False), ("sym_int4", "Q4_0", True)])
def test_an_export_in_another_type(low_bit, kind, rounds, tmp_path, caplog):
    file = lmkin.export_model(folder_of("llama-awq-gemm"), tmp_path / "m.gguf", "gguf", low_bit=low_bit)[0]
    assert {one.tensor_type.name for one in gguf.GGUFReader(file).tensors if "ffn_up" in one.name} == {kind}
    assert ("second rounding" in caplog.text) == rounds


@pytest.mark.parametrize("base", ["qwen-awq-gemm", "Q4_K_M"], indirect=True)
def test_an_export_to_transformers(base, tmp_path):
    lmkin.export_model(base, tmp_path / "stock", "transformers")
    ours, exact = logits_of(tmp_path / "stock"), logits_of(base)
    assert (ours - exact).std() < 0.003 * exact.std()


def test_reading_some_rows_costs_memory_for_those_alone(gguf_of):
    for source in (gguf_of("Q4_K_M"), folder_of("llama-gptq4-sym"), folder_of("llama-awq-gemm")):
        tensor = open_weights(resolve(source)).tensors["model.layers.0.mlp.up_proj.weight"]
        tensor.array(slice(8, 16))
        tracemalloc.start()
        rows = tensor.array(slice(8, 16))
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert peak < 8 * rows.nbytes


@pytest.mark.parametrize("base", ["F16", "Q4_K_M", "qwen-awq-gemm"], indirect=True)
def test_the_other_commands_take_it(base, tmp_path, run_cli):
    (tmp_path / "text.txt").write_text("The quick brown fox jumps over the lazy dog. " * 3)
    status, output, errors = run_cli(
        "eval", base, tmp_path / "text.txt", "--low-bit", "sym_int8", "--reference", base, "--json"
    )
    assert status == 0 and json.loads(output)["kl"] < 0.01, errors
    assert run_cli("info", base)[0] == 0
    assert run_cli("chat", base, "--dtype", "float32", "--max-new-tokens", 2, stdin=b"ping")[0] == 0
    assert run_cli("quantize", base, tmp_path / "saved", "--keep-float", "lm_head")[0] == 0
    assert lowbit.AutoModelForCausalLM.load_low_bit(tmp_path / "saved")(IDS).logits.isfinite().all()
