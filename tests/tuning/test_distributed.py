import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import lmkin
from lmkin.host.resolve import resolve
from tests.support import checkpoint, load_for_inference, read, write_llama
from tests.tuning.helpers import PAIRS, weights, write_examples

# Five examples in steps of four: the ranks get unequal work, and in every other step one of them gets none.
# With SGD, a wrongly scaled gradient shows.
COMMON = {
    "max_steps": 3,
    "batch_size": 4,
    "held_out": 0.3,
    "save_steps": 2,
    "micro_batch_tokens": 100,
    "learning_rate": 0.05,
    "optimizer": "sgd",
    "max_grad_norm": 0,
    "schedule": "constant",
    "dtype": "float32",
}
RUNS = {
    "ddp": {"model": "chatglm3-6b"},
    "ddp-qlora": {"model": "qwen-7b", "qlora": True, "gradient_checkpointing": True, "control_tokens": True},
    "fsdp": {"model": "baichuan2-13b", "fsdp": True, "control_tokens": True},
    "fsdp-qlora": {"model": "qwen-7b", "fsdp": True, "qlora": True, "control_tokens": True},
    "fsdp-tied": {"model": "llama", "fsdp": True, "control_tokens": True, "gradient_checkpointing": True},
    "fsdp-packed": {"model": "chatglm2-6b-int4", "fsdp": True},
    "fsdp-resumed": {"model": "qwen-7b", "fsdp": True, "optimizer": "adamw", "learning_rate": 1e-3, "resume": True},
}


def launch(module, *arguments):
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    command = [sys.executable, "-m", module, *(str(argument).replace("PORT", str(port)) for argument in arguments)]
    environment = {
        **os.environ,
        "OMP_NUM_THREADS": "1",
        "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
    }
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr[-6000:]
    return done


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    llama = write_llama(folder / "llama", tie_word_embeddings=True)
    runs = {
        name: {
            **COMMON,
            **run,
            "model": str(llama if run["model"] == "llama" else checkpoint(run["model"])),
            "data": str(write_examples(folder / "data", PAIRS)),
            "out": str(folder / name),
        }
        for name, run in RUNS.items()
    }
    lmkin.tune(**{**runs["fsdp-resumed"], "fsdp": False, "max_steps": 2})
    lmkin.tune(**{**runs["ddp"], "out": folder / "other", "max_steps": 1})
    runs["other"] = {**runs["ddp"], "out": str(folder / "other"), "rank": 2, "resume": True}
    runs["at-odds"] = {**runs["ddp"], "out": str(folder / "at-odds"), "seed": "rank"}
    place = ["--nproc-per-node", 2, "--master-addr", "127.0.0.1", "--master-port", "PORT"]
    launch("torch.distributed.run", *place, Path(__file__).with_name("ranks.py"), json.dumps(list(runs.values())))
    return runs


@pytest.mark.parametrize("name", RUNS)
def test_two_ranks_train_as_one_process_does(tmp_path, runs, name):
    run = runs[name]
    alone = lmkin.tune(**{**run, "out": tmp_path, "fsdp": False, "resume": False})
    for rank in (0, 1):
        together = read(f"{run['out']}.rank{rank}")
        assert together["losses"] == pytest.approx(alone.losses, rel=1e-4)
        assert together["held_out_loss"] == pytest.approx(alone.held_out_loss, rel=1e-4)
    torch.testing.assert_close(weights(Path(run["out"])), weights(tmp_path), atol=1e-4, rtol=0)
    assert load_for_inference(resolve(run["model"]), adapter=run["out"])[0].active_adapters == ["default"]


@pytest.mark.parametrize(("name", "message"), [("other", "--rank was 16"), ("at-odds", "processes 0 and 1 differ")])
def test_an_error_reaches_every_rank(runs, name, message):
    assert all(message in read(f"{runs[name]['out']}.rank{rank}")["error"] for rank in (0, 1))


def test_the_command_under_accelerate_launch_with_fsdp(tmp_path, data):
    model, flags = checkpoint("qwen-7b"), ["--max-steps", 2, "--dtype", "float32"]
    place = ["--num_processes", 2, "--main_process_ip", "127.0.0.1", "--main_process_port", "PORT"]
    fsdp = ["--use_fsdp", "--fsdp_version", 2, "--fsdp_reshard_after_forward", "true"]
    done = launch(
        "accelerate.commands.launch", *place, *fsdp, "-m", "lmkin", "tune", model, data, tmp_path / "out", *flags
    )
    alone = lmkin.tune(model, data, tmp_path / "alone", max_steps=2, dtype="float32")
    (line,) = done.stdout.splitlines()
    assert float(line.split()[-1]) == pytest.approx(alone.losses[-1], abs=2e-4)
    assert done.stderr.count("step 2/2") == 1 and done.stderr.count("sharded over 2 processes") == 1
