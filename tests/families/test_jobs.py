"""The later families through every job."""

import json

import pytest
import torch
from torch.testing import assert_close

import lmkin
from lmkin import lowbit
from tests.support import MORE_VARIANTS, checkpoint, expected_tensors, read, reference

DESCRIBED = [variant for variant in MORE_VARIANTS if variant != "chatglm-6b"]
GREEDY = {"do_sample": False, "max_new_tokens": 12}


def logits_of(folder, ids):
    return lmkin.get_model_tokenizer(folder, "float32")[0](ids).logits


@pytest.mark.parametrize("variant", MORE_VARIANTS)
def test_a_published_adapter_merges(variant, tmp_path):
    expected = expected_tensors(variant)
    lmkin.merge_adapter(checkpoint(variant), reference(variant) / "lora-all-linear", tmp_path, dtype="float32")
    assert_close(logits_of(tmp_path, expected["input_ids"]), expected["lora_all_linear_logits"], atol=1e-4, rtol=0)


@pytest.mark.parametrize("variant", [variant for variant in MORE_VARIANTS if variant != "internlm2_5-7b"])
def test_tune_merge_quantize_and_chat(variant, tmp_path, run_cli):
    data, adapter, merged, small = (tmp_path / name for name in ("data.jsonl", "adapter", "merged", "small"))
    data.write_text(json.dumps({"query": "Who", "response": "the people"}) + "\n")
    options = ("--max-steps", 30, "--learning-rate", 0.01, "--targets", "all-linear", "--dtype", "float32")
    for command in (
        ("tune", checkpoint(variant), data, adapter, *options),
        ("merge", checkpoint(variant), adapter, merged),
        ("quantize", merged, small, "--low-bit", "sym_int8"),
    ):
        status, _, errors = run_cli(*command)
        assert status == 0, errors
    for model in ((checkpoint(variant), "--adapter", adapter), (small,)):
        status, reply, errors = run_cli("chat", *model, "--prompt", "Who", "--temperature", 0)
        assert (status, reply.strip()) == (0, "the people"), errors


def stepwise(model, ids, start):
    cache, steps = None, []
    for piece in (ids[:, :start], *ids[:, start:-1].split(1, dim=1)):
        output = model(piece, cache=cache, use_cache=True)
        cache, steps = output.cache, [*steps, output.logits[:, -1]]
    return torch.stack(steps)


@pytest.mark.parametrize("variant", DESCRIBED)
def test_the_fast_path_loses_no_more_than_rounding_does(variant):
    model = lowbit.AutoModelForCausalLM.from_pretrained(checkpoint(variant), load_in_low_bit="sym_int8")
    exact, expected = lmkin.get_model_tokenizer(checkpoint(variant), "float32")[0], expected_tensors(variant)
    for ids in (expected[key] for key in ("input_ids", "crossing_input_ids", "long_input_ids") if key in expected):
        model.use_fast_path = True
        output = model.generate(ids, output_logits=True, return_dict_in_generate=True, **GREEDY)
        info = lowbit.runtime_info(model)
        assert (info.path, info.last_refusal) == ("fast", None)
        model.use_fast_path = False
        with torch.no_grad():
            wanted, ordinary = (stepwise(one, output.sequences, ids.shape[1]) for one in (exact, model))
        assert (torch.stack(output.logits) - wanted).norm() < 1.5 * (ordinary - wanted).norm() < 0.15 * wanted.norm()


@pytest.mark.parametrize("variant", DESCRIBED)
def test_an_exported_gguf_opens_as_the_same_model(variant, tmp_path):
    file, expected = lmkin.export_model(checkpoint(variant), tmp_path / "m.gguf", "gguf")[0], expected_tensors(variant)
    assert ('PARAMETER stop "|<end>|"' in (tmp_path / "Modelfile").read_text("utf-8")) == (variant == "codeshell-7b")
    model, tokenizer, _ = lmkin.get_model_tokenizer(file, "float32")
    assert_close(model(expected["input_ids"]).logits, expected["logits"], atol=1e-3, rtol=0)
    for case in read(reference(variant) / "expected.json")["chat"]["cases"]:
        assert tokenizer.apply_chat_template(case["messages"], add_generation_prompt=True)["input_ids"] == case["ids"]
