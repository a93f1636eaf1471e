"""The native decoder: one step over any mix of sequences. docs/fast-path.md explains it."""

import functools
from collections.abc import Sequence
from itertools import accumulate, groupby, pairwise
from typing import Any, NamedTuple, cast

import numpy as np

from lmkin.architecture import Architecture, Rotary
from lmkin.engine import native
from lmkin.engine.adapter import AdapterWeights, NativeAdapter
from lmkin.engine.cache import NativeCache
from lmkin.engine.matrix import Matrix
from lmkin.engine.network import ByRole, native_network, require_covered
from lmkin.engine.step import Feed
from lmkin.errors import UsageError

# A long prompt goes in pieces, which bounds the scratch memory and lets Ctrl-C through.
_TOKENS_PER_CALL = 256


class Span(NamedTuple):
    """`length` new tokens for a sequence that holds `past`, with logits for the last `wanted`."""

    past: int
    length: int
    wanted: int
    cache_type: str
    buffers: tuple[np.ndarray, ...]
    """Those of each mixer's state in turn."""
    key_ranks: np.ndarray | None = None
    """Float32, for all `past + length` tokens: the real ones count from 1, and padding is 0."""
    adapter: NativeAdapter | None = None


class Positions(NamedTuple):
    """Where some tokens are, for one of `Architecture.rotaries`. Both are float32, with a row for each token."""

    angles: np.ndarray
    query_scales: np.ndarray | None = None


class NativeDecoder:
    """A `Stepper`. Several threads may step it at once, each with caches of its own."""

    def __init__(
        self,
        architecture: Architecture,
        outer: ByRole,
        blocks: Sequence[ByRole],
        threads: int | None = None,
        low_bit: str = "",
    ) -> None:
        require_covered(architecture)
        self.architecture, self.low_bit = architecture, low_bit
        self.instruction_set, self.threads = native.instruction_set(), threads or native.default_threads()
        self._network = native_network(architecture, outer, blocks, self.instruction_set)
        self._embedding: Matrix = outer["embedding"].weight
        self._layer_embedding = outer["layer_embedding"].weight if "layer_embedding" in outer else None
        self._head_bias = outer["head"].bias
        self._frequencies = [
            None if one.ntk_length or one.dynamic or one.long_rope else one.frequencies()
            for one in architecture.rotaries
        ]

    def new_cache(self, dtype: str = "float16") -> NativeCache:
        return NativeCache.empty(self.architecture, dtype)

    def adapt(self, weights: AdapterWeights) -> NativeAdapter:
        return NativeAdapter(weights, self.architecture, self._network, self._head_bias)

    def step(self, feeds: Sequence[Feed]) -> list[np.ndarray]:
        """A step that fails or is interrupted leaves every cache as it was."""
        if len({id(feed.cache) for feed in feeds}) < len(feeds):
            raise UsageError("One step cannot feed the same cache twice.")
        if not feeds:
            return []
        spans = [self._span(feed) for feed in feeds]
        runs = groupby(feeds, key=lambda feed: cast(NativeAdapter | None, feed.adapter))
        hidden = _joined([self.embed([one for feed in run for one in feed.tokens], adapter) for adapter, run in runs])
        positions = [
            Positions(_angles(rotary, fixed, feeds), _query_scales(rotary, spans))
            for rotary, fixed in zip(self.architecture.rotaries, self._frequencies, strict=True)
        ]
        ids = np.array([one for feed in feeds for one in feed.tokens], np.int64) if self._layer_embedding else None
        logits = self.run(spans, hidden, positions, ids)
        for feed in feeds:
            cast(NativeCache, feed.cache).advance(len(feed.tokens))
        return [logits[start:stop] for start, stop in pairwise([0, *accumulate(span.wanted for span in spans)])]

    def embed(self, tokens: Any, adapter: NativeAdapter | None = None) -> np.ndarray:
        ids, count = np.ascontiguousarray(tokens, np.int64), self._embedding.rows
        if len(ids) and ids.view(np.uint64).max() >= count:
            raise TokenOutOfRange(f"Token {ids[ids.view(np.uint64).argmax()]} is outside the vocabulary of {count}.")
        hidden = self._embedding.lookup(ids, self.threads)
        if adapter:
            adapter.replace_embeddings(ids, hidden)
        scale = self.architecture.embedding_scale
        return hidden if scale == 1 else hidden * scale

    def run(
        self, spans: Sequence[Span], hidden: np.ndarray, positions: Sequence[Positions], ids: Any = None
    ) -> np.ndarray:
        """Write to the spans' buffers, and give their wanted logits.

        The arrays are float32, and hold the spans' tokens one after another. `hidden` is overwritten. The int64
        `ids` are needed only where each block has an embedding.
        """
        logits = np.empty((sum(span.wanted for span in spans), self.architecture.vocab_size), np.float32)
        token = row = 0
        for pieces in _calls(spans):
            tokens = slice(token, token := token + sum(piece.length for piece in pieces))
            rows = slice(row, row := row + sum(piece.wanted for piece in pieces))
            new_rows = any(piece.adapter and piece.adapter.replaces_logits for piece in pieces)
            head_inputs = np.empty((rows.stop - rows.start, hidden.shape[1]), np.float32) if new_rows else None
            step = {
                "sequences": tuple(map(_for_kernels, pieces)),
                "hidden": hidden[tokens],
                "positions": tuple(
                    {"angles": angles[tokens], "query_scales": None if scales is None else scales[tokens]}
                    for angles, scales in positions
                ),
                "layer_inputs": self._layer_embedding and self._layer_embedding.lookup(ids[tokens], self.threads),
                "head_inputs": head_inputs,
                "logits": logits[rows],
            }
            native.kernels.decode(self.threads, self._network, step)
            if head_inputs is not None:
                for piece, end in zip(pieces, accumulate(piece.wanted for piece in pieces), strict=True):
                    if piece.adapter and piece.adapter.replaces_logits:
                        own = slice(end - piece.wanted, end)
                        piece.adapter.replace_logits(head_inputs[own], logits[rows][own])
        return logits

    def _span(self, feed: Feed) -> Span:
        cache, adapter, length = feed.cache, feed.adapter, len(feed.tokens)
        if not isinstance(cache, NativeCache) or not (adapter is None or isinstance(adapter, NativeAdapter)):
            raise UsageError("A feed's cache and adapter must come from this decoder's new_cache and adapt.")
        if not 0 <= feed.wanted <= length:
            raise UsageError(f"A feed of {length} tokens cannot give logits for {feed.wanted}.")
        if not 0 <= feed.tentative <= length:
            raise UsageError(f"A feed of {length} tokens cannot have {feed.tentative} tentative ones.")
        cache.prepare(length, feed.tentative)
        return Span(cache.length, length, int(feed.wanted), cache.dtype, cache.buffers, None, adapter)


