"""save_low_bit, load_low_bit and `lmkin quantize`."""

import json
import shutil
import subprocess
import sys

import gguf
import pytest
import torch
import transformers
from safetensors import safe_open
from safetensors.torch import load_file, save_file

import lmkin
from lmkin.errors import CheckpointError, StorageError, UsageError
from lmkin.lowbit import AutoModel, AutoModelForCausalLM, runtime_info
from lmkin.weights.block_formats import FORMATS
from tests.lowbit.support import TYPES, random_ids
from tests.support import VARIANTS, checkpoint, edit_json, read, write_llama

load_low_bit = AutoModelForCausalLM.load_low_bit
DOWN = "model.layers.1.mlp.down_proj.weight"


def quantized(folder, low_bit="sym_int4", **options):
    return AutoModelForCausalLM.from_pretrained(folder, load_in_low_bit=low_bit, **options)


def logits(model):
    with torch.no_grad():
        return model(random_ids(2, 7)).logits


@pytest.fixture
def saved(llama, tmp_path):
    quantized(llama).save_low_bit(tmp_path / "saved")
    return tmp_path / "saved"


@pytest.mark.parametrize(("variant", "low_bit"), list(zip(VARIANTS, TYPES * 3, strict=False)))
def test_every_family_comes_back_identical(variant, low_bit, tmp_path, monkeypatch):
    model = quantized(checkpoint(variant), low_bit)
    model.save_low_bit(tmp_path / "any-name", max_shard_size="40KB")
    assert (tmp_path / "any-name" / "model.safetensors.index.json").is_file()
    monkeypatch.delattr("lmkin.modeling.lowbit.formats.quantize")
    random_state = torch.get_rng_state()
    again = load_low_bit(tmp_path / "any-name", trust_remote_code=True)
    assert torch.equal(torch.get_rng_state(), random_state), "something was initialised"
    assert torch.equal(logits(again), logits(model))
    assert again.generation_config.eos_token_id == model.generation_config.eos_token_id
    through_registry, tokenizer, _ = lmkin.get_model_tokenizer(tmp_path / "any-name")
    assert torch.equal(logits(through_registry), logits(model))
    assert tokenizer("Hello 你好") == lmkin.get_model_tokenizer(checkpoint(variant), load_model=False)[1]("Hello 你好")


def test_a_new_process_gives_identical_logits(llama, saved, tmp_path):
    code = (
        "import sys, torch; from lmkin.lowbit import AutoModelForCausalLM; torch.set_grad_enabled(False); "
        "torch.save(AutoModelForCausalLM.load_low_bit(sys.argv[1])(torch.load(sys.argv[2])).logits, sys.argv[2])"
    )
    torch.save(random_ids(2, 7), tmp_path / "exchange")
    subprocess.run([sys.executable, "-c", code, saved, tmp_path / "exchange"], check=True)
    assert torch.equal(torch.load(tmp_path / "exchange"), logits(quantized(llama)))


@pytest.mark.parametrize("low_bit", TYPES)
def test_the_files_are_as_the_format_page_says(llama, tmp_path, low_bit):
    model = quantized(llama, low_bit)
    model.save_low_bit(tmp_path)
    record = {"format_version": 1, "type": low_bit, "dtype": "float32"}
    assert read(tmp_path / "config.json") == read(llama / "config.json") | {"lmkin_low_bit": record}
    with safe_open(tmp_path / "model.safetensors", "np") as file:
        assert json.loads(file.metadata()["lmkin_low_bit"])[DOWN] == {"type": low_bit, "shape": [64, 96]}
        values = gguf.dequantize(file.get_tensor(DOWN), gguf.GGMLQuantizationType[FORMATS[low_bit].ggml_name])
    assert values.tolist() == model.get_parameter(DOWN).tolist()


def test_the_files_do_not_depend_on_the_cpu(llama, saved, tmp_path, instruction_set):
    quantized(llama).save_low_bit(tmp_path / "forced")
    assert (tmp_path / "forced" / "model.safetensors").read_bytes() == (saved / "model.safetensors").read_bytes()


