"""Size and KL divergence from the float model: lmkin's types, calibrated and not, beside llama.cpp's.

    python -m benchmarks.lowbit_quality --work /tmp/quality --llama-cpp PATH/TO/bin --chart docs/quality.svg

It measures as `lmkin eval --reference` does, on prose (Python's own help), code (Python's own source) and the
model-written chats beside this file. None of them takes part in calibration. GGUF files run in llama.cpp itself,
through llama-cpp-python. Files and results are kept in `--work`, so a later run adds only what is missing.
"""

import argparse
import importlib
import inspect
import json
import statistics
import subprocess
import time
from collections.abc import Callable, Iterator
from functools import cache, partial
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import numpy as np
import torch

import lmkin
from benchmarks.quality_chart import draw
from lmkin.calibration.sampling import write_text
from lmkin.data.chat_setup import set_up_chat
from lmkin.data.corpus import PlainText, open_corpus
from lmkin.data.tokens import Tokenizing
from lmkin.evaluation.scoring import Predictor, score
from lmkin.evaluation.sequences import example_sequences, text_sequences
from lmkin.generation.opening import open_models
from lmkin.host.resolve import resolve
from lmkin.lowbit import AutoModelForCausalLM
from lmkin.weights.block_formats import FORMATS

TOPICS = ("class", "comparisons", "exceptions", "import", "execmodel", "formatstrings")
MODULES = ("configparser", "fractions", "smtplib", "threading", "zipfile", "statistics")
LENGTH = 512


class Judge:
    """Keeps the float model's logits, which every row is compared with."""

    name = "the float model"

    def __init__(self, model: str, work: Path) -> None:
        (network,) = open_models(model, dtype="float32")
        self.tokenizer = network.tokenizer
        prose = (" ".join(topics[name].split())[:1500] for name in TOPICS)
        code = (inspect.getsource(importlib.import_module(name))[15000:16200] for name in MODULES)
        self._sequences = {}
        for kind, parts in (("prose", prose), ("code", code)):
            (work / f"{kind}.txt").write_text("\n\n".join(parts), encoding="utf-8")
            self._sequences[kind] = list(text_sequences(PlainText(work / f"{kind}.txt"), self.tokenizer, LENGTH))
        chats: Any = open_corpus(Path(__file__).with_name("quality_chats.jsonl"))
        setup = set_up_chat(resolve(model), self.tokenizer)
        file = Tokenizing(tokenizer=self.tokenizer, chat=setup, path=chats.path, max_length=LENGTH, window=LENGTH)
        self._sequences["chat"] = list(example_sequences(chats, file))
        self._predict, self._kept = Predictor(network, self.name), dict[str, list[np.ndarray]]()

    def __call__(self, asked: list[tuple[list[int], int]]) -> list[np.ndarray]:
        if (key := str(asked)) not in self._kept:
            self._kept[key] = self._predict(asked)
        return self._kept[key]

    def divergences(self, model: Any) -> dict[str, float]:
        reference: Any = self
        return {kind: score(some, model, reference, None)["kl"] for kind, some in self._sequences.items()}


class InLlamaCpp:
    def __init__(self, file: Path) -> None:
        from llama_cpp import Llama

        threads = {"n_threads": torch.get_num_threads(), "n_threads_batch": torch.get_num_threads()}
        self.name, self._llama = file.name, Llama(str(file), n_ctx=LENGTH, logits_all=True, verbose=False, **threads)

    def __call__(self, asked: list[tuple[list[int], int]]) -> list[np.ndarray]:
        rows = []
        for ids, count in asked:
            self._llama.reset()
            self._llama.eval(ids)
            rows.append(np.array(self._llama.scores[len(ids) - count : len(ids)]))
        return rows


def lmkin_rows(options: argparse.Namespace) -> Iterator[tuple[str, str, Callable[[], Path]]]:
    def folder(low_bit: str, calibrate: bool) -> Path:
        path = options.work / f"{low_bit}{'-calibrated' * calibrate}"
        if not path.exists():
            model = AutoModelForCausalLM.from_pretrained(options.model, load_in_low_bit=low_bit, calibrate=calibrate)
            model.save_low_bit(path)
        return path

    def exported(low_bit: str) -> Path:
        return lmkin.export_model(folder(low_bit, True), options.work / f"{low_bit}.gguf", "gguf", overwrite=True)[0]

    for low_bit in options.calibrated:
        yield "lmkin, calibrated", low_bit, partial(folder, low_bit, True)
        if options.llama_cpp:
            yield "lmkin, calibrated, run by llama.cpp", low_bit, partial(exported, low_bit)
    for low_bit in options.plain:
        yield "lmkin", low_bit, partial(folder, low_bit, False)


