"""The engine by itself: greedy steps, with nothing between them but the choice of a token."""

import time

import numpy as np

from lmkin.architecture import Architecture
from lmkin.engine.adapter import AdapterWeights, Update
from lmkin.engine.decoder import NativeDecoder
from lmkin.engine.matrix import FloatMatrix
from lmkin.engine.step import Feed
from lmkin.weights.encoding import Weights
from lmkin.weights.roles import DecoderWeights


def generate(
    engine: NativeDecoder, prompts: list[list[int]], steps: int, adapter: object = None
) -> tuple[float, float, list[int]]:
    """Seconds to the first token, seconds for `steps` more, and the first sequence's tokens."""
    times, tokens, pending = [time.perf_counter()], [], prompts
    caches = [engine.new_cache() for _ in prompts]
    for _ in range(steps + 1):
        logits = engine.step([Feed(cache, ids, 1, adapter) for cache, ids in zip(caches, pending, strict=True)])
        pending = [[int(row.argmax())] for row in logits]
        tokens.append(pending[0][0])
        times.append(time.perf_counter())
    return times[1] - times[0], times[-1] - times[1], tokens


def random_lora(architecture: Architecture, rank: int) -> AdapterWeights:
    """On every linear layer of the blocks but the experts', in float32, as peft saves it."""
    random, names = np.random.default_rng(0), architecture.names

    def floats(*shape: int) -> FloatMatrix:
        return FloatMatrix(random.standard_normal(shape, np.float32) * np.float32(0.01))

    return AdapterWeights(
        {
            name.removesuffix(".weight"): Update(floats(rank, columns), floats(rows, rank), 2.0)
            for name, (rows, columns) in architecture.linear_shapes().items()
            if not any(f"{part}." in name for part in (names.head, names.experts, names.router))
        }
    ).on_huge_pages()


def bytes_per_step(weights: Weights, cached_tokens: int, cache_item_bytes: int) -> int:
    """What one sequence's decode step must read: its matrices, only the chosen experts' among them, and the cache."""
    shape = weights.architecture
    stored = DecoderWeights(weights, shape)
    total = 0.0
    for index, block in enumerate((*stored.blocks, stored.outer)):
        for role, tensor in block.items():
            if tensor.form and role != "embedding.weight":
                experts = shape.mixtures[index].experts if role.count(".") == 2 else None
                share = experts.chosen / experts.count if experts else 1
                total += share * tensor.shape[0] * tensor.form.row_bytes(tensor.shape[1])
    seen = (one.state_size(min(cached_tokens, one.window or cached_tokens)) for one in shape.attentions.values())
    return int(total) + sum(seen) * cache_item_bytes
