"""KL divergence against size: `lmkin export --size` beside `llama-quantize` with an importance matrix.

    python -m benchmarks.lowbit_quality --model ibm-granite/granite-4.0-350m --work out/granite --llama-cpp PATH/TO/bin

For each of llama.cpp's `--types`, lmkin gets the size of that file. Both sides calibrate on the text that the model
writes, and both sides' files run in llama.cpp, through llama-cpp-python, on texts that took no part. Files and results
are kept in `--work`, so a later run adds only what is missing, and two runs can each take one of the `--sides`.
"""

import argparse
import json
import pickle
import statistics
import subprocess
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch

import lmkin
from benchmarks.quality_chart import draw
from benchmarks.quality_judge import Judge
from lmkin.calibration.model import _Calibration
from lmkin.export.gguf_file import GgufExport
from lmkin.export.model import open_model
from lmkin.gguf.writer import file_size
from lmkin.host.resolve import resolve
from lmkin.weights.block_formats import block_format

KINDS = ("prose", "code", "chat")


def kept(file: Path, make: Callable[[], Any]) -> Any:
    if not file.exists():
        file.write_text(json.dumps(make()))
    return json.loads(file.read_text())


@contextmanager
def sharing_stages(work: Path) -> Iterator[None]:
    """The text and the measured losses are the same for every size, so they are made once."""
    write, measure = _Calibration._written, _Calibration._measure

    def written(self: Any, *arguments: Any) -> Any:
        rows = kept(work / "text.json", lambda: write(self, *arguments))
        text = "".join(self._tokenizer.batch_decode(rows[: self._work.count]))
        (work / "calibration.txt").write_text(text, encoding="utf-8")
        return rows

    def measured(self: Any, *arguments: Any) -> Any:
        if not (file := work / "losses.pickle").exists():
            file.write_bytes(pickle.dumps(measure(self, *arguments)))
        return pickle.loads(file.read_bytes())

    with patch.multiple(_Calibration, _written=written, _measure=measured):
        yield


def ours(options: argparse.Namespace, name: str, file: Path) -> None:
    """A plain export under llama.cpp's name has the same types as its file, and so tells the size."""
    model, header = open_model(resolve(options.model), "gguf"), options.work / "header"
    plain = GgufExport(model, file, block_format(name), overwrite=True, allow_other_ids=True)
    size = file_size(header, model.target.name, *plain._contents(None))
    with sharing_stages(options.work):
        lmkin.export_model(options.model, file, "gguf", size=size, overwrite=True, allow_other_ids=True)


def theirs(options: argparse.Namespace, name: str, file: Path) -> None:
    work, threads = options.work, torch.get_num_threads()

    def run(program: str, *arguments: object) -> None:
        subprocess.run([options.llama_cpp / program, *map(str, arguments)], check=True, capture_output=True)

    if not (floats := work / "f16.gguf").exists():
        lmkin.export_model(options.model, floats, "gguf", overwrite=True, allow_other_ids=True)
    if not (importance := work / "imatrix.gguf").exists():
        flags = "--parse-special", "--no-ppl", "-c", 128, "-b", 512, "-t", threads
        run("llama-imatrix", "-m", floats, "-f", work / "calibration.txt", "-o", importance, *flags)
    run("llama-quantize", "--imatrix", importance, floats, file, name, threads)


def main() -> None:
    sides = {"lmkin": ours, "llama.cpp": theirs}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="ibm-granite/granite-4.0-350m")
    parser.add_argument("--work", type=Path, required=True, help="a folder for this model's files and results")
    parser.add_argument("--llama-cpp", type=Path, required=True, help="the folder of llama-quantize and llama-imatrix")
    parser.add_argument("--types", nargs="+", default=["Q2_K", "Q3_K_M", "Q4_K_M"], metavar="TYPE")
    parser.add_argument("--sides", nargs="+", default=list(sides), choices=sides)
    parser.add_argument("--windows", type=int, default=1, help="of 512 tokens, for each kind of text")
    parser.add_argument("--chart", type=Path)
    options = parser.parse_args()
    options.work.mkdir(parents=True, exist_ok=True)
    judge = cache(lambda: Judge(options.model, options.work, options.windows))

    def measure(side: str, name: str) -> dict[str, float]:
        if not (file := options.work / f"{side}-{name}.gguf").exists():
            sides[side](options, name, file)
        found = judge().divergences(file)
        return found | {"megabytes": file.stat().st_size / 1e6, "kl": statistics.mean(found[kind] for kind in KINDS)}

    results: dict[str, dict[str, dict[str, float]]] = {side: {} for side in options.sides}
    print("| Side | Size of | MB | Prose | Code | Chat | Mean KL | Tokens |\n" + "|---" * 8 + "|")
    for side, rows in results.items():
        for name in options.types:
            rows[name] = row = kept(options.work / f"{side}-{name}.json", lambda: measure(side, name))  # noqa: B023
            figures = " | ".join(f"{row[kind]:.4f}" for kind in (*KINDS, "kl"))
            print(f"| {side} | {name} | {row['megabytes']:.1f} | {figures} | {row['tokens']} |", flush=True)
    for name in options.types if len(results) > 1 else ():
        print(f"At {name}: {results['lmkin'][name]['kl'] / results['llama.cpp'][name]['kl']:.2f} of llama.cpp's KL.")
    if options.chart:
        draw(results, options.model.rpartition("/")[2], options.chart)


if __name__ == "__main__":
    main()
