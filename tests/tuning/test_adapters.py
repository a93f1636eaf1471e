import shutil

import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM

import lmkin
from lmkin.compat.bitsandbytes import prepare_layers
from lmkin.errors import CheckpointError, UsageError
from lmkin.host.resolve import resolve
from tests.support import FAMILIES, VARIANTS, checkpoint, edit_json, expected_tensors, load_for_inference, write_llama
from tests.tuning.helpers import PAIRS, qwen_base, weights, write_examples

IDS = torch.arange(3, 20)[None]


def load(base, adapter, **options):
    return load_for_inference(resolve(base), adapter=str(adapter), **{"dtype": "float32", **options})


def logits(model, ids=IDS):
    with torch.no_grad():
        return model.eval()(input_ids=ids).logits


def random_adapter(base, folder, **config):
    torch.manual_seed(0)
    model = get_peft_model(base, LoraConfig(**{"target_modules": ["q_proj"], "task_type": "CAUSAL_LM", **config}))
    with torch.no_grad():
        for parameter in (p for p in model.parameters() if p.requires_grad):
            parameter += 0.1 * torch.randn_like(parameter)
    model.save_pretrained(folder)
    return model


@pytest.mark.parametrize("variant", [variant for variant in VARIANTS if "int4" not in variant])
def test_published_adapters_give_the_vendors_logits(variant):
    expected = expected_tensors(variant)
    model, _ = load(checkpoint(variant), FAMILIES / variant / "lora-all-linear")
    torch.testing.assert_close(
        logits(model, expected["input_ids"]), expected["lora_all_linear_logits"], atol=1e-4, rtol=0
    )


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize(
    "config",
    [
        {"trainable_token_indices": [4, 7]},
        {"trainable_token_indices": {"embed_tokens": [4, 7], "lm_head": [4, 7]}},
        {"trainable_token_indices": {"embed_tokens": [4], "lm_head": [9, 8]}},
        {"trainable_token_indices": {"lm_head": [9]}},
        {"modules_to_save": ["lm_head", "norm"]},
        {"target_modules": ["embed_tokens", "lm_head"]},
        {"use_dora": True, "bias": "all"},
        {"init_lora_weights": "pissa"},
    ],
)
def test_it_runs_as_it_did_in_training(tmp_path, tied, config):
    base = write_llama(tmp_path / "base", tie_word_embeddings=tied, attention_bias=True)
    stored = (base / "model.safetensors").read_bytes()
    live = random_adapter(AutoModelForCausalLM.from_pretrained(base), tmp_path / "adapter", **config)
    torch.testing.assert_close(logits(load(base, tmp_path / "adapter")[0]), logits(live), atol=1e-4, rtol=0)
    assert (base / "model.safetensors").read_bytes() == stored


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_an_adapter_brings_its_grown_vocabulary(tmp_path, llama):
    base, tokenizer = lmkin.build_model(llama)
    tokenizer.add_special_tokens({"eos_token": "<done>"})
    base.resize_token_embeddings(620, mean_resizing=False)
    live = random_adapter(base, tmp_path)
    tokenizer.save_pretrained(tmp_path)
    model, loaded = load(llama, tmp_path)
    torch.testing.assert_close(logits(model), logits(live))
    assert loaded.encode("a<done>") == tokenizer.encode("a<done>")
    assert tokenizer.eos_token_id in model.generation_config.eos_token_id


def test_the_base_is_quantised_as_it_was_in_training(tmp_path, data, llama):
    out = lmkin.tune(llama, data, tmp_path / "out", quant="fp4", max_steps=2, dtype="bfloat16").folder
    config = load(llama, out, dtype=None)[0].config.quantization_config
    assert (config.bnb_4bit_quant_type, config.bnb_4bit_use_double_quant) == ("fp4", True)
    assert config.bnb_4bit_compute_dtype == torch.bfloat16


def test_a_checkpoint_is_an_adapter_and_another_base_of_the_same_shape_is_caught(tmp_path, data, llama):
    out = lmkin.tune(llama, data, tmp_path / "out", max_steps=2, learning_rate=1e-2).folder
    model, tokenizer = load(shutil.copytree(llama, tmp_path / "moved"), out / "checkpoint-2")
    assert tokenizer.chat_template == (out / "chat_template.jinja").read_text()
    torch.testing.assert_close(logits(model), logits(PeftModel.from_pretrained(lmkin.build_model(llama, False), out)))
    other = write_llama(tmp_path / "other", initializer_range=0.1)
    with pytest.raises(UsageError, match="wrong base"):
        load(other, out)
    with pytest.raises(UsageError, match="wrong base"):
        lmkin.merge_adapter(other, out, tmp_path / "merged")


