"""Every family that can be exported comes back from its file as the same model."""

import gguf
import pytest
import torch

import lmkin
from lmkin.host.resolve import resolve
from tests.export.llama_cpp import serve
from tests.export.test_gguf import with_random_weights
from tests.families.modern import CONFIGS, write_modern
from tests.packed.support import TEXTS, logits_of, rewritten
from tests.support import ALL_VARIANTS, checkpoint, copy_of, write_llama

# llama.cpp has no such network, or has it only at its real depth.
NOT_EXPORTED = ("13b", "chatglm-6b")
MESSAGES = [{"role": role, "content": f"the {role}"} for role in ("user", "assistant", "user")]


def export(folder, tmp_path, **options):
    return lmkin.export_model(folder, tmp_path / "model.gguf", "gguf", **options)[0]


def assert_same_model(file, folder, length=48):
    """The file holds float16, which moves a logit by up to a few thousandths of their spread."""
    ours, original = logits_of(file, length), logits_of(folder, length)
    assert (ours - original).std() < 0.003 * original.std()


@pytest.mark.parametrize("name", CONFIGS)
def test_todays_families(name, tmp_path, caplog):
    folder = write_modern(tmp_path / name, name)
    file = export(folder, tmp_path)
    caplog.clear()
    assert_same_model(file, folder, length=16 if name == "mistral" else 48)
    assert not caplog.text
    assert resolve(file).config["model_type"] == ("llama" if name == "mistral" else CONFIGS[name]["model_type"])


@pytest.mark.parametrize("variant", [one for one in ALL_VARIANTS if not any(word in one for word in NOT_EXPORTED)])
def test_the_older_families_with_their_chats(variant, tmp_path):
    file = export(checkpoint(variant), tmp_path)
    assert_same_model(file, checkpoint(variant), length=16)
    ours, original = (lmkin.get_model_tokenizer(source, load_model=False)[1] for source in (file, checkpoint(variant)))
    assert bool(ours.chat_template) == bool(original.chat_template)
    if original.chat_template:
        ids = [one.apply_chat_template(MESSAGES, add_generation_prompt=True)["input_ids"] for one in (ours, original)]
        assert ids[0] == ids[1]


@pytest.mark.parametrize("low_bit", [None, "sym_int8"])
def test_alibi_and_a_normalised_head(tmp_path, low_bit):
    folder = with_random_weights(copy_of("baichuan2-13b", tmp_path / "model"), num_hidden_layers=40)
    ours, original = logits_of(export(folder, tmp_path, low_bit=low_bit)), logits_of(folder)
    assert (ours - original).std() < (0.02 if low_bit else 0.003) * original.std()


@pytest.mark.parametrize("variant", ["baichuan2-7b", "chatglm3-6b", "qwen-7b", "llama"])
def test_ids_are_llama_cpps(variant, tmp_path):
    file = export(write_llama(tmp_path / "llama") if variant == "llama" else checkpoint(variant), tmp_path)
    tokenizer = lmkin.get_model_tokenizer(file, load_model=False)[1]
    with serve(file) as llama:
        for text in TEXTS:
            assert tokenizer.encode(text) == llama.encode(text, add_special=True), text


def test_the_first_qwen_as_llama_cpps_converter_writes_it(tmp_path):
    """Its architecture is `qwen`, with one tensor for q, k and v, and twice the MLP's width in its keys."""
    ours = export(checkpoint("qwen-7b"), tmp_path)

    def fuse(tensors):
        for name in [name for name in tensors if ".attn_q." in name]:
            parts = [torch.tensor(tensors.pop(name.replace("_q.", f"_{role}."))) for role in "qkv"]
            tensors[name.replace("_q.", "_qkv.")] = torch.cat(parts).numpy()

    absent = dict.fromkeys(("attention.key_length", "attention.value_length", "attention.head_count_kv", "vocab_size"))
    width = 2 * gguf.GGUFReader(ours).fields["qwen2.feed_forward_length"].contents()
    theirs = rewritten(ours, tmp_path / "theirs.gguf", "qwen", absent | {"feed_forward_length": width}, edit=fuse)
    with serve(theirs) as llama:
        expected = llama.log_probabilities(list(range(10, 26)), logits_of(ours).shape[-1], 64)
    found = logits_of(theirs, ids=range(10, 26))[-1]
    assert (found - expected).std() < 0.005 * found.std()
