"""The default merge keeps the update, and no later job rounds it away."""

import gguf
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM

import lmkin
from lmkin.host.resolve import resolve
from lmkin.modeling import devices
from lmkin.tuning.training import _fast_dtype
from tests.export.llama_cpp import run_llama_cpp
from tests.export.test_modern import IDS, assert_llama_cpp_gives, export
from tests.families.current import stock_model, write_current
from tests.merging.models import MODELS, load, train, write_base
from tests.merging.test_paddle import PADDLE, reference
from tests.support import edit_json, read, write_llama

# Sizes of the adapter's factors, with the narrowest dtype that keeps such an update to weights of about 0.1.
SIZES = {"bfloat16": 0.1, "float16": 2e-3, "float32": 1e-4}
Q = "model.layers.0.self_attn.q_proj.weight"
TEXT_QUERIES = r"(?!.*vision).*q_proj"


def stored(folder):
    return load_file(folder / "model.safetensors")


def rewrite(folder, change):
    save_file({name: change(name, one) for name, one in stored(folder).items()}, folder / "new", {"format": "pt"})
    (folder / "new").replace(folder / "model.safetensors")


def lost(base, merged, exact):
    before, after, wanted = (
        torch.cat([v.double().flatten() for _, v in sorted(stored(one).items())]) for one in (base, merged, exact)
    )
    return ((after - wanted).norm() / (wanted - before).norm()).item()


@pytest.fixture(scope="module")
def narrow(tmp_path_factory):
    folder = write_llama(tmp_path_factory.mktemp("narrow"))
    rewrite(folder, lambda _, tensor: tensor.bfloat16())
    edit_json(folder / "config.json", dtype="bfloat16")
    return folder


@pytest.mark.parametrize("dtype", SIZES)
def test_the_output_has_the_narrowest_dtype_that_keeps_the_update(dtype, narrow, tmp_path, monkeypatch):
    train(load(narrow), adapter := tmp_path / "adapter", size=SIZES[dtype])
    report = lmkin.merge_adapter(narrow, adapter, out := tmp_path / "out")
    lmkin.merge_adapter(narrow, adapter, tmp_path / "exact", dtype="float32")
    assert report.dtype == dtype and {one.dtype for one in stored(out).values()} == {getattr(torch, dtype)}
    assert report.rounded_away == pytest.approx(lost(narrow, out, tmp_path / "exact"), abs=1e-3)
    assert report.rounded_away <= 0.1 and lmkin.get_model_tokenizer(out)[0].dtype == getattr(torch, dtype)
    assert lmkin.merge_adapter(narrow, adapter, tmp_path / "asked", dtype="bfloat16").dtype == "bfloat16"

    lmkin.export_model(out, tmp_path / "stock", "transformers")
    lmkin.export_model(out, file := tmp_path / "out.gguf", "gguf")
    assert stored(tmp_path / "stock")[Q].equal(stored(out)[Q])
    (exported,) = (one for one in gguf.GGUFReader(file).tensors if one.name == "blk.0.attn_v.weight")
    wanted = stored(out)[Q.replace("q_proj", "v_proj")].float()
    torch.testing.assert_close(torch.tensor(exported.data).float(), wanted, rtol=0, atol=1e-7)

    monkeypatch.setattr(devices, "has_fast_bfloat16", lambda: True)
    monkeypatch.setattr(devices, "_LARGE_MODEL_PARAMETERS", 0)
    for model in map(resolve, (out, tmp_path / "stock", file)):
        assert devices.fast_dtype(model) == (torch.bfloat16 if dtype == "bfloat16" else torch.float32)
        assert _fast_dtype(model) == ("bfloat16" if dtype == "bfloat16" else "float32")
    assert devices.fast_dtype(resolve(tmp_path / "exact")) == torch.float32
    monkeypatch.setattr(devices, "_free_memory", lambda: 0)
    assert devices.fast_dtype(resolve(out)) == getattr(torch, dtype)
    assert devices.fast_dtype(resolve(tmp_path / "asked")) == torch.bfloat16


