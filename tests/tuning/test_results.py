"""Seeing how a run went, and going on from it."""

import json
import resource
import shutil
from datetime import datetime, timedelta
from xml.etree import ElementTree

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from peft import LoraConfig

import lmkin
from lmkin.errors import CheckpointError, StorageError, UsageError
from lmkin.tuning import run_folder, training
from lmkin.tuning.chart import loss_chart
from lmkin.tuning.control_tokens import _look_untrained
from tests.merging.models import load, train
from tests.support import ROOT, checkpoint, read
from tests.tuning.helpers import PAIRS, weights, write_examples
from tests.tuning.test_resume import interrupted

RUN = {"max_steps": 6, "save_steps": 2, "rank": 2, "learning_rate": 1e-2, "dtype": "float32", "dropout": 0.1}


def metrics(folder):
    return [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]


def curves(svg):
    lines = ElementTree.fromstring(svg).findall("{http://www.w3.org/2000/svg}polyline")
    return [[tuple(map(float, point.split(","))) for point in line.get("points").split()] for line in lines]


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("files")
    return write_examples(folder / "train.jsonl", PAIRS[:5]), write_examples(folder / "validation.jsonl", PAIRS[5:])


@pytest.fixture(scope="module")
def whole(llama, files, tmp_path_factory):
    return lmkin.tune(llama, files[0], tmp_path_factory.mktemp("whole"), validation=files[1], **RUN)


@pytest.fixture(scope="module")
def stopped(llama, files, tmp_path_factory):
    """With checkpoints 2 and 4, and a part of 6."""
    out = tmp_path_factory.mktemp("stopped")
    interrupted(pytest.MonkeyPatch(), 6, llama, files[0], out, validation=files[1], **RUN)
    return out


def test_metrics_and_the_chart(whole, llama, files, tmp_path):
    rows = metrics(whole.folder)
    assert [(row["step"], row["loss"]) for row in rows] == list(enumerate(whole.losses, 1))
    assert rows[0]["learning_rate"] == 1e-2 > rows[-1]["learning_rate"] > 0
    assert [row["step"] for row in rows if "validation_loss" in row] == [2, 4, 6]
    assert rows[-1]["validation_loss"] == whole.held_out_loss
    assert [len(curve) for curve in curves((whole.folder / "loss.svg").read_text())] == [6, 4]
    # A first step's loss is that of the weights that it starts from.
    untrained = lmkin.tune(llama, files[1], tmp_path / "out", max_steps=1, dtype="float32")
    assert rows[0]["initial_validation_loss"] == pytest.approx(untrained.losses[0], rel=1e-5)


@given(st.lists(st.floats(0, 1e4), max_size=30), st.sampled_from([1, 40]))
def test_any_history_is_drawn_within_the_picture(losses, repeats):
    rows = [{"step": step, "loss": loss} for step, loss in enumerate(losses * repeats, 1)]
    points = [point for curve in curves(loss_chart(rows)) for point in curve]
    assert bool(points) == bool(rows) and len(points) <= 300
    assert all(0 <= x <= 720 and 0 <= y <= 400 for x, y in points)


