import contextlib
from dataclasses import replace

import numpy as np
import torch

from lmkin.modeling.lowbit.formats import quantize
from lmkin.modeling.lowbit.matrix import PackedMatrix
from lmkin.weights.block_formats import FORMATS, HELD_FORMATS
from lmkin.weights.blocks import dequantize
from tests.support import ROOT

DATA = ROOT / "tests" / "data" / "lowbit"
TYPES = list(FORMATS)


def random_ids(*shape, seed=0):
    return torch.randint(3, 120, shape, generator=torch.Generator().manual_seed(seed))


def random_blocks(form, rows, columns, seed=0, spread=1.0):
    """Random bytes, with scales that make the weights about as large as `spread`."""
    random = np.random.default_rng(seed)
    blocks = random.integers(256, size=(rows * -(-columns // form.block_size), form.block_bytes), dtype=np.uint8)
    if form.name == "mxfp4":
        blocks[:, 0] = random.integers(2, size=len(blocks)) + round(125 + np.log2(spread))
        return blocks.reshape(rows, -1)
    header = blocks[:, form.header_at : form.header_at + form.header_bytes].view(np.float16)
    header[:] = 1
    unit = spread / np.sqrt((dequantize(blocks[:64], replace(form, order=b"")) ** 2).mean())
    header[:] = unit * random.uniform(0.5, 1.5, header.shape) * random.choice([-1, 1], (len(header), 1))
    return blocks.reshape(rows, -1)


def from_blocks(blocks, low_bit, columns):
    matrix = PackedMatrix(HELD_FORMATS.get(low_bit, low_bit), len(blocks), columns)
    for run in matrix.runs():
        matrix.write(run, blocks[run])
    return matrix


def pack(weight, low_bit):
    return from_blocks(quantize(weight, low_bit), low_bit, weight.shape[1])


@contextlib.contextmanager
def threads(count):
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def assert_same_logits(found, expected):
    """Two paths add in different orders, and now and then that rounds one 8-bit input the other way, which moves
    that token and some after it by a rounding step. So every token must agree to within such a step, and
    most to float precision."""
    errors = (found - expected).abs().amax(dim=-1).flatten()
    assert (found - expected).square().mean(dim=-1).max().sqrt() < 0.03 * expected.std()
    assert errors.median() < 1e-4
    assert errors.max() < 0.15 * expected.std()
