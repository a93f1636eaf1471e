"""Every native path against plain torch. test_builds.py runs this file again under the sanitizers."""

import itertools
import math

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from lmkin.engine import native
from lmkin.engine.decoder import Span
from lmkin.engine.matrix import FLOAT_TYPES
from lmkin.engine.step import Feed
from lmkin.errors import UsageError
from lmkin.modeling.lowbit import reference
from lmkin.modeling.lowbit.formats import quantize
from lmkin.modeling.lowbit.reference import dequantize
from lmkin.weights.block_formats import FORMATS
from lmkin.weights.blocks import join_fields
from tests.lowbit.networks import ARCHITECTURES, Network
from tests.lowbit.support import TYPES, assert_same_logits, from_blocks, pack, threads

sizes = st.sampled_from([1, 2, 31, 32, 33, 64, 65, 130])


def test_the_kernels_were_built():
    assert "portable" in native.instruction_sets()


@pytest.mark.parametrize("low_bit", TYPES)
@settings(max_examples=12)
@given(rows=sizes, columns=sizes, tokens=sizes, biased=st.booleans(), thread_count=st.integers(1, 3))
def test_products_match_the_reference(low_bit, instruction_set, rows, columns, tokens, biased, thread_count):
    torch.manual_seed(rows * columns)
    weight, inputs, bias = torch.randn(rows, columns), torch.randn(tokens, columns), torch.randn(rows)
    blocks = quantize(weight, low_bit)
    expected = (
        reference.round_inputs(inputs, FORMATS[low_bit]).double() @ dequantize(blocks, low_bit, columns).double().T
        + bias * biased
    )
    with threads(thread_count):
        found = from_blocks(blocks, low_bit, columns).multiply(inputs, bias if biased else None)
    torch.testing.assert_close(found, expected.float(), atol=1e-4, rtol=1e-5)


