import subprocess
import sys
import time

import pytest
import torch

import lmkin
from lmkin.errors import UsageError
from lmkin.tuning.run_folder import RunFolder
from tests.support import checkpoint, write_llama
from tests.tuning.helpers import PAIRS, weights, write_examples

# Dropout, epochs that end in a short step, evaluations and trained rows: all that has state.
SETTINGS = {"learning_rate": 1e-2, "dropout": 0.2, "batch_size": 4, "held_out": 0.2, "control_tokens": True}
MODEL = checkpoint("chatglm3-6b")


def interrupted(monkeypatch, at_step, *arguments, **settings):
    """Stops a run while it writes a checkpoint."""
    seal = RunFolder.seal

    def failing_seal(self, step, complete):
        if step == at_step:
            raise KeyboardInterrupt
        seal(self, step, complete)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(RunFolder, "seal", failing_seal)
        lmkin.tune(*arguments, **settings)


def test_resuming_after_a_kill_reaches_the_same_weights(tmp_path, data, run_cli):
    flags = "--max-steps 30 --save-steps 3 --learning-rate 1e-2 --dropout 0.2 --batch-size 4 --held-out 0.2"
    command = ["tune", MODEL, data, tmp_path / "killed", *flags.split()]
    with subprocess.Popen([sys.executable, "-m", "lmkin", *map(str, command)], stderr=subprocess.DEVNULL) as process:
        while process.poll() is None and not (tmp_path / "killed" / "checkpoint-6").exists():
            time.sleep(0.002)
        process.kill()
    assert not (tmp_path / "killed" / "adapter_config.json").exists()
    assert "Continue it with --resume" in run_cli(*command)[2]
    assert "Resuming from" in run_cli(*command, "--resume")[2]
    assert run_cli("tune", MODEL, data, tmp_path / "whole", *flags.split())[0] == 0
    torch.testing.assert_close(weights(tmp_path / "killed"), weights(tmp_path / "whole"), atol=0, rtol=0)


@pytest.mark.parametrize(("at_step", "quant"), [(1, None), (3, "nf4"), (4, "int8"), (5, None)])
def test_a_half_written_checkpoint_is_passed_over(tmp_path, data, monkeypatch, at_step, quant):
    settings = {**SETTINGS, "max_steps": 5, "save_steps": 1, "quant": quant}
    whole = lmkin.tune(MODEL, data, tmp_path / "whole", **settings)
    interrupted(monkeypatch, at_step, MODEL, data, tmp_path / "out", **settings)
    (tmp_path / "out" / f"checkpoint-{at_step}" / "optimizer.pt").write_bytes(b"cut")
    resumed = lmkin.tune(MODEL, data, tmp_path / "out", resume=True, **settings)
    torch.testing.assert_close(weights(resumed.folder), weights(whole.folder), atol=0, rtol=0)
    assert (resumed.losses, resumed.held_out_loss) == (whole.losses, whole.held_out_loss)
    assert [folder.name for folder in resumed.folder.glob("checkpoint-*")] == ["checkpoint-5"]


def test_a_finished_run_can_be_resumed_and_made_longer(tmp_path, data):
    def run(name, steps, **more):
        return weights(
            lmkin.tune(MODEL, data, tmp_path / name, max_steps=steps, schedule="constant", **SETTINGS, **more).folder
        )

    short = {name: tensor.clone() for name, tensor in run("out", 2).items()}
    torch.testing.assert_close(run("out", 2, resume=True), short, atol=0, rtol=0)
    torch.testing.assert_close(run("out", 5, resume=True), run("whole", 5), atol=0, rtol=0)


def test_only_the_same_run_resumes(tmp_path, data, llama):
    out = lmkin.tune(llama, data, tmp_path / "out", max_steps=2).folder
    others = [
        (llama, data, {"learning_rate": 1e-3}, "--learning-rate was 0.0002 and is now 0.001"),
        (llama, write_examples(tmp_path / "less", PAIRS[1:]), {}, "examples or their tokens changed"),
        (write_llama(tmp_path / "other", initializer_range=0.1), data, {}, "base model changed"),
        (llama, data, {"max_steps": 1}, "has made 2 steps"),
    ]
    for model, examples, settings, message in others:
        with pytest.raises(UsageError, match=message):
            lmkin.tune(model, examples, out, resume=True, **{"max_steps": 2, **settings})
    assert (out / "checkpoint-2").is_dir()


def test_nothing_is_overwritten_unasked(tmp_path, data, llama, monkeypatch):
    for out, message in ((llama, "holds no run"), (tmp_path, "holds no run"), (data, "not a folder")):
        with pytest.raises(UsageError, match=message):
            lmkin.tune(llama, data, out, overwrite=True)
    out = lmkin.tune(llama, data, tmp_path / "out", max_steps=1).folder
    before = (out / "adapter_model.safetensors").read_bytes()
    with pytest.raises(UsageError, match="holds an earlier run"):
        lmkin.tune(llama, data, out)
    with RunFolder(out).lock(), pytest.raises(UsageError, match="another run is still writing"):
        lmkin.tune(llama, data, out, resume=True)
    interrupted(monkeypatch, 2, llama, data, out, overwrite=True, max_steps=2)
    assert (out / "adapter_model.safetensors").read_bytes() == before

    (tmp_path / "text.csv").write_text("text\nsome words\n")
    lmkin.tune(llama, tmp_path / "text.csv", out, overwrite=True, max_steps=1)
    assert not (out / "chat_template.jinja").exists()


def test_a_run_resumes_with_the_layers_and_rows_that_it_began_with(tmp_path, data, monkeypatch):
    settings = {**SETTINGS, "max_steps": 4, "save_steps": 2}
    whole = lmkin.tune(MODEL, data, tmp_path / "whole", **settings)
    interrupted(monkeypatch, 4, MODEL, data, tmp_path / "out", **settings)
    monkeypatch.setattr("lmkin.tuning.training.rows_to_train", lambda *_: None)  # As another release might choose.
    lmkin.tune(MODEL, data, tmp_path / "out", resume=True, **settings)
    torch.testing.assert_close(weights(tmp_path / "out"), weights(whole.folder), atol=0, rtol=0)
