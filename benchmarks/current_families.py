"""lmkin and llama.cpp on the same 4-bit GGUF file, at the shapes of Qwen3.5-2B, Gemma 4 E2B and a mixture.

    CMAKE_ARGS=-DGGML_NATIVE=ON pip install llama-cpp-python
    python -m benchmarks.current_families qwen3.5-2b [--layers 4]
    python -m benchmarks.current_families 1.1b --prompts 6000     # a plain Llama

The weights are random Q4_0 blocks, with embeddings and head in Q6_K. With fewer layers, the vocabulary shrinks too, so
that the head keeps its share of a step. llama.cpp runs with flash attention, as it does by default.
"""

import argparse
import json
import math
import os
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.common import SHAPES as LLAMAS
from benchmarks.common import describe_machine, measure

# Each is a real config, and what differs from it.
SHAPES: dict[str, tuple[str, dict[str, Any]]] = {
    "qwen3.5-2b": ("qwen3.5-0.8b", {"hidden_size": 2048, "intermediate_size": 6144}),
    "gemma-4-e2b": ("gemma-4-e2b-it", {}),
    "granite-1b-a400m": ("granite-3.1-1b-a400m-instruct", {}),
}
SIDES = ("lmkin", "llama.cpp")
_NEW_TOKENS, _NEXT_TURN = 48, 32
Run = Callable[[list[int], int], tuple[float, float]]
"""Seconds for a prompt, and for so many more tokens."""


def _config(shape: str, layers: int | None) -> dict[str, Any]:
    name, changes = SHAPES.get(shape, (shape, {}))
    real = json.loads(Path(__file__).parents[1].joinpath("tests/data/current-configs.json").read_bytes())
    config = dict((real | LLAMAS)[name])
    text = config.get("text_config", config)
    share = (layers := layers or text["num_hidden_layers"]) / text["num_hidden_layers"]
    text |= changes | {"num_hidden_layers": layers}
    for key in text.keys() & {"vocab_size", "vocab_size_per_layer_input"}:
        text[key] = int(text[key] * share) // 32 * 32
    if "layer_types" in text:
        text["layer_types"] = text["layer_types"][:layers]
    if "num_kv_shared_layers" in text:  # Whole periods, and no larger a share than the real model's.
        text["num_kv_shared_layers"] = int(text["num_kv_shared_layers"] * share) // 5 * 5
    return config


def write_model(target: Path, config: dict[str, Any]) -> None:
    from safetensors.numpy import save_file

    from benchmarks.lowbit_peer import write_weights
    from lmkin.architecture.layers import EMBEDDINGS, STEERING
    from lmkin.host.resolve import resolve
    from lmkin.weights.block_formats import HELD_FORMATS
    from lmkin.weights.folder import open_weights
    from lmkin.weights.tensor import LazyTensor, from_arrays, in_blocks
    from tests.lowbit.support import random_blocks

    forms, random = {form.ggml_name: form for form in HELD_FORMATS.values()}, np.random.default_rng(0)
    pools = {kind: random_blocks(forms[kind], 2**12, 256, spread=0.02) for kind in ("Q4_0", "Q6_K")}

    def tensor(name: str, role: str, shape: tuple[int, ...]) -> LazyTensor:
        if len(shape) != 2 or role in STEERING:
            values = np.float32(random.normal(len(shape) == 1, 0.02 if len(shape) < 3 else 0.3, shape))
            return from_arrays(name, shape, "float32", lambda rows: values[rows or slice(None)])
        kind = "Q6_K" if role in (*EMBEDDINGS, "head") else "Q4_0"
        blocks = pools[kind].take(random.integers(2**12, size=math.prod(shape) // 256), axis=0).reshape(shape[0], -1)
        return in_blocks(name, (shape[0], shape[1]), forms[kind], lambda rows: blocks[rows or slice(None)])

    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(config))
        save_file({"unused": np.zeros(1, np.float32)}, Path(folder, "model.safetensors"))
        weights = open_weights(resolve(folder))
        network = weights.architecture
        assert network
        layers = (
            replace(one, path=path) for path, one in network.layers() if not (network.tied_head and one.role == "head")
        )
        tensors = {
            one.tensor_name(kind): tensor(one.path, one.role, shape)
            for one in layers
            for kind, shape in one.shapes.items()
        }
        tokens = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), "▁"]
        tokens += map(str, range(network.vocab_size - len(tokens)))
        vocabulary = {
            "model": "llama",
            "tokens": tokens,
            "scores": [-float(rank) for rank in range(len(tokens))],
            "token_type": [2, 3, 3] + [6] * 256 + [1] * (len(tokens) - 259),
        }
        keys = {f"tokenizer.ggml.{key}": value for key, value in vocabulary.items()}
        write_weights(replace(weights, tensors=tensors), target, keys)


