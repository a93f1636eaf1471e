"""Every family's network against what its vendor's code computed."""

import copy
from functools import cache

import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from torch.testing import assert_close
from transformers import pipeline

import lmkin
from lmkin.host.resolve import resolve
from lmkin.modeling.classes import load_config
from tests.support import (
    ALL_VARIANTS,
    checkpoint,
    copy_of,
    edit_json,
    expected_tensors,
    load_for_inference,
    read,
    real_folder,
    reference,
)

every_variant = pytest.mark.parametrize("variant", ALL_VARIANTS)
GREEDY = {"do_sample": False, "repetition_penalty": 1.0, "max_new_tokens": 12}


def load(variant, dtype=torch.float32, **options):
    return lmkin.get_model_tokenizer(checkpoint(variant), dtype, **options)[0]


shared = cache(load)


def assert_logits(model, expected, key="logits"):
    with torch.no_grad():
        assert_close(model(input_ids=expected["input_ids"]).logits, expected[key], atol=1e-4, rtol=0)


@every_variant
@pytest.mark.parametrize("attention", ["eager", "sdpa"])
def test_logits_alone_and_left_padded(variant, attention):
    model, expected = load(variant, attn_implementation=attention), expected_tensors(variant)
    assert_logits(model, expected)
    real = expected["batch_attention_mask"].bool()
    for positions in (expected["batch_position_ids"], None):
        logits = model(expected["batch_input_ids"], expected["batch_attention_mask"], positions).logits
        assert logits.isfinite().all()
        assert_close(logits[real], expected["batch_logits"][real], atol=1e-4, rtol=0)


@every_variant
@pytest.mark.parametrize("options", [{}, {"use_cache": False}, {"cache_implementation": "static"}], ids=str)
def test_greedy_tokens_alone_and_left_padded(variant, options):
    model, expected = shared(variant), expected_tensors(variant)
    alone = model.generate(
        expected["input_ids"], attention_mask=torch.ones_like(expected["input_ids"]), **GREEDY, **options
    )
    assert alone.tolist() == expected["greedy_ids"].tolist()
    batch = model.generate(
        expected["batch_input_ids"], attention_mask=expected["batch_attention_mask"], **GREEDY, **options
    )
    assert batch.tolist() == expected["batch_greedy_ids"].tolist()


@pytest.mark.parametrize("variant", ["qwen-7b", "qwen-7b-aug2023", "internlm2_5-7b"])
def test_long_context_alone_and_in_one_batch(variant):
    model, expected, cases = shared(variant), expected_tensors(variant), ("crossing", "long", "longer")
    prompts = [expected[f"{case}_input_ids"][0] for case in cases]
    for rows in ([0], [1], [2], [0, 1, 2]):
        pad = torch.nn.utils.rnn.pad_sequence
        ids = pad([prompts[row] for row in rows], batch_first=True, padding_side="left")
        mask = pad([torch.ones_like(prompts[row]) for row in rows], batch_first=True, padding_side="left")
        output = model.generate(ids, attention_mask=mask, output_logits=True, return_dict_in_generate=True, **GREEDY)
        wanted = torch.cat([expected[f"{cases[row]}_step_logits"] for row in rows])
        assert_close(torch.stack(output.logits, dim=1), wanted, atol=1e-4, rtol=0)


def test_qwen_length_corrections_are_off_in_training(tmp_path):
    plain = copy_of("qwen-7b", tmp_path / "plain")
    edit_json(plain / "config.json", use_dynamic_ntk=False, use_logn_attn=False)
    ids = expected_tensors("qwen-7b")["longer_input_ids"]
    uncorrected = lmkin.get_model_tokenizer(plain, "float32")[0](ids).logits
    assert_close(load("qwen-7b").train()(ids).logits, uncorrected)
    assert not torch.allclose(shared("qwen-7b")(ids).logits, uncorrected, atol=0.01)


@every_variant
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float16, 0.01), (torch.bfloat16, 0.06)])
def test_half_precision(variant, dtype, tolerance):
    model, expected = load(variant, dtype), expected_tensors(variant)
    real = expected["batch_attention_mask"].bool()
    logits = model(expected["batch_input_ids"], expected["batch_attention_mask"]).logits
    assert logits.dtype == dtype and logits.isfinite().all()
    wanted = expected["batch_logits"][real]
    assert (logits[real] - wanted).norm() < tolerance * wanted.norm()


