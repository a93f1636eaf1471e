"""GGUF files and auto-gptq's file names in a hub's repository."""

import pytest
import torch

import lmkin
from lmkin.errors import HubError
from lmkin.host.resolve import resolve
from tests.export.llama_cpp import run_llama_cpp
from tests.packed.support import folder_of, logits_of
from tests.support import write_llama


@pytest.fixture(scope="module")
def file(tmp_path_factory):
    place = tmp_path_factory.mktemp("published")
    return lmkin.export_model(write_llama(place / "model"), place / "m.gguf", "gguf", low_bit="sym_int4")[0]


def publish(server, tmp_path, files):
    (tmp_path / "empty").mkdir()
    server.publish("someone/m-GGUF", tmp_path / "empty", **{"README.md": b"A model"} | files)


def fetched(server):
    return sorted({name for name in server.downloads if name.endswith(".gguf")})


@pytest.mark.parametrize("choice", ["/m.Q4_0.gguf", ":q4_0"])
def test_only_the_chosen_file_is_fetched_and_then_comes_from_the_cache(server, hub, file, tmp_path, choice):
    others = dict.fromkeys(("m.IQ4_0.gguf", "m.Q4_0_8_8.gguf", "mmproj-Q4_0.gguf"), b"other")
    publish(server, tmp_path, {"m.Q4_0.gguf": file.read_bytes(), "config.json": b"{}", **others})
    resolved = resolve(f"someone/m-GGUF{choice}", hub=hub, weights=False)
    assert resolved.model_id == "someone/m-GGUF/m.Q4_0.gguf" and fetched(server) == ["m.Q4_0.gguf"]
    server.requests.clear()
    assert resolve(resolved.model_id, hub=hub).gguf == resolved.gguf and not server.requests
    assert torch.equal(logits_of(resolved.gguf), logits_of(file))


def test_several_files_are_listed(server, hub, tmp_path):
    publish(server, tmp_path, {"m-Q4_0.gguf": b"one", "m-Q8_0.gguf": b"two"})
    for choice, problem in (("", "several GGUF files"), (":Q5_0", "no GGUF file Q5_0")):
        with pytest.raises(HubError, match=f"{problem}.*m-Q4_0.gguf, m-Q8_0.gguf"):
            resolve(f"someone/m-GGUF{choice}", hub=hub)
    assert not fetched(server)


def test_the_only_file_needs_no_name_and_may_be_split_in_a_folder(server, hub, file, tmp_path):
    run_llama_cpp("llama-gguf-split", "--split-max-tensors", 12, file, tmp_path / "m")
    parts = {f"Q4_0/{part.name}": part.read_bytes() for part in tmp_path.glob("*.gguf")}
    publish(server, tmp_path, parts)
    assert torch.equal(logits_of(resolve("someone/m-GGUF", hub=hub).gguf), logits_of(file))
    assert len(parts) == 2 and fetched(server) == sorted(parts)


def test_auto_gptqs_file_name(server, hub):
    server.publish("someone/m-GPTQ", folder_of("llama-gptq4-per-row"))
    folder = resolve("someone/m-GPTQ", hub=hub).folder
    assert torch.equal(logits_of(folder), logits_of(folder_of("llama-gptq4-per-row")))
