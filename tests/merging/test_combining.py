"""Several adapters in one merge, against peft running them all at once."""

import json
import shutil
import warnings

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from peft import PeftModel
from peft.tuners.lora import LoraLayer
from safetensors.torch import load_file, save_file

import lmkin
from lmkin.adapters.record import AdapterRecord, BaseQuantization, write_record
from lmkin.errors import CheckpointError, UsageError
from lmkin.host.resolve import resolve
from lmkin.merging import combine
from tests.merging.models import assert_same, load, load_merged, outputs, train
from tests.support import checkpoint, edit_json, load_for_inference, read, write_llama

QV = {"target_modules": ["q_proj", "v_proj"]}
WIDE = {"target_modules": ["q_proj", "down_proj"], "r": 2, "use_rslora": True}
DORA = {"target_modules": ["q_proj", "o_proj"], "use_dora": True}
EMBEDDING = {"target_modules": ["embed_tokens", "k_proj"]}
HEAD = {"target_modules": ["lm_head"], "r": 3}
WHOLE_HEAD = {**QV, "modules_to_save": ["lm_head"]}
ROWS = {**QV, "trainable_token_indices": [5, 7]}


def adapters_for(base, tmp_path, *kinds):
    for number, kind in enumerate(kinds):
        train(load(base), tmp_path / f"a{number}", size=0.1 + 0.02 * number, **kind)
    return [tmp_path / f"a{number}" for number in range(len(kinds))]


def live(model, weighted):
    names = [f"n{number}" for number in range(len(weighted))]
    with warnings.catch_warnings(action="ignore"):
        model = PeftModel.from_pretrained(model, next(iter(weighted)), adapter_name=names[0])
        for name, folder in list(zip(names, weighted, strict=True))[1:]:
            model.load_adapter(folder, name)
    model.base_model.set_adapter(names)
    for layer in model.modules():
        for name, weight in zip(names, weighted.values(), strict=True) if isinstance(layer, LoraLayer) else ():
            layer.set_scale(name, weight)
    return outputs(model.eval())


@pytest.mark.parametrize(
    ("name", "kinds"),
    [
        ("llama", [QV]),
        ("llama", [DORA]),
        ("llama", [QV, WIDE, HEAD]),
        ("llama", [QV, DORA, WIDE]),
        ("llama", [DORA, DORA]),
        ("llama", [WHOLE_HEAD, WIDE]),
        ("llama", [WIDE, ROWS]),
        ("llama", [EMBEDDING, {**EMBEDDING, "use_dora": True}]),
        ("tied", [EMBEDDING, HEAD]),
        ("tied", [ROWS, WIDE]),
        ("tied", [WIDE, WHOLE_HEAD]),
        ("biased", [{**QV, "lora_bias": True}, {**WIDE, "lora_bias": True}]),
        ("gpt2", [{"target_modules": ["c_attn"]}, {"target_modules": ["c_attn", "c_fc"], "use_dora": True}]),
    ],
)
def test_the_merge_is_peft_with_all_of_them_active(base, tmp_path, name, kinds):
    weighted = dict(zip(adapters_for(base(name), tmp_path, *kinds), (0.7, -0.4, 1.5), strict=False))
    report = lmkin.merge_adapter(base(name), weighted, tmp_path / "out", verify=True)
    assert_same(outputs(load_merged(tmp_path / "out")), live(load(base(name)), weighted), outputs(load(base(name))))
    assert report.verification.unrounded < 1e-4 < report.verification.without_adapter


@pytest.fixture(scope="module")
def pair(base, tmp_path_factory):
    return adapters_for(base("llama"), tmp_path_factory.mktemp("pair"), QV, WIDE)


@settings(max_examples=8)
@given(st.floats(-2, 2), st.floats(-2, 2))
def test_any_weights(base, pair, tmp_path_factory, first, second):
    out, weighted = tmp_path_factory.mktemp("out"), dict(zip(pair, (first, second), strict=True))
    lmkin.merge_adapter(base("llama"), weighted, out)
    assert_same(outputs(load_merged(out)), live(load(base("llama")), weighted))


def test_the_command_and_a_folder_with_an_equals_sign(base, pair, tmp_path, run_cli):
    odd = shutil.copytree(pair[0], tmp_path / "lr=3")
    command = ["merge", base("llama"), pair[0], tmp_path / "out", "--weight", "-0.5"]
    assert run_cli(*command, "--add", f"{pair[1]}=-2", "--add", odd)[0] == 0
    wanted = live(load(base("llama")), {pair[0]: 0.5, pair[1]: -2})
    assert_same(outputs(load_merged(tmp_path / "out")), wanted)
    command[3] = tmp_path / "other"
    for added, message in ((f"{pair[1]}=0,5", "no weight"), (f"{pair[1]}=nan", "a number"), (f"{pair[0]}/", "twice")):
        assert message in run_cli(*command, "--add", added)[2]


