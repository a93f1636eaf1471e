"""The blocks, against the gguf package."""

import subprocess
import sys

import gguf
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from lmkin.errors import CheckpointError, UsageError
from lmkin.modeling.lowbit import reference
from lmkin.modeling.lowbit.formats import quantize
from lmkin.modeling.lowbit.reference import dequantize
from lmkin.weights.block_formats import FORMATS, block_format
from lmkin.weights.blocks import join_fields, scaled_integers
from tests.lowbit.support import TYPES


def ggml_type(low_bit):
    return gguf.GGMLQuantizationType[FORMATS[low_bit].ggml_name]


def plainly_rounded(values, low_bit):
    if low_bit != "iq4_nl":
        return torch.from_numpy(gguf.quantize(values.numpy(), ggml_type(low_bit)))
    # The gguf package reads this type but does not write it.
    blocks = values.view(-1, 32)
    scales = blocks.gather(1, blocks.abs().argmax(1, keepdim=True)) / -127
    integers = ((blocks / scales)[..., None] - torch.tensor(gguf.quants.IQ4_NL.kvalues)).abs().argmin(2)
    return torch.from_numpy(join_fields(scales.numpy(), integers.numpy(), FORMATS[low_bit])).view(len(values), -1)


def weights(seed=0, shape=(48, 256)):
    generator = torch.Generator().manual_seed(seed)
    return torch.randn(shape, generator=generator) * torch.randn(shape, generator=generator).mul(0.4).exp() * 0.05


@pytest.mark.parametrize("low_bit", TYPES)
def test_gguf_and_lmkin_read_each_others_blocks(low_bit):
    ours = quantize(weights(), low_bit)
    theirs = plainly_rounded(weights(), low_bit)
    assert ours.shape == theirs.shape
    for blocks in (ours, theirs):
        assert dequantize(blocks, low_bit).tolist() == gguf.dequantize(blocks.numpy(), ggml_type(low_bit)).tolist()


@pytest.mark.parametrize("low_bit", TYPES)
def test_the_search_beats_plain_rounding(low_bit):
    values = weights()
    plain = plainly_rounded(values, low_bit)
    ours, theirs = (
        (dequantize(blocks, low_bit) - values).square().mean() for blocks in (quantize(values, low_bit), plain)
    )
    assert ours < 0.95 * theirs


@pytest.mark.parametrize("low_bit", TYPES)
def test_every_instruction_set_writes_the_reference_bytes(low_bit, instruction_set):
    values = weights(shape=(37, 96))
    values[0], values[1], values[2, 1:], values[3] = 0, 0.3, 0, values[3] * 1e-5
    values[4], values[5] = values[4].abs() + 7, values[5] * 1e-30
    assert torch.equal(quantize(values, low_bit), reference.quantize(values, FORMATS[low_bit]))


@settings(max_examples=60)
@given(st.sampled_from(TYPES), st.lists(st.floats(-1000, 1000, width=32), min_size=1, max_size=70))
def test_any_row_comes_back_within_a_step_or_so(low_bit, row):
    values = torch.tensor([row])
    restored = dequantize(quantize(values, low_bit), low_bit, len(row))
    step = values.abs().max() / 2 ** (FORMATS[low_bit].bits - 1)
    assert (restored - values).abs().max() <= 1.5 * step + 1e-5


@pytest.mark.parametrize("low_bit", TYPES)
@pytest.mark.parametrize("value", [float("nan"), float("inf"), -1e30, 3e9])
def test_values_that_blocks_cannot_hold_are_refused(low_bit, value):
    values = weights(shape=(2, 64))
    values[1, 40] = value
    with pytest.raises(CheckpointError, match=r"layer\.weight cannot be quantised"):
        quantize(values, low_bit, name="layer.weight")


@pytest.mark.parametrize("low_bit", [name for name in TYPES if not FORMATS[name].levels])
def test_scaled_integers_are_kept_exactly_where_they_fit(low_bit):
    integers, scales = (torch.arange(3 * 40) % 16 - 8).view(3, 40).to(torch.int8), torch.tensor([0.5, 0.0123, 3]).half()
    arrays = integers.numpy(), scales.float().numpy()
    blocks = torch.from_numpy(scaled_integers(*arrays, 4, FORMATS[low_bit]))
    assert torch.equal(dequantize(blocks, low_bit, 40), integers * scales.float()[:, None])
    assert (scaled_integers(*arrays, 8, FORMATS[low_bit]) is None) == (low_bit != "sym_int8")


def test_names():
    assert block_format(" Q4_0") is block_format("SYM-int4") is FORMATS["sym_int4"]
    with pytest.raises(UsageError, match=r"'nf4'.*sym_int4, asym_int4, sym_int5, asym_int5, sym_int8"):
        block_format("nf4")


def test_reading_a_folder_needs_no_torch_until_data_is_read():
    code = "import sys, lmkin.weights.low_bit; sys.exit('torch' in sys.modules or 'transformers' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
