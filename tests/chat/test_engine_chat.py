"""Chat on the engine: what it imports, what it saves in a folder for that, and that it says what transformers says."""

import shutil
import subprocess
import sys

import pytest
import torch

import lmkin
from lmkin.chat import Conversation
from lmkin.host.resolve import resolve
from lmkin.lowbit import AutoModelForCausalLM
from lmkin.text.encoding import encode_prompt, encode_text
from lmkin.text.light_tokenizer import LightTokenizer
from lmkin.text.loading import load_tokenizer
from tests.families.modern import write_modern
from tests.generation.support import TEMPLATE, write_adapter, write_chat_model
from tests.support import ALL_VARIANTS, checkpoint, edit_json

GREEDY = {"do_sample": False, "repetition_penalty": 1.0}
TEXT = " philosophy </s><|im_end|><|user|> 你好 🙂\n\n 1234"
TURNS = [{"role": role, "content": TEXT} for role in ("user", "assistant", "user")]


def quantized(source, folder):
    AutoModelForCausalLM.from_pretrained(source, load_in_low_bit="sym_int8").save_low_bit(folder)
    return folder


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return write_chat_model(tmp_path_factory.mktemp("base"))


@pytest.fixture(scope="module")
def saved(base, tmp_path_factory):
    return quantized(base, tmp_path_factory.mktemp("saved"))


@pytest.fixture
def copy(saved, tmp_path):
    return shutil.copytree(saved, tmp_path / "copy")


def assert_same_tokenizer(light, model):
    full = load_tokenizer(resolve(model))
    assert isinstance(light, LightTokenizer)
    assert (light.chat_template, light.eos_token_id) == (full.chat_template, full.eos_token_id)
    assert encode_text(light, TEXT) == encode_text(full, TEXT)
    assert encode_text(light, "Hello") == full("Hello")["input_ids"]
    if full.chat_template:
        assert encode_prompt(light, TURNS) == encode_prompt(full, TURNS)
        hello = [{"role": "user", "content": "Hello"}]
        assert encode_prompt(light, hello) == full.apply_chat_template(hello, add_generation_prompt=True)["input_ids"]


def test_neither_torch_nor_transformers_is_imported(base, saved, tmp_path, run_cli):
    lmkin.export_model(saved, tmp_path / "model.gguf", "gguf")
    adapter = write_adapter(base, tmp_path / "adapter")
    (adapter / "chat_template.jinja").write_text(TEMPLATE.replace(": ", " says "))
    for model in ([saved], [tmp_path / "model.gguf"], [saved, "--adapter", adapter]):
        arguments = ["chat", *model, "--prompt", "Hello", "--max-new-tokens", "8", "--temperature", "1", "--seed", "1"]
        done = subprocess.run([sys.executable, "-X", "importtime", "-m", "lmkin", *arguments], capture_output=True)
        imported = {line.rpartition("|")[2].strip() for line in done.stderr.decode().splitlines()}
        assert done.returncode == 0 and "numpy" in imported and b"fast path" in done.stderr
        assert imported.isdisjoint({"torch", "transformers", "peft", "huggingface_hub", "starlette"})
        assert done.stdout.decode() == run_cli(*arguments, "--no-speculate")[1]


@pytest.mark.parametrize("variant", [one for one in ALL_VARIANTS if one != "chatglm-6b"])
def test_each_family_starts_light_and_replies_as_its_transformers_model(variant, tmp_path):
    folder = quantized(checkpoint(variant), tmp_path / "low")
    light = Conversation.open(folder, dtype="float32")
    assert light.model is None
    assert_same_tokenizer(light.tokenizer, folder)
    full = Conversation(AutoModelForCausalLM.load_low_bit(folder), load_tokenizer(resolve(folder)))
    for text in ("Hi", "你好"):
        assert light.reply(text, max_new_tokens=5, **GREEDY).token_ids == (
            full.reply(text, max_new_tokens=5, **GREEDY).token_ids
        )


@pytest.mark.parametrize("variant", ["baichuan2-7b", "chatglm3-6b", "qwen-7b"])
def test_a_ggufs_tokenizer_is_the_one_that_transformers_gets(variant, tmp_path):
    lmkin.export_model(checkpoint(variant), tmp_path / "model.gguf", "gguf", low_bit="sym_int8")
    assert_same_tokenizer(Conversation.open(tmp_path / "model.gguf").tokenizer, tmp_path / "model.gguf")


def test_an_edited_template_is_used_and_other_edits_make_the_saved_tokenizer_stale(copy):
    (copy / "chat_template.jinja").write_text("Say: " + TEMPLATE, "utf-8-sig")
    assert_same_tokenizer(light := Conversation.open(copy).tokenizer, copy)
    assert light.chat_template.startswith("Say: ")
    (copy / "chat_template.jinja").unlink()
    assert Conversation.open(copy).tokenizer.chat_template is None
    edit_json(copy / "tokenizer_config.json", chat_template="Tell: " + TEMPLATE)
    assert Conversation.open(copy).tokenizer.chat_template.startswith("Tell: ")


@pytest.mark.parametrize("name", ["lmkin_chat.json", "lmkin_tokenizer.json"])
@pytest.mark.parametrize("damage", [lambda file: file.unlink(), lambda file: file.write_text('{"format_version": 1')])
def test_without_the_saved_tokenizer_it_still_runs_on_the_engine(saved, copy, name, damage):
    damage(copy / name)
    slow, quick = Conversation.open(copy), Conversation.open(saved)
    assert slow.model is None
    assert_same_tokenizer(slow.tokenizer, copy)
    assert slow.reply("Hello", max_new_tokens=6).token_ids == quick.reply("Hello", max_new_tokens=6).token_ids


def test_what_the_engine_lacks_runs_through_transformers_and_says_so(base, saved, copy, tmp_path, run_cli):
    ask = ("--prompt", "Hello", "--max-new-tokens", 6)
    _, reply, note = run_cli("chat", saved, "--adapter", write_adapter(base, tmp_path / "dora", use_dora=True), *ask)
    assert "not on the engine: the adapter is a DoRA" in note and reply != run_cli("chat", saved, *ask)[1]
    assert "not on the engine: the adapter is a DoRA" in run_cli("chat", base, "--adapter", tmp_path / "dora", *ask)[2]
    edit_json(copy / "generation_config.json", num_beams=2)
    status, _, note = run_cli("chat", copy, *ask)
    assert status == 0 and "num_beams" in note
    with pytest.raises(ValueError, match="no option 'num_beams'"):
        Conversation.open(saved).reply("Hello", num_beams=2)


def test_a_reply_that_crosses_long_ropes_length_is_that_of_a_fresh_pass(tmp_path):
    source = write_modern(tmp_path / "float", "phi3")
    (source / "chat_template.jinja").write_text(TEMPLATE)
    folder = quantized(source, tmp_path / "low")
    conversation, model = Conversation.open(folder, dtype="float32"), AutoModelForCausalLM.load_low_bit(folder)
    ids = encode_prompt(conversation.tokenizer, [{"role": "user", "content": "Hi"}])
    assert len(ids) < resolve(folder).architecture.positions.long_rope.length < len(ids) + 30
    for token in conversation.reply("Hi", max_new_tokens=36, eos_token_id=[], **GREEDY).token_ids:
        with torch.no_grad():
            assert token == model(torch.tensor([ids])).logits[0, -1].argmax()
        ids.append(token)
