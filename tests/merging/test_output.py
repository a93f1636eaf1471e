"""The merged folder, the summary and the command."""

import json
import logging
import shutil
import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file

import lmkin
from lmkin import merge_adapter
from lmkin.merging import recipe
from tests.merging.models import assert_same, load, load_merged, outputs, train, write_base
from tests.support import SMOLLM, edit_json, read, write_llama


def names(folder):
    return sorted(path.name for path in folder.iterdir())


def write(folder, files):
    for name, content in files.items():
        (folder / name).write_text(content if isinstance(content, str) else json.dumps(content))


@pytest.fixture
def own_base(base, tmp_path):
    return shutil.copytree(base("llama"), tmp_path / "base")


def test_side_files_are_copied_and_nothing_of_the_adapter_is(own_base, adapter, tmp_path):
    kept = {"LICENSE": "text", "tokenizer.json": '{ "odd":\t1}', "preprocessor_config.json": "{}", "modeling_x.py": "?"}
    write(own_base, {**kept, "pytorch_model.bin": "stale", "adapter_config.json": {}, "optimizer.pt": ""})
    write(
        adapter, {"trainer_state.json": {}, "lmkin_run.json": {}, "config.json": {"wrong": 1}, "training_args.bin": ""}
    )
    edit_json(own_base / "config.json", auto_map={"AutoModel": "modeling_x.X"})
    merge_adapter(own_base, adapter, tmp_path / "out")
    assert names(tmp_path / "out") == sorted([*kept, "config.json", "generation_config.json", "model.safetensors"])
    for name in (*kept, "config.json", "generation_config.json"):
        assert (tmp_path / "out" / name).read_bytes() == (own_base / name).read_bytes()


def test_only_the_keys_that_must_change_do(own_base, adapter, tmp_path):
    edit_json(own_base / "config.json", "dtype", "rope_parameters", torch_dtype="float32", rope_theta=5e5)
    before = read(own_base / "config.json")
    edit_json(own_base / "config.json", auto_map={"AutoModel": "gone.X"})
    merge_adapter(own_base, adapter, tmp_path / "out", dtype=torch.bfloat16)
    assert read(tmp_path / "out" / "config.json") == {**before, "torch_dtype": "bfloat16"}
    assert {tensor.dtype for tensor in load_file(tmp_path / "out" / "model.safetensors").values()} == {torch.bfloat16}


def test_adapters_tokenizer_template_and_stop_tokens_win(own_base, adapter, tmp_path):
    write(own_base, {"tokenizer.json": {}, "special_tokens_map.json": {}, "chat_template.jinja": "base"})
    edit_json(own_base / "generation_config.json", temperature=0.5, do_sample=True, eos_token_id=2)
    write(adapter, {"tokenizer.model": "new", "tokenizer_config.json": {"chat_template": "adapter"}})
    write(adapter, {"generation_config.json": {"eos_token_id": [7, 2]}})
    merge_adapter(own_base, adapter, tmp_path / "out")
    out = tmp_path / "out"
    assert [name for name in names(out) if "token" in name or "chat" in name] == [
        "tokenizer.model",
        "tokenizer_config.json",
    ]
    assert read(out / "tokenizer_config.json") == {"chat_template": "adapter"}
    generation = load_merged(out).generation_config
    assert (generation.eos_token_id, generation.temperature) == ([7, 2], 0.5)


def test_tokenizer_with_a_new_end_token_and_no_template(tmp_path):
    folder = write_llama(tmp_path / "base")
    edit_json(folder / "tokenizer_config.json", chat_template="the base's")
    model, tokenizer, _ = lmkin.get_model_tokenizer(folder)
    tokenizer.chat_template = None
    tokenizer.add_special_tokens({"eos_token": "<|done|>"})
    model.resize_token_embeddings(max(len(tokenizer), 616), mean_resizing=False)
    train(model, tmp_path / "adapter")
    tokenizer.save_pretrained(tmp_path / "adapter")

    merge_adapter(folder, tmp_path / "adapter", tmp_path / "out")

    _, merged_tokenizer, _ = lmkin.get_model_tokenizer(tmp_path / "out")
    assert (merged_tokenizer.eos_token, merged_tokenizer.chat_template) == ("<|done|>", "the base's")
    assert load_merged(tmp_path / "out").generation_config.eos_token_id == [tokenizer.eos_token_id, 2]


