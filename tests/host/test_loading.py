"""`get_model_tokenizer`: names, folders, and checkpoints that must be refused."""

import os

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import BitsAndBytesConfig

import lmkin
from lmkin.host.dispatch import find_name
from tests.support import SMOLLM, checkpoint, copy_of, edit_json, expected_tensors, write_llama

TABLE = [
    ("baichuan-7b", "baichuan-inc/baichuan-7B", "v1.0.7", "baichuan-inc/Baichuan-7B", "float16", "W_pack"),
    ("baichuan-13b", "baichuan-inc/Baichuan-13B-Base", "v1.0.3", None, "bfloat16", "W_pack"),
    ("baichuan2-7b-chat", "baichuan-inc/Baichuan2-7B-Chat", None, None, "bfloat16", "W_pack"),
    ("chatglm2-6b", "ZhipuAI/chatglm2-6b", "v1.0.6", "zai-org/chatglm2-6b", "float16", "query_key_value"),
    ("chatglm3-6b-32k", "ZhipuAI/chatglm3-6b-32k", None, "zai-org/chatglm3-6b-32k", "float16", "query_key_value"),
    ("llama2-7b", "modelscope/Llama-2-7b-ms", "v1.0.2", "meta-llama/Llama-2-7b-hf", "float16", "q_proj k_proj v_proj"),
    (
        "llama2-13b",
        "modelscope/Llama-2-13b-ms",
        "v1.0.2",
        "meta-llama/Llama-2-13b-hf",
        "float16",
        "q_proj k_proj v_proj",
    ),
    (
        "llama2-70b-chat",
        "modelscope/Llama-2-70b-chat-ms",
        None,
        "meta-llama/Llama-2-70b-chat-hf",
        "float16",
        "q_proj k_proj v_proj",
    ),
    (
        "openbuddy-llama2-13b",
        "OpenBuddy/openbuddy-llama2-13b-v8.1-fp16",
        "v1.0.0",
        None,
        "float16",
        "q_proj k_proj v_proj",
    ),
    ("qwen-7b", "QWen/qwen-7b", "v1.0.0", "Qwen/Qwen-7B", "bfloat16", "c_attn"),
    ("qwen-1.8b-chat", "Qwen/Qwen-1_8B-Chat", None, None, "bfloat16", "c_attn"),
]


@pytest.mark.parametrize(("name", "modelscope_id", "revision", "huggingface_id", "dtype", "targets"), TABLE)
def test_the_table(name, modelscope_id, revision, huggingface_id, dtype, targets):
    entry = find_name(name.upper().replace("-", "_"))
    assert entry.sources() == {
        "huggingface": lmkin.ModelSource(model_id=huggingface_id or modelscope_id),
        "modelscope": lmkin.ModelSource(model_id=modelscope_id, revision=revision),
    }
    assert (entry.spec.dtype, lmkin.lora_targets(name)) == (dtype, targets.split())


@pytest.mark.parametrize("name", ["qwen-7", "qwen7b", "qwen 7b"])
def test_an_unknown_name_gets_the_closest_ones(name):
    with pytest.raises(ValueError, match="Closest names: qwen-7b") as raised:
        lmkin.get_model_tokenizer(name)
    assert isinstance(raised.value, lmkin.LmkinError)


def test_folders_that_are_no_model(tmp_path):
    for location, message in (
        (str(tmp_path / "absent"), "not there"),
        (tmp_path, r"no config\.json"),
        (checkpoint("qwen-7b") / "config.json", "a file"),
        (checkpoint("qwen-7b").parent / "lora-default", "an adapter"),
    ):
        with pytest.raises(lmkin.LmkinError, match=message):
            lmkin.get_model_tokenizer(location)


def test_dtypes(tmp_path):
    folder = write_llama(tmp_path)
    assert lmkin.get_model_tokenizer(folder)[0].dtype == torch.float32
    assert lmkin.get_model_tokenizer("llama2-7b", model_dir=folder)[0].dtype == torch.float16
    assert lmkin.get_model_tokenizer("llama2-7b", "auto", model_dir=folder)[0].dtype == torch.float32
    assert lmkin.get_model_tokenizer(folder, "BF16")[0].dtype == torch.bfloat16
    with pytest.raises(ValueError, match="int8"):
        lmkin.get_model_tokenizer(folder, "int8")


def test_keywords_reach_from_pretrained():
    model = lmkin.get_model_tokenizer(checkpoint("qwen-7b"), attn_implementation="eager", use_cache=False)[0]
    assert (model.config._attn_implementation, model.config.use_cache) == ("eager", False)
    with pytest.raises(ValueError, match=r"'load_in_4bit'.*lmkin\.lowbit"):
        lmkin.get_model_tokenizer(checkpoint("qwen-7b"), load_in_4bit=True)


def test_a_folder_of_another_architecture():
    with pytest.raises(ValueError, match="holds a 'qwen' model, but llama2-7b is a 'llama' model"):
        lmkin.get_model_tokenizer("llama2-7b", model_dir=checkpoint("qwen-7b"))


@pytest.mark.parametrize("quantized", [False, True])
@pytest.mark.parametrize("fault", ["missing", "extra", "misshapen", "integer", "missing-and-extra"])
def test_a_wrong_tensor_is_named(tmp_path, fault, quantized):
    path, name = write_llama(tmp_path) / "model.safetensors", "model.layers.1.mlp.up_proj.weight"
    tensors = load_file(path)
    if "missing" in fault:
        del tensors[name]
    if fault == "missing-and-extra":
        tensors["stray.weight"] = torch.ones(2)
    elif fault == "extra":
        tensors[name := "model.layers.2.mlp.up_proj.weight"] = torch.ones(2)
    elif fault != "missing":
        tensors[name] = tensors[name][1:].clone() if fault == "misshapen" else tensors[name].to(torch.int8)
    save_file(tensors, path)
    options = {"quantization_config": BitsAndBytesConfig(load_in_4bit=True)} if quantized else {}
    with pytest.raises(ValueError, match=name):
        lmkin.get_model_tokenizer(tmp_path, **options)


