"""lmkin and llama.cpp on the very same GGUF file, which llama.cpp's own quantiser wrote.

    CMAKE_ARGS=-DGGML_NATIVE=ON pip install llama-cpp-python
    python -m benchmarks.gguf_file [--model 1.1b] [--type Q4_K_M]

`--model` is a shape (random weights) or a .gguf file. Files are kept in `--work` and reused.
"""

import argparse
import ctypes
import json
import os
import shutil
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

from benchmarks.common import SHAPES, describe_machine, measure, write_random_checkpoint

Run = Callable[[list[int], int], tuple[float, float]]
"""Seconds for a prompt, and for so many more tokens."""


def quantized_file(shape: str, kind: str, work: Path) -> Path:
    if (target := work / f"{shape}-{kind}.gguf").exists():
        return target
    import llama_cpp

    import lmkin

    folder = write_random_checkpoint(work / f"{shape}-for-gguf", shape)
    _write_tokenizer(folder, SHAPES[shape]["vocab_size"])
    floats = lmkin.export_model(folder, folder / "floats.gguf", "gguf", overwrite=True)[0]
    options = llama_cpp.llama_model_quantize_default_params()
    options.ftype = getattr(llama_cpp, f"LLAMA_FTYPE_MOSTLY_{kind}")
    if llama_cpp.llama_model_quantize(bytes(floats), bytes(folder / "packed.gguf"), ctypes.byref(options)):
        raise RuntimeError(f"llama.cpp cannot quantise {floats}")
    (folder / "packed.gguf").rename(target)
    shutil.rmtree(folder)
    return target


def _write_tokenizer(folder: Path, size: int) -> None:
    """A vocabulary of the model's size, with as many merges as a real one, so that opening it costs as much."""
    from tokenizers import Tokenizer, models

    tokens = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), "▁", "a"]
    numbers = [str(number) for number in range(size - len(tokens))]
    merges = [(number[:-1], number[-1]) for number in numbers[10:]]
    vocabulary = {text: index for index, text in enumerate(tokens + numbers)}
    Tokenizer(models.BPE(vocabulary, merges, unk_token="<unk>", byte_fallback=True)).save(
        str(folder / "tokenizer.json")
    )
    named = {"unk_token": "<unk>", "bos_token": "<s>", "eos_token": "</s>"}
    (folder / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": "PreTrainedTokenizerFast", **named}))


def open_lmkin(file: Path, threads: int) -> dict[str, Run]:
    from tokenizers import Tokenizer

    from lmkin.engine.opening import open_stepper
    from lmkin.engine.step import Feed
    from lmkin.host.resolve import resolve
    from lmkin.weights.folder import open_weights

    resolved = resolve(file)
    tokenizer = Tokenizer.from_file(str(resolved.folder / "tokenizer.json"))  # llama.cpp holds its own too.
    stepper = open_stepper(open_weights(resolved), threads=threads)

    def run(prompt: list[int], steps: int) -> tuple[float, float]:
        cache, pending, times = stepper.new_cache(), prompt, [time.perf_counter()]
        for _ in range(steps + 1):
            pending = [int(stepper.step([Feed(cache, pending, prompt_length=len(prompt))])[0].argmax())]
            times.append(time.perf_counter())
        tokenizer.decode(pending)
        return times[1] - times[0], times[-1] - times[1]

    return {"lmkin": run}


def open_llama_cpp(file: Path, threads: int) -> dict[str, Run]:
    from benchmarks.lowbit_peer import LlamaCpp

    peer = LlamaCpp(file, threads)

    def run(flash_attention: bool, prompt: list[int], steps: int) -> tuple[float, float]:
        return peer.generate([prompt], steps, flash_attention=flash_attention)[:2]

    return {"llama.cpp": partial(run, False), "llama.cpp, flash attention": partial(run, True)}


SIDES = {"lmkin": open_lmkin, "llama.cpp": open_llama_cpp}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="1.1b")
    parser.add_argument("--type", default="Q4_K_M")
    parser.add_argument("--prompt", type=int, default=128)
    parser.add_argument("--new-tokens", type=int, default=64)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--threads", type=int, default=os.cpu_count())
    parser.add_argument("--work", type=Path, default=Path(tempfile.gettempdir(), "lmkin-benchmarks"))
    parser.add_argument("--alone", choices=SIDES, help=argparse.SUPPRESS)
    options = parser.parse_args()
    file = quantized_file(options.model, options.type, options.work) if options.model in SHAPES else Path(options.model)
    prompt = [3 + index % 256 for index in range(options.prompt)]
    if options.alone:
        start = time.perf_counter()
        run = next(iter(SIDES[options.alone](file, options.threads).values()))
        print(time.perf_counter() - start)
        run(prompt, 8)
        return

    print(describe_machine("llama-cpp-python"), f"\n{file.name}, {file.stat().st_size / 1e6:,.0f} MB")
    command = [sys.executable, "-m", "benchmarks.gguf_file", "--model", file, "--prompt", options.prompt]
    alone = {side: measure([*command, "--threads", options.threads, "--alone", side]) for side in SIDES}
    runs = {name: run for side in SIDES.values() for name, run in side(file, options.threads).items()}
    # The sides take turns, so that a busy spell hits them all. The first round only warms up.
    rounds = [{name: run(prompt, options.new_tokens) for name, run in runs.items()} for _ in range(options.rounds + 1)]

    def speed(side: str, part: int, tokens: int) -> float:
        names = [name for name in runs if name.startswith(side)]
        return max(tokens / statistics.median(times[name][part] for times in rounds[1:]) for name in names)

    rows = {
        "Prefill, tokens a second": [speed(side, 0, options.prompt) for side in SIDES],
        "Decode, tokens a second": [speed(side, 1, options.new_tokens) for side in SIDES],
        "Peak memory, GiB": [alone[side].peak_gib for side in SIDES],
        "Opening, seconds": [float(alone[side].stdout) for side in SIDES],
    }
    print("| | lmkin | llama.cpp | Ratio |\n|---|---|---|---|")
    for title, (ours, theirs) in rows.items():
        print(f"| {title} | {ours:.3g} | {theirs:.3g} | {ours / theirs:.2f} |")


if __name__ == "__main__":
    main()
