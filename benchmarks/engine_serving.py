"""`lmkin serve` under load, beside llama.cpp. `python -m benchmarks.engine serving` runs it."""

import argparse
import json
import random
import re
import socket
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager, suppress
from functools import partial
from http.client import HTTPConnection
from pathlib import Path

import numpy

LMKIN = [sys.executable, "-m", "lmkin"]

Round = tuple[float, list[float]]
"""New tokens a second in all, the prompts' time included, and each client's seconds to its first token."""
Runner = Callable[[list[list[int]]], Round]


@contextmanager
def listening(command: list[str | Path]) -> Iterator[int]:
    """Starts a server, and gives its port."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    with subprocess.Popen([*command, "--host", "127.0.0.1", "--port", str(port)], stderr=subprocess.DEVNULL) as process:
        try:
            while not _is_healthy(port):
                if process.poll() is not None:
                    raise RuntimeError(f"{' '.join(map(str, command))} ended with status {process.returncode}")
                time.sleep(0.1)
            yield port
        finally:
            process.terminate()


def _is_healthy(port: int) -> bool:
    with suppress(OSError), closing(HTTPConnection("127.0.0.1", port)) as connection:
        connection.request("GET", "/health")
        return connection.getresponse().status == 200
    return False


def _crowd(port: int, new_tokens: int, prompts: list[list[int]]) -> Round:
    """All clients ask at the same moment. They parse only the usage, since they share the server's cores."""
    asked = {"max_tokens": new_tokens, "temperature": 0, "stream": True, "stream_options": {"include_usage": True}}

    def ask(prompt: list[int]) -> tuple[float, int]:
        with closing(HTTPConnection("127.0.0.1", port)) as connection:
            connection.request("POST", "/v1/completions", json.dumps({"prompt": prompt, **asked}))
            response = connection.getresponse()
            first, seconds = response.readline(), time.perf_counter() - begun
            events = first + response.read()
        if response.status != 200:
            raise RuntimeError(events.decode(errors="replace"))
        # llama-server sends no usage after a reply that ends within a character, as random weights' may.
        usage = re.search(rb'"completion_tokens":(\d+)', events)
        return seconds, int(usage[1]) if usage else events.count(b'"choices"')

    begun = time.perf_counter()
    with ThreadPoolExecutor(len(prompts)) as pool:
        firsts, counts = zip(*pool.map(ask, prompts), strict=True)
    return sum(counts) / (time.perf_counter() - begun), list(firsts)


@contextmanager
def batched_decoding(gguf_file: Path, threads: int, new_tokens: int) -> Iterator[list[Runner]]:
    """llama.cpp with no server's costs, with each of its two attention kernels. It takes all prompts in one call."""
    from benchmarks.lowbit_peer import LlamaCpp

    def run(prompts: list[list[int]], flash: bool) -> Round:
        first, rest, _ = peer.generate(prompts, new_tokens - 1, flash_attention=flash)
        return len(prompts) * new_tokens / (first + rest), [first] * len(prompts)

    with closing(LlamaCpp(gguf_file, threads)) as peer:
        yield [partial(run, flash=flash) for flash in (True, False)]


def serving(folder: Path, gguf_file: Path, options: argparse.Namespace) -> None:
    """Random weights repeat themselves, which would flatter speculation, so that is off. No two prompts are alike."""
    new_tokens, most, draw = options.new_tokens or 64, max(options.clients), random.Random(0)
    with ExitStack() as stack:
        ours = [*LMKIN, "serve", folder, "--no-speculate", "--parallel", str(most)]
        runners = [partial(_crowd, stack.enter_context(listening(ours)), new_tokens)]
        if options.llama_server:
            sizes = ["-np", most, "-c", most * (options.prompt + new_tokens + 64), "-t", options.threads]
            theirs = [options.llama_server, "-m", gguf_file, *map(str, sizes)]
            runners.append(partial(_crowd, stack.enter_context(listening(theirs)), new_tokens))
        else:
            runners += stack.enter_context(batched_decoding(gguf_file, options.threads, new_tokens))
        for run in runners:
            run([[5, 6, 7]])
        print("| clients | tokens/s | llama.cpp | ratio | first token, median | llama.cpp | 95th | llama.cpp |")
        print("|---" * 8 + "|")
        for clients in options.clients:
            rounds = []
            for _ in range(options.rounds):
                prompts = [draw.choices(range(20, 500), k=options.prompt) for _ in range(clients)]
                rounds.append([run(prompts) for run in runners])
            own, *peers = map(_summary, zip(*rounds, strict=True))
            peer = max(peers)
            print(
                f"| {clients} | {own[0]:.1f} | {peer[0]:.1f} | {own[0] / peer[0]:.2f} | {own[1]:.2f} s | "
                f"{peer[1]:.2f} s | {own[2]:.2f} s | {peer[2]:.2f} s |",
                flush=True,
            )


def _summary(rounds: tuple[Round, ...]) -> tuple[float, ...]:
    firsts = [seconds for _, times in rounds for seconds in times]
    return statistics.median(speed for speed, _ in rounds), *numpy.percentile(firsts, [50, 95])