@pytest.mark.parametrize(
    "options", [{"torch_dtype": "bfloat16"}, {"modules_to_not_convert": ["lm_head", "up_proj"]}, {"rms_norm_eps": 0.1}]
)
@pytest.mark.parametrize("tied", [False, True])
def test_options_are_saved_too(tmp_path, options, tied):
    model = quantized(write_llama(tmp_path / "float", tie_word_embeddings=tied), **options)
    model.generation_config.repetition_penalty = 1.25
    model.save_low_bit(tmp_path / "saved")
    shutil.rmtree(tmp_path / "float")
    again = load_low_bit(tmp_path / "saved")
    assert torch.equal(logits(again), logits(model))
    assert (again.lm_head.weight is again.model.embed_tokens.weight) == tied
    assert again.generation_config.repetition_penalty == 1.25


def test_the_tokenizer_is_saved_though_the_source_is_gone(tmp_path):
    source = write_llama(tmp_path / "float")
    (source / "chat_template.jinja").write_text("{{ messages[0].content }}!")
    model, ids = quantized(source), lmkin.get_model_tokenizer(source, load_model=False)[1].encode("the cat")
    shutil.rmtree(source)
    model.save_low_bit(tmp_path / "saved")
    tokenizer = lmkin.get_model_tokenizer(tmp_path / "saved", load_model=False)[1]
    assert (tokenizer.encode("the cat"), tokenizer.chat_template) == (ids, "{{ messages[0].content }}!")


@pytest.mark.parametrize("width", [32, 40])
def test_transposed_layers(tmp_path, width):
    config = transformers.GPT2Config(vocab_size=128, n_embd=width, n_layer=1, n_head=2, initializer_range=0.1)
    torch.manual_seed(0)
    original = transformers.GPT2LMHeadModel(config).eval()
    original.save_pretrained(tmp_path / "float")
    model = quantized(tmp_path / "float", "sym_int8")
    assert (logits(model) - logits(original)).norm() < 0.03 * logits(original).norm()
    model.transformer.h[0].attn.c_proj.weight.data.mul_(2)  # Makes a square layer float again.
    model.save_low_bit(tmp_path / "saved")
    torch.testing.assert_close(logits(load_low_bit(tmp_path / "saved")), logits(model), atol=0.02, rtol=0)
    hidden = AutoModel.load_low_bit(tmp_path / "saved")(random_ids(1, 4))[0]
    torch.testing.assert_close(hidden, model.transformer(random_ids(1, 4))[0], atol=0.05, rtol=0)


def test_saving_again_replaces_the_weights_and_keeps_the_users_files(llama, saved):
    (saved / "notes.txt").write_text("mine")
    load_low_bit(saved).save_low_bit(saved, max_shard_size="40KB")
    quantized(llama, "sym_int8").save_low_bit(saved)
    assert runtime_info(load_low_bit(saved)).low_bit == "sym_int8"
    assert [file.name for file in saved.glob("model*")] == ["model.safetensors"]
    assert (saved / "notes.txt").read_text() == "mine"


def test_saving_never_destroys_another_model(llama, saved, tmp_path):
    other = quantized(checkpoint("qwen-7b"))
    for target in (saved, write_llama(tmp_path / "float")):
        before = sorted(target.iterdir())
        with pytest.raises(UsageError, match="not empty"):
            other.save_low_bit(target)
        assert sorted(target.iterdir()) == before
    with pytest.raises(UsageError, match="is the input"):
        quantized(llama).save_low_bit(llama, overwrite=True)
    other.save_low_bit(saved, overwrite=True)
    assert load_low_bit(saved).config.model_type == "qwen"


