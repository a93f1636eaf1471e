"""Reading, against the libraries that own each format."""

import contextlib
import json
import os
import pickle
import subprocess
import sys

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import save_file

from lmkin.checkpoints.fingerprint import fingerprint
from lmkin.checkpoints.jsonfile import read_json
from lmkin.checkpoints.layout import weight_files
from lmkin.checkpoints.reader import Checkpoint
from lmkin.errors import CheckpointError, LmkinError
from tests.support import checkpoint


def some_tensors():
    whole = torch.randn(6, 10, generator=torch.Generator().manual_seed(0))
    return {
        "matrix": whole,
        "half": whole.half(),
        "brain": whole.bfloat16(),
        "bytes": (whole * 9).to(torch.int8),
        "flags": whole > 0,
        "scalar": torch.tensor(3),
        "nothing": torch.zeros(0, 4),
    }


def save_paddle(tensors, path, protocol=4):
    arrays = {n: (t.view(torch.uint16) if t.dtype == torch.bfloat16 else t).numpy() for n, t in tensors.items()}
    path.write_bytes(pickle.dumps({**arrays, "StructuredToParameterName@@": {"matrix": "p_0"}}, protocol=protocol))


SAVERS = {
    "safetensors": lambda tensors, folder: save_file(tensors, folder / "model.safetensors"),
    "zip": lambda tensors, folder: torch.save(tensors, folder / "pytorch_model.bin"),
    "legacy": lambda t, folder: torch.save(t, folder / "pytorch_model.bin", _use_new_zipfile_serialization=False),
    **{f"paddle {p}": lambda t, folder, p=p: save_paddle(t, folder / "model_state.pdparams", p) for p in (2, 3, 4)},
}


@pytest.mark.parametrize("form", SAVERS)
def test_tensors_and_rows_read_back(form, tmp_path):
    tensors = {**some_tensors(), "large": torch.randn(300, 100)}
    if form != "safetensors":
        tensors |= {"transposed": tensors["matrix"].T, "window": tensors["matrix"][2:5, 3:], "same": tensors["matrix"]}
    if form in ("zip", "legacy"):
        tensors["parameter"] = torch.nn.Parameter(torch.ones(3, 2))
    SAVERS[form](tensors, tmp_path)
    found = Checkpoint(tmp_path)
    torch.testing.assert_close({name: found.read(name) for name in found.tensors}, tensors, atol=0, rtol=0)
    for name in (name for name, tensor in tensors.items() if tensor.ndim):
        for rows in (slice(1, 3), slice(2, 900), slice(2, 2)):
            assert torch.equal(found.read(name, rows), tensors[name][rows])


@pytest.mark.parametrize("protocol", [2, 3])
def test_paddles_split_arrays_and_named_pairs(protocol, tmp_path):
    whole = np.random.default_rng(0).random((50, 60), np.float32)
    state = {"w@@.0": whole.ravel()[:2000], "w@@.1": whole.ravel()[2000:], "pair": ("p_1", whole[0])}
    state["UnpackBigParamInfor@@"] = {"w": {"OriginShape": whole.shape, "slices": ["w@@.0", "w@@.1"]}}
    (tmp_path / "model_state.pdparams").write_bytes(pickle.dumps(state, protocol=protocol))
    found = Checkpoint(tmp_path)
    assert found.tensors.keys() == {"w", "pair"}
    assert np.array_equal(found.read("w", slice(30, 40)), whole[30:40]) and np.array_equal(found.read("pair"), whole[0])


@pytest.mark.parametrize("form", ["zip", "legacy", "paddle 4"])
def test_pickles_run_no_code(form, tmp_path):
    class MakesAFolder:
        dtype = None

        def numpy(self):
            return self

        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    SAVERS[form]({"weight": MakesAFolder()}, tmp_path)
    with pytest.raises(CheckpointError, match=r"refused: its pickle calls \w+\.mkdir"):
        Checkpoint(tmp_path)
    assert not (tmp_path / "made").exists()


@pytest.mark.parametrize("form", SAVERS)
@settings(max_examples=60)
@given(place=st.floats(0, 0.999), byte=st.integers(0, 255))
def test_damage_gives_our_own_errors(form, tmp_path_factory, place, byte):
    folder = tmp_path_factory.mktemp("damaged")
    SAVERS[form](some_tensors(), folder)
    (file,) = folder.iterdir()
    data = bytearray(file.read_bytes())
    position = int(place * len(data))
    file.write_bytes(data[:position])
    with pytest.raises(CheckpointError, match=rf"{file.name} is truncated"):
        Checkpoint(folder)
    data[position] = byte
    file.write_bytes(data)
    with contextlib.suppress(LmkinError):
        found = Checkpoint(folder)
        assert all(found.read(name).shape == info.shape for name, info in found.tensors.items())


