"""`lmkin merge` beside peft's load, merge and save, and beside a plain copy, as whole processes.

    python -m benchmarks.merge --shape 1.1b
    python -m benchmarks.merge --shape 7b --sides copy,lmkin --repeats 1 --work FOLDER

The base is a random bfloat16 Llama, and the adapter has rank 64 on every linear layer of its blocks. The inputs are
read once before each run, so that all sides find them in the page cache as far as they fit.
"""

import argparse
import json
import os
import shutil
import statistics
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from benchmarks.common import SHAPES, describe_machine, measure, tensor_shapes, write_random_checkpoint
from lmkin.checkpoints.reader import Checkpoint

RANK = 64
FILES = {"safetensors": "model.safetensors", "bin": "pytorch_model.bin"}
PEFT = """
import sys
from peft import PeftModel
from transformers import AutoModelForCausalLM
base, adapter, out = sys.argv[1:]
model = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(base, dtype="auto"), adapter)
model.merge_and_unload().save_pretrained(out, max_shard_size="2GB")
"""
COMMANDS = {
    "copy": lambda base, adapter, out: ["cp", "-r", "--reflink=never", base, out],
    "lmkin": lambda *paths: [sys.executable, "-m", "lmkin", "merge", *paths],
    "peft": lambda *paths: [sys.executable, "-c", PEFT, *paths],
}
# peft imports bitsandbytes, which would otherwise spend its time asking the hub for a kernel.
OFFLINE = {"HF_HUB_OFFLINE": "1"}


def write_adapter(folder: Path, shape: str) -> Path:
    if (folder / "adapter_config.json").exists():
        return folder
    import torch
    from safetensors.torch import save_file

    torch.manual_seed(0)
    tensors = {}
    for name, size in tensor_shapes(SHAPES[shape]).items():
        if "_proj" in name:
            module = "base_model.model." + name.removesuffix(".weight")
            tensors[f"{module}.lora_A.weight"] = torch.randn(RANK, size[1]) * 0.02
            tensors[f"{module}.lora_B.weight"] = torch.randn(size[0], RANK) * 0.02
    folder.mkdir(parents=True, exist_ok=True)
    save_file(tensors, folder / "adapter_model.safetensors")
    targets = sorted({name.split(".")[-3] for name in tensors})
    config = {"peft_type": "LORA", "task_type": "CAUSAL_LM", "r": RANK, "lora_alpha": 16, "target_modules": targets}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    return folder


def run(side: str, base: Path, adapter: Path, out: Path) -> tuple[float, float, float]:
    """Seconds until the process ends, seconds until its output is on disk too, and peak GiB."""
    shutil.rmtree(out, ignore_errors=True)
    os.sync()
    for file in (*base.iterdir(), *adapter.iterdir()):
        with file.open("rb") as stream:
            while stream.read(2**24):
                pass
    measured = measure(COMMANDS[side](base, adapter, out), OFFLINE)
    start = time.perf_counter()
    os.sync()
    return measured.seconds, measured.seconds + time.perf_counter() - start, measured.peak_gib


def sample(folder: Path) -> dict[str, Any]:
    """The middle rows of every tensor: a merge that is fast because it is wrong would show here."""
    checkpoint = Checkpoint(folder)
    middles = {name: info.shape[0] // 2 for name, info in checkpoint.tensors.items()}
    return {name: checkpoint.read(name, slice(middle, middle + 4)) for name, middle in middles.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--shape", choices=SHAPES, default="1.1b")
    parser.add_argument("--format", choices=FILES, default="safetensors")
    parser.add_argument("--sides", default="copy,lmkin,peft", help="any of copy, lmkin and peft; empty only prepares")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--work", type=Path, help="keep the inputs here for later runs")
    options = parser.parse_args()

    with tempfile.TemporaryDirectory() as scratch:
        work = options.work or Path(scratch)
        base = write_random_checkpoint(
            work / f"{options.shape}-{options.format}", options.shape, name=FILES[options.format]
        )
        adapter = write_adapter(work / f"{options.shape}-adapter", options.shape)
        sides, out = [side for side in options.sides.split(",") if side], work / "out"
        runs: list[dict[str, tuple[float, float, float]]] = [{} for _ in range(options.repeats)]
        samples = {}
        for found in runs:
            for side in sides:
                found[side] = run(side, base, adapter, out)
                samples[side] = sample(out)
        shutil.rmtree(out, ignore_errors=True)
        medians = {side: [statistics.median(found[side][i] for found in runs) for i in range(3)] for side in sides}

        print(describe_machine("transformers", "peft"))
        print(f"{options.shape}, {options.format}, median of {options.repeats}\n")
        print("| | seconds | range | seconds with sync | peak GiB |\n|---|---|---|---|---|")
        for side, (seconds, synced, peak) in medians.items():
            times = [found[side][0] for found in runs]
            print(f"| {side} | {seconds:.1f} | {min(times):.1f}-{max(times):.1f} | {synced:.1f} | {peak:.2f} |")
        if {"lmkin", "peft"} <= {*sides}:
            ratios = [medians["peft"][i] / medians["lmkin"][i] for i in range(2)]
            print(f"\nlmkin is {ratios[0]:.1f} times as fast as peft ({ratios[1]:.1f} with sync).")
            equal = [(rows == samples["lmkin"][name]).float().mean().item() for name, rows in samples["peft"].items()]
            print(f"{statistics.mean(equal):.2%} of sampled values equal peft's.")
        if {"lmkin", "copy"} <= {*sides}:
            print(f"With sync, lmkin takes {medians['lmkin'][1] / medians['copy'][1]:.2f} times as long as the copy.")


if __name__ == "__main__":
    main()
