"""QLoRA, against adapters that live on bitsandbytes' own layers."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file
from transformers import BitsAndBytesConfig

from lmkin import merge_adapter
from lmkin.adapters.record import AdapterRecord, BaseQuantization, write_record
from lmkin.compat.bitsandbytes import repair_4bit_layers
from lmkin.errors import UsageError
from lmkin.merging import recipe
from lmkin.merging.peft import rounding
from lmkin.weights.tensor import LazyTensor
from tests.merging.models import assert_same, import_bitsandbytes, load, load_merged, outputs, train, write_base
from tests.support import read

CPU = torch.device("cpu")


def by_definition(packed, state):
    """Each nibble's level times the scale of its block, where blocks take no notice of rows."""
    scales = state.absmax
    if state.nested:
        scales = import_bitsandbytes().functional.dequantize_blockwise(scales, state.state2) + state.offset
    levels = state.code[torch.stack([packed >> 4, packed & 15], dim=-1).flatten().int()]
    return (levels * scales.repeat_interleave(state.blocksize)[: len(levels)]).view(state.shape)


def load_4bit(folder, method="nf4", double=True, spared=None, dtype=torch.float32):
    config = BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type=method,
        bnb_4bit_use_double_quant=double,
        llm_int8_skip_modules=spared,
    )
    model = load(folder, quantization_config=config, dtype=dtype)
    repair_4bit_layers(model)
    for module in model.modules():
        # That kernel rounds to bfloat16.
        module.support_avx512bf16_for_cpu = False
    return model


@pytest.fixture(autouse=True)
def several_chunks(monkeypatch):
    monkeypatch.setattr(recipe, "CHUNK_ELEMENTS", 300)


@pytest.mark.parametrize(
    ("name", "method", "extra"),
    [
        ("llama", "nf4", {}),
        ("llama", "fp4", {"use_dora": True}),
        ("tied", "nf4", {"modules_to_save": ["lm_head"]}),
        ("gpt2", "nf4", {}),
        ("mixtral", "nf4", {"target_modules": ["q_proj"]}),
        ("t5", "nf4", {}),
    ],
)
def test_base_quant_given(name, method, extra, base, tmp_path):
    live = train(load_4bit(base(name), method), tmp_path / "adapter", **extra)
    merge_adapter(base(name), tmp_path / "adapter", tmp_path / "float")
    report = merge_adapter(base(name), tmp_path / "adapter", tmp_path / "out", base_quant=method, verify=True)
    assert report.base_quant == method
    assert_same(outputs(load_merged(tmp_path / "out")), outputs(live), outputs(load_merged(tmp_path / "float")))


def test_base_quant_recorded(base, tmp_path):
    spared = ["model.layers.1.mlp.up_proj"]
    live = train(load_4bit(base("llama"), "fp4", double=False, spared=spared), tmp_path / "adapter")
    quantization = BaseQuantization(method="fp4", double_quant=False, dtype="float32", float_modules=tuple(spared))
    write_record(tmp_path / "adapter", AdapterRecord(quantization=quantization))
    merge_adapter(base("llama"), tmp_path / "adapter", tmp_path / "out", verify=True)
    assert_same(outputs(load_merged(tmp_path / "out")), outputs(live))
    assert not (tmp_path / "out" / "lmkin_adapter.json").exists()


def test_base_is_quantised_in_the_dtype_that_it_was_loaded_in(base, adapter, tmp_path):
    write_record(adapter, AdapterRecord(quantization=BaseQuantization(method="nf4", dtype="bfloat16")))
    merge_adapter(base("llama"), adapter, tmp_path / "out")
    weight = load_4bit(base("llama"), dtype=torch.bfloat16).model.layers[0].mlp.down_proj.weight
    wanted = by_definition(weight.data, weight.quant_state)
    assert torch.equal(load_file(tmp_path / "out" / "model.safetensors")["model.layers.0.mlp.down_proj.weight"], wanted)


