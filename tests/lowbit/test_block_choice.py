"""Every job gives a tensor the same block type."""

import json

import gguf
import pytest

import lmkin
from lmkin.checkpoints.reader import Checkpoint
from lmkin.host.resolve import resolve
from lmkin.weights.block_choice import BlockTypes
from lmkin.weights.block_formats import FORMATS
from lmkin.weights.folder import open_weights
from tests.packed.support import folder_of
from tests.support import write_llama

EMBEDDING, HEAD, QUERY = "model.embed_tokens.weight", "lm_head.weight", "model.layers.0.self_attn.q_proj.weight"


def planned(folder, low_bit=None, keep_float=()):
    types = BlockTypes(open_weights(resolve(folder)), FORMATS.get(low_bit), keep_float)
    return {name: form.name for name, form in types.by_name().items() if form}


def saved(folder, out, **options):
    result = lmkin.quantize(folder, out, **options)
    assert result.size == (result.folder / "model.safetensors").stat().st_size
    manifest = json.loads(Checkpoint(result.folder).metadata["lmkin_low_bit"])
    return {name: entry["type"] for name, entry in manifest.items()}


@pytest.mark.parametrize(("tied", "embedding", "head"), [(False, None, "asym_int5"), (True, "sym_int8", None)])
def test_the_plan_the_folder_and_the_gguf_file_agree(tied, embedding, head, tmp_path):
    folder = write_llama(tmp_path / "float", tie_word_embeddings=tied)
    types = planned(folder, "asym_int5")
    assert (types.get(EMBEDDING), types.get(HEAD), types[QUERY]) == (embedding, head, "asym_int5")
    assert saved(folder, tmp_path / "saved", low_bit="Q5_1") == types == planned(tmp_path / "saved")
    file, _ = lmkin.export_model("llama2-7b-chat", tmp_path / "a.gguf", "gguf", low_bit="asym_int5", model_dir=folder)
    written = sorted(one.tensor_type.name for one in gguf.GGUFReader(file).tensors if one.tensor_type.name[0] == "Q")
    assert written == sorted(FORMATS[name].ggml_name for name in types.values())


@pytest.mark.parametrize(("low_bit", "layers"), [(None, "sym_int4"), ("asym_int5", "asym_int5")])
def test_the_head_that_another_tool_spared_takes_eight_bits(low_bit, layers, tmp_path):
    folder = folder_of("llama-gptq4-sym")
    types = planned(folder, low_bit)
    assert (types[HEAD], types[QUERY]) == ("sym_int8", layers)
    assert saved(folder, tmp_path / "saved", low_bit=low_bit) == types


def test_one_name_to_keep_needs_no_list(llama, tmp_path):
    types = saved(llama, tmp_path / "saved", low_bit="sym_int4", keep_float="q_proj")
    assert types == planned(llama, "sym_int4", ["q_proj"])
    assert QUERY not in types and types[QUERY.replace("q_proj", "k_proj")] == "sym_int4"


@pytest.mark.parametrize("command", [["quantize"], ["export", "--to", "gguf", "--low-bit", "q4_0"]])
def test_calibration_data_is_read_in_the_named_encoding(command, run_cli, tmp_path):
    (tmp_path / "text.txt").write_bytes("Işık ağır şişe".encode("cp1254"))
    arguments = *command, tmp_path / "absent", tmp_path / "out", "--calibration-data", tmp_path / "text.txt"
    assert "--encoding" in run_cli(*arguments)[2]
    assert "absent is not there" in run_cli(*arguments, "--encoding", "cp1254")[2]