@every_variant
def test_loss_embeddings_and_gradient_checkpointing(variant):
    no_dropout = dict.fromkeys(("attn_pdrop", "embd_pdrop", "resid_pdrop"), 0.0) if variant == "codeshell-7b" else {}
    model, expected = load(variant, **no_dropout).train(), expected_tensors(variant)
    ids = expected["input_ids"]
    wanted = torch.nn.functional.cross_entropy(expected["logits"][0, :-1], ids[0, 1:])
    gradients = []
    for checkpointed in (False, True):
        if checkpointed:
            model.gradient_checkpointing_enable()
        model.zero_grad()
        embedded = model.get_input_embeddings()(ids) * getattr(model.config, "scale_emb", 1)
        # ChatGLM-6B finds the end of its prompt by the ids.
        loss = model(ids if variant == "chatglm-6b" else None, inputs_embeds=embedded, labels=ids).loss
        loss.backward()
        assert_close(loss, wanted, atol=1e-4, rtol=0)
        gradients.append([p.grad.clone() for p in model.parameters() if p.requires_grad])
    assert all(gradient.abs().sum() > 0 for gradient in gradients[0])
    assert_close(*gradients)


@every_variant
def test_beam_search_agrees_with_and_without_a_cache(variant):
    model, expected = shared(variant), expected_tensors(variant)
    inputs = {"input_ids": expected["batch_input_ids"], "attention_mask": expected["batch_attention_mask"]}
    cached, uncached = (model.generate(**inputs, num_beams=3, use_cache=flag, **GREEDY) for flag in (True, False))
    assert cached.tolist() == uncached.tolist()


@every_variant
def test_hidden_states_and_attentions(variant):
    model, ids = load(variant, attn_implementation="eager"), expected_tensors(variant)["input_ids"]
    output = model(ids, output_hidden_states=True, output_attentions=True)
    assert len(output.hidden_states) == len(output.attentions) + 1 == model.config.num_hidden_layers + 1
    assert_close(model.get_output_embeddings()(output.hidden_states[-1]), output.logits)
    assert (output.attentions[0].triu(1).abs().max() == 0) == (variant != "chatglm-6b")


@every_variant
def test_pipeline(variant):
    model, tokenizer, _ = lmkin.get_model_tokenizer(checkpoint(variant), "float32")
    ids = model.generate(**tokenizer("Hello world", return_tensors="pt"), **GREEDY)[0].tolist()
    generator = pipeline("text-generation", model=model, tokenizer=tokenizer)
    result = generator("Hello world", return_tensors=True, add_special_tokens=True, **GREEDY)
    assert result[0]["generated_token_ids"] == ids


# transformers cannot offload a tied head that a .bin file leaves out, in its own classes either.
@pytest.mark.parametrize("variant", [variant for variant in ALL_VARIANTS if variant != "minicpm-2b"])
def test_offload_to_disk(variant, tmp_path):
    model = load(variant, device_map="auto", max_memory={"cpu": "250KB"}, offload_folder=tmp_path)
    expected = expected_tensors(variant)
    assert "disk" in model.hf_device_map.values()
    assert_logits(model, expected)
    assert model.generate(expected["input_ids"], **GREEDY).tolist() == expected["greedy_ids"].tolist()


@pytest.mark.parametrize("variant", [variant for variant in ALL_VARIANTS if "int4" not in variant])
@pytest.mark.parametrize("adapter", ["lora-default", "lora-all-linear"])
def test_adapters_made_on_the_vendors_code(variant, adapter):
    model = PeftModel.from_pretrained(load(variant), reference(variant) / adapter)
    assert_logits(model, expected_tensors(variant), f"{adapter.replace('-', '_')}_logits")


@every_variant
def test_saved_folder_is_the_same_model(variant, tmp_path):
    model, tokenizer, _ = lmkin.get_model_tokenizer(checkpoint(variant), "float32")
    model.save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    again = lmkin.get_model_tokenizer(str(tmp_path))[0]
    assert_logits(again, expected_tensors(variant))
    assert again.generation_config.eos_token_id == model.generation_config.eos_token_id
    saved, vendors = read(tmp_path / "config.json"), read(checkpoint(variant) / "config.json")
    assert "auto_map" not in saved and saved.get("rope_scaling") == vendors.get("rope_scaling")


