"""The families on transformers' own classes, exported, against those classes."""

import gguf
import pytest
import torch
from transformers import AutoModelForCausalLM

import lmkin
from tests.export.llama_cpp import serve
from tests.families.modern import CONFIGS, write_modern

IDS = torch.randint(256, (1, 48), generator=torch.Generator().manual_seed(0))


def stock_logits(folder):
    with torch.no_grad():
        return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)(IDS).logits[0]


def export(folder, **options):
    return lmkin.export_model(folder, folder.with_suffix(".gguf"), "gguf", **options)[0]


def assert_llama_cpp_gives(file, logits, tolerance, lengths=(1, 15, 48)):
    with serve(file) as llama:
        for length in lengths:
            theirs, ours = llama.log_probabilities(IDS[0, :length].tolist(), 288, 64), logits[length - 1]
            assert (theirs - ours).std() < tolerance * ours.std(), length


def field(file, key):
    return next(one.contents() for name, one in gguf.GGUFReader(file).fields.items() if name.endswith(key))


@pytest.mark.parametrize("name", [name for name in CONFIGS if name != "mistral"])
def test_llama_cpp_computes_what_the_class_does(name, tmp_path):
    folder = write_modern(tmp_path / name, name)
    assert_llama_cpp_gives(export(folder), stock_logits(folder), 0.005)


def test_a_window_that_llama_cpp_lacks_caps_the_context(tmp_path, caplog):
    folder = write_modern(tmp_path / "model", "mistral")
    file = export(folder)
    assert field(file, ".context_length") == 16 and "sliding window" in caplog.text
    assert_llama_cpp_gives(file, stock_logits(folder), 0.005, lengths=(1, 14))
