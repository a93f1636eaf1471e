"""KL divergence from a float model, measured as `lmkin eval --reference` does, of GGUF files that llama.cpp runs.

The texts are prose (Python's own help), code (Python's own source) and the model-written chats beside this file.
"""

import importlib
import inspect
from functools import cache
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import numpy as np
import torch

from lmkin.data.chat_setup import set_up_chat
from lmkin.data.corpus import PlainText, open_corpus
from lmkin.data.tokens import Tokenizing
from lmkin.evaluation.scoring import Predictor, score
from lmkin.evaluation.sequences import example_sequences, text_sequences
from lmkin.generation.opening import open_models
from lmkin.host.resolve import resolve

TOPICS = ("class", "comparisons", "exceptions", "import", "execmodel", "formatstrings")
MODULES = ("configparser", "fractions", "smtplib", "threading", "zipfile", "statistics")
LENGTH = 512


class Judge:
    """Takes up to `windows` times 512 tokens of each kind, and keeps the float model's logits for them."""

    name = "the float model"

    def __init__(self, model: str, work: Path, windows: int) -> None:
        (network,) = open_models(model)
        tokenizer, found = network.tokenizer, {}
        prose = (" ".join(topics[name].split())[: 450 * windows] for name in TOPICS)
        code = (inspect.getsource(importlib.import_module(name))[15000:][: 420 * windows] for name in MODULES)
        for kind, parts in (("prose", prose), ("code", code)):
            (work / f"{kind}.txt").write_text("\n\n".join(parts), encoding="utf-8")
            found[kind] = list(text_sequences(PlainText(work / f"{kind}.txt"), tokenizer, LENGTH))[:windows]
        chats: Any = open_corpus(Path(__file__).with_name("quality_chats.jsonl"))
        setup = set_up_chat(resolve(model), tokenizer)
        file = Tokenizing(tokenizer=tokenizer, chat=setup, path=chats.path, max_length=LENGTH, window=LENGTH)
        self._sequences = found | {"chat": list(example_sequences(chats, file))[: 4 * windows]}
        self._predict = cache(lambda asked: Predictor(network, self.name)([(list(ids), count) for ids, count in asked]))

    def __call__(self, asked: list[tuple[list[int], int]]) -> list[np.ndarray]:
        return self._predict(tuple((tuple(ids), count) for ids, count in asked))

    def divergences(self, file: Path) -> dict[str, float]:
        """With the number of `tokens` measured."""
        model, reference = InLlamaCpp(file), self
        found = {kind: score(some, model, reference, None) for kind, some in self._sequences.items()}
        return {kind: one["kl"] for kind, one in found.items()} | {
            "tokens": sum(one["tokens"] for one in found.values())
        }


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