def test_verify_notices_a_wrong_weight(base, pair, tmp_path, monkeypatch):
    monkeypatch.setattr(combine, "_scaled", lambda recipe, weight: recipe)
    with pytest.raises(CheckpointError, match="verification failed"):
        lmkin.merge_adapter(base("llama"), {pair[0]: 1, pair[1]: 0.9}, tmp_path / "out", verify=True)


@pytest.mark.parametrize(
    ("name", "kinds", "message"),
    [
        ("llama", [WHOLE_HEAD, WHOLE_HEAD], r"a0 and .*a1 .*both replace lm_head.weight"),
        ("llama", [ROWS, ROWS], "both replace rows of model.embed_tokens.weight"),
        ("llama", [HEAD, WHOLE_HEAD], "the first replaces lm_head.weight"),
        ("biased", [{**QV, "bias": "all"}, {**QV, "bias": "all"}], r"both replace .*\.bias"),
        ("llama", [QV, {**QV, "init_lora_weights": "pissa"}], "cannot be weighted or combined"),
        ("llama", [QV, {**QV, "layer_replication": [[0, 2], [1, 2]]}], "layer_replication"),
    ],
)
def test_what_does_not_add_up_is_refused_by_name(base, tmp_path, name, kinds, message):
    weighted = dict.fromkeys(adapters_for(base(name), tmp_path, *kinds), 1)
    with pytest.raises(UsageError, match=message):
        lmkin.merge_adapter(base(name), weighted, tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_adapters_of_differently_quantised_bases(base, pair, tmp_path):
    quantised = shutil.copytree(pair[1], tmp_path / "quantised")
    write_record(quantised, AdapterRecord(quantization=BaseQuantization(method="nf4")))
    with pytest.raises(UsageError, match=r"\(none and nf4\).*--base-quant"):
        lmkin.merge_adapter(base("llama"), {pair[0]: 1, quantised: 1}, tmp_path / "out")


def test_one_new_vocabulary_is_kept_and_two_are_refused(tmp_path):
    base = write_llama(tmp_path / "base")
    plain, first, second = adapters_for(base, tmp_path, QV, WIDE, WIDE)
    for folder, words in ((plain, []), (first, ["<cat>"]), (second, ["<dog>"])):
        tokenizer = lmkin.get_model_tokenizer(base, load_model=False)[1]
        tokenizer.add_tokens(words)
        tokenizer.save_pretrained(folder)
    lmkin.merge_adapter(base, {plain: 1, first: 1}, tmp_path / "out")
    assert "<cat>" in lmkin.get_model_tokenizer(tmp_path / "out", load_model=False)[1].get_vocab()
    with pytest.raises(UsageError, match=r"a1 and .*a2 .*different vocabularies.*<cat>"):
        lmkin.merge_adapter(base, {plain: 1, first: 1, second: 1}, tmp_path / "other")


def test_two_new_chat_templates_are_refused_until_one_is_chosen(tmp_path):
    base = write_llama(tmp_path / "base")
    first, second = adapters_for(base, tmp_path, QV, WIDE)
    templates = [f"{{% for m in messages %}}{mark}{{{{ m.content + eos_token }}}}{{% endfor %}}" for mark in "AB"]
    for folder, template in zip((first, second), templates, strict=True):
        (folder / "chat_template.jinja").write_text(template)
    with pytest.raises(UsageError, match=r"a0 and .*a1 .*different chat templates"):
        lmkin.merge_adapter(base, {first: 1, second: 1}, tmp_path / "out")
    shutil.copy(second / "chat_template.jinja", first)
    lmkin.merge_adapter(base, {first: 1, second: 1}, tmp_path / "out")
    assert lmkin.get_model_tokenizer(tmp_path / "out", load_model=False)[1].chat_template == templates[1]


@pytest.mark.parametrize(
    ("name", "target", "lost"),
    [
        ("llama", "q_proj", "model.layers.1.mlp.up_proj.weight"),
        ("llama", "q_proj", "model.norm.weight"),
        ("llama", "q_proj", "lm_head.weight"),
        ("tied", "q_proj", "model.embed_tokens.weight"),
        ("qwen2", "q_proj", "model.layers.0.self_attn.k_proj.bias"),
        ("mixtral", "q_proj", "model.layers.0.block_sparse_moe.experts.1.w2.weight"),
        ("gpt2", "c_attn", "transformer.ln_f.bias"),
        ("bert", "query", "bert.encoder.layer.1.output.dense.weight"),
    ],
)
def test_a_base_that_lacks_a_tensor_is_refused(base, tmp_path, name, target, lost):
    (adapter,) = adapters_for(base(name), tmp_path, {"target_modules": [target]})
    file = shutil.copytree(base(name), tmp_path / "base") / "model.safetensors"
    tensors = {key: tensor.clone() for key, tensor in load_file(file).items()}
    del tensors[lost]
    save_file(tensors, file, {"format": "pt"})
    with pytest.raises(CheckpointError, match=f"lacks {lost}"):
        lmkin.merge_adapter(file.parent, adapter, tmp_path / "out")


@pytest.mark.parametrize("name", ["tokenizer.model", "tokenizer.json", "vocab.txt"])
@pytest.mark.parametrize(
    ("content", "message"), [("version https://git-lfs.github.com/spec/v1\n", "LFS"), ("", "empty")]
)
def test_a_base_without_its_vocabulary_is_refused(base, pair, tmp_path, name, content, message):
    (shutil.copytree(base("llama"), tmp_path / "base") / name).write_text(content)
    with pytest.raises(CheckpointError, match=f"{name} is .*{message}"):
        lmkin.merge_adapter(tmp_path / "base", pair[0], tmp_path / "out")


SWIFT = {"swift_type": "LORA", "use_qa_lora": False, "use_merged_linear": False, "enable_lora": None}
SWIFT |= {"lora_dtype": "fp32", "lorap_lr_ratio": 16.0, "lorap_emb_lr": 1e-06}


def test_the_lora_of_ms_swift_merges_and_chats(tmp_path, run_cli):
    base, inner = write_llama(tmp_path / "base"), tmp_path / "swift" / "default"
    model = train(load(base), inner, **QV)
    model.get_base_model().model.norm.weight.data.mul_(1.5)
    state = model.get_base_model().state_dict()
    (inner / "adapter_model.safetensors").unlink()
    torch.save({key: tensor for key, tensor in state.items() if "lora_" in key}, inner / "adapter_model.bin")
    edit_json(inner / "adapter_config.json", **SWIFT)
    (extra := inner.parent / "extra_states").mkdir()
    save_file({"model.norm.weight": state["model.norm.weight"]}, extra / "adapter_model.safetensors")
    (extra / "adapter_config.json").write_text(json.dumps({"extra_state_keys": ["model.norm.weight"]}))

    lmkin.merge_adapter(base, inner.parent, tmp_path / "out", verify=True)
    assert_same(outputs(load_merged(tmp_path / "out")), outputs(model), outputs(load(base)))
    assert_same(outputs(load_for_inference(resolve(base), adapter=inner.parent, dtype="float32")[0]), outputs(model))
    asking = ("--prompt", "Hello", "--temperature", 0, "--max-new-tokens", 6, "--dtype", "float32")
    merged = run_cli("chat", tmp_path / "out", *asking)[:2]
    assert merged[0] == 0 and run_cli("chat", base, "--adapter", inner.parent, *asking)[:2] == merged
    edit_json(inner / "adapter_config.json", use_merged_linear=True)
    with pytest.raises(UsageError, match="use_merged_linear"):
        lmkin.merge_adapter(base, inner.parent, tmp_path / "other")


def test_a_merged_folder_stops_at_its_tokenizers_end_token(base, tmp_path):
    from tests.tuning.helpers import write_stock_model

    folder = write_stock_model(tmp_path / "base", "gpt2", eos_token_id=3)
    (folder / "chat_template.jinja").write_text("{% for m in messages %}{{ m.content + eos_token }}{% endfor %}")
    (adapter,) = adapters_for(folder, tmp_path, {"target_modules": ["c_attn"]})
    lmkin.merge_adapter(folder, adapter, tmp_path / "out")
    end = lmkin.get_model_tokenizer(folder, load_model=False)[1].eos_token_id
    assert read(tmp_path / "out" / "generation_config.json")["eos_token_id"] == [3, end]


def test_qlora_merges_into_a_family_that_has_a_class_and_no_description(tmp_path):
    from tests.tuning.helpers import write_examples

    settings = {"qlora": True, "max_steps": 2, "learning_rate": 0.02, "dtype": "float32"}
    adapter = lmkin.tune(checkpoint("chatglm-6b"), write_examples(tmp_path / "data"), tmp_path / "a", **settings).folder
    found = lmkin.merge_adapter(checkpoint("chatglm-6b"), adapter, tmp_path / "out", verify=True).verification
    assert found.unrounded < found.without_adapter / 20
