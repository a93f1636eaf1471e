"""The arithmetic of calibration, against plain linear algebra and GGML's own decoder."""

import gguf
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from lmkin.calibration.fitting import Inputs, fit_matrix
from lmkin.calibration.grids import Grid
from lmkin.calibration.metric import Metric
from lmkin.calibration.rounding import round_rows
from lmkin.weights.block_formats import FORMATS
from lmkin.weights.tensor import LazyTensor
from tests.lowbit.support import TYPES, pack


def draw(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def correlated(tokens, columns, seed):
    """As in a real layer, a few directions and a few channels carry most of the energy."""
    mixing = draw(columns, columns, seed=1) / torch.arange(1, columns + 1)[:, None] * draw(columns, seed=2).exp()
    return draw(tokens, columns, seed=seed) @ mixing


def fitted(weights, low_bit, inputs, missing=None):
    matrix = pack(weights, low_bit)
    rows = LazyTensor(tuple(weights.shape), "float32", "w", lambda _: lambda run: weights[run].clone())
    fit_matrix(matrix, rows, inputs, missing)
    return matrix.floats()


@pytest.mark.parametrize("columns", [64, 70, 576])
def test_the_metric_is_a_factor_of_the_damped_moments(columns):
    inputs = correlated(3000, columns, seed=3)
    metric, moments = Metric(inputs), inputs.T @ inputs
    back = metric.order.argsort()[:columns]
    rebuilt = (metric.feedback * metric.cost @ metric.feedback.T)[back][:, back]
    sizes = moments.diagonal().sqrt()
    kept = rebuilt.triu(1).norm() / moments.triu(1).norm()
    assert 0.99 < kept <= 1
    assert ((rebuilt - kept * moments).triu(1) / sizes / sizes[:, None]).abs().max() < 1e-4
    assert (rebuilt.diagonal() > moments.diagonal()).all()
    rows = draw(5, columns)
    torch.testing.assert_close(metric.solve(rows @ rebuilt), rows, atol=2e-3, rtol=0)


@pytest.mark.parametrize("low_bit", TYPES)
def test_every_type_has_far_less_error_on_new_inputs_as_ggml_decodes_it(low_bit):
    weights, form, new = draw(40, 320), FORMATS[low_bit], correlated(1000, 320, seed=4)
    blocks = round_rows(weights, Metric(correlated(4000, 320, seed=3)), Grid(form))
    decoded = torch.from_numpy(gguf.dequantize(blocks.numpy(), gguf.GGMLQuantizationType[form.ggml_name]))
    plain = pack(weights, low_bit).floats()
    assert (new @ (decoded - weights).T).square().sum() < 0.3 * (new @ (plain - weights).T).square().sum()


@settings(max_examples=25)
@given(st.sampled_from(TYPES), st.integers(1, 40), st.integers(32, 100), st.integers(-5, 2), st.integers(0, 99))
def test_any_shape_and_size_stays_near_the_weights_with_silent_inputs_and_empty_rows(
    low_bit, rows, columns, exponent, seed
):
    weights, inputs = draw(rows, columns, seed=seed) * 10.0**exponent, draw(256, columns, seed=seed + 1)
    weights[0], inputs[:, ::3] = 0, 0
    found = fitted(weights, low_bit, Inputs(inputs, None))
    assert found[0].abs().max() < 1e-7
    assert (found - weights).norm() <= 2 * (pack(weights, low_bit).floats() - weights).norm() + 1e-6


def test_a_layer_that_is_given_only_zeros_is_rounded_as_usual():
    weights = draw(8, 64)
    found = fitted(weights, "sym_int4", Inputs(torch.zeros(128, 64), torch.zeros(128, 64)))
    assert (found - weights).norm() < 1.05 * (pack(weights, "sym_int4").floats() - weights).norm()


def test_a_layer_makes_up_for_the_error_in_its_input_and_in_the_residual_stream():
    weights, exact = draw(32, 64), draw(4000, 64, seed=1)
    actual = exact + exact @ draw(64, 64, seed=2) * 0.02
    missing = actual @ draw(64, 32, seed=3) * 0.2

    def error(inputs, told, carried):
        return (actual @ fitted(weights, "sym_int8", inputs, told).T - exact @ weights.T - carried).square().sum()

    assert error(Inputs(actual, exact), None, 0) < 0.4 * error(Inputs(actual, None), None, 0)
    assert error(Inputs(actual, exact), missing, missing) < 0.5 * error(Inputs(actual, exact), None, missing)


@pytest.mark.parametrize("low_bit", ["sym_int4", "asym_int4", "iq4_nl", "sym_int5", "sym_int8"])
@pytest.mark.parametrize("tokens", [1, 63, 64, 100, 400])
def test_few_tokens_are_no_worse_than_none_even_where_they_have_nothing_to_teach(low_bit, tokens):
    weights, inputs = draw(128, 128), Inputs(draw(tokens, 128, seed=1), None)
    plain = pack(weights, low_bit).floats()
    found = fitted(weights, low_bit, inputs) if inputs.are_enough else plain
    assert (found - weights).square().sum() <= (plain - weights).square().sum()