@pytest.mark.parametrize("variant", ["baichuan2-7b", "chatglm3-6b", "qwen-7b-aug2023", "codeshell-7b", "chatglm-6b"])
def test_a_grown_vocabulary_keeps_the_old_logits(variant, tmp_path):
    model, tokenizer, _ = lmkin.get_model_tokenizer(checkpoint(variant), "float32")
    expected, size = expected_tensors(variant), model.config.vocab_size
    model.resize_token_embeddings(size + 8, mean_resizing=False)
    model.save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    for grown in (model, lmkin.get_model_tokenizer(tmp_path, "float32")[0]):
        logits = grown(expected["input_ids"]).logits
        assert logits.shape[-1] == size + 8
        assert_close(logits[..., :size], expected["logits"], atol=1e-4, rtol=0)


def test_normalized_head_follows_a_changed_weight():
    model, expected = copy.deepcopy(shared("baichuan2-7b")), expected_tensors("baichuan2-7b")
    assert_logits(model, expected)
    model.lm_head.weight.data *= 3
    assert_logits(model, expected)


def test_z_loss(tmp_path):
    folder, expected = copy_of("baichuan2-7b", tmp_path / "model"), expected_tensors("baichuan2-7b")
    edit_json(folder / "config.json", z_loss_weight=0.5)
    ids, logits = expected["input_ids"], expected["logits"][0, :-1]
    wanted = torch.nn.functional.cross_entropy(logits, ids[0, 1:]) + 0.5 * logits.amax(-1).square().mean()
    assert_close(lmkin.get_model_tokenizer(folder, "float32")[0](ids, labels=ids).loss, wanted, atol=1e-3, rtol=0)


def test_alibi_does_not_depend_on_the_maximum_length(tmp_path):
    folder = copy_of("baichuan-13b", tmp_path / "model")
    edit_json(folder / "config.json", model_max_length=10**9)
    assert_logits(lmkin.get_model_tokenizer(folder, "float32")[0], expected_tensors("baichuan-13b"))


@every_variant
def test_real_config_gives_the_real_tensors(variant, tmp_path):
    from transformers import AutoModelForCausalLM

    resolved = resolve(real_folder(variant, tmp_path))
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(load_config(resolved))
    if "int4" not in variant:
        assert model.num_parameters() == pytest.approx(resolved.entry.spec.parameters, rel=0.01)
    for index in tmp_path.glob("*.index.json"):
        assert set(model.state_dict()) == {name for name in read(index)["weight_map"] if not name.endswith("inv_freq")}
    assert len(model.state_dict()) > 190


def test_a_loss_taken_from_the_heads_weight_is_the_models_own(caplog):
    model, expected = load("baichuan2-7b").train(), expected_tensors("baichuan2-7b")
    stored = model.lm_head.weight.clone()
    assert_logits(model, expected)
    assert torch.equal(model.lm_head.weight, stored) and not caplog.text
    with pytest.raises(ValueError, match="Freeze it"):
        model.base_model(expected["input_ids"])
    model.lm_head.requires_grad_(False)
    hidden = model.base_model(expected["input_ids"]).last_hidden_state
    assert_close(hidden @ model.lm_head.weight.T, expected["logits"], atol=1e-4, rtol=0)
    assert_logits(model, expected)


def test_an_adapter_with_saved_modules_and_saved_embeddings_runs(tmp_path):
    config = LoraConfig(target_modules=["c_attn"], modules_to_save=["wte", "lm_head"], init_lora_weights=False)
    live, ids = get_peft_model(load("qwen-7b"), config), expected_tensors("qwen-7b")["input_ids"]
    live.lm_head.modules_to_save["default"].weight.data *= 2
    live.save_pretrained(tmp_path, save_embedding_layers=True)
    again, _ = load_for_inference(resolve(checkpoint("qwen-7b")), adapter=tmp_path, dtype="float32")
    assert_close(again(ids).logits, live(ids).logits)
