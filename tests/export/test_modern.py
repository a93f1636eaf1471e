"""The families on transformers' own classes, exported, against those classes."""

import gguf
import pytest
import torch
from transformers import AutoModelForCausalLM

import lmkin
from lmkin import lowbit
from lmkin.host.resolve import resolve
from tests.export.llama_cpp import serve
from tests.families.modern import CONFIGS, write_modern
from tests.support import read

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


def quantized(folder, low_bit="sym_int8"):
    model = lowbit.AutoModelForCausalLM.from_pretrained(folder, load_in_low_bit=low_bit)
    model.save_low_bit(folder.with_name("low"))
    return folder.with_name("low")


@pytest.mark.parametrize("name", ["qwen3_moe", "mixtral", "gemma3_text", "phi3"])
def test_a_low_bit_folder_gives_the_file_that_the_float_one_does(name, tmp_path):
    folder = write_modern(tmp_path / "float", name)
    direct, file = export(folder, low_bit="sym_int8"), export(quantized(folder))
    found, wanted = ({one.name: one for one in gguf.GGUFReader(path).tensors} for path in (file, direct))
    assert found.keys() == wanted.keys()
    assert all((found[key].data == one.data).all() for key, one in wanted.items() if key != "token_embd.weight")
    assert_llama_cpp_gives(file, stock_logits(folder), 0.1, lengths=(48,))


@pytest.mark.parametrize("name", CONFIGS)
def test_stock_export_keeps_the_class(name, tmp_path):
    folder = write_modern(tmp_path / "float", name, **({"sliding_window": None} if name == "mistral" else {}))
    AutoModelForCausalLM.from_pretrained(folder).save_pretrained(folder, save_original_format=name != "mixtral")
    (out,) = lmkin.export_model(folder, tmp_path / "stock", "transformers")
    assert torch.equal(stock_logits(out), stock_logits(folder))
    # transformers 4 reads only the older spelling.
    config = {key: value for key, value in read(out / "config.json").items() if key != "rope_parameters"}
    assert resolve(out).entry.ask("describe_decoder", config=config) == resolve(folder).architecture
    (out,) = lmkin.export_model(quantized(folder), tmp_path / "decoded", "transformers")
    found, wanted = (AutoModelForCausalLM.from_pretrained(one).state_dict() for one in (out, folder))
    for key, weight in wanted.items():  # Within one step of 8 bits.
        assert (found[key] - weight).abs().max() <= weight.abs().max() / 127, key


@pytest.mark.parametrize(
    ("name", "changes", "cause"),
    [
        ("qwen3_moe", {"norm_topk_prob": False}, "norm_topk_prob"),
        (
            "gemma3_text",
            {"layer_types": ["full_attention", "sliding_attention", "sliding_attention"]},
            "even intervals",
        ),
        ("qwen2", {"rope_scaling": {"type": "yarn", "factor": 2.0, "beta_fast": 8.0}}, "beta_fast"),
        ("qwen3_moe", {"attention_bias": True}, r"The nearest, llama, lacks qk_norms\."),
        ("gemma2", {"tie_word_embeddings": False}, r"The nearest, gemma2, needs tied_head\."),
    ],
)
def test_what_llama_cpp_would_compute_otherwise_is_refused(name, changes, cause, tmp_path):
    with pytest.raises(lmkin.LmkinError, match=cause):
        export(write_modern(tmp_path / "model", name, **changes))