@pytest.mark.parametrize("quant", [None, "nf4"])
@pytest.mark.parametrize("variant", ["baichuan2-7b", "qwen-7b"])
def test_merging_gives_the_model_that_chats(tmp_path, data, variant, quant):
    settings = {"max_steps": 3, "learning_rate": 1e-2, "control_tokens": True, "dtype": "float32", "quant": quant}
    out = lmkin.tune(checkpoint(variant), data, tmp_path / "out", **settings).folder
    lmkin.merge_adapter(checkpoint(variant), out, tmp_path / "merged", dtype="float32")
    live, tokenizer = load(checkpoint(variant), out)
    prepare_layers(live, training=True)
    merged, merged_tokenizer = lmkin.build_model(tmp_path / "merged", torch_dtype="float32")
    ids = tokenizer.apply_chat_template([{"role": "user", "content": "a"}], return_tensors="pt").input_ids
    torch.testing.assert_close(logits(merged, ids), logits(live, ids), atol=1e-3, rtol=0)
    assert merged_tokenizer.chat_template == tokenizer.chat_template


NAME = "base_model.model.model.layers.1.self_attn.q_proj.lora_B.weight"


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda tensors: tensors.pop(NAME), "layers.1.self_attn.q_proj.lora_B .* is missing"),
        (lambda tensors: tensors.update({NAME.replace("q_", "k_"): torch.ones(2)}), "1 not in the model"),
        (lambda tensors: tensors.update({NAME: torch.ones(3, 8)}), r"should be \[64, 8\], and is \[3, 8\]"),
        (lambda tensors: tensors.update({NAME: torch.full((64, 8), torch.nan)}), "NaN"),
    ],
)
def test_no_tensor_is_skipped(tmp_path, llama, change, message):
    random_adapter(lmkin.build_model(llama, False), tmp_path)
    tensors = {name: tensor.clone() for name, tensor in weights(tmp_path).items()}
    change(tensors)
    save_file(tensors, tmp_path / "adapter_model.safetensors")
    with pytest.raises(CheckpointError, match=message):
        load(llama, tmp_path)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"init_lora_weights": "pissa_niter_4"}, "changes the base"),
        ({"megatron_config": {"a": 1}, "megatron_core": "this"}, "Megatron"),
        ({"peft_type": "NONSENSE"}, "no valid adapter config"),
        ({"target_modules": ["W_pack"]}, "does not fit this model"),
    ],
)
def test_a_config_that_cannot_be_followed_is_refused(tmp_path, llama, change, message):
    random_adapter(lmkin.build_model(llama, False), tmp_path)
    edit_json(tmp_path / "adapter_config.json", **change)
    with pytest.raises(lmkin.LmkinError, match=message):
        load(llama, tmp_path)


@pytest.mark.parametrize("variant", ["qwen-7b", "llama"])
def test_an_adapter_and_its_rows_work_on_a_low_bit_base(tmp_path, run_cli, variant):
    base = (
        qwen_base(tmp_path / "base")[0]
        if variant == "qwen-7b"
        else write_llama(tmp_path / "base", tie_word_embeddings=True)
    )
    data = write_examples(tmp_path / "data", PAIRS[:1])
    lmkin.tune(base, data, tmp_path / "out", max_steps=40, learning_rate=1e-2, control_tokens=True)
    asking = ["--adapter", tmp_path / "out", "--prompt", "Hello", "--temperature", 0, "--max-new-tokens", 12]
    assert run_cli("chat", base, "--low-bit", "sym_int8", *asking)[1] == "Good day\n"
    assert run_cli("quantize", base, tmp_path / "small", "--low-bit", "sym_int8")[0] == 0
    assert run_cli("chat", tmp_path / "small", *asking)[1] == "Good day\n"

    lmkin.tune(tmp_path / "small", data, tmp_path / "out", max_steps=40, learning_rate=1e-2, overwrite=True)
    assert run_cli("chat", tmp_path / "small", *asking)[1] == "Good day\n"
    with pytest.raises(UsageError, match="quantised already"):
        lmkin.tune(tmp_path / "small", data, tmp_path / "twice", qlora=True)
