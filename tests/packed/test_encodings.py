"""GPTQ, AWQ and compressed-tensors, against the logits that their own writers' routines gave."""

import copy
import importlib.machinery
import sys
import types

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from transformers import GPT2Config, GPT2LMHeadModel

import lmkin
from lmkin import lowbit
from lmkin.engine.opening import open_stepper
from lmkin.engine.step import Feed
from lmkin.errors import CheckpointError, LmkinError, UsageError
from lmkin.host.resolve import resolve
from lmkin.loading import model as loading
from lmkin.loading import packed
from lmkin.weights import awq, gptq
from lmkin.weights.block_choice import BlockTypes
from lmkin.weights.block_formats import FORMATS
from lmkin.weights.blocks import dequantize
from lmkin.weights.folder import open_weights
from lmkin.weights.grouped import unpack_fields
from tests import support
from tests.lowbit.support import assert_same_logits
from tests.packed.support import REFERENCES, copy_of, expected_of, folder_of, load, logits_of
from tests.support import edit_json, read

LAYER = "model.layers.0.self_attn.q_proj"
SEEDS = st.integers(0, 2**32 - 1)


def as_words(fields, bits):
    """Each row as one long Python integer, cut into words."""
    count = -(-fields.shape[1] * bits // 32)
    streams = (sum(int(field) << bits * place for place, field in enumerate(row)) for row in fields)
    return np.array([np.frombuffer(stream.to_bytes(4 * count, "little"), np.int32) for stream in streams])


def edit_tensors(folder, edit):
    tensors = load_file(folder / "model.safetensors")
    edit(tensors)
    save_file({name: tensor.contiguous() for name, tensor in tensors.items()}, folder / "model.safetensors")
    return folder


def edit_settings(folder, **changes):
    edit_json(folder / "config.json", quantization_config=read(folder / "config.json")["quantization_config"] | changes)
    return folder


def assert_gives_expected(model, name):
    ids, logits = expected_of(name)
    torch.testing.assert_close(model(ids).logits, logits, atol=1e-4, rtol=0)


@pytest.mark.parametrize("name", REFERENCES)
def test_the_stored_values_in_the_packed_size(name):
    model = load(folder_of(name))
    assert_gives_expected(model, name)
    stored = load_file(next(folder_of(name).glob("*.safetensors")))
    widened = sum(
        one.nbytes * (2 if key.endswith(("weight", "bias")) and one.is_floating_point() else 1)
        for key, one in stored.items()
    )
    assert model.get_memory_footprint() < 1.01 * widened


@pytest.mark.parametrize("name", [name for name in REFERENCES if "desc-act" not in name])
def test_blocks_hold_the_same_values(name, caplog):
    wanted = (
        "sym_int8"
        if "gptq8" in name
        else "sym_int5"
        if any(w in name for w in ("awq", "asym", "v1", "v2"))
        else "sym_int4"
    )
    exact, model = load(folder_of(name)), lowbit.AutoModelForCausalLM.from_pretrained(folder_of(name))
    info = lowbit.runtime_info(model)
    assert (info.low_bit, info.path, caplog.text) == (wanted, "fast", "")
    held = {path: layer for path, layer in exact.named_modules() if isinstance(layer, packed.LowBitLinear)}
    assert len(held) == sum(bool(one.packing) for one in open_weights(resolve(folder_of(name))).tensors.values()) > 0
    for path, layer in held.items():
        assert torch.equal(model.get_submodule(path).matrix.floats(), layer.weight.expanded())


def test_every_type_that_claims_to_hold_a_layer_does():
    for name in ("llama-gptq2", "llama-gptq3", "llama-gptq4-sym", "llama-gptq4-v1-zero-0", "llama-ct-w4a16-asym"):
        tensor = open_weights(resolve(folder_of(name))).tensors[f"{LAYER}.weight"]
        values = tensor.array(slice(3, 77))
        assert len(tensor.packing.holders) >= 4
        for form in tensor.packing.holders:
            error = abs(dequantize(tensor.exact_blocks(form, slice(3, 77)), form) - values).max()
            assert error <= (2**-10 * abs(values).max() if form.has_minimum else 0)


def test_scattered_groups_keep_their_4_bits_and_only_a_gguf_widens_them(tmp_path, caplog, monkeypatch):
    folder, ids = folder_of("llama-gptq4-asym-desc-act"), list(range(5, 45))
    model, exact = lowbit.AutoModelForCausalLM.from_pretrained(folder), load(folder)
    matrix, values = model.get_submodule(LAYER).matrix, exact.get_submodule(LAYER).weight.expanded()
    assert (matrix.form.name, caplog.text) == ("asym_int4", "")
    assert abs(matrix.floats() - values).max() <= 2**-10 * abs(values).max()
    model.save_low_bit(tmp_path / "saved")
    with torch.no_grad(), monkeypatch.context() as patch:
        patch.setenv("LMKIN_INSTRUCTION_SET", "reference")
        in_torch = model(torch.tensor([ids])).logits[0]
    logits = []
    for source, asked in ((folder, None), (folder, "asym_int4"), (tmp_path / "saved", None)):
        engine = open_stepper(open_weights(resolve(source)), asked)
        logits.append(engine.step([Feed(engine.new_cache("float32"), ids, len(ids))])[0])
        assert engine.low_bit == "asym_int4"
    assert_same_logits(torch.from_numpy(logits[0]), in_torch)
    assert (logits[0] == logits[1]).all() and (logits[0] == logits[2]).all() and not caplog.text
    types = BlockTypes(open_weights(resolve(folder)), for_gguf=True)
    types.warn_of_rounding()
    assert types.main == types.by_name()[f"{LAYER}.weight"] == FORMATS["sym_int8"] and "the model takes" in caplog.text

    tensors = load_file(file := tmp_path / "saved" / "model.safetensors")
    with safe_open(file, "pt") as opened:
        metadata = opened.metadata()
    save_file(tensors | {f"{LAYER}.weight_order": tensors[f"{LAYER}.weight_order"] // 2}, file, metadata)
    with pytest.raises(CheckpointError, match="no order of"):
        open_weights(resolve(tmp_path / "saved"))


@pytest.mark.parametrize(
    ("name", "rounds"), [("llama-gptq4-sym", False), ("llama-awq-gemm", True), ("llama-gptq8", True)]
)
def test_a_narrower_type_is_called_a_second_rounding(name, rounds, caplog):
    model = lowbit.AutoModelForCausalLM.from_pretrained(folder_of(name), load_in_4bit=True)
    assert model.get_submodule(LAYER).matrix.form.name == "sym_int4"
    assert ("second rounding" in caplog.text) == rounds


@given(st.integers(2, 8), st.integers(1, 100), SEEDS)
def test_fields_of_any_width(bits, count, seed):
    fields = np.random.default_rng(seed).integers(2**bits, size=(3, count))
    assert (unpack_fields(as_words(fields, bits), bits)[:, :count] == fields).all()


@given(st.sampled_from([2, 4, 8]), SEEDS)
def test_zero_points_that_borrowed_from_their_neighbours(bits, seed):
    zeros = np.random.default_rng(seed).choice([0, 0, 1, 2**bits - 1], size=(2, 32))
    stored = as_words(zeros, bits).view(np.uint32) - as_words(np.ones_like(zeros), bits).view(np.uint32)
    assert (gptq.zero_points(stored.view(np.int32), bits, less_one=True) == zeros).all()


@given(st.integers(0, 23), st.integers(1, 24), SEEDS)
def test_any_run_of_awq_outputs(start, count, seed):
    fields = np.random.default_rng(seed).integers(16, size=(5, 24))
    words = as_words(fields.reshape(5, 3, 8)[..., [0, 2, 4, 6, 1, 3, 5, 7]].reshape(5, 24), 4)
    rows = slice(start, min(start + count, 24))
    assert (awq.unpack_outputs(words, rows) == fields.T[rows]).all()


@pytest.mark.parametrize("name", ["llama-gptq4-sym", "llama-awq-gemm"])
def test_older_uploads_have_their_settings_in_a_file_of_their_own(name, tmp_path):
    folder = copy_of(name, tmp_path / "model")
    edit_json(folder / "config.json", "quantization_config")
    if "awq" in name:
        (folder / "quant_config.json").write_text('\ufeff{"w_bit": 4, "q_group_size": 128, "version": "GEMM"}')
    else:
        edit_json(folder / "quantize_config.json", "quant_method", model_file_base_name="own-name")
        torch.save(load_file(folder / "model.safetensors"), folder / "own-name.bin")
        (folder / "model.safetensors").unlink()
    assert_gives_expected(load(folder), name)


def test_a_leftover_settings_file_beside_float_weights_means_nothing(tmp_path):
    folder = support.write_llama(tmp_path / "model")
    before = logits_of(folder)
    (folder / "quantize_config.json").write_text('{"bits": 4, "group_size": 128}')
    assert torch.equal(logits_of(folder), before)


def test_layers_with_settings_of_their_own(tmp_path):
    eight = load_file(folder_of("llama-gptq8") / "model.safetensors")
    folder = edit_settings(copy_of("llama-gptq4-sym", tmp_path / "model"), dynamic={"+:.*0.*q_proj": {"bits": 8}})
    edit_tensors(folder, lambda tensors: tensors.update({key: eight[key] for key in eight if key.startswith(LAYER)}))
    weights = [load(source).get_submodule(LAYER).weight.expanded() for source in (folder, folder_of("llama-gptq8"))]
    assert torch.equal(*weights)


def test_compressed_tensors_with_an_order_of_groups(tmp_path):
    name, order = "llama-ct-w4a16-asym", torch.arange(128).flip(0)

    def reverse(tensors):
        fields = unpack_fields(tensors[f"{LAYER}.weight_packed"].numpy(), 4)[:, ::-1]
        tensors[f"{LAYER}.weight_packed"] = torch.from_numpy(as_words(fields, 4))
        tensors[f"{LAYER}.weight_g_idx"] = (order // 64).int()

    found = load(edit_tensors(copy_of(name, tmp_path / "model"), reverse)).get_submodule(LAYER).weight.expanded()
    assert torch.equal(found, load(folder_of(name)).get_submodule(LAYER).weight.expanded()[:, order])


def test_an_architecture_without_a_plugin_keeps_its_own_zero_biases(tmp_path):
    """GPT-2 also holds its weights as `[in, out]`."""
    torch.manual_seed(0)
    model = GPT2LMHeadModel(
        GPT2Config(vocab_size=288, n_embd=32, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0)
    ).eval()
    layer, path = model.transformer.h[0].mlp.c_fc, "transformer.h.0.mlp.c_fc"
    integers, scales = torch.randint(16, (128, 32)), torch.rand(1, 128).half()
    layer.weight.data = (integers.T - 8) * scales.float()
    folder = copy_of("llama-gptq4-sym", tmp_path / "model")
    settings = read(folder / "config.json")["quantization_config"]
    model.save_pretrained(folder)
    edit_json(folder / "config.json", quantization_config=settings)
    parts = {"qweight": as_words(integers.numpy(), 4).T, "qzeros": as_words(np.full((1, 128), 7), 4), "scales": scales}
    stored = {f"{path}.{part}": torch.as_tensor(tensor) for part, tensor in parts.items()}
    edit_tensors(folder, lambda tensors: (tensors.pop(f"{path}.weight"), tensors.update(stored)))
    expected = model(torch.arange(9)[None]).logits[0]
    load(folder).save_pretrained(tmp_path / "floats")
    torch.testing.assert_close(logits_of(folder, ids=range(9)), expected)
    torch.testing.assert_close(
        GPT2LMHeadModel.from_pretrained(tmp_path / "floats")(torch.arange(9)[None]).logits[0], expected
    )


def test_the_way_to_a_gpu_unpacks_the_weights(monkeypatch, caplog):
    monkeypatch.setattr(packed, "stays_on_cpu", lambda device_map: False)
    model = load(folder_of("qwen-gptq4-sym"))
    assert all(type(one) is torch.nn.Parameter for one in model.parameters()) and "is unpacked" in caplog.text
    assert_gives_expected(model, "qwen-gptq4-sym")


def _with_scheme(**changes):
    weights = {"num_bits": 4, "type": "int", "group_size": 128}
    return {"config_groups": {"group_0": {"weights": weights, **changes}}}


@pytest.mark.parametrize(
    ("name", "changes", "named"),
    [
        ("llama-gptq4-sym", {"is_marlin_format": True}, "marlin"),
        ("llama-gptq-v2", {"checkpoint_format": "bitblas"}, "bitblas"),
        ("llama-gptq-v2", {"pack_dtype": "int16"}, "int16"),
        ("llama-gptq4-sym", {"bits": 5}, "5 bits"),
        ("llama-gptq4-sym", {"bits": 8}, "qweight.*wrong shape"),
        ("llama-gptq4-sym", {"group_size": 32}, "scales.*wrong shape"),
        ("llama-gptq4-sym", {"group_size": 0}, "group size 0"),
        ("llama-awq-gemm", {"version": "GEMV"}, "GEMV"),
        ("llama-ct-w4a16", _with_scheme(input_activations={"num_bits": 8}), "activation quantisation"),
        ("llama-ct-w4a16", _with_scheme(format="marlin-24"), "marlin-24"),
        ("llama-ct-w4a16", {"kv_cache_scheme": {"num_bits": 8}}, "kv_cache_scheme"),
    ],
)
def test_other_layouts_are_refused_by_name(name, changes, named, tmp_path):
    folder = edit_settings(copy_of(name, tmp_path / "model"), **changes)
    for job in (load, lambda source: lmkin.export_model(source, tmp_path / "out", "transformers")):
        with pytest.raises(LmkinError, match=named):
            job(folder)


def test_a_layout_that_an_installed_package_reads_is_left_to_it(tmp_path, monkeypatch):
    folder = edit_settings(copy_of("llama-gptq4-sym", tmp_path / "model"), is_marlin_format=True)
    package = types.ModuleType("gptqmodel")
    package.__spec__ = importlib.machinery.ModuleSpec("gptqmodel", None)
    monkeypatch.setitem(sys.modules, "gptqmodel", package)
    monkeypatch.setattr(loading, "load_pretrained", lambda source, *_, **__: source)
    assert load(folder) == folder
    assert_gives_expected(load(folder_of("llama-gptq4-sym")), "llama-gptq4-sym")


@pytest.mark.parametrize(
    ("edit", "named"),
    [
        (lambda t: t[f"{LAYER}.g_idx"][5:6].fill_(1), "g_idx.*group index 1, out of range"),
        (lambda t: t[f"{LAYER}.g_idx"][5:6].fill_(-1), "group index -1"),
        (lambda t: t.update({f"{LAYER}.qweight": t[f"{LAYER}.qweight"][1:]}), "qweight.*wrong shape"),
        (lambda t: t.update({f"{LAYER}.qzeros": t[f"{LAYER}.qzeros"].float()}), "qzeros.*float32"),
        (lambda t: t.pop(f"{LAYER}.scales"), "lacks.*q_proj.scales"),
        (lambda t: t[f"{LAYER}.bias"].fill_(1), "q_proj.bias.*not all zeros"),
        (lambda t: t[f"{LAYER}.scales"].fill_(torch.nan), "q_proj.*NaN"),
    ],
)
def test_damage_is_named(edit, named, tmp_path):
    with pytest.raises(CheckpointError, match=named):
        logits_of(edit_tensors(copy_of("llama-gptq4-sym", tmp_path / "model"), edit))


def test_it_is_not_quantised_again_by_bitsandbytes():
    with pytest.raises(UsageError, match="leave quantization_config out"):
        lmkin.build_qlora_model(folder_of("llama-awq-gemm"))


def test_the_pickled_lists_of_bitsandbytes_0_41(tmp_path):
    """Today's bitsandbytes makes the tensors and gives the values. The list is as that release's source has it."""
    from bitsandbytes.functional import dequantize_4bit, quantize_4bit

    folder, floats = (support.copy_of("baichuan2-7b", tmp_path / name) for name in ("packed", "floats"))
    state = lmkin.get_model_tokenizer(folder, "float32")[0].state_dict()
    stored = dict(state)
    for name in [name for name in state if name.endswith(("proj.weight", "W_pack.weight"))]:
        weight = stored.pop(name)
        # Blocks run across rows. Its CPU kernel only follows that if each row is whole blocks.
        data, made = quantize_4bit(weight.view(-1, 64), blocksize=64, compress_statistics=True, quant_type="nf4")
        state[name] = dequantize_4bit(data, made).view_as(weight)
        assert (state[name] - weight).norm() < 0.15 * weight.norm()
        inner = [made.state2.absmax, made.state2.code, 256, False, torch.float32, None, None]
        stored[f"{name}.data"] = data
        stored[f"{name}.quant_state"] = [
            made.absmax,
            weight.shape,
            torch.float16,
            64,
            [made.offset, inner],
            "nf4",
            made.code,
        ]
    for target, tensors in ((folder, stored), (floats, state)):
        for file in (*target.glob("*.bin*"), *target.glob("*.safetensors*")):
            file.unlink()
        torch.save(tensors, target / "pytorch_model.bin")
    edit_json(folder / "config.json", quantization_config={"load_in_4bit": True, "bnb_4bit_quant_type": "nf4"})
    torch.testing.assert_close(logits_of(folder), logits_of(floats), atol=1e-4, rtol=0)
    assert lowbit.runtime_info(lowbit.AutoModelForCausalLM.from_pretrained(folder)).path == "fast"


def test_the_vendors_name_for_it():
    model = lmkin.get_model_tokenizer("qwen-7b-chat-int4", "float32", model_dir=folder_of("qwen-gptq4-sym"))[0]
    assert_gives_expected(model, "qwen-gptq4-sym")


def test_it_generates_in_its_default_dtype_and_can_be_copied():
    ids, logits = expected_of("llama-ct-w4a16")
    model = copy.deepcopy(lmkin.get_model_tokenizer(folder_of("llama-ct-w4a16"))[0])
    assert model.dtype == torch.bfloat16
    assert model.generate(ids, max_new_tokens=2, do_sample=False)[0, ids.shape[1]] == logits[0, -1].argmax()