def test_a_strong_adapter_does_not_hide_the_loss_of_a_faint_one(narrow, tmp_path):
    train(load(narrow), strong := tmp_path / "strong", size=SIZES["bfloat16"])
    train(load(narrow), faint := tmp_path / "faint", size=SIZES["float32"])
    assert lmkin.merge_adapter(narrow, {strong: 1, faint: 1}, tmp_path / "both").dtype == "float32"
    assert lmkin.merge_adapter(narrow, {strong: 1e-4}, tmp_path / "scaled").dtype == "float32"
    assert lmkin.merge_adapter(narrow, {strong: 1, faint: 0}, tmp_path / "one").dtype == "bfloat16"
    lmkin.merge_adapter(narrow, faint, tmp_path / "first")
    lmkin.merge_adapter(tmp_path / "first", strong, tmp_path / "second")
    assert read(tmp_path / "second" / "config.json")["lmkin_least_dtype"] == "float32"


def test_a_base_beyond_the_range_of_float16_is_widened_further(tmp_path):
    base = write_base("llama", tmp_path / "base", dtype=torch.bfloat16)
    train(load(base), tmp_path / "adapter", size=SIZES["float16"])
    assert lmkin.merge_adapter(base, tmp_path / "adapter", tmp_path / "usual").dtype == "float16"
    rewrite(base, lambda name, tensor: tensor * 1e5 if name == "model.norm.weight" else tensor)
    assert lmkin.merge_adapter(base, tmp_path / "adapter", tmp_path / "out").dtype == "float32"
    assert stored(tmp_path / "out")["model.norm.weight"].equal(stored(base)["model.norm.weight"].float())


@pytest.mark.parametrize(
    ("kind", "dtype"),  # No plugin knows the last.
    [("llama", "float16"), *((kind, "float32") for kind in ("gemma2", "gemma3_text", "glm4", "granite", "gemma"))],
)
def test_a_family_whose_activations_overflow_float16_is_never_given_it(kind, dtype, tmp_path, monkeypatch):
    sizes = {**MODELS["llama"][1], "head_dim": 8, "eos_token_id": 2, "initializer_range": 0.1}
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(kind, **sizes))
    model.bfloat16().save_pretrained(base := tmp_path / "base")
    train(load(base), tmp_path / "adapter", size=SIZES["float16"], target_modules=["q_proj"])
    assert lmkin.merge_adapter(base, tmp_path / "adapter", out := tmp_path / "out").dtype == dtype
    assert read(out / "config.json")["lmkin_least_dtype"] == dtype
    assert lmkin.merge_adapter(base, tmp_path / "adapter", tmp_path / "asked", dtype="float16").dtype == "float16"

    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda **_: torch.device("cuda"))
    monkeypatch.setattr(devices, "_has_bfloat16", lambda _: False)
    assert devices.fast_dtype(resolve(base)) == getattr(torch, dtype)


@pytest.mark.parametrize("name", ["gemma4_small", "gpt_oss"])
def test_no_copy_of_such_a_family_runs_in_float16(name, tmp_path):
    base = write_current(tmp_path / "base", name, decisive=True)
    rewrite(base, lambda _, tensor: tensor.bfloat16())
    edit_json(base / "config.json", dtype="bfloat16")
    file, in_blocks = export(base), lmkin.export_model(base, tmp_path / "q.gguf", "gguf", low_bit="Q8_0")[0]
    assert {one.tensor_type.name for one in gguf.GGUFReader(file).tensors} == {"BF16", "F32"}
    assert_llama_cpp_gives(file, stock_model(base)(IDS).logits[0], 0.03, lengths=(1,))
    run_llama_cpp("llama-quantize", file, half := tmp_path / "half.gguf", "F16", 1)
    low = lmkin.quantize(base, tmp_path / "low", low_bit="sym_int8").folder
    train(stock_model(base), adapter := tmp_path / "adapter", size=SIZES["float16"], target_modules=TEXT_QUERIES)
    for source in (half, in_blocks, low):
        merged = lmkin.merge_adapter(source, adapter, tmp_path / "merged", overwrite=True).folder
        (stock,) = lmkin.export_model(source, tmp_path / "stock", "transformers", overwrite=True)
        assert lmkin.get_model_tokenizer(source)[0].dtype != torch.float16
        assert not [one for one in (merged, stock) if '"float16"' in (one / "config.json").read_text()]
    assert lmkin.build_qlora_model(base)[0].config.quantization_config.bnb_4bit_compute_dtype == torch.float32


def test_a_paddle_adapter_is_kept_too(tmp_path):
    adapter, about, _ = reference("bf16")
    base = PADDLE / about["base_paddle"]
    assert lmkin.merge_adapter(base, {adapter: 1e-4}, tmp_path / "out").dtype == "float32"
    assert read(tmp_path / "out" / "config.json")["dtype"] == "float32"
