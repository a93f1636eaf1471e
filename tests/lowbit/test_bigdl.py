"""Folders that bigdl-llm 2.4.0 and ipex-llm 2.2.0 wrote, with those tools' own outputs."""

import shutil

import pytest
import torch
from safetensors.torch import load_file

from lmkin.errors import CheckpointError
from lmkin.host.resolve import resolve
from lmkin.lowbit import AutoModelForCausalLM, runtime_info
from lmkin.weights.folder import open_weights
from tests.lowbit.support import DATA
from tests.support import edit_json, read

FOLDERS = sorted((DATA / "bigdl").glob("*/*"))
IPEX = DATA / "bigdl" / "ipex-llm-2.2.0" / "sym_int4"


@pytest.mark.parametrize("folder", FOLDERS, ids=lambda folder: f"{folder.parent.name}-{folder.name}")
@torch.no_grad()
def test_weights_and_logits(folder, monkeypatch):
    monkeypatch.delattr("lmkin.modeling.lowbit.formats.quantize")
    model, expected = AutoModelForCausalLM.load_low_bit(folder), load_file(folder / "expected.safetensors")
    compared = 0
    for key, weight in expected.items():
        if key.startswith("dequant."):
            name = key.removeprefix("dequant.")
            names = [name.replace("qkv", part) for part in "qkv"] if "qkv" in name else [name]
            found = torch.cat([model.get_parameter(one) for one in names])
            torch.testing.assert_close(found, weight, atol=0, rtol=5e-4 if folder.name == "sym_int8" else 0)
            compared += len(names)
    assert compared >= 2
    torch.testing.assert_close(model(expected["input_ids"]).logits, expected["logits"], atol=0.15, rtol=0)
    assert runtime_info(model).native_passes == 1


def test_it_saves_again_in_lmkins_format(tmp_path):
    model, ids = AutoModelForCausalLM.load_low_bit(IPEX), torch.arange(9)[None]
    model.save_low_bit(tmp_path)
    assert not [key for key in read(tmp_path / "config.json") if "bigdl" in key]
    assert torch.equal(AutoModelForCausalLM.load_low_bit(tmp_path)(ids).logits, model(ids).logits)


def test_rows_can_be_read_with_only_the_architecture():
    tensors = open_weights(resolve(IPEX)).tensors
    fused = load_file(IPEX / "expected.safetensors")["dequant.model.layers.0.self_attn.qkv_proj.weight"]
    assert torch.equal(tensors["model.layers.0.self_attn.v_proj.weight"].open("cpu")(slice(3, 9)), fused[99:105])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"bigdl_transformers_low_bit": "nf4"}, "saved as 'nf4'"),
        ({"bigdl_transformers_low_bit": "sym_int5"}, "wrong size"),
        ({"num_key_value_heads": 4}, "qkv_proj.weight .* wrong size"),
        ({"vocab_size": 2**31 - 1}, "lm_head.weight .* wrong size"),
        ({"num_hidden_layers": 1}, "layers.1.* not a linear layer of this model"),
    ],
)
def test_what_does_not_fit_is_refused(tmp_path, change, message):
    edit_json(shutil.copytree(IPEX, tmp_path / "copy") / "config.json", **change)
    with pytest.raises(CheckpointError, match=message):
        AutoModelForCausalLM.load_low_bit(tmp_path / "copy")
