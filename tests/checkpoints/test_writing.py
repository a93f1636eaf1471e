"""Writing, read back by the libraries that own each format."""

import pickle
import zipfile

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file

from lmkin.adapters.record import AdapterRecord, BaseQuantization, read_record, write_record
from lmkin.checkpoints.atomic import atomic_file, atomic_folder
from lmkin.checkpoints.reader import Checkpoint, row_chunks
from lmkin.checkpoints.side_files import copy_files, side_files, without_dead_auto_map
from lmkin.checkpoints.writer import CheckpointWriter, parse_size
from lmkin.errors import CheckpointError, UsageError
from tests.support import edit_json


def load_pickled(file):
    assert zipfile.ZipFile(file).testzip() is None
    return torch.load(file, weights_only=True, mmap=True)


def load_paddle(file):
    arrays = pickle.loads(file.read_bytes())
    tensors = {name: torch.tensor(arrays[name]) for name in arrays.pop("StructuredToParameterName@@")}
    return {name: t.view(torch.bfloat16) if t.dtype == torch.uint16 else t for name, t in tensors.items()}


LOADERS = {"model.safetensors": load_file, "pytorch_model.bin": load_pickled, "model_state.pdparams": load_paddle}
DTYPES = st.sampled_from([torch.float32, torch.float16, torch.bfloat16, torch.int8, torch.int64, torch.bool])


@pytest.mark.parametrize("name", LOADERS)
@settings(max_examples=40)
@given(
    specs=st.lists(st.tuples(st.lists(st.integers(0, 7), max_size=3), DTYPES), min_size=1, max_size=6),
    shard=st.integers(1, 600),
    chunk=st.integers(1, 40),
)
def test_round_trip(name, tmp_path_factory, specs, shard, chunk):
    folder = tmp_path_factory.mktemp("written")
    tensors = {f"层.{i}": (torch.randn(shape) * 9).to(dtype) for i, (shape, dtype) in enumerate(specs)}
    plan = {key: (tensor.shape, tensor.dtype) for key, tensor in tensors.items()}
    with CheckpointWriter(folder, plan, max_shard_size=shard, name=name) as writer:
        for key, tensor in reversed(tensors.items()):
            for rows in row_chunks(tuple(tensor.shape), chunk):
                writer.write(key, tensor if rows is None else tensor[rows])

    shards = [LOADERS[name](file) for file in writer.files]
    torch.testing.assert_close({key: t for found in shards for key, t in found.items()}, tensors, atol=0, rtol=0)
    assert all(len(found) == 1 or sum(t.nbytes for t in found.values()) <= shard for found in shards)
    ours = Checkpoint(folder)
    torch.testing.assert_close({key: ours.read(key) for key in ours.tensors}, tensors, atol=0, rtol=0)


def test_a_tensor_with_a_gap_or_the_wrong_form_is_an_error(tmp_path):
    writer = CheckpointWriter(tmp_path, {"w": ((3, 2), "float32")})
    with pytest.raises(ValueError, match="planned as float32"):
        writer.write("w", torch.ones(3, 2).half())
    writer.write("w", torch.ones(1, 2))
    writer.write("w", torch.ones(2, 2), first_row=0)
    with pytest.raises(ValueError, match="w was not written exactly once"):
        writer.close()


def test_sizes():
    assert [parse_size(size) for size in ("2GB", " 1.5 kib", "500mb", "3G", 7)] == [2e9, 1536, 5e8, 3e9, 7]
    for size in ("0", "-1GB", "GB", "2 XB", None):
        with pytest.raises(UsageError, match="shard size"):
            parse_size(size)


def test_files_that_an_input_needs_are_never_replaced(tmp_path):
    (blobs := tmp_path / "blobs").mkdir()
    (snapshot := tmp_path / "snapshot").mkdir()
    (blobs / "1").write_text("weights")
    (snapshot / "model.safetensors").symlink_to(blobs / "1")
    with pytest.raises(UsageError, match="contains the input"), atomic_folder(blobs, overwrite=True, inputs=[snapshot]):
        pass
    with (
        pytest.raises(UsageError, match="file of the input"),
        atomic_file(blobs / "1", overwrite=True, inputs=[snapshot]),
    ):
        pass
    with atomic_file(snapshot / "model.gguf", inputs=[snapshot]) as staging:
        staging.write_text("new")
    assert (snapshot / "model.gguf").read_text() == "new"


def test_side_files(tmp_path):
    kept = ["1_Pooling/config.json", "additional_chat_templates/tools.jinja", "modules.json", "qwen.tiktoken"]
    left = ["config.json", "MODEL.SAFETENSORS", "pytorch_model.bin.index.json", "onnx/config.json", "README.md"]
    for name in (*kept, *left):
        (tmp_path / "from" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "from" / name).write_text(name)
    (tmp_path / "to").mkdir()
    files = {name: file for name, file in side_files(tmp_path / "from").items() if name in kept or name[-3:] != ".md"}
    del files["config.json"]
    copy_files(files, tmp_path / "to")
    assert list(files) == kept
    assert [(tmp_path / "to" / name).read_text() for name in kept] == kept


def test_auto_map_stays_only_beside_its_files():
    auto_map = {"AutoConfig": "here.C", "AutoModel": "gone.M", "AutoTokenizer": ["owner/name--far.T", None]}
    assert list(without_dead_auto_map({"auto_map": auto_map}, ["here.py"])["auto_map"]) == [
        "AutoConfig",
        "AutoTokenizer",
    ]
    assert without_dead_auto_map({"auto_map": ["gone.T", None], "a": 1}, []) == {"a": 1}


def test_adapter_record(tmp_path):
    assert read_record(tmp_path) is None
    record = AdapterRecord(model_id="a/b", quantization=BaseQuantization(method="fp4", float_modules=("lm_head",)))
    write_record(tmp_path, record)
    assert read_record(tmp_path) == record
    edit_json(tmp_path / "lmkin_adapter.json", quantization={"method": "nf3"})
    with pytest.raises(CheckpointError, match=r"method 'nf3'.*Upgrade"):
        read_record(tmp_path)
    edit_json(tmp_path / "lmkin_adapter.json", format_version=2)
    with pytest.raises(CheckpointError, match="Upgrade lmkin"):
        read_record(tmp_path)
