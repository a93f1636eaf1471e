import json
import re

import pytest
import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM, AutoTokenizer
from transformers.models.llama.modeling_llama import LlamaMLP

import lmkin
from lmkin.adapters.record import read_record
from lmkin.data.examples import read_examples
from lmkin.data.tokens import UNTRAINED
from lmkin.errors import UsageError
from lmkin.host.resolve import resolve
from lmkin.tuning.plan import make_plan
from lmkin.tuning.settings import TuneSettings
from tests.support import ROOT, SMOLLM, checkpoint, edit_json, read
from tests.tuning.helpers import PAIRS, qwen_base, weights, write_examples, write_stock_model

QUICK = {"max_steps": 3, "learning_rate": 1e-2, "dtype": "float32"}
TO_LEARN = {"max_steps": 40, "learning_rate": 1e-2, "dtype": "float32"}
TEMPLATE = (
    "{% for m in messages %}<|open|>{{ m.role }}\n{{ m.content }}<|close|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|open|>assistant\n{% endif %}"
)


def chat(run_cli, model, adapter, prompt, *more):
    status, out, error = run_cli("chat", model, "--adapter", adapter, "--prompt", prompt, "--temperature", 0, *more)
    assert status == 0, error
    return out.strip()


def mean_loss(model, examples):
    """Each example alone, by transformers' own loss."""
    total = 0
    for example in examples:
        ids, targets = (torch.tensor(values).long()[None] for values in (example.ids, example.targets))
        total += model(input_ids=ids, labels=ids, shift_labels=targets).loss * example.trained_tokens
    return total / sum(example.trained_tokens for example in examples)


STOCK = {
    "gemma2": {"head_dim": 16, "intermediate_size": 64, "final_logit_softcapping": 0.1},
    "mixtral": {"intermediate_size": 32, "num_key_value_heads": 2, "num_local_experts": 4},
    "gpt_neox": {"intermediate_size": 64},
}


@pytest.mark.parametrize("name", ["baichuan2-13b", "chatglm2-6b-int4", "chatglm3-6b", "qwen-7b", *STOCK])
def test_losses_are_means_over_the_trained_tokens(tmp_path, data, name):
    folder = write_stock_model(tmp_path / "model", name, **STOCK[name]) if name in STOCK else checkpoint(name)
    result = lmkin.tune(folder, data, tmp_path / "out", held_out=0.3, **QUICK)
    plan = make_plan(resolve(folder), read_examples(data), data, TuneSettings(held_out=0.3))
    base = lmkin.build_model(folder, False, torch_dtype="float32")
    assert (len(plan.training), len(plan.held_out)) == (5, 2) and result.losses[-1] < result.losses[0]
    with torch.no_grad():
        assert result.losses[0] == pytest.approx(mean_loss(base.train(), plan.training).item(), rel=1e-5)
        tuned = PeftModel.from_pretrained(base, result.folder).eval()
        assert result.held_out_loss == pytest.approx(mean_loss(tuned, plan.held_out).item(), rel=1e-5)


def test_the_weights_are_those_of_a_plain_training_loop(tmp_path, data, llama):
    from peft import LoraConfig, get_peft_model

    lmkin.tune(llama, data, tmp_path / "out", optimizer="sgd", schedule="constant", max_grad_norm=0, **QUICK)
    base = AutoModelForCausalLM.from_pretrained(llama)
    torch.manual_seed(0)
    model = get_peft_model(base, LoraConfig(r=16, lora_alpha=32, target_modules="all-linear"))
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-2)
    for _ in range(3):
        mean_loss(model, make_plan(resolve(llama), read_examples(data), data, TuneSettings()).training).backward()
        optimizer.step()
        optimizer.zero_grad()
    model.save_pretrained(tmp_path / "by-hand")
    torch.testing.assert_close(weights(tmp_path / "out"), weights(tmp_path / "by-hand"), atol=1e-6, rtol=1e-4)


def test_saving_memory_changes_nothing(tmp_path, data):
    plain = lmkin.tune(checkpoint("chatglm3-6b"), data, tmp_path / "a", **QUICK)
    frugal = lmkin.tune(
        checkpoint("chatglm3-6b"), data, tmp_path / "b", micro_batch_tokens=1, gradient_checkpointing=True, **QUICK
    )
    assert frugal.losses == pytest.approx(plain.losses, rel=1e-4)


