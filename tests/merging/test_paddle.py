"""PaddleNLP adapters, against the logits and weights that Paddle gave."""

import json
import pickle
import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from lmkin import merge_adapter
from lmkin.checkpoints.reader import Checkpoint
from lmkin.errors import LmkinError
from lmkin.merging import recipe
from tests.merging.models import assert_same, import_bitsandbytes, load, load_merged, outputs
from tests.support import ROOT, edit_json, read

PADDLE = ROOT / "tests" / "data" / "paddle"
KINDS = sorted(path.name for path in (PADDLE / "adapters").iterdir())


@pytest.fixture(autouse=True)
def several_chunks(monkeypatch):
    monkeypatch.setattr(recipe, "CHUNK_ELEMENTS", 1000)


def arrays(file):
    """A .pdparams file as NumPy itself reads it."""
    state = pickle.loads(file.read_bytes())
    return {name: array for name, array in state.items() if name != "StructuredToParameterName@@"}


def as_float(array):
    return torch.tensor((array.astype(np.uint32) << 16).view(np.float32) if array.dtype == np.uint16 else array).float()


def as_llama(weights, twin):
    """The Hugging Face model of `twin`'s shape that holds Paddle's `weights`."""
    model, state = load(twin), {}
    heads, groups = model.config.num_attention_heads, model.config.num_key_value_heads
    for name, weight in weights.items():
        name = name.replace("llama.", "model.")
        weight = weight.T if "proj" in name or "lm_head" in name else weight
        if "qkv_proj" in name:
            parts = weight.unflatten(0, (groups, heads // groups + 2, -1)).split([heads // groups, 1, 1], dim=1)
            state |= {
                name.replace("qkv", letter): part.flatten(0, 2) for letter, part in zip("qkv", parts, strict=True)
            }
        elif "gate_up_fused" in name:
            state |= dict(zip((name.replace("gate_up_fused", n) for n in ("gate", "up")), weight.chunk(2), strict=True))
        else:
            state[name] = weight
    model.load_state_dict(state)
    return model


def merged_weights(base, adapter, out, **options):
    merge_adapter(base, adapter, out, safe_serialization=False, **options)
    return {name: as_float(array) for name, array in arrays(out / "model_state.pdparams").items()}


def reference(kind):
    folder = PADDLE / "adapters" / kind
    return folder, read(folder / "expected.json"), load_file(folder / "expected.safetensors")


def copy_adapter(kind, tmp_path):
    return shutil.copytree(PADDLE / "adapters" / kind, tmp_path / "adapter")


@pytest.mark.parametrize("kind", KINDS)
def test_hugging_face_base(kind, tmp_path):
    folder, about, expected = reference(kind)
    merge_adapter(PADDLE / about["base_hf"], folder, tmp_path / "out")
    found = outputs(load_merged(tmp_path / "out"), expected["input_ids"])
    assert_same(found, expected["logits"].flatten(), tolerance=about["tolerance"])
    assert (tmp_path / "out" / "config.json").read_bytes() == (PADDLE / about["base_hf"] / "config.json").read_bytes()


@pytest.mark.parametrize("kind", KINDS)
def test_paddle_base(kind, tmp_path):
    folder, about, expected = reference(kind)
    weights = merged_weights(PADDLE / about["base_paddle"], folder, tmp_path / "out", dtype="float32")
    found = outputs(as_llama(weights, PADDLE / about["base_hf"]), expected["input_ids"])
    assert_same(found, expected["logits"].flatten(), tolerance=min(about["tolerance"], 1e-3))
    for name in (name for name in expected if name.startswith("merged.")):
        assert_same(weights[name.removeprefix("merged.")], expected[name], tolerance=1e-6)


@pytest.mark.parametrize(
    ("kind", "base"),
    [
        ("fused", "base_pdparams"),
        *((kind, "base_fused_qkv_pdparams") for kind in ("mora", "pissa", "trainable_modules")),
    ],
)
def test_adapter_and_base_fused_otherwise(kind, base, tmp_path):
    folder, about, expected = reference(kind)
    model = as_llama(merged_weights(PADDLE / base, folder, tmp_path / "out"), PADDLE / "base_hf")
    assert_same(outputs(model, expected["input_ids"]), expected["logits"].flatten(), tolerance=about["tolerance"])


def test_output_is_in_paddles_forms(tmp_path):
    from safetensors import safe_open

    base, adapter = PADDLE / "base_bf16_pdparams", PADDLE / "adapters" / "bf16"
    merge_adapter(base, adapter, tmp_path / "safe")
    merge_adapter(base, adapter, tmp_path / "pickled", safe_serialization=False, max_shard_size="60kB")
    weight_map = read(tmp_path / "pickled" / "model_state.pdparams.index.json")["weight_map"]
    assert weight_map.keys() == arrays(base / "model_state.pdparams").keys()
    assert min(weight_map.values()).startswith("model_state-00001-of-")
    with safe_open(tmp_path / "safe" / "model.safetensors", "np") as file:
        assert file.metadata()["format"] == "np"
        for name, shard in weight_map.items():
            array = arrays(tmp_path / "pickled" / shard)[name]
            assert array.dtype == file.get_tensor(name).dtype == np.uint16
            assert np.array_equal(array, file.get_tensor(name))
    assert sorted(path.name for path in (tmp_path / "safe").iterdir()) == [
        "config.json",
        "generation_config.json",
        "model.safetensors",
    ]


def test_safetensors_base_gives_the_same_as_the_pickled_one(tmp_path):
    adapter = PADDLE / "adapters" / "trainable_modules"
    one, other = (
        merged_weights(PADDLE / name, adapter, tmp_path / name) for name in ("base_pdparams", "base_safetensors")
    )
    torch.testing.assert_close(one, other, atol=0, rtol=0)


def plain_updates():
    factors = {name: as_float(a) for name, a in arrays(PADDLE / "adapters/plain/lora_model_state.pdparams").items()}
    return {n.replace("lora_A", "weight"): 3 * a @ factors[n[:-1] + "B"] for n, a in factors.items() if n[-1] == "A"}


def without_plain_update(weights):
    updates = plain_updates()
    return {name: weight - updates.get(name, 0) for name, weight in weights.items()}


@pytest.mark.parametrize("capability", [80, 70])
def test_weight_only_int8_base(capability, tmp_path):
    base = shutil.copytree(PADDLE / "base_weight_only_int8", tmp_path / "base")
    expected = load_file(base / "expected.safetensors")
    wanted = {name.removeprefix("dequant."): tensor for name, tensor in expected.items() if name.startswith("dequant.")}
    if capability == 70:
        state = arrays(base / "model_state.pdparams")
        for name, weight in wanted.items():
            module = name.removesuffix("weight")
            values = (weight / as_float(state[module + "quant_scale"])).round().numpy() + 128
            shuffled = values.astype(np.uint8).reshape(-1, 4)[:, [0, 2, 1, 3]]
            state[module + "quant_weight"] = shuffled.reshape(weight.shape[::-1]).view(np.int8)
        (base / "model_state.pdparams").write_bytes(pickle.dumps(state, protocol=4))

    weights = without_plain_update(
        merged_weights(base, PADDLE / "adapters" / "plain", tmp_path / "out", dtype="float32")
    )

    torch.testing.assert_close({name: weights[name] for name in wanted}, wanted, atol=1e-6, rtol=0)
    assert_same(outputs(as_llama(weights, PADDLE / "base_hf"), expected["input_ids"]), expected["logits"].flatten())
    assert "quantization_config" not in read(tmp_path / "out" / "config.json")


def test_int8_on_a_float_base_is_paddles_quantiser(tmp_path):
    base = PADDLE / "base_pdparams"
    weights = without_plain_update(merged_weights(base, PADDLE / "adapters/plain", tmp_path / "out", base_quant="int8"))
    stored = arrays(PADDLE / "base_weight_only_int8" / "model_state.pdparams")
    expected = load_file(PADDLE / "base_weight_only_int8" / "expected.safetensors")
    for name in (name.removeprefix("dequant.") for name in expected if name.startswith("dequant.")):
        # Its scales were rounded to float16, so the integers are compared.
        theirs = expected[f"dequant.{name}"] / as_float(stored[name.replace("weight", "quant_scale")])
        ours = weights[name] / (weights[name].abs().amax(0) / 127)
        assert (ours - theirs).abs().max() < 1.01 and ((ours - theirs).abs() > 0.01).float().mean() < 0.02


@pytest.mark.parametrize("method", ["nf4", "fp4"])
@pytest.mark.parametrize("double", [False, True])
def test_4_bit_blocks_run_along_the_outputs(method, double, tmp_path):
    """bitsandbytes has the same levels, so it gives Paddle's result when it is handed `[in, out]`."""
    functional = import_bitsandbytes().functional
    adapter = copy_adapter("plain", tmp_path)
    section = {"weight_quantize_algo": method, "weight_double_quant": double, "weight_blocksize": 128}
    edit_json(adapter / "config.json", quantization_config=section)
    weights = merged_weights(PADDLE / "base_pdparams", adapter, tmp_path / "out")
    for name, array in arrays(PADDLE / "base_pdparams" / "model_state.pdparams").items():
        wanted = as_float(array)
        if "proj" in name:
            packed, state = functional.quantize_4bit(wanted.flatten(), blocksize=128, quant_type=method)
            if double:
                rest, levels = state.absmax - state.absmax.mean(), functional.create_dynamic_map()
                nearest = (rest[:, None] / rest.abs().max() - levels).abs().argmin(1)
                state.absmax = levels[nearest] * rest.abs().max() + state.absmax.mean()
            wanted = functional.dequantize_4bit(packed, state).view(array.shape)
        # Values that lie halfway between two levels may go either way.
        assert ((without_plain_update(weights)[name] - wanted).abs() > 1e-5).float().mean() < 0.002

    merge_adapter(PADDLE / "base_hf", adapter, tmp_path / "hf")
    torch.testing.assert_close(
        load_merged(tmp_path / "hf").state_dict(), as_llama(weights, PADDLE / "base_hf").state_dict()
    )


def test_4_bit_blocks_follow_the_fused_layers_of_training(tmp_path):
    adapter = PADDLE / "adapters" / "fused"
    fused = merged_weights(PADDLE / "base_fused_qkv_pdparams", adapter, tmp_path / "fused", base_quant="nf4")
    merge_adapter(PADDLE / "base_hf", adapter, tmp_path / "hf", base_quant="nf4")
    torch.testing.assert_close(
        load_merged(tmp_path / "hf").state_dict(), as_llama(fused, PADDLE / "base_hf").state_dict()
    )


def test_loraga_keeps_the_scale_of_the_configured_rank(tmp_path):
    adapter = copy_adapter("plain", tmp_path)
    edit_json(adapter / "lora_config.json", loraga=True, r=2, lora_alpha=6)
    _, _, expected = reference("plain")
    merge_adapter(PADDLE / "base_hf", adapter, tmp_path / "out")
    assert_same(outputs(load_merged(tmp_path / "out"), expected["input_ids"]), expected["logits"].flatten())


@pytest.mark.parametrize("base", ["base_hf", "base_pdparams"])
def test_grown_vocabulary(base, tmp_path):
    adapter = copy_adapter("trainable_modules", tmp_path)
    state = arrays(adapter / "lora_model_state.pdparams")
    state["llama.embed_tokens.weight"] = np.pad(state["llama.embed_tokens.weight"], [(0, 2), (0, 0)], "edge")
    state["lm_head.weight"] = np.pad(state["lm_head.weight"], [(0, 0), (0, 2)], "edge")
    (adapter / "lora_model_state.pdparams").write_bytes(pickle.dumps(state, protocol=4))
    merge_adapter(PADDLE / base, adapter, tmp_path / "out")
    head = Checkpoint(tmp_path / "out").read("lm_head.weight")
    assert torch.equal(head.T if base == "base_hf" else head, as_float(state["lm_head.weight"]))
    assert read(tmp_path / "out" / "config.json")["vocab_size"] == 42


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"do_qat": True}, "do_qat"),
        ({"tensor_parallel_degree": 2}, "tensor_parallel_degree 2"),
        ({"nola": True}, "sets nola"),
        ({"r": 8}, r"lora_A .* calls for floats \[64, 8\]"),
        ({"lora_use_mixer": True}, "lacks .*lora_mixer_0"),
        ({"use_mora": True}, "lora_B .* does not belong"),
        ({"target_modules": ["("]}, "broken regular expression"),
        ({"target_modules": [".*q_proj.*"]}, "does not target"),
    ],
)
def test_refused_configs(changes, message, tmp_path):
    adapter = copy_adapter("plain", tmp_path)
    edit_json(adapter / "lora_config.json", **changes)
    with pytest.raises(LmkinError, match=message):
        merge_adapter(PADDLE / "base_hf", adapter, tmp_path / "out")


def test_other_refusals(adapter, tmp_path):
    plain = shutil.copytree(PADDLE / "adapters" / "plain", tmp_path / "plain")
    with pytest.raises(LmkinError, match="wrong base"):
        merge_adapter(PADDLE / "base_fused_mha_hf", plain, tmp_path / "out")
    with pytest.raises(LmkinError, match="--verify"):
        merge_adapter(PADDLE / "base_hf", plain, tmp_path / "out", verify=True)
    with pytest.raises(LmkinError, match=r"is a peft adapter.*Paddle's layout"):
        merge_adapter(PADDLE / "base_pdparams", adapter, tmp_path / "out")
    (plain / "config.json").write_text(json.dumps({"quantization_config": {"weight_quantize_algo": "llm.int8"}}))
    with pytest.raises(LmkinError, match=r"weight_quantize_algo llm\.int8"):
        merge_adapter(PADDLE / "base_hf", plain, tmp_path / "out")
    assert not (tmp_path / "out").exists()