@pytest.mark.parametrize(("safe", "index"), [(True, "model.safetensors"), (False, "pytorch_model.bin")])
def test_shards(safe, index, base, tmp_path):
    live = train(load(base("llama")), tmp_path / "adapter")
    merge_adapter(base("llama"), tmp_path / "adapter", tmp_path / "out", safe_serialization=safe, max_shard_size="20kB")
    assert len(set(read(tmp_path / "out" / f"{index}.index.json")["weight_map"].values())) > 3
    assert_same(outputs(load_merged(tmp_path / "out")), outputs(live))


@pytest.mark.parametrize(("size", "warns"), [(0.1, False), (1e-4, True)])
def test_rounding_is_measured_and_done_once(size, warns, tmp_path, caplog, monkeypatch):
    monkeypatch.setattr(recipe, "CHUNK_ELEMENTS", 2000)
    monkeypatch.setattr("lmkin.merging.precision._RUN_ELEMENTS", 500)
    folder = write_base("llama", tmp_path / "base", dtype=torch.bfloat16, hidden_size=256)
    train(load(folder), tmp_path / "adapter", size=size)
    with caplog.at_level(logging.WARNING, "lmkin"):
        report = merge_adapter(folder, tmp_path / "adapter", tmp_path / "out", dtype="bfloat16")

    before, after = (load_file(path / "model.safetensors") for path in (folder, tmp_path / "out"))
    factors, updates, errors = load_file(tmp_path / "adapter" / "adapter_model.safetensors"), [], []
    for key in (key for key in factors if "lora_A" in key):
        name = key.removeprefix("base_model.model.").replace(".lora_A", "")
        updates.append(1.5 * factors[key.replace("_A", "_B")].double() @ factors[key].double())
        errors.append(after[name] - (before[name] + updates[-1]))
        assert (after[name] != (before[name] + updates[-1]).bfloat16()).float().mean() < 1e-3
    assert report.rounded_away == pytest.approx((torch.cat(errors).norm() / torch.cat(updates).norm()).item(), rel=0.15)
    assert ("rounded away" in caplog.text) is warns


def test_untrained_adapter_is_pointed_out(base, tmp_path, caplog):
    train(load(base("llama")), tmp_path / "adapter", size=0)
    merge_adapter(base("llama"), tmp_path / "adapter", tmp_path / "out")
    assert "changes nothing" in caplog.text


def test_model_with_its_own_code_is_merged_without_running_it(own_base, adapter, tmp_path):
    wanted = merge_adapter(own_base, adapter, tmp_path / "wanted").folder / "model.safetensors"
    edit_json(own_base / "config.json", model_type="stranger", auto_map={"AutoConfig": "code.Config"})
    write(own_base, {"code.py": "raise SystemExit"})
    merge_adapter(own_base, adapter, tmp_path / "out", base_quant="none")
    assert (tmp_path / "out" / "model.safetensors").read_bytes() == wanted.read_bytes()


def test_only_plain_layers_of_an_unknown_network_are_merged(base, tmp_path):
    live = train(load(base("gpt2")), tmp_path / "adapter", target_modules=["c_proj"])
    folder = shutil.copytree(base("gpt2"), tmp_path / "base")
    edit_json(folder / "config.json", model_type="stranger")
    merge_adapter(folder, tmp_path / "adapter", tmp_path / "out")
    edit_json(tmp_path / "out" / "config.json", model_type="gpt2")
    assert_same(outputs(load_merged(tmp_path / "out")), outputs(live))
    train(load(base("gpt2")), tmp_path / "adapter", {"save_embedding_layers": False}, target_modules=["wte"])
    with pytest.raises(lmkin.LmkinError, match=r"wte.* may do more than apply its weight"):
        merge_adapter(folder, tmp_path / "adapter", tmp_path / "other")