@pytest.mark.parametrize("variant", ["baichuan2-13b", "chatglm2-6b", "chatglm3-6b"])
def test_an_earlier_reply_learns_to_stop_though_the_format_goes_straight_on(tmp_path, run_cli, variant):
    data = tmp_path / "data.jsonl"
    data.write_text(json.dumps({"query": "And then?", "response": "the end", "history": [["Hello", "it is a day"]]}))
    lmkin.tune(checkpoint(variant), data, tmp_path / "out", **TO_LEARN)
    assert chat(run_cli, checkpoint(variant), tmp_path / "out", "Hello") == "it is a day"


@pytest.mark.parametrize("quant", [None, "nf4", "int8"])
def test_a_base_model_learns_the_control_tokens_and_chats(tmp_path, run_cli, quant):
    base, rows = qwen_base(tmp_path / "base")
    out = lmkin.tune(
        base, write_examples(tmp_path / "data", PAIRS[:1]), tmp_path / "out", quant=quant, **TO_LEARN
    ).folder
    assert read(out / "adapter_config.json")["trainable_token_indices"] == {"transformer.wte": rows, "lm_head": rows}
    assert [tensor.any(-1).all() for name, tensor in weights(out).items() if "tokens" in name] == [True, True]
    assert read(out / "generation_config.json")["eos_token_id"][0] == rows[1]
    assert "<|im_start|>" in (out / "chat_template.jinja").read_text()
    recorded = read_record(out).quantization
    assert (recorded.method, recorded.float_modules) == (quant or "none", quant and ("lm_head",))
    assert chat(run_cli, base, out, "Hello") == "Good day"


def test_rows_are_trained_only_where_they_are_new(tmp_path, data):
    def rows(model, **settings):
        out = lmkin.tune(model, data, tmp_path / "out", overwrite=True, max_steps=1, **settings).folder
        return read(out / "adapter_config.json")["trainable_token_indices"]

    assert rows(checkpoint("qwen-7b")) is None
    assert rows(checkpoint("baichuan-7b"), control_tokens=False) is None
    assert rows(checkpoint("baichuan2-7b"), control_tokens=True) == {"model.embed_tokens": [2, 195, 196]}
    blank_but_called_chat, ids = qwen_base(tmp_path / "base")
    edit_json(blank_but_called_chat / "generation_config.json", chat_format="chatml")
    assert rows(blank_but_called_chat)["lm_head"] == ids


@pytest.mark.parametrize("template", [None, TEMPLATE])
def test_a_stock_base_model_chats_and_stops_in_plain_transformers_too(tmp_path, run_cli, template):
    base = write_stock_model(
        tmp_path / "base", "mistral", **STOCK["mixtral"], initializer_range=0.2, tie_word_embeddings=True
    )
    if template:
        (base / "chat_template.jinja").write_text(template)
    out = lmkin.tune(base, write_examples(tmp_path / "data", PAIRS[:1]), tmp_path / "out", **TO_LEARN).folder
    assert chat(run_cli, base, out, "Hello") == "Good day"

    tokenizer = AutoTokenizer.from_pretrained(out)
    model = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(base), out)
    # The end token is also the padding, whose row starts out blank.
    rows = tokenizer.convert_tokens_to_ids(["<|open|>", "<|close|>"] if template else ["<|end|>"])
    assert model.peft_config["default"].trainable_token_indices == {"model.embed_tokens": sorted(rows)}
    prompt = tokenizer.apply_chat_template(
        [{"role": "user", "content": "Hello"}], add_generation_prompt=True, return_tensors="pt"
    )
    ids = model.generate(**prompt, max_new_tokens=30, eos_token_id=read(out / "generation_config.json")["eos_token_id"])
    assert tokenizer.decode(ids[0]).endswith("Good day<|close|>" if template else "Assistant:\nGood day<|end|>")


def test_the_command_passes_its_flags_and_keeps_progress_off_standard_output(tmp_path, data, llama, run_cli):
    flags = "--qlora --rank 4 --alpha 6 --dropout 0.1 --targets q_proj,up_proj --epochs 2 --batch-size 2 --held-out 0.2"
    status, out, error = run_cli("tune", llama, data, tmp_path / "out", *flags.split())
    assert status == 0 and re.fullmatch(r"Saved .*out: 6 steps, last loss [\d.]+, held-out loss [\d.]+\n", out)
    assert re.search(r"step 3/6: loss [\d.]+, \d\d:\d\d left", error) and "step 0/6: held-out loss" in error
    config = read(tmp_path / "out" / "adapter_config.json")
    assert [config[key] for key in ("r", "lora_alpha", "lora_dropout")] == [4, 6, 0.1]
    assert sorted(config["target_modules"]) == ["q_proj", "up_proj"]
    assert read_record(tmp_path / "out").quantization.method == "nf4"


