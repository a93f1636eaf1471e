import contextlib

import torch

from lmkin.modeling.lowbit.formats import quantize
from lmkin.modeling.lowbit.matrix import PackedMatrix
from lmkin.weights.block_formats import FORMATS
from tests.support import ROOT

DATA = ROOT / "tests" / "data" / "lowbit"
TYPES = list(FORMATS)


def random_ids(*shape, seed=0):
    return torch.randint(3, 120, shape, generator=torch.Generator().manual_seed(seed))


def from_blocks(blocks, low_bit, columns):
    matrix = PackedMatrix(FORMATS[low_bit], len(blocks), columns)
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
    that token and some after it by a rounding step. So most tokens must agree to float precision, and all roughly."""
    errors = (found - expected).abs().amax(dim=-1).flatten()
    assert errors.median() < 1e-4
    assert errors.max() < 0.15 * expected.std()
