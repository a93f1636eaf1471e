"""Every type that the engine holds, against the gguf package. test_builds.py runs this again under the sanitizers."""

from dataclasses import replace

import gguf
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from lmkin.engine import native
from lmkin.engine.matrix import FloatMatrix, TiledMatrix, multiply
from lmkin.modeling.lowbit.reference import round_inputs
from lmkin.weights.block_formats import HELD_FORMATS
from lmkin.weights.tensor import widened
from tests.lowbit.support import random_blocks

each_type = pytest.mark.parametrize("form", HELD_FORMATS.values(), ids=HELD_FORMATS)
counts = st.sampled_from([1, 2, 3, 5, 33, 64, 70])


def held(blocks, form):
    """The matrix, and its values by the gguf package."""
    with np.errstate(all="ignore"):
        values = gguf.dequantize(blocks, gguf.GGMLQuantizationType[form.ggml_name])
    matrix = TiledMatrix.empty(form, *values.shape)
    matrix.write(slice(0, len(blocks)), blocks)
    return matrix, values


def rounded(inputs, form):
    return round_inputs(torch.from_numpy(inputs), form).double().numpy()


@each_type
def test_any_bytes_are_held_exactly_at_their_own_size(form):
    blocks = np.random.default_rng(0).integers(256, size=(45, form.row_bytes(1024)), dtype=np.uint8)
    matrix, values = held(blocks, form)
    assert matrix.data.shape == (64, blocks.shape[1])
    np.testing.assert_array_equal(matrix.blocks(slice(0, 45)), blocks)
    np.testing.assert_array_equal(matrix.lookup(np.arange(45), threads=2), values)


@each_type
@settings(max_examples=5)
@given(rows=counts, blocks=st.integers(1, 3), tokens=counts, threads=st.integers(1, 3), seed=st.integers(0, 99))
def test_products_are_those_of_the_true_values(form, instruction_set, rows, blocks, tokens, threads, seed):
    matrix, values = held(random_blocks(form, rows, blocks * form.block_size, seed), form)
    inputs = np.random.default_rng(seed).standard_normal((tokens, matrix.columns), np.float32)
    found = multiply(matrix, inputs, threads=threads)
    np.testing.assert_allclose(found, rounded(inputs, form) @ values.T, atol=2e-4)
    assert multiply(matrix, inputs[-1:]).tobytes() == found[-1].tobytes()


@each_type
def test_each_weight_is_in_its_place_and_the_largest_sums_do_not_overflow(form, instruction_set):
    """Blocks of one repeated byte hold a type's extremes, and inputs with a row's signs make its sum the largest."""
    blocks = random_blocks(form, 288, 256)
    fields = np.delete(
        np.arange(form.block_bytes), form.header_at + np.arange(form.header_bytes - (form.name == "mxfp4"))
    )
    blocks.reshape(288, -1, form.block_bytes)[:256, :, fields] = np.arange(256)[:, None, None]
    matrix, values = held(blocks, form)
    inputs = np.vstack([np.eye(256), np.sign(values), -np.sign(values[:64]), np.ones(256), -np.ones(256)])
    inputs = np.vstack([inputs[:-2], inputs[-2:] * np.tile([1, 1, 0, 0, 0, 0, 0, 0], 32), inputs[-2:]])
    inputs = 127 * inputs.astype(np.float32)
    expected = rounded(inputs, form) @ values.T
    tolerance = {"rtol": 1e-5, "atol": 1e-5 * abs(expected).max()}
    np.testing.assert_allclose(multiply(matrix, inputs), expected, **tolerance)
    for token in (256, 511, -2, -1):
        np.testing.assert_allclose(multiply(matrix, inputs[token][None])[0], expected[token], **tolerance)


def test_the_iq4_types_inputs_are_nearly_as_fine_as_the_others():
    inputs = np.random.default_rng(0).standard_normal((64, 1024), np.float32)
    usual, narrow = ((rounded(inputs, HELD_FORMATS[name]) - inputs).std() for name in ("sym_int4", "iq4_nl"))
    assert usual < narrow < 1.3 * usual < 0.008


@pytest.mark.parametrize("tokens", [1, 70])
def test_columns_in_another_order_get_their_own_inputs(instruction_set, tokens):
    random = np.random.default_rng(0)
    order, inputs = random.permutation(96).astype(np.uint32), random.standard_normal((tokens, 96), np.float32)
    form = replace(HELD_FORMATS["asym_int4"], order=order.tobytes())
    matrix, values = held(random_blocks(form, 40, 96), form)
    np.testing.assert_array_equal(matrix.lookup(np.arange(40))[:, order], values)
    np.testing.assert_allclose(multiply(matrix, inputs), rounded(inputs, form)[:, order] @ values.T, atol=1e-4)


@pytest.mark.parametrize("dtype", [np.float32, np.float16, np.uint16], ids=["float32", "float16", "bfloat16"])
@settings(max_examples=12)
@given(rows=counts, columns=st.sampled_from([1, 7, 16, 72, 513, 2100]), tokens=counts, threads=st.integers(1, 3))
def test_floats_meet_unrounded_inputs_in_one_order(dtype, instruction_set, rows, columns, tokens, threads):
    random = np.random.default_rng(rows * columns)
    weights, inputs = (random.standard_normal((count, columns), np.float32) for count in (rows, tokens))
    weights = (weights.view(np.uint32) >> 16).astype(dtype) if dtype is np.uint16 else weights.astype(dtype)
    found = multiply(matrix := FloatMatrix(weights), inputs, threads=threads)
    np.testing.assert_allclose(found, inputs.astype(np.float64) @ widened(weights).T, atol=1e-4)
    assert np.vstack([multiply(matrix, one[None]) for one in inputs]).tobytes() == found.tobytes()


def test_what_a_type_needs_is_checked_before_a_kernel_runs():
    form, inputs = HELD_FORMATS["iq3_s"], np.zeros((1, 256), np.float32)
    (name, grid, _), rows, columns, data, bias = held(random_blocks(form, 3, 256), form)[0].for_kernels()
    for kind, width, fault in [
        ((name, grid[:-1], None), columns, "the grid has"),
        ((name, None, None), columns, "bytes-like"),
        ((name, grid, np.arange(1, 257, dtype=np.uint32)), columns, "an input that there is not"),
        ((name, grid, None), 224, "not whole blocks"),
        (("IQ9", grid, None), columns, "unknown block format"),
    ]:
        with pytest.raises((ValueError, TypeError), match=fault):
            matrix, out = (kind, rows, width, data, bias), np.empty((1, rows), np.float32)
            native.kernels.linear("portable", 1, matrix, 1, inputs, out)