@pytest.mark.parametrize(
    "settings",
    [
        {"optimizer": "adamw-8bit", "dtype": "bfloat16"},
        {"optimizer": "adafactor", "dtype": "float16", "schedule": "linear"},
    ],
)
def test_other_optimisers_and_dtypes_learn(tmp_path, data, settings):
    result = lmkin.tune(checkpoint("qwen-7b"), data, tmp_path / "out", targets="family", **{**QUICK, **settings})
    assert result.losses[-1] < result.losses[0] - 0.1
    assert {name.split(".")[-3] for name in weights(result.folder)} == {"c_attn"}
    assert {tensor.dtype for tensor in weights(result.folder).values()} == {torch.float32}


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"learning_rate": float("nan")}, "--learning-rate must be above 0"),
        ({"max_steps": 0}, "--max-steps must be a whole number"),
        ({"held_out": 10}, "--held-out must be a share"),
        ({"held_out": 0.99}, "leaves none"),
        ({"quant": "nf3"}, "one of nf4, fp4, int8"),
        ({"max_length": 999}, "256 positions"),
        ({"targets": "qproj"}, "no module called qproj"),
        ({"fsdp": True}, "torchrun"),
        ({"lr": 1}, "no setting lr"),
    ],
)
def test_a_mistake_is_named_and_leaves_nothing(tmp_path, data, llama, settings, message):
    with pytest.raises(UsageError, match=message):
        lmkin.tune(llama, data, tmp_path / "out", **settings)
    assert not (tmp_path / "out").exists()


def test_a_run_that_diverges_saves_no_adapter(tmp_path, data, llama):
    with pytest.raises(UsageError, match="Lower --learning-rate"):
        lmkin.tune(llama, data, tmp_path / "out", learning_rate=1e30, max_steps=5)
    assert not (tmp_path / "out" / "adapter_config.json").exists()


@pytest.mark.parametrize(("model_type", "config"), [("t5", {"d_ff": 64}), ("bert", {"intermediate_size": 64})])
def test_a_model_that_is_not_causal_is_refused(tmp_path, data, model_type, config):
    with pytest.raises(UsageError, match="causal"):
        lmkin.tune(write_stock_model(tmp_path / "model", model_type, **config), data, tmp_path / "out")


@pytest.mark.real_model
def test_smollm_is_trained_on_what_its_own_template_gives():
    facts = ROOT / "examples" / "facts.jsonl"
    resolved = resolve(SMOLLM, weights=False)
    plan = make_plan(resolved, read_examples(facts), facts, TuneSettings())
    tokenizer = AutoTokenizer.from_pretrained(resolved.folder)
    for line, example in zip(facts.read_text().splitlines(), plan.training, strict=True):
        question, answer = json.loads(line).values()
        prompt = tokenizer.apply_chat_template([{"role": "user", "content": question}], add_generation_prompt=True)
        reply = tokenizer.encode(f"{answer}<|im_end|>")
        assert example.ids.tolist() == prompt.input_ids + reply[:-1]
        assert example.targets.tolist() == [UNTRAINED] * (len(prompt.input_ids) - 1) + reply
    assert not plan.chat.is_new_to_model


def test_long_examples_have_their_activations_recomputed(llama, data, tmp_path, monkeypatch):
    plain = lmkin.tune(llama, data, tmp_path / "plain", max_steps=2, dtype="float32")
    calls, forward = [], LlamaMLP.forward
    monkeypatch.setattr("lmkin.tuning.training.DEFAULT_WINDOW", 4)
    monkeypatch.setattr(LlamaMLP, "forward", lambda *given: calls.append(given[0]) or forward(*given))
    assert lmkin.tune(llama, data, tmp_path / "long", max_steps=2, dtype="float32").losses == plain.losses
    assert calls[:4] == [*calls[:2], *calls[1::-1]]  # Forward through both layers, then again on the way back.