def llama_cpp_rows(options: argparse.Namespace, tokenizer: Any) -> Iterator[tuple[str, str, Callable[[], Path]]]:
    work, threads = options.work, torch.get_num_threads()

    def run(program: str, *arguments: object) -> None:
        subprocess.run([options.llama_cpp / program, *map(str, arguments)], check=True, capture_output=True)

    @cache
    def unrounded() -> Path:
        return lmkin.export_model(options.model, work / "f16.gguf", "gguf", overwrite=True)[0]

    def importance() -> Path:
        if not (path := work / "imatrix.gguf").exists():
            writer = AutoModelForCausalLM.from_pretrained(options.model, load_in_low_bit="iq4_nl")
            ids = write_text(writer, tokenizer, 64, 256, lambda _: None)[:: options.imatrix_step]
            (text := work / "calibration.txt").write_text("".join(tokenizer.batch_decode(ids)), encoding="utf-8")
            flags = "--parse-special", "--no-ppl", "-c", 256, "-b", 256, "-t", threads
            run("llama-imatrix", "-m", unrounded(), "-f", text, "-o", path, *flags)
        return path

    def quantized(name: str, weighted: bool) -> Path:
        # Its own mixes (Q4_K_M) stay as they are. The rest hold one type, with the embedding as lmkin has it.
        flags = [] if "_K" in name else ["--pure", "--token-embedding-type", "q8_0"]
        flags += ["--imatrix", str(importance())] if weighted else []
        run("llama-quantize", *flags, unrounded(), path := work / f"{name}{'-imatrix' * weighted}.gguf", name, threads)
        return path

    yield "llama.cpp", "Q4_0", partial(quantized, "Q4_0", False)
    for name in options.imatrix:
        yield "llama.cpp, importance matrix", name, partial(quantized, name, True)


def measure(judge: Judge, make: Callable[[], Path]) -> dict[str, float]:
    start = time.process_time()
    path = make()
    seconds = time.process_time() - start
    if path.is_dir():
        size = sum(file.stat().st_size for file in path.glob("*.safetensors"))
        found = judge.divergences(Predictor(open_models(path)[0], path.name))
    else:
        import gguf

        size = sum(int(tensor.n_bytes) for tensor in gguf.GGUFReader(path).tensors)  # Without the vocabulary.
        found = judge.divergences(InLlamaCpp(path))
    return {"megabytes": size / 1e6, **found, "kl": statistics.mean(found.values()), "seconds": seconds}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--work", type=Path, required=True, help="a folder for this model's files and results")
    parser.add_argument("--plain", nargs="*", default=list(FORMATS), metavar="TYPE")
    parser.add_argument("--calibrated", nargs="*", default=["iq4_nl", "sym_int4"], metavar="TYPE")
    parser.add_argument("--llama-cpp", type=Path, help="the folder of llama-quantize and llama-imatrix")
    parser.add_argument("--imatrix", nargs="*", default=["Q4_0", "IQ4_NL", "Q4_K_M", "Q5_0"], metavar="GGML_TYPE")
    parser.add_argument("--imatrix-step", type=int, default=1, help="use every n-th sequence of the calibration text")
    parser.add_argument("--chart", type=Path)
    options = parser.parse_args()
    options.work.mkdir(parents=True, exist_ok=True)
    judge, kept = Judge(options.model, options.work), options.work / "results.json"
    results = json.loads(kept.read_text()) if kept.exists() else {}
    print("| Method | Type | MB | Prose | Code | Chat | Mean KL | CPU seconds |\n" + "|---" * 8 + "|")
    for method, name, make in (
        *lmkin_rows(options),
        *(llama_cpp_rows(options, judge.tokenizer) if options.llama_cpp else ()),
    ):
        if name not in results.setdefault(method, {}):
            results[method][name] = measure(judge, make)
            kept.write_text(json.dumps(results, indent=1))
        row = results[method][name]
        figures = " | ".join(f"{row[kind]:.4f}" for kind in ("prose", "code", "chat", "kl"))
        seconds = "" if "llama.cpp" in method else f"{row['seconds']:.0f}"
        print(f"| {method} | {name} | {row['megabytes']:.1f} | {figures} | {seconds} |", flush=True)
    if options.chart:
        draw(results, options.model.rpartition("/")[2], options.chart)


if __name__ == "__main__":
    main()
