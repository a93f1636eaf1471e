"""An output replaces only what its owner agreed to lose, whoever else writes and whenever the run is killed."""

import itertools
import os
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

import lmkin
from lmkin.checkpoints.atomic import atomic_file, atomic_folder, check_target
from lmkin.checkpoints.claim import Claim
from lmkin.checkpoints.model_files import adapter_entries
from lmkin.errors import UsageError
from lmkin.loading import low_bit as loading
from lmkin.lowbit import AutoModelForCausalLM
from tests.support import checkpoint, edit_json, read, write_llama

OWNERS = dict.fromkeys(
    [
        "thesis.docx",
        ".git/HEAD",
        "README.md",
        "train.py",
        "word2vec.model",
        "model-best.safetensors",
        "runs/config.json",
    ],
    "mine",
)
OLD_MODEL = {
    "config.json": '{"auto_map": {"AutoModel": "modeling_old.Old"}}',
    "pytorch_model.bin.index.json": '{"weight_map": {"w": "part0.bin"}}',
    **dict.fromkeys(["part0.bin", "model-00002-of-00009.safetensors", "modeling_old.py", "chat_template.jinja"], "old"),
    **dict.fromkeys(["adapter_config.json", "adapter_model.bin", "additional_chat_templates/tools.jinja"], "old"),
}
NEW_MODEL = dict.fromkeys(["config.json", "model.safetensors", "tokenizer.json"], "new")