def flip(file):
    content = bytearray(file.read_bytes())
    content[len(content) // 2] ^= 1
    file.write_bytes(content)


@pytest.mark.parametrize(
    ("name", "harm", "fault"),
    [
        ("optimizer.pt", lambda file: file.unlink(), "missing"),
        ("rng_state.pth", lambda file: file.unlink(), "missing"),
        ("trainer_state.json", lambda file: file.write_bytes(b""), "empty"),
        ("adapter_model.safetensors", flip, "damaged"),
    ],
)
def test_a_damaged_checkpoint_gives_way_to_the_older(stopped, whole, llama, files, tmp_path, caplog, name, harm, fault):
    out = shutil.copytree(stopped, tmp_path / "out")
    assert len(metrics(out)) == 6
    harm(out / "checkpoint-4" / name)
    lmkin.tune(llama, files[0], out, validation=files[1], resume=True, **RUN)
    assert f"checkpoint-4 cannot be used: {name} is {fault}" in caplog.text and "from checkpoint-2" in caplog.text
    torch.testing.assert_close(weights(out), weights(whole.folder), atol=0, rtol=0)
    assert metrics(out) == metrics(whole.folder)
    assert (out / "loss.svg").read_bytes() == (whole.folder / "loss.svg").read_bytes()


@pytest.mark.parametrize("name", ["optimizer.pt", "scheduler.pt", "adapter_model.safetensors", "trainer_state.json"])
def test_damage_is_found_in_a_checkpoint_that_lists_no_checksums(tmp_path, name):
    from tests.released.test_stored import BASE, RELEASE
    from tests.released.test_stored import RUN as RELEASED_RUN

    file = shutil.copytree(RELEASE / "run", tmp_path / "run") / "checkpoint-2" / name
    file.write_bytes(file.read_bytes()[:-20])
    with pytest.raises(CheckpointError, match=f"{name} is damaged, and there is no older one"):
        lmkin.tune(BASE, RELEASE / "examples.jsonl", tmp_path / "run", resume=True, **RELEASED_RUN)


def test_the_best_checkpoint_is_kept_through_a_resume(llama, files, tmp_path, monkeypatch):
    settings = {**RUN, "learning_rate": 0.05, "max_steps": 10, "save_steps": 1, "validation": files[1]}
    settings |= {"schedule": "constant", "warmup": 0}
    interrupted(monkeypatch, 9, llama, files[0], tmp_path / "out", keep_best=True, **settings)
    result = lmkin.tune(llama, files[0], tmp_path / "out", keep_best=True, resume=True, **settings)
    loss, step = min((row["validation_loss"], row["step"]) for row in metrics(result.folder))
    assert (result.held_out_loss, result.best_step) == (loss, step) and step < 7
    shorter = lmkin.tune(llama, files[0], tmp_path / "shorter", **{**settings, "max_steps": step})
    torch.testing.assert_close(weights(result.folder), weights(shorter.folder), atol=0, rtol=0)
    assert {folder.name for folder in result.folder.glob("checkpoint-*")} == {f"checkpoint-{step}", "checkpoint-10"}


def test_going_on_from_an_adapter(whole, llama, files, tmp_path, run_cli):
    command = ["tune", llama, files[0], tmp_path / "out", "--from-adapter", whole.folder, "--validation", files[1]]
    assert "--rank comes from" in run_cli(*command, "--rank", 16)[2]
    assert "lies in the output" in run_cli(*command[:3], whole.folder, *command[4:], "--overwrite")[2]
    assert "wrong base" in run_cli("tune", checkpoint("qwen-7b"), *command[2:])[2]
    assert run_cli(*command, "--max-steps", 2, "--dtype", "float32", "--learning-rate", 0.01)[0] == 0
    assert metrics(tmp_path / "out")[0]["initial_validation_loss"] == pytest.approx(whole.held_out_loss, rel=1e-6)
    before, after = weights(whole.folder), weights(tmp_path / "out")
    assert before.keys() == after.keys() and read(tmp_path / "out" / "adapter_config.json")["r"] == 2
    assert all(0 < (after[name] - before[name]).abs().max() < 0.03 for name in before)


def test_an_adapter_of_peft_keeps_its_new_words_when_trained_on(llama, tmp_path):
    model, tokenizer = load(llama), lmkin.get_model_tokenizer(llama, load_model=False)[1]
    tokenizer.add_tokens([f"<word{number}>" for number in range(640 - len(tokenizer))])
    model.resize_token_embeddings(640, mean_resizing=False)
    train(model, tmp_path / "start", {"save_embedding_layers": True}, target_modules=["q_proj"], use_dora=True)
    tokenizer.save_pretrained(tmp_path / "start")
    data = write_examples(tmp_path / "data", [("Hi", tokenizer.convert_ids_to_tokens(639))])
    out = lmkin.tune(
        llama, data, tmp_path / "out", from_adapter=tmp_path / "start", max_steps=1, dtype="float32"
    ).folder
    name = "base_model.model.lm_head.weight"
    assert torch.equal(weights(out)[name], weights(tmp_path / "start")[name])
    lmkin.merge_adapter(llama, out, tmp_path / "merged", verify=True)
    assert len(lmkin.get_model_tokenizer(tmp_path / "merged", load_model=False)[1]) == 640


def test_report_to(llama, files, tmp_path):
    with pytest.raises(UsageError, match=r"--report-to tensorbored.*Installed: .*tensorboard"):
        lmkin.tune(llama, files[0], tmp_path / "out", report_to="tensorbored")
    lmkin.tune(llama, files[0], tmp_path / "out", max_steps=1, report_to="TensorBoard")
    assert any(b"train/loss" in file.read_bytes() for file in (tmp_path / "out").rglob("events.out.*"))


@pytest.mark.parametrize("resume", [False, True])
def test_a_slow_run_does_not_replace_one_that_finished_meanwhile(whole, llama, files, tmp_path, monkeypatch, resume):
    def finish_meanwhile(folder):
        shutil.copytree(whole.folder, tmp_path / "out", ignore=shutil.ignore_patterns("checkpoint-*"))
        return fingerprint(folder)

    fingerprint = training.fingerprint
    monkeypatch.setattr(training, "fingerprint", finish_meanwhile)
    with pytest.raises(UsageError, match="cannot resume" if resume else "holds an earlier run"):
        lmkin.tune(llama, files[1], tmp_path / "out", max_steps=1, resume=resume)
    torch.testing.assert_close(weights(tmp_path / "out"), weights(whole.folder), atol=0, rtol=0)


@pytest.mark.parametrize("share", [0.5, 1.5])
def test_a_disk_that_fills_up(stopped, whole, llama, files, tmp_path, share):
    """The system refuses the adapter's file, or else the optimiser's."""
    out = shutil.copytree(stopped, tmp_path / "out")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    room = int(share * (whole.folder / "adapter_model.safetensors").stat().st_size)
    resource.setrlimit(resource.RLIMIT_FSIZE, (room, limits[1]))
    try:
        with pytest.raises(StorageError, match=r"disk is full.*--resume"):
            lmkin.tune(llama, files[0], out, validation=files[1], resume=True, **RUN)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert sorted(folder.name for folder in out.glob("checkpoint-*")) == ["checkpoint-2", "checkpoint-4"]


def test_a_template_that_writes_the_date_resumes_on_another_day(llama, files, tmp_path, monkeypatch):
    model = shutil.copytree(llama, tmp_path / "model")
    template = "{{ strftime_now('%d %b') }}{% for m in messages %}{{ m.role + m.content + eos_token }}{% endfor %}"
    (model / "chat_template.jinja").write_text(template)
    with monkeypatch.context() as patch:
        patch.setattr(run_folder, "datetime", type("Past", (), {"now": lambda: datetime.now() - timedelta(days=2)}))
        lmkin.tune(model, files[0], tmp_path / "out", max_steps=1)
    assert len(lmkin.tune(model, files[0], tmp_path / "out", max_steps=2, resume=True).losses) == 2


def test_untrained_rows_are_found_without_pdist(monkeypatch):
    monkeypatch.delattr(torch, "pdist")
    rows = torch.randn(50, 16, generator=torch.Generator().manual_seed(0))
    rows[8], rows[20] = rows[7] + 1e-4, 0
    assert [_look_untrained(rows, ids) for ids in ([1], [1, 7], [1, 7, 8], [20])] == [False, False, True, True]


def test_trained_rows_get_their_input_on_their_own_device(llama):
    """The meta device stands for a second GPU."""
    config = LoraConfig(target_modules=["q_proj"], trainable_token_indices={"lm_head": [3]})
    head = lmkin.build_lora_model(llama, config, return_tokenizer=False).get_output_embeddings().to("meta")
    seen = []
    head.token_adapter.register_forward_hook(lambda layer, inputs, output: seen.append(inputs[0].device.type))
    head(torch.zeros(1, 64))
    assert seen == ["meta"]


def test_the_dpo_example_goes_from_preferences_to_a_model_that_has_them(llama, tmp_path):
    import runpy

    example = runpy.run_path(str(ROOT / "examples" / "dpo.py"))
    model = shutil.copytree(llama, tmp_path / "base")
    (model / "chat_template.jinja").write_text(
        "{% for m in messages %}{{ m.role + '\\n' + m.content + eos_token }}{% endfor %}"
        "{{ 'assistant\\n' if add_generation_prompt else '' }}"
    )
    preferences = ROOT / "examples" / "preferences.jsonl"
    example["main"](str(model), str(preferences), str(tmp_path / "out"), epochs=6, learning_rate=3e-3)

    def margins(folder):
        network, tokenizer, _ = lmkin.get_model_tokenizer(folder, "float32")

        def likelihood(record, key):
            ids = tokenizer.apply_chat_template(record["prompt"] + record[key], return_tensors="pt")["input_ids"]
            return -network(ids, labels=ids).loss.item() * (ids.shape[1] - 1)

        records = map(json.loads, preferences.read_text().splitlines())
        return torch.tensor([likelihood(record, "chosen") - likelihood(record, "rejected") for record in records])

    assert (margins(tmp_path / "out" / "merged") > margins(model) + 1).all()


@pytest.mark.parametrize("settings", [{"control_tokens": True}, {"qlora": True}])
def test_going_on_keeps_trained_rows_and_the_quantised_base(files, tmp_path, settings):
    model, run = checkpoint("chatglm3-6b"), {"max_steps": 1, "validation": files[1], "learning_rate": 0.02}
    first = lmkin.tune(model, files[0], tmp_path / "first", dtype="float32", **run, **settings)
    second = lmkin.tune(model, files[0], tmp_path / "second", from_adapter=first.folder, dtype="float32", **run)
    assert metrics(second.folder)[0]["initial_validation_loss"] == pytest.approx(first.held_out_loss, rel=1e-5)
    assert read(second.folder / "lmkin_adapter.json") == read(first.folder / "lmkin_adapter.json")
    before, after = weights(first.folder), weights(second.folder)
    assert before.keys() == after.keys() and not any(torch.equal(after[name], before[name]) for name in before)