@pytest.mark.parametrize("name", ["llama", "gpt2"])
@pytest.mark.parametrize("saved", [False, True])
def test_int8(name, saved, base, tmp_path):
    """The live layer also rounds its inputs, so the truth here is its weights."""
    model = load(base(name), quantization_config=BitsAndBytesConfig(load_in_8bit=True))
    model.save_pretrained(tmp_path / "saved")
    twin = load(base(name))
    for path, module in model.named_modules():
        if hasattr(getattr(module, "weight", None), "SCB"):
            weight = module.weight.data.float() * module.weight.SCB[:, None] / 127
            twin.get_submodule(path).weight.data = weight.T.contiguous() if name == "gpt2" else weight
    live = train(twin, tmp_path / "adapter")
    source, method = (tmp_path / "saved", "auto") if saved else (base(name), "int8")
    merge_adapter(source, tmp_path / "adapter", tmp_path / "out", base_quant=method, verify=True)
    assert_same(outputs(load_merged(tmp_path / "out")), outputs(live))


@pytest.mark.parametrize(("name", "method", "double"), [("llama", "nf4", True), ("gpt2", "fp4", False)])
def test_base_saved_in_4_bits(name, method, double, base, tmp_path):
    model = load_4bit(base(name), method, double)
    model.save_pretrained(tmp_path / "saved")
    live = train(model, tmp_path / "adapter")
    merge_adapter(tmp_path / "saved", tmp_path / "adapter", tmp_path / "out", verify=True)
    assert "quantization_config" not in read(tmp_path / "out" / "config.json")
    assert_same(outputs(load_merged(tmp_path / "out")), outputs(live))
    with pytest.raises(UsageError, match=f"stored as {method}, but base_quant is int8"):
        merge_adapter(tmp_path / "saved", tmp_path / "adapter", tmp_path / "other", base_quant="int8")


def test_rounding_a_half_precision_base_happens_once(tmp_path):
    folder = write_base("llama", tmp_path / "base", dtype=torch.bfloat16)
    train(load(folder), tmp_path / "adapter")
    merge_adapter(folder, tmp_path / "adapter", tmp_path / "wide", dtype="float32", base_quant="nf4")
    merge_adapter(folder, tmp_path / "adapter", tmp_path / "narrow", base_quant="nf4", verify=True)
    wide, narrow = (load_file(tmp_path / name / "model.safetensors") for name in ("wide", "narrow"))
    assert all(torch.equal(wide[name].bfloat16(), narrow[name]) for name in wide)


@settings(max_examples=40)
@given(st.integers(2, 150), st.integers(1, 80), st.integers(1, 70), st.sampled_from(["nf4", "fp4"]), st.booleans())
def test_any_run_of_rows_is_that_of_the_whole_weight(rows, half_columns, step, method, double):
    functional = import_bitsandbytes().functional
    weight = torch.randn(rows, 2 * half_columns, generator=torch.Generator().manual_seed(rows))
    source = LazyTensor(tuple(weight.shape), "float32", "weight", lambda device: lambda span: weight[span].clone())
    read = rounding.round_trip(source, BaseQuantization(method=method, double_quant=double), "float32").open(CPU)
    found = torch.cat([read(slice(start, min(start + step, rows))) for start in range(0, rows, step)])
    packed, state = functional.quantize_4bit(weight, compress_statistics=double, quant_type=method)
    assert torch.equal(found, by_definition(packed, state))


@pytest.mark.parametrize("width", [16, 32, 40, 48, 64, 96])
def test_repaired_layer_computes_with_the_weights_that_the_format_defines(width):
    layer = import_bitsandbytes().nn.Linear4bit(width, 32, quant_type="nf4").to("cpu")
    weight, inputs = by_definition(layer.weight.data, layer.weight.quant_state), torch.randn(3, width).requires_grad_()
    repair_4bit_layers(layer)
    found = layer(inputs)
    found.sum().backward()
    assert_same(found, inputs @ weight.T + layer.bias)
    assert_same(inputs.grad, weight.sum(0).expand(3, -1))