def fill(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    return folder


def held(folder):
    files = (path for path in folder.rglob("*") if path.is_file())
    return {path.relative_to(folder).as_posix(): path.read_text("latin-1") for path in files}


def quantized(folder, low_bit="sym_int4"):
    return AutoModelForCausalLM.from_pretrained(folder, load_in_low_bit=low_bit)


def test_overwriting_replaces_the_model_and_leaves_the_rest(tmp_path, caplog):
    out = fill(tmp_path / "out", OWNERS | OLD_MODEL)
    with pytest.raises(KeyboardInterrupt), atomic_folder(out, overwrite=True) as staging:
        fill(staging, NEW_MODEL)
        raise KeyboardInterrupt
    assert held(out) == OWNERS | OLD_MODEL
    with atomic_folder(out, overwrite=True) as staging:
        fill(staging, NEW_MODEL | {"README.md": "the base's card"})
    assert held(out) == OWNERS | NEW_MODEL
    assert "README.md was left as it is" in caplog.text
    assert not list(tmp_path.rglob("*partial*"))


@pytest.mark.parametrize("command", [["quantize"], ["export", "--to", "transformers"]])
def test_commands_leave_the_owners_files(tmp_path, run_cli, command):
    out = fill(tmp_path / "out", OWNERS | OLD_MODEL)
    status, _, errors = run_cli(*command, checkpoint("baichuan-7b"), out, "--overwrite")
    assert status == 0 and "\r" not in errors
    assert held(out).items() >= OWNERS.items() and not held(out).items() & OLD_MODEL.items()


@pytest.mark.parametrize("place", ["absent", "empty", "."])
def test_a_file_that_appears_meanwhile_stays(tmp_path, monkeypatch, place):
    monkeypatch.chdir(tmp_path)
    if place == "empty":
        Path(place).mkdir()
    with pytest.raises(UsageError, match="not empty"), atomic_folder(place) as staging:
        fill(staging, NEW_MODEL)
        fill(Path(place), {"theirs": "mine"})
    assert held(Path(place)) == {"theirs": "mine"}


def test_the_working_folder_is_filled_in_place(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with atomic_folder(".") as staging:
        fill(staging, NEW_MODEL)
    assert Path().samefile(tmp_path) and held(tmp_path) == NEW_MODEL


@pytest.mark.parametrize("made", ["never", "before", "meanwhile"])
def test_a_second_run_is_kept_out(tmp_path, made):
    out = tmp_path / "out"
    if made == "before":
        out.mkdir()
    with atomic_folder(out) as staging:
        fill(staging, NEW_MODEL)
        if made == "meanwhile":
            out.mkdir()
        with pytest.raises(UsageError, match="another run"), atomic_folder(out, overwrite=True):
            pass
    assert held(out) == NEW_MODEL and list(tmp_path.iterdir()) == [out]


def test_long_names_that_begin_alike_are_two_outputs(tmp_path):
    with atomic_file(tmp_path / ("a" * 250)) as first, atomic_file(tmp_path / ("a" * 251)) as second:
        first.write_text("1")
        second.write_text("2")
    assert held(tmp_path) == {"a" * 250: "1", "a" * 251: "2"}


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_kill_at_any_step_is_undone_by_the_next_run(tmp_path):
    def killed_at(step, out):
        if (child := os.fork()) == 0:
            steps, rename = itertools.count(), Path.rename
            Path.rename = lambda *paths: os._exit(9) if next(steps) == step else rename(*paths)
            try:
                with atomic_folder(out, overwrite=True) as staging:
                    fill(staging, NEW_MODEL)
            finally:
                os._exit(0)
        return os.waitpid(child, 0)[1] != 0

    for step in itertools.count():
        out = fill(tmp_path / str(step), OWNERS | OLD_MODEL)
        if not killed_at(step, out):
            break
        assert not (out / "config.json").exists() or (out / "part0.bin").exists()
        check_target(out, overwrite=True)
        assert held(out) == OWNERS | OLD_MODEL and not list(out.glob(".*partial*"))
    assert step == len(OLD_MODEL) + len(NEW_MODEL) and held(out) == OWNERS | NEW_MODEL


def test_a_failure_while_files_are_exchanged_puts_the_old_ones_back(tmp_path, monkeypatch):
    out, rename = fill(tmp_path / "out", OLD_MODEL), Path.rename

    def busy(path, target):
        if path.parent.name == "new" and path.name == "config.json":
            raise PermissionError(13, "in use")
        return rename(path, target)

    monkeypatch.setattr(Path, "rename", busy)
    with pytest.raises(OSError, match=r"cannot write.*in use"), atomic_folder(out, overwrite=True) as staging:
        fill(staging, NEW_MODEL)
    assert held(out) == OLD_MODEL


def test_recovery_leaves_a_model_that_came_after_the_kill(tmp_path):
    work = fill(tmp_path / "out" / ".lmkin.partial", {"old/config.json": "old", "old/model.safetensors": "old"})
    fill(work, {"plan.json": '{"config.json": [1, 2]}', "new/x": ""})
    out = fill(tmp_path / "out", {"config.json": "theirs", "pytorch_model.bin": "theirs"})
    Claim(out, work).clear()
    assert set(held(out).values()) == {"theirs"}


@pytest.mark.parametrize("difference", ["weights", "one row", "template", "no record"])
def test_save_low_bit_refuses_another_tuning_of_the_same_base(tmp_path, difference):
    first = write_llama(tmp_path / "a")
    second = Path(shutil.copytree(first, tmp_path / "b"))
    tensors = {name: tensor.clone() for name, tensor in load_file(second / "model.safetensors").items()}
    if difference == "template":
        (second / "chat_template.jinja").write_text("{{ messages }}")
    else:
        tensors["model.layers.0.mlp.up_proj.weight"][slice(None) if difference == "weights" else 0] += 0.1
        save_file(tensors, second / "model.safetensors", {"format": "pt"})
    model = quantized(first)
    if difference == "no record":
        model._low_bit.origin.lineage.source = ""
    model.save_low_bit(tmp_path / "out")
    before = held(tmp_path / "out")
    with pytest.raises(UsageError, match="holds another model"):
        quantized(second).save_low_bit(tmp_path / "out")
    assert held(tmp_path / "out") == before
    quantized(first).save_low_bit(tmp_path / "out")


def test_a_model_that_changed_may_be_saved_where_it_came_from(tmp_path):
    quantized(write_llama(tmp_path / "a")).save_low_bit(tmp_path / "out")
    model = AutoModelForCausalLM.load_low_bit(tmp_path / "out")
    for _ in range(2):
        model.model.norm.weight.data += 1
        model.save_low_bit(tmp_path / "out")
    assert torch.equal(load_file(tmp_path / "out" / "model.safetensors")["model.norm.weight"], torch.full([64], 3.0))


def test_of_two_quantize_runs_the_slower_is_refused(tmp_path, run_cli, monkeypatch):
    source, finish = write_llama(tmp_path / "a"), loading._finish
    faster = quantized(source, "sym_int8")
    monkeypatch.setattr(loading, "_finish", lambda *given: faster.save_low_bit(tmp_path / "out") or finish(*given))
    status, _, errors = run_cli("quantize", source, tmp_path / "out", "--low-bit", "sym_int4")
    assert status == 1 and "not empty" in errors
    assert read(tmp_path / "out" / "config.json")["lmkin_low_bit"]["type"] == "sym_int8"


def test_a_low_bit_folder_lists_the_end_token_that_only_the_tokenizer_knew(tmp_path):
    source = write_llama(tmp_path / "a")
    edit_json(source / "tokenizer_config.json", eos_token="<unk>", chat_template="{{ messages[0].content }}")
    quantized(source).save_low_bit(tmp_path / "out")
    assert sorted(read(tmp_path / "out" / "generation_config.json")["eos_token_id"]) == [0, 2]


def test_a_gguf_file_is_not_exported_over_itself(tmp_path):
    source = write_llama(tmp_path / "a")
    for _ in range(2):
        file = lmkin.export_model(source, source / "m.gguf", "gguf", overwrite=True)[0]
    before = file.read_bytes()
    with pytest.raises(UsageError, match="input"):
        lmkin.export_model(file, file, "gguf", low_bit="sym_int4", overwrite=True)
    assert file.read_bytes() == before


def test_an_adapter_replaces_no_model(tmp_path):
    new = fill(tmp_path / "new", {"adapter_config.json": "{}"})
    assert adapter_entries(fill(tmp_path / "out", OWNERS | OLD_MODEL), new) == {
        *("adapter_config.json", "adapter_model.bin", "chat_template.jinja", "additional_chat_templates")
    }


@pytest.mark.parametrize(
    "files",
    [
        {"config.json": '{"port": 8000}', "app.py": "mine"},
        {"adapter_config.json": "{}", "adapter_model.safetensors": "mine"},
        {"tokenizer.json": "mine"},
    ],
    ids=min,
)
@pytest.mark.parametrize("command", [["quantize"], ["export", "--to", "transformers"]])
def test_overwrite_replaces_only_a_model(files, command, tmp_path, run_cli):
    out = fill(tmp_path / "out", files)
    status, _, errors = run_cli(*command, checkpoint("qwen-7b"), out, "--overwrite")
    assert status == 1 and "holds no model" in errors and held(out) == files


def test_a_gguf_export_replaces_no_other_kind_of_file(tmp_path):
    (out := tmp_path / "data.jsonl").write_text("mine")
    with pytest.raises(UsageError, match="no GGUF file"):
        lmkin.export_model(checkpoint("qwen-7b"), out, "gguf", overwrite=True)
    assert out.read_text() == "mine"
