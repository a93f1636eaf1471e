"""What a later release stores, this one asks to be upgraded for."""

import json

import pytest
from safetensors import safe_open
from safetensors.torch import load_file, save_file

import lmkin
from lmkin.adapters.record import RECORD_FILE, read_record
from lmkin.errors import CheckpointError
from lmkin.host.resolve import resolve
from lmkin.weights.folder import open_weights
from tests.support import edit_json, read, write_llama


def quantized(tmp_path, low_bit="sym_int4"):
    return lmkin.quantize(write_llama(tmp_path / "model"), tmp_path / "small", low_bit=low_bit).folder


@pytest.mark.parametrize("low_bit", ["sym_int4", "iq4_nl"])
def test_a_type_that_the_last_release_has_keeps_the_version(tmp_path, low_bit):
    assert read(quantized(tmp_path, low_bit) / "config.json")["lmkin_low_bit"]["format_version"] == 1


@pytest.mark.parametrize(
    ("record", "entry"),
    [
        ({"format_version": 99}, {}),
        ({"type": "q9"}, {}),
        ({"dtype": "float4"}, {}),
        ({}, {"type": "q9"}),
        ({}, {"a": 1}),
    ],
    ids=str,
)
def test_a_low_bit_folder(tmp_path, record, entry):
    folder = quantized(tmp_path)
    edit_json(folder / "config.json", lmkin_low_bit=read(folder / "config.json")["lmkin_low_bit"] | record)
    with safe_open(file := folder / "model.safetensors", "pt") as stored:
        manifest = {name: one | entry for name, one in json.loads(stored.metadata()["lmkin_low_bit"]).items()}
    save_file(
        {name: one.clone() for name, one in load_file(file).items()}, file, {"lmkin_low_bit": json.dumps(manifest)}
    )
    with pytest.raises(CheckpointError, match="Upgrade lmkin"):
        open_weights(resolve(folder))


@pytest.mark.parametrize(
    "changes",
    [{"format_version": 99}, {"quantization": {"method": "nf3"}}, {"quantization": {"rotation": True}}],
    ids=str,
)
def test_an_adapters_record(tmp_path, changes):
    (tmp_path / RECORD_FILE).write_text(json.dumps({"format_version": 1} | changes))
    with pytest.raises(CheckpointError, match="Upgrade lmkin"):
        read_record(tmp_path)