def test_a_packed_tensor_of_the_wrong_size_is_named(tmp_path):
    model = lmkin.get_model_tokenizer(write_llama(tmp_path), quantization_config=BitsAndBytesConfig(load_in_4bit=True))[
        0
    ]
    model.save_pretrained(tmp_path)
    ids, name = torch.tensor([[5, 6]]), "model.layers.0.mlp.up_proj.weight"
    torch.testing.assert_close(lmkin.get_model_tokenizer(tmp_path)[0](ids).logits, model(ids).logits)
    tensors = {key: value.clone() for key, value in load_file(tmp_path / "model.safetensors").items()}
    save_file({**tensors, name: tensors[name][32:].clone()}, tmp_path / "model.safetensors")
    with pytest.raises(ValueError, match=name):
        lmkin.get_model_tokenizer(tmp_path)


def test_a_truncated_file_and_a_missing_shard(tmp_path):
    shard = copy_of("qwen-7b", tmp_path / "model") / "model-00003-of-00003.safetensors"
    shard.write_bytes(shard.read_bytes()[:-100])
    with pytest.raises(ValueError, match=r"transformer\.\S+weight"):
        lmkin.get_model_tokenizer(shard.parent)
    shard.unlink()
    with pytest.raises(ValueError, match=shard.name):
        lmkin.get_model_tokenizer(shard.parent)


def test_no_code_in_a_checkpoint_runs(tmp_path):
    class Payload:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    folder = copy_of("baichuan-7b", tmp_path / "model")
    for name in ("modeling_baichuan.py", "configuration_baichuan.py", "tokenization_baichuan.py"):
        (folder / name).write_text(f"import os; os.mkdir({str(tmp_path / 'ran')!r})")
    lmkin.get_model_tokenizer(folder, trust_remote_code=True)
    torch.save({"lm_head.weight": Payload()}, folder / "pytorch_model.bin")
    with pytest.raises(ValueError, match="mkdir"):
        lmkin.get_model_tokenizer(folder)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_files_saved_by_a_windows_editor(tmp_path, encoding):
    folder = copy_of("qwen-7b", tmp_path / "model")
    for path in folder.glob("*.json"):
        path.write_text(path.read_text(), encoding=encoding, newline="\r\n")
    model, _, model_dir = lmkin.get_model_tokenizer(folder, "float32")
    expected = expected_tensors("qwen-7b")
    torch.testing.assert_close(model(expected["input_ids"]).logits, expected["logits"], atol=1e-4, rtol=0)
    assert model.generation_config.top_p == 0.8 and model.name_or_path == model_dir == str(folder)


def test_a_model_without_a_plugin_and_one_that_nobody_knows(tmp_path):
    folder = write_llama(tmp_path)
    edit_json(folder / "config.json", model_type="mistral", auto_map={"AutoModelForCausalLM": "absent.Model"})
    model, tokenizer, _ = lmkin.get_model_tokenizer(folder, trust_remote_code=True)
    assert type(model).__name__ == "MistralForCausalLM" and tokenizer.pad_token == tokenizer.eos_token
    edit_json(folder / "config.json", "auto_map", model_type="unheard-of")
    with pytest.raises(ValueError, match=r"'unheard-of'.*plugin"):
        lmkin.get_model_tokenizer(folder)


def test_a_tokenizer_without_a_vocabulary_or_an_end_token(tmp_path):
    folder = write_llama(tmp_path)
    edit_json(folder / "tokenizer_config.json", legacy=False, eos_token=None)
    with pytest.raises(ValueError, match="no end token"):
        lmkin.get_model_tokenizer(folder, load_model=False)
    (folder / "tokenizer.model").unlink()
    with pytest.raises(ValueError, match="vocabulary"):
        lmkin.get_model_tokenizer(folder, load_model=False)


@pytest.mark.real_model
def test_a_llama_shaped_model_keeps_what_is_its_own():
    from tokenizers import Tokenizer
    from transformers import AutoTokenizer

    model, tokenizer, folder = lmkin.get_model_tokenizer(SMOLLM)
    assert tokenizer.chat_template == AutoTokenizer.from_pretrained(folder).chat_template
    text = " a 123\n\n1.  2"
    assert tokenizer.encode(text) == Tokenizer.from_file(f"{folder}/tokenizer.json").encode(text).ids
    assert model.dtype == torch.bfloat16 and lmkin.lora_targets(SMOLLM) == ["q_proj", "k_proj", "v_proj"]


@pytest.mark.real_model
def test_gpt2_loads_through_the_defaults():
    model, tokenizer, _ = lmkin.get_model_tokenizer("distilbert/distilgpt2")
    ids = model.generate(**tokenizer("one, two, three,", return_tensors="pt"), max_new_tokens=1)
    assert tokenizer.decode(ids[0]).endswith("four")


@pytest.mark.parametrize("options", [(), ("--low-bit", "sym_int8")])
@pytest.mark.parametrize(
    ("changes", "cause"),
    [({"rope_parameters": {"rope_type": "made-up"}}, "'made-up'"), ({"num_key_value_heads": 0}, "num_key_value_heads")],
)
def test_a_config_that_transformers_cannot_build_is_named(tmp_path, run_cli, options, changes, cause):
    edit_json(write_llama(tmp_path) / "config.json", **changes)
    status, _, errors = run_cli("chat", tmp_path, "--prompt", "Hi", *options)
    assert status == 1 and "config.json" in errors and cause in errors
