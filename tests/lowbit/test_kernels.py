"""Every native path against plain torch. test_builds.py runs this file again under the sanitizers."""

import itertools
import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from lmkin.engine import native
from lmkin.errors import UsageError
from lmkin.modeling.lowbit import reference
from lmkin.modeling.lowbit.formats import quantize
from lmkin.modeling.lowbit.matrix import as_floats
from lmkin.modeling.lowbit.reference import dequantize
from lmkin.weights.block_formats import FORMATS
from lmkin.weights.blocks import join_fields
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
    expected = reference.round_inputs(inputs).double() @ dequantize(blocks, low_bit, columns).double().T + bias * biased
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
    assert torch.equal(from_blocks(blocks, low_bit, 32).multiply(inputs), inputs @ dequantize(blocks, low_bit).T)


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


class Network:
    """A one-block decoder with awkward sizes, written out in torch and handed to the kernels."""

    vocabulary, hidden, heads, kv_heads, head_dim, mlp, rotary_dims = 50, 72, 6, 2, 40, 56, 20

    def __init__(self, low_bit, *, fused):
        torch.manual_seed(0)
        self.fused, self.norms, self.slopes = fused, torch.rand(3, self.hidden) + 0.5, torch.rand(self.heads) / 20
        self.qkv_rows = [count * self.head_dim for count in (self.heads, self.kv_heads, self.kv_heads)]

        def matrices(row_counts, columns):
            return [pack(torch.randn(rows, columns) / columns**0.5, low_bit) for rows in row_counts]

        self.qkv = matrices([sum(self.qkv_rows)] if fused else self.qkv_rows, self.hidden)
        self.biases = [torch.randn(matrix.rows) for matrix in self.qkv]
        self.out = matrices([self.hidden], self.qkv_rows[0])
        self.gate_up = matrices([2 * self.mlp] if fused else [self.mlp] * 2, self.hidden)
        self.down, self.head = matrices([self.hidden], self.mlp), matrices([self.vocabulary], self.hidden)

    def description(self):
        def group(matrices, biases=(None, None)):
            return tuple(matrix.for_kernels(bias) for matrix, bias in zip(matrices, biases, strict=False))

        first, second, last = (norm.numpy() for norm in self.norms)
        layer = first, group(self.qkv, self.biases), group(self.out), second, group(self.gate_up), group(self.down)
        shape = self.vocabulary, self.hidden, self.heads, self.kv_heads, self.head_dim, self.mlp, self.rotary_dims
        return [shape, self.fused, 1e-5, self.slopes.numpy(), (layer,), last, group(self.head)]

    def caches(self, batch, capacity, dtype):
        """Full of NaN, which would show if anything read a slot that was never written."""
        widths = self.head_dim, -(-self.head_dim // 32) * 32
        parts = (torch.full((batch * self.kv_heads * capacity * width,), math.nan, dtype=dtype) for width in widths)
        return tuple(part.view(torch.uint8).numpy() for part in parts)

    def logits(self, hidden, angles, scales, real, dtype):
        def product(inputs, matrices):
            rounded = reference.round_inputs(inputs.flatten(0, 1)).view(inputs.shape)
            return rounded @ torch.cat([matrix.floats() for matrix in matrices]).T

        def norm(inputs, index):
            return torch.nn.functional.rms_norm(inputs, [self.hidden], self.norms[index], 1e-5)

        def turn(heads):
            pairs = torch.arange(self.rotary_dims)
            first, second = pairs.view(-1, 2).T if self.fused else pairs.view(2, -1)
            turned = torch.complex(heads[..., first], heads[..., second]) * torch.exp(1j * angles[:, None])
            heads[..., first], heads[..., second] = turned.real, turned.imag
            return heads

        qkv = (product(norm(hidden, 0), self.qkv) + torch.cat(self.biases)).split(self.qkv_rows, dim=2)
        query, key, value = (part.unflatten(2, (-1, self.head_dim)).transpose(1, 2) for part in qkv)
        ranks = real.cumsum(1)[:, None]
        bias = self.slopes[:, None, None] * (ranks[:, :, None] - ranks[..., None])
        visible = (real[:, None, None] & torch.ones_like(bias, dtype=torch.bool)).tril()
        attended = torch.nn.functional.scaled_dot_product_attention(
            turn(query) * scales[:, None, :, None],
            *(part.to(dtype).float() for part in (turn(key), value)),
            attn_mask=bias.masked_fill(~visible, -math.inf),
            enable_gqa=True,
        )
        hidden = hidden + product(attended.transpose(1, 2).flatten(2), self.out)
        gate, up = product(norm(hidden, 1), self.gate_up).chunk(2, dim=2)
        return product(norm(hidden + product(torch.nn.functional.silu(gate) * up, self.down), 2), self.head)


@pytest.mark.parametrize(
    ("low_bit", "fused", "cache_type", "thread_count"),
    [
        (TYPES[0], True, 0, 1),
        (TYPES[1], False, 1, 2),
        (TYPES[2], False, 2, 3),
        (TYPES[3], True, 1, 5),
        (TYPES[4], False, 0, 2),
        (TYPES[5], True, 0, 2),
    ],
)
def test_decoder_steps_match_torch(low_bit, fused, cache_type, thread_count, instruction_set):
    network, dtype = Network(low_bit, fused=fused), (torch.float32, torch.float16, torch.bfloat16)[cache_type]
    batch, total = 2, 96
    hidden, angles = torch.randn(batch, total, network.hidden), torch.randn(batch, total, network.rotary_dims // 2) * 9
    scales, real = torch.rand(batch, total) + 1, torch.ones(batch, total, dtype=torch.bool)
    real[1, :35] = real[0, 50:53] = not fused
    decoder, caches = native.kernels.new_decoder(*network.description()), network.caches(batch, total, dtype)
    expected, found = network.logits(hidden, angles, scales, real, dtype), []
    for start, stop in itertools.pairwise([0, 67, 68, 95, 96]):
        found.append(torch.empty(batch, stop - start, network.vocabulary))
        inputs = [part[:, start:stop].clone().contiguous().numpy() for part in (hidden, angles, scales)]
        ranks = as_floats((real.cumsum(1) * real)[:, :stop]) if fused else None
        step = batch, stop - start, start, total, stop - start
        native.kernels.decode(
            instruction_set, thread_count, decoder, step, cache_type, caches, *inputs, ranks, found[-1].numpy()
        )
    assert_same_logits(torch.cat(found, dim=1), expected)


def spoiled(value):
    """Copies of nested arguments, each with one buffer cut short or one size made negative or huge."""
    if isinstance(value, tuple | list):
        for index, item in enumerate(value):
            yield from ((*value[:index], other, *value[index + 1 :]) for other in spoiled(item))
    elif hasattr(value, "reshape"):
        yield value.reshape(-1)[:-1]
    elif type(value) is int:
        yield from (-1, 2**26 + 1, 2**70)


def test_no_size_reaches_a_kernel_unchecked():
    network, kernels = Network("sym_int5", fused=True), native.kernels
    weight, code = network.head[0].for_kernels(torch.zeros(50)), FORMATS["sym_int5"].code

    def zeros(*shape, dtype=torch.float32):
        return torch.zeros(shape, dtype=dtype).numpy()

    decoder, caches = kernels.new_decoder(*network.description()), network.caches(1, 32, torch.float32)
    step = zeros(2, 72), zeros(2, 10), zeros(2), zeros(32), zeros(50)
    calls = {
        kernels.quantize: ("portable", 1, code, 2, 3, zeros(2, 96), zeros(2, 66, dtype=torch.uint8)),
        kernels.retile: (1, code, 2, 3, zeros(2, 66, dtype=torch.uint8), zeros(32, 66, dtype=torch.uint8), True),
        kernels.expand: (1, weight, 2, zeros(2, dtype=torch.int64), zeros(2, 72)),
        kernels.linear: ("portable", 1, weight, 3, zeros(3, 72), zeros(3, 50)),
        kernels.new_decoder: network.description(),
        kernels.decode: ("portable", 1, decoder, (1, 2, 30, 32, 1), 0, caches, *step),
    }
    for function, arguments in calls.items():
        function(*arguments)
        for wrong in spoiled(arguments):
            with pytest.raises((ValueError, OverflowError)):
                function(*wrong)
    with pytest.raises(ValueError, match="cache is too small"):
        kernels.decode("portable", 1, decoder, (1, 2, 31, 32, 1), 0, caches, *step)
    for row in (-1, 50):
        with pytest.raises(IndexError, match=f"index {row} is out of range for 50 rows"):
            network.head[0].lookup(torch.tensor([row]))