def write_shards(folder, weight_map):
    save_file({"a": torch.ones(2)}, folder / "one.safetensors")
    save_file({"b": torch.ones(2), "c": torch.ones(2)}, folder / "two.safetensors")
    weight_map = {name: file if "." in file else f"{file}.safetensors" for name, file in weight_map.items()}
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))


@pytest.mark.parametrize(
    ("weight_map", "message"),
    [
        ({"a": "one", "b": "three"}, r"lacks three\.safetensors"),
        ({"a": "one", "b": "two"}, "holds c, which the index"),
        ({"a": "one", "b": "two", "c": "one"}, r"one\.safetensors lacks c"),
        *(
            ({"a": path}, "outside its folder")
            for path in ("../x.bin", "/x.bin", "a/../../x.bin", "..\\x.bin", "C:x.bin")
        ),
        ({}, "no weight_map"),
    ],
)
def test_index_and_shards_must_agree(weight_map, message, tmp_path):
    write_shards(tmp_path, weight_map)
    with pytest.raises(CheckpointError, match=message):
        Checkpoint(tmp_path)


def test_links_of_a_hub_cache_are_followed_and_safetensors_come_first(tmp_path):
    write_shards(tmp_path, {"a": "one", "b": "two", "c": "two"})
    (snapshot := tmp_path / "snapshot").mkdir()
    for file in tmp_path.glob("*.*"):
        (snapshot / file.name).symlink_to(file)
    (snapshot / "pytorch_model.bin").touch()
    assert [file.name for file in weight_files(snapshot)] == ["one.safetensors", "two.safetensors"]
    assert list(Checkpoint(snapshot).tensors) == ["a", "b", "c"]


def test_git_lfs_pointer_is_named(tmp_path):
    (tmp_path / "model.safetensors").write_text("version https://git-lfs.github.com/spec/v1\noid sha256:0\n")
    with pytest.raises(CheckpointError, match="git lfs pull"):
        Checkpoint(tmp_path)


def test_headers_need_no_torch():
    code = "import sys; import lmkin.checkpoints.reader as r; r.Checkpoint(sys.argv[1]); print('torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code, checkpoint("chatglm2-6b")], text=True) == "False\n"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le"])
def test_json_as_editors_save_it(encoding, tmp_path):
    (tmp_path / "c.json").write_bytes('\r\n{"名": [1,\r\n2]}\r\n\r\n'.encode(encoding))
    assert read_json(tmp_path / "c.json") == {"名": [1, 2]}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "is empty"),
        (b'{\n"a": }', "line 2"),
        (b'{\n\n"\xe9": 1}', "line 3 is not UTF-8"),
        (b"[]", "must hold a JSON object"),
        (b'{"a":' * 101 + b"1" + b"}" * 101, "nested more than 100"),
        (b"[" * 100_000, "nested more than 100"),
    ],
    ids=range(6),
)
def test_broken_json(content, message, tmp_path):
    (tmp_path / "c.json").write_bytes(content)
    with pytest.raises(CheckpointError, match=rf"c\.json .*{message}"):
        read_json(tmp_path / "c.json")


def test_fingerprint_follows_the_weights_and_nothing_else(tmp_path):
    def of(form, tensors):
        (folder := tmp_path / str(len(list(tmp_path.iterdir())))).mkdir()
        SAVERS[form](tensors, folder)
        return fingerprint(folder)

    weight, norm = torch.arange(24.0).view(4, 6).half(), torch.ones(6).half()
    original = of("safetensors", {"embed": weight, "norm": norm})
    extras = {"head": weight.float(), "rotary.inv_freq": torch.rand(3), "position_ids": torch.arange(4)[None]}
    assert of("zip", {"model.embed": weight.float(), "model.norm": norm.float(), **extras}) == original
    assert of("safetensors", {"embed": weight * 1.01, "norm": norm}) != original
    assert of("safetensors", {"embed": weight, "norm": norm * 2}) != original
    # Adapters in the wild hold these, so the value is pinned.
    assert original == "v1:d6c56bbf6a08ca63bf2ba636a3d3e874"
