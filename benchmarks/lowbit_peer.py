"""What the low-bit benchmarks compare with: llama.cpp on the same blocks, and the memory's own speed."""

import ctypes
import os
import statistics
import subprocess
import tempfile
import time
from functools import partial
from pathlib import Path
from typing import Any

import numpy

from lmkin.architecture import GGUF_NAMES
from lmkin.weights.encoding import Weights
from lmkin.weights.roles import DecoderWeights

_READ_LOOP = r"""
#include <omp.h>
#include <stddef.h>
typedef long Line __attribute__((vector_size(64)));
volatile long sink;
double bytes_per_second(Line *lines, size_t size, size_t threads, size_t streams, size_t ahead) {
    size_t count = size / 64 / threads / streams / 4 * 4 - 36, passes = 1 + 3e9 / size;
    double start = omp_get_wtime();
#pragma omp parallel num_threads(threads)
    for (size_t pass = 0; pass < passes; pass++) {
        Line sum = {0}, *own = lines + omp_get_thread_num() * streams * count;
        for (size_t index = 0; index < count; index += 4)
            for (size_t stream = 0; stream < streams; stream++)
                for (Line *line = own + stream * count + index, *end = line + 4; line < end; line++) {
                    if (ahead) __builtin_prefetch(line + ahead);
                    sum ^= *line;
                }
        for (int lane = 0; lane < 8; lane++) sink += sum[lane];
#pragma omp barrier
    }
    return 64.0 * count * streams * threads * passes / (omp_get_wtime() - start);
}
"""


class BandwidthProbe:
    """Reads `size` bytes on huge pages and computes nothing, in several ways. The limit is the best way's median."""

    def __init__(self, size: int, threads: int) -> None:
        from lmkin.engine.matrix import Arena

        with tempfile.TemporaryDirectory() as scratch:
            library = Path(scratch, "probe.so")
            flags = ["-O3", "-march=native", "-fopenmp", "-shared", "-fPIC", "-x", "c", "-", "-o", library]
            subprocess.run([os.environ.get("CC", "cc"), *flags], input=_READ_LOOP, text=True, check=True)
            self._read = ctypes.CDLL(str(library)).bytes_per_second
        self._read.argtypes, self._read.restype = [ctypes.c_size_t] * 5, ctypes.c_double
        self._memory, self._threads = Arena(size).take(size), threads
        self._memory.fill(1)
        self._speeds: dict[tuple[int, int], list[float]] = {
            (streams, lines_ahead): [] for streams in (1, 2, 4) for lines_ahead in (0, 64)
        }

    def sample(self) -> None:
        for way, speeds in self._speeds.items():
            speeds.append(self._read(self._memory.ctypes.data, len(self._memory), self._threads, *way))

    def limit(self) -> float:
        return max(map(statistics.median, self._speeds.values()))


def write_gguf(folder: Path, target: Path) -> Path:
    """A low-bit folder's own blocks as GGUF, with no tokenizer."""
    from lmkin.host.resolve import resolve
    from lmkin.weights.folder import open_weights

    return (
        target
        if target.exists()
        else write_weights(open_weights(resolve(folder)), target, {"tokenizer.ggml.model": "none"})
    )


def write_weights(weights: Weights, target: Path, vocabulary: dict[str, Any]) -> Path:
    from lmkin.export.targets import choose_target
    from lmkin.gguf.network import network_keys
    from lmkin.gguf.tensors import stored_shape
    from lmkin.gguf.writer import TensorToWrite, write_file
    from lmkin.hookspecs import ExportMapping
    from lmkin.weights.gguf_layout import for_file

    resolved = weights.resolved
    shape, stored = resolved.architecture, DecoderWeights(weights, resolved.architecture)
    kind = choose_target(shape, resolved.entry.ask("export_mapping") or ExportMapping(), "gguf", resolved.entry.name)
    names, tensors = kind.names or GGUF_NAMES, {}
    for name, tensor in for_file(stored, kind).items():
        dtype = "float16" if names.embedding in name else "float32"
        values = tensor.exact_blocks(tensor.form, None) if tensor.form else tensor.array().astype(dtype)
        size, held_as = stored_shape(name, tensor.shape, shape, names), tensor.form.ggml_name if tensor.form else dtype
        tensors[name] = TensorToWrite(size, held_as, partial(iter, [values]))
    keys = network_keys(shape, kind, shape.max_positions) | vocabulary
    write_file(target.with_suffix(".partial"), kind.name, keys, tensors)
    return target.with_suffix(".partial").rename(target)


class LlamaCpp:
    """llama.cpp through its C interface, so that its Python wrapper costs it nothing."""

    def __init__(self, gguf_file: Path, threads: int) -> None:
        import llama_cpp

        self._library, self._threads = llama_cpp, threads
        self._silence = llama_cpp.llama_log_callback(lambda *_: None)
        llama_cpp.llama_log_set(self._silence, ctypes.c_void_p())
        llama_cpp.llama_backend_init()
        self._model = llama_cpp.llama_model_load_from_file(bytes(gguf_file), llama_cpp.llama_model_default_params())
        if not self._model:
            raise RuntimeError(f"llama.cpp cannot load {gguf_file}")
        self._vocabulary = llama_cpp.llama_vocab_n_tokens(llama_cpp.llama_model_get_vocab(self._model))
        self._contexts: dict[tuple[int, int, bool], Any] = {}

    def close(self) -> None:
        for context in self._contexts.values():
            self._library.llama_free(context)
        self._library.llama_model_free(self._model)

    def generate(
        self, prompts: list[list[int]], steps: int, *, flash_attention: bool, room: int = 0
    ) -> tuple[float, float, list[int]]:
        """Seconds to the first token, seconds for `steps` more, and the first sequence's greedy tokens."""
        library, length = self._library, len(prompts[0])
        context = self._context(len(prompts), max(room, length + steps), flash_attention)
        library.llama_memory_clear(library.llama_get_memory(context), False)
        batch = library.llama_batch_init(len(prompts) * length, 0, 1)
        times, tokens, position, pending = [time.perf_counter()], [], 0, prompts
        for _ in range(steps + 1):
            count = len(pending[0])
            for sequence, ids in enumerate(pending):
                for offset, token in enumerate(ids):
                    slot = sequence * count + offset
                    batch.token[slot], batch.pos[slot], batch.logits[slot] = (
                        token,
                        position + offset,
                        offset == count - 1,
                    )
                    batch.n_seq_id[slot], batch.seq_id[slot][0] = 1, sequence
            batch.n_tokens, position = len(pending) * count, position + count
            if library.llama_decode(context, batch):
                raise RuntimeError("llama_decode failed")
            logits = numpy.ctypeslib.as_array(library.llama_get_logits(context), (len(pending), self._vocabulary))
            pending = logits.argmax(axis=1)[:, None].tolist()
            tokens.append(pending[0][0])
            times.append(time.perf_counter())
        library.llama_batch_free(batch)
        return times[1] - times[0], times[-1] - times[1], tokens

    def _context(self, sequences: int, length: int, flash_attention: bool) -> Any:
        key = sequences, length, flash_attention
        if key not in self._contexts:
            options = self._library.llama_context_default_params()
            options.n_ctx = options.n_batch = sequences * (length + 256)
            options.n_seq_max, options.flash_attn_type = sequences, int(flash_attention)
            options.n_threads = options.n_threads_batch = self._threads
            self._contexts[key] = self._library.llama_init_from_model(self._model, options)
        return self._contexts[key]