def test_saved_but_untrained_embeddings_do_not_count_as_changed(base, tmp_path):
    train(load(base("llama")), tmp_path / "adapter", {"save_embedding_layers": True}, target_modules=["q_proj"])
    assert merge_adapter(base("llama"), tmp_path / "adapter", tmp_path / "out").changed == 2


def test_command(base, adapter, tmp_path, run_cli):
    status, out, err = run_cli("merge", base("llama"), adapter, tmp_path / "out", "--verify", "--dtype", "FP16")
    assert (status, "error" in err) == (0, False)
    assert "4 of 21 tensors changed" in out and "Rounding to float16 lost" in out and "Verified" in out
    status, out, err = run_cli("merge", base("llama"), adapter, tmp_path / "out")
    assert (status, out) == (1, "") and "is not empty" in err and "Traceback" not in err


@pytest.mark.parametrize(
    ("flags", "file"),
    [
        (["--safe_serialization", "False", "--device", "cpu"], "pytorch_model.bin"),
        (["--safe_serialization=True"], "model.safetensors"),
        (["--no-safe-serialization", "--is-clip"], "pytorch_model.bin"),
    ],
)
def test_flags_of_existing_scripts(flags, file, base, adapter, tmp_path, run_cli):
    paths = ["--model_name_or_path", base("llama"), "--lora_path", adapter, "--output_path", tmp_path / "out"]
    assert run_cli("merge", *paths, *flags)[0] == 0
    assert file in names(tmp_path / "out")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["a", "b"], "missing OUT (--output_path)"),
        (["a", "b", "c", "--lora_path", "d"], "ADAPTER (--lora_path) given both"),
        (["a", "b", "c", "--safe_serialization", "maybe"], "must be True or False"),
    ],
)
def test_mistakes_on_the_command_line(arguments, message, run_cli):
    status, _, err = run_cli("merge", *arguments)
    assert status == 1 and message in err


KILLED = """
import os, signal, sys, lmkin
from lmkin.text.overlay import SideFiles
SideFiles.write = lambda *_: (print("transformers" in sys.modules, flush=True), os.kill(os.getpid(), signal.SIGKILL))
lmkin.merge_adapter(*sys.argv[1:])
"""


def test_kill_leaves_no_model_and_the_next_run_clears_up(base, adapter, tmp_path):
    killed = subprocess.run(
        [sys.executable, "-c", KILLED, base("llama"), adapter, tmp_path / "out"], capture_output=True
    )
    assert killed.stdout == b"False\n", "a plain merge must not wait for transformers to be imported"
    (left,) = set(tmp_path.iterdir()) - {adapter}
    assert left.name.startswith(".out.partial") and not (left / "config.json").exists()
    merge_adapter(base("llama"), adapter, tmp_path / "out")
    assert names(tmp_path) == ["adapter", "out"]


@pytest.mark.real_model
def test_real_model_by_its_hub_id(tmp_path):
    model, tokenizer, _ = lmkin.get_model_tokenizer(SMOLLM, torch.float32)
    ids = torch.tensor([tokenizer.encode("The capital of France is")])
    without = outputs(model, ids)
    live = train(model, tmp_path / "adapter", size=0.01, target_modules="all-linear", trainable_token_indices=[504])
    merge_adapter(SMOLLM, tmp_path / "adapter", tmp_path / "out", dtype="float32")
    merged, merged_tokenizer, _ = lmkin.get_model_tokenizer(tmp_path / "out")
    assert_same(outputs(merged, ids), outputs(live, ids), without, tolerance=1e-3)
    assert merged_tokenizer.chat_template == tokenizer.chat_template