class TokenOutOfRange(UsageError, IndexError):
    """Also the error that torch's embedding raises."""


def _calls(spans: Sequence[Span]) -> list[list[Span]]:
    """The spans, cut so that no call has more than `_TOKENS_PER_CALL` tokens."""
    calls: list[list[Span]] = []
    room = 0
    for span in spans:
        while span.length:
            if not room:
                calls.append([])
                room = _TOKENS_PER_CALL
            if span.length <= room:
                calls[-1].append(span)
                room -= span.length
                break
            left = span.length - room
            calls[-1].append(span._replace(length=room, wanted=max(0, span.wanted - left)))
            span, room = span._replace(past=span.past + room, length=left, wanted=min(span.wanted, left)), 0
    return calls


def _for_kernels(span: Span) -> dict[str, Any]:
    ranks = None if span.key_ranks is None else span.key_ranks[: span.past + span.length]
    return span._asdict() | {"key_ranks": ranks, "adapter": span.adapter and span.adapter.updates}


def _joined(parts: list[np.ndarray]) -> np.ndarray:
    return parts[0] if len(parts) == 1 else np.concatenate(parts)


def _query_scales(rotary: Rotary, spans: Sequence[Span]) -> np.ndarray | None:
    if not (rotary.logn_length or rotary.query_growth):
        return None
    return rotary.query_scales(np.concatenate([np.arange(span.past, span.past + span.length) for span in spans]))


def _angles(rotary: Rotary, frequencies: np.ndarray | None, feeds: Sequence[Feed]) -> np.ndarray:
    spans = [range(feed.cache.length, feed.cache.length + len(feed.tokens)) for feed in feeds]
    if frequencies is None:
        scaling = rotary.dynamic or rotary.long_rope
        rows = [
            _frequencies(
                rotary, feed.prompt_length, max(feed.prompt_length, place + 1, scaling.length) if scaling else 0
            )
            for feed, span in zip(feeds, spans, strict=True)
            for place in span
        ]
        frequencies = np.array(rows, np.float32).reshape(-1, rotary.dims // 2)
    return np.array([place for span in spans for place in span], np.float32)[:, None] * frequencies


_frequencies = functools.lru_cache(maxsize=64)(Rotary.frequencies)