@pytest.mark.parametrize("low_bit", TYPES)
def test_the_largest_integers_do_not_overflow(low_bit, instruction_set):
    form = FORMATS[low_bit]
    extremes = torch.tensor([-128, 127] if form.bits == 8 else [0, 2**form.bits - 1])
    fields = torch.ones(2, form.header_bytes // 2).numpy(), extremes[:, None].expand(2, 32).numpy()
    blocks = torch.from_numpy(join_fields(*fields, form))
    inputs = torch.tensor([[127.0], [-127.0]]).expand(2, 32)
    expected = reference.round_inputs(inputs, form) @ dequantize(blocks, low_bit).T
    assert torch.equal(from_blocks(blocks, low_bit, 32).multiply(inputs), expected)


@pytest.mark.parametrize("low_bit", TYPES)
def test_any_bytes_survive_the_tiles(low_bit):
    form = FORMATS[low_bit]
    torch.manual_seed(0)
    blocks = torch.randint(256, (45, form.row_bytes(70)), dtype=torch.uint8)
    matrix, rows = from_blocks(blocks, low_bit, 70), torch.tensor([[44, 0], [32, 7]])
    assert torch.equal(matrix.blocks(slice(0, 45)), blocks)
    torch.testing.assert_close(
        matrix.lookup(rows), dequantize(blocks, low_bit, 70)[rows], atol=0, rtol=0, equal_nan=True
    )


def test_odd_inputs(instruction_set):
    matrix = pack(torch.randn(5, 64), "asym_int4")
    inputs = torch.zeros(4, 64)
    inputs[1, 3], inputs[2, 40], inputs[3] = math.nan, math.inf, 1e-42
    out = matrix.multiply(inputs)
    assert not out[[0, 3]].any()
    assert not out[[1, 2]].isfinite().any()
    assert matrix.multiply(torch.empty(0, 64)).shape == (0, 5)


def test_an_instruction_set_that_is_not_here_is_refused(monkeypatch):
    monkeypatch.setenv("LMKIN_INSTRUCTION_SET", "avx1024")
    with pytest.raises(UsageError, match=r"avx1024.*portable, reference"):
        native.instruction_set()


def random_tokens(count, seed=0):
    return np.random.default_rng(seed).integers(50, size=count).tolist()


@pytest.mark.parametrize(("number", "name"), list(enumerate(ARCHITECTURES)))
def test_decoder_steps_match_torch(number, name, instruction_set):
    network, tokens, cache_type = Network(name), random_tokens(96), FLOAT_TYPES[number % 3]
    decoder = network.decoder(threads=1 + number % 4)
    for weights in (None, network.adapter(rank=(8, 3, 17, 16, 4, 1, 5)[number])):
        cache, adapter = decoder.new_cache(cache_type), weights and decoder.adapt(weights)
        cache.prepare(len(tokens))
        for buffer in (one for one in cache.buffers if one.ndim == 3):
            buffer.fill(255)  # NaN, which would show if anything read a slot that was never written.
        found = [
            decoder.step([Feed(cache, tokens[start:stop], stop - start, adapter, 67)])[0]
            for start, stop in itertools.pairwise([0, 67, 68, 95, 96])
        ]
        assert_same_logits(torch.from_numpy(np.concatenate(found)), network.logits(tokens, cache, weights, 67))


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_logits_depend_on_neither_neighbours_nor_chunks_nor_threads(name, instruction_set, monkeypatch):
    network, random = Network(name), np.random.default_rng(1)
    decoder, texts = network.decoder(), [random_tokens(count, count) for count in (90, 41, 70, 3)]
    adapters = [None, decoder.adapt(network.adapter(3)), None, decoder.adapt(network.adapter(16))]

    def new_caches():
        return [decoder.new_cache(FLOAT_TYPES[row % 3]) for row in range(len(texts))]

    alone = [
        np.concatenate([decoder.step([Feed(cache, [token], 1, adapter, 20)])[0] for token in text])
        for cache, text, adapter in zip(new_caches(), texts, adapters, strict=True)
    ]
    monkeypatch.setattr("lmkin.engine.decoder._TOKENS_PER_CALL", 100)
    monkeypatch.setattr("lmkin.engine.pages._SPARE_TOKENS", 1)
    caches = new_caches()
    for turn in range(12):
        decoder.threads, feeds, rows = 1 + turn % 3, [], random.permutation(len(texts))
        for row in rows:
            caches[row] = caches[row].copy() if turn % 4 == 3 else caches[row]
            caches[row].snapshot()
            caches[row].go_back(random.integers(len(texts[row])))
            new = texts[row][caches[row].length :][: random.choice([0, 1, 2, 7, 33, 90])]
            feeds.append(Feed(caches[row], new, int(random.integers(len(new) + 1)), adapters[row], 20))
        for row, feed, logits in zip(rows, feeds, decoder.step(feeds), strict=True):
            assert logits.tobytes() == alone[row][feed.cache.length - feed.wanted : feed.cache.length].tobytes()


def test_padding_is_not_seen(instruction_set):
    decoder, tokens = Network("alibi").decoder(), random_tokens(60)
    real, cache = np.ones(60, bool), decoder.new_cache("float32")
    real[:35] = real[50:53] = False
    cache.prepare(60)
    span = Span(0, 60, 60, cache.dtype, cache.buffers, (real.cumsum() * real).astype(np.float32))
    padded = decoder.run([span], decoder.embed(tokens), [])
    (alone,) = decoder.step([Feed(decoder.new_cache("float32"), np.array(tokens)[real], int(real.sum()))])
    assert np.isfinite(padded).all()
    assert_same_logits(torch.from_numpy(padded[real]), torch.from_numpy(alone))


def spoiled(value):
    """Copies of nested arguments, each with an unknown field, a buffer cut short, or a negative or huge size."""
    if isinstance(value, tuple | list):
        for index, item in enumerate(value):
            yield from ((*value[:index], other, *value[index + 1 :]) for other in spoiled(item))
    elif isinstance(value, dict):
        yield value | {"something_new": 1}
        for key, item in value.items():
            yield from (value | {key: other} for other in spoiled(item))
    elif hasattr(value, "reshape"):
        yield value.reshape(-1)[:-1]
    elif type(value) is int:
        yield from (-1, 2**26 + 1, 2**70)


class Recorder:
    """Stands in for the kernels, and keeps the last arguments of each."""

    def __init__(self, kernels):
        self.kernels, self.calls = kernels, {}

    def __getattr__(self, name):
        def call(*arguments):
            self.calls[getattr(self.kernels, name)] = arguments
            return getattr(self.kernels, name)(*arguments)

        return call


@pytest.mark.parametrize("name", ["windows", "unlike blocks"])
def test_no_size_reaches_a_kernel_unchecked(name, monkeypatch):
    monkeypatch.setattr(native, "kernels", recorder := Recorder(native.kernels))
    network, matrix = Network(name), pack(torch.randn(50, 72), "sym_int5")
    decoder = network.decoder()
    adapter = decoder.adapt(network.adapter(3))
    decoder.step([Feed(decoder.new_cache(), [1, 2], 1, adapter)])
    matrix.multiply(matrix.lookup(torch.tensor([3, 4])), torch.zeros(50))
    assert len(recorder.calls) == 7
    for function, arguments in recorder.calls.items():
        for wrong in spoiled(arguments):
            with pytest.raises((ValueError, OverflowError)):
                function(*wrong)
    cache = decoder.new_cache()
    cache.prepare(1)
    with pytest.raises(ValueError, match="cache is too small"):
        span = Span(cache.mixers[0].capacity, 1, 1, cache.dtype, cache.buffers)
        decoder.run([span], decoder.embed([1]), [])
    with pytest.raises(ValueError, match="another decoder's"):
        network.decoder().step([Feed(cache, [1], 1, adapter)])
    for row in (-1, 50):
        with pytest.raises(IndexError, match=f"index {row} is out of range for 50 rows"):
            matrix.lookup(torch.tensor([row]))