def test_a_failed_save_leaves_the_old_folder(llama, saved, monkeypatch):
    def full_disk(*_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr("lmkin.modeling.lowbit.saving.write_json", full_disk)
    with pytest.raises(StorageError, match="disk filled up"):
        quantized(llama, "sym_int8").save_low_bit(saved)
    assert list(saved.parent.iterdir()) == [saved]
    assert runtime_info(load_low_bit(saved)).low_bit == "sym_int4"


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_json_that_an_editor_saved_again(llama, saved, encoding):
    edit_json(saved / "generation_config.json", top_k=7)
    for file in saved.glob("*.json"):
        file.write_text(json.dumps(read(file), indent=1), encoding=encoding, newline="\r\n")
    model = load_low_bit(saved)
    assert torch.equal(logits(model), logits(quantized(llama)))
    assert model.generation_config.top_k == 7


def test_the_wrong_call_for_a_folder(llama, saved):
    with pytest.raises(UsageError, match="holds a float model"):
        load_low_bit(llama)
    with pytest.raises(UsageError, match=r"already low-bit \(sym_int4\)"):
        quantized(saved, "sym_int8")
    with pytest.raises(UsageError, match="is sym_int4"):
        load_low_bit(saved, load_in_low_bit="sym_int8")
    assert runtime_info(AutoModelForCausalLM.from_pretrained(saved)).low_bit == "sym_int4"


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"lmkin_low_bit": {"format_version": 3, "type": "new"}}, "version 3.*Upgrade lmkin"),
        ({"lmkin_low_bit": {"format_version": "1", "type": "sym_int4"}}, "no valid format_version"),
        ({"lmkin_low_bit": "sym_int4"}, "no valid format_version"),
        ({"lmkin_low_bit": {"format_version": 1, "type": ["nf4"]}}, "no valid block type"),
        ({"intermediate_size": 90}, r"down_proj.weight is \[64, 96\], not \[64, 90\]"),
        ({"num_hidden_layers": 3}, "Missing: model.layers.2"),
    ],
)
def test_a_wrong_config(saved, change, message):
    edit_json(saved / "config.json", **change)
    with pytest.raises(CheckpointError, match=message):
        load_low_bit(saved)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda tensors, _: tensors.update({DOWN: tensors[DOWN][:, :-18].contiguous()}), "down_proj.* wrong size"),
        (lambda tensors, _: tensors.update({DOWN: tensors[DOWN].flatten()}), "down_proj.* wrong size"),
        (lambda tensors, _: tensors.update({DOWN: tensors[DOWN].float()}), "down_proj.* wrong size"),
        (lambda tensors, _: tensors.pop(DOWN), "lacks .*down_proj"),
        (lambda tensors, _: tensors[DOWN].fill_(255), "down_proj.* damaged"),
        (lambda _, manifest: manifest[DOWN].update(type="sym_int8"), "down_proj.* wrong size"),
        (lambda _, manifest: manifest[DOWN].update(shape=[64, 2**70]), "down_proj.* wrong size"),
        (lambda _, manifest: manifest[DOWN].update(shape=[-64, 96]), "no valid type and shape"),
        (lambda _, manifest: manifest.pop(DOWN), "down_proj.* uint8"),
    ],
)
def test_wrong_tensors(saved, spoil, message):
    file = saved / "model.safetensors"
    with safe_open(file, "pt") as opened:
        manifest = json.loads(opened.metadata()["lmkin_low_bit"])
    tensors = {name: tensor.clone() for name, tensor in load_file(file).items()}
    spoil(tensors, manifest)
    save_file(tensors, file, {"lmkin_low_bit": json.dumps(manifest)})
    with pytest.raises(CheckpointError, match=message):
        load_low_bit(saved)


def test_quantize_then_chat(run_cli, tmp_path):
    source, out = checkpoint("chatglm3-6b"), tmp_path / "out"
    status, printed, _ = run_cli("quantize", source, out, "--low-bit", "asym_int5")
    assert (status, printed.split(",")[0]) == (0, f"Wrote {out}: asym_int5")
    options = "--prompt", "Hello", "--max-new-tokens", "6", "--temperature", "0"
    from_folder, on_the_fly = (
        run_cli("chat", out, *options),
        run_cli("chat", source, "--low-bit", "asym_int5", *options),
    )
    assert from_folder[:2] == on_the_fly[:2]
    assert from_folder[0] == 0
    assert "fast path" in from_folder[2]


def test_quantize_refuses_mistakes(run_cli, llama, saved, tmp_path):
    for arguments, message in [
        ((llama, tmp_path / "new", "--low-bit", "int3"), "asym_int5"),
        ((llama, tmp_path / "new", "--keep-float", "lm_haed"), "no module called 'lm_haed'"),
        ((llama, saved), "not empty"),
        ((llama, llama, "--overwrite"), "is the input"),
        ((saved, tmp_path / "new"), "already low-bit"),
    ]:
        status, printed, errors = run_cli("quantize", *arguments)
        assert (status, printed) == (1, "")
        assert message in errors
    assert not (tmp_path / "new").exists()