def open_lmkin(file: Path, threads: int, turns: list[float]) -> Run:
    """Each run also adds to `turns` how long a second turn waits, whose template rewrote the prompt's end."""
    from lmkin.engine.opening import open_stepper
    from lmkin.engine.step import Feed
    from lmkin.host.resolve import resolve
    from lmkin.weights.folder import open_weights

    stepper = open_stepper(open_weights(resolve(file)), threads=threads)

    def run(prompt: list[int], steps: int) -> tuple[float, float]:
        cache, pending, reply, times = stepper.new_cache(), prompt[-4:], [], [time.perf_counter()]
        for start in range(0, len(prompt) - 4, 256):
            stepper.step([Feed(cache, prompt[:-4][start : start + 256], 0)])
        cache.snapshot()
        for _ in range(steps + 1):
            reply += (pending := [int(stepper.step([Feed(cache, pending)])[0].argmax())])
            times.append(time.perf_counter())
        cache.go_back(len(prompt) - 4)
        stepper.step([Feed(cache, (prompt[:-4] + reply + prompt[:_NEXT_TURN])[cache.length :])])
        turns.append(time.perf_counter() - times[-1])
        return times[1] - times[0], times[-1] - times[1]

    return run


def open_llama_cpp(file: Path, threads: int) -> Run:
    from benchmarks.lowbit_peer import LlamaCpp

    peer = LlamaCpp(file, threads)

    def run(prompt: list[int], steps: int) -> tuple[float, float]:
        return peer.generate([prompt], steps, flash_attention=True, room=4096 + steps)[:2]

    return run


def time_side(side: str, file: Path, threads: int, lengths: list[int]) -> dict[str, float]:
    turns: list[float] = []
    run, found = open_lmkin(file, threads, turns) if side == "lmkin" else open_llama_cpp(file, threads), {}
    run([3] * 16, 2)
    for length in lengths:
        prompt = np.random.default_rng(0).integers(3, 8000, length).tolist()
        rounds = [run(prompt, _NEW_TOKENS) for _ in range(3 if length < 1000 else 1)]
        first, later = map(statistics.median, zip(*rounds, strict=True))
        found |= {f"Prefill of {length:,}": length / first, f"Decode after {length:,}": _NEW_TOKENS / later}
    return found | ({"turns": first / turns[-1]} if turns else {})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("shape", choices=[*SHAPES, *LLAMAS])
    parser.add_argument("--layers", type=int)
    parser.add_argument(
        "--prompts", type=int, nargs="*", default=[128, 4096], help="With none, it only writes the file."
    )
    parser.add_argument("--threads", type=int, default=os.cpu_count())
    parser.add_argument("--work", type=Path, default=Path(tempfile.gettempdir(), "lmkin-benchmarks"))
    parser.add_argument("--alone", choices=SIDES, help=argparse.SUPPRESS)
    options = parser.parse_args()
    options.work.mkdir(parents=True, exist_ok=True)
    if not (file := options.work / f"{options.shape}-{options.layers or 'all'}.gguf").exists():
        write_model(file, _config(options.shape, options.layers))
    if options.alone:
        print(json.dumps(time_side(options.alone, file, options.threads, options.prompts)))
    elif options.prompts:
        command = [sys.executable, "-m", "benchmarks.current_families", *sys.argv[1:], "--alone"]
        runs = [measure([*command, side]) for side in SIDES]
        ours, theirs = (json.loads(run.stdout) | {"Peak memory, GiB": run.peak_gib} for run in runs)
        print(describe_machine(), f"\n{file.name}\n| | lmkin | llama.cpp | Ratio |\n|---|---|---|---|")
        for title, value in theirs.items():
            print(f"| {title} | {ours[title]:.4g} | {value:.4g} | {ours[title] / value:.2f} |")
        print(f"A second turn starts in 1/{ours['turns']:.0f} of the first one's time.")


if __name__ == "__main__":
    main()
