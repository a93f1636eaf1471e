"""lmkin and llama.cpp on the very same GGUF files, for any of the weight types.

    python -m benchmarks.gguf_file --llama-bench PATH [--model 1.1b] [--types F16 Q4_K_M IQ3_S]

PATH is llama.cpp's `llama-bench`, built for this CPU. More may follow, such as a fork's, each quoted with any flags of
its own. `--model` is a shape, whose files of random blocks are kept in `--work` and reused, or a .gguf file.
LMKIN_INSTRUCTION_SET=avx2 goes with a build for AVX2.
"""

import argparse
import json
import os
import shlex
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from benchmarks.common import SHAPES, compile_sources, describe_machine
from benchmarks.random_gguf import KINDS, write_random_gguf
from lmkin.engine.decoder import NativeDecoder
from lmkin.engine.opening import open_stepper
from lmkin.engine.step import Feed
from lmkin.host.resolve import resolve
from lmkin.weights.folder import open_weights


def lmkin_speeds(stepper: NativeDecoder, options: argparse.Namespace) -> tuple[float, float]:
    """Tokens a second in prefill and in decoding."""
    cache, pending = stepper.new_cache(), [3 + index % 256 for index in range(options.prompt)]
    times = [time.perf_counter()]
    for _ in range(options.new_tokens + 1):
        pending = [int(stepper.step([Feed(cache, pending)])[0].argmax())]
        times.append(time.perf_counter())
    return options.prompt / (times[1] - times[0]), options.new_tokens / (times[-1] - times[1])


def llama_cpp_speeds(bench: list[str], file: Path, options: argparse.Namespace) -> tuple[float, float]:
    """The same, after its own warm-up. It decodes from an empty cache, which is in its favour."""
    sizes = {"-t": options.threads, "-p": options.prompt, "-n": options.new_tokens, "-r": 1}
    command = [*bench, "-m", file, "-o", "json", *(str(x) for one in sizes.items() for x in one)]
    prefill, decode = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)
    return prefill["avg_ts"], decode["avg_ts"]


def best_speeds(file: Path, options: argparse.Namespace) -> np.ndarray:
    """`[prefill or decode, side]`. The sides take turns, since a shared machine's speed changes by the second."""
    stepper = open_stepper(open_weights(resolve(file)), threads=options.threads)
    stepper.step([Feed(stepper.new_cache(), [1])])
    rounds = [
        [lmkin_speeds(stepper, options), *(llama_cpp_speeds(bench, file, options) for bench in options.llama_bench)]
        for _ in range(options.rounds)
    ]
    return np.max(rounds, axis=0).T


def first_token(model: Path, threads: int) -> tuple[float, float]:
    """The seconds from the start of `lmkin chat` to its first text, and its peak GiB by then, mapped files included."""
    command = [sys.executable, "-m", "lmkin", "chat", model, "--prompt", "12", "--max-new-tokens", "99"]
    environment, start = os.environ | {"OMP_NUM_THREADS": str(threads)}, time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.PIPE, env=environment) as chat:
        if not chat.stdout.read(1):
            raise RuntimeError(f"lmkin chat {model} failed")
        seconds, status = time.perf_counter() - start, Path(f"/proc/{chat.pid}/status").read_text()
        chat.terminate()
    return seconds, int(status.partition("VmHWM:")[2].split()[0]) / 2**20


def row(file: Path, options: argparse.Namespace) -> str:
    seconds, peak = sorted(first_token(file, options.threads) for _ in range(3))[1]
    size = file.stat().st_size / 2**30
    speeds = " | ".join(
        f"{ours:.3g} ({', '.join(f'{ours / theirs:.2f}' for theirs in peers)})"
        for ours, *peers in best_speeds(file, options)
    )
    return f"| {file.stem} | {size:.2f} | {peak:.2f} | {seconds:.1f} | {speeds} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--llama-bench", type=shlex.split, nargs="+", required=True)
    parser.add_argument("--model", default="1.1b")
    parser.add_argument("--types", nargs="+", default=KINDS, choices=KINDS)
    parser.add_argument("--prompt", type=int, default=128)
    parser.add_argument("--new-tokens", type=int, default=16)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--threads", type=int, default=os.cpu_count())
    parser.add_argument("--work", type=Path, default=Path(tempfile.gettempdir(), "lmkin-benchmarks"))
    options = parser.parse_args()
    compile_sources()
    print(describe_machine(), "\n\n| File | GiB | Peak GiB | First token, s | Prefill (ratios) | Decode (ratios) |")
    print("|---" * 6 + "|")
    for kind in options.types if options.model in SHAPES else [None]:
        target = options.work / f"{options.model}-{kind}.gguf"
        print(row(write_random_gguf(target, options.model, kind) if kind else Path(options.model), options), flush=True)


if __name__ == "__main__":
    main()
