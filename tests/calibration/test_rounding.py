"""The arithmetic of calibration, against plain linear algebra and GGML's own decoder."""

import itertools

import gguf
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from lmkin.calibration.allocation import allocate, types_for
from lmkin.calibration.anchors import Anchors, mark_anchors
from lmkin.calibration.metric import Metric
from lmkin.calibration.rounding import round_rows
from lmkin.calibration.row_feedback import gradient_moments, round_runs, tried
from lmkin.engine import matrix, native
from lmkin.engine.rounding import CODEBOOK_TYPES, Feedback, grid_of
from lmkin.errors import CheckpointError
from lmkin.weights.block_formats import FORMATS, HELD_FORMATS
from lmkin.weights.super_blocks import SUPER_BLOCKS

WRITTEN = [*FORMATS, *SUPER_BLOCKS]


def draw(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def correlated(tokens, columns, seed):
    """As in a real layer, a few directions and a few channels carry most of the energy."""
    mixing = draw(columns, columns, seed=1) / torch.arange(1, columns + 1)[:, None] * draw(columns, seed=2).exp()
    return draw(tokens, columns, seed=seed) @ mixing


def decoded(blocks, low_bit, columns=None):
    kind = gguf.GGMLQuantizationType[HELD_FORMATS[low_bit].ggml_name]
    return torch.from_numpy(gguf.dequantize(blocks, kind))[:, :columns]


def fitted(weights, low_bit, inputs):
    return decoded(round_rows(weights, Metric(inputs), HELD_FORMATS[low_bit])[0], low_bit, weights.shape[1])


def plain(weights, low_bit):
    return decoded(matrix.quantize(weights.numpy(), HELD_FORMATS[low_bit], "w"), low_bit, weights.shape[1])


def cost(errors, metric):
    return float(((errors @ metric.shares.T).square() @ metric.cost).sum())


@pytest.fixture(scope="module")
def metric():
    return Metric(correlated(2000, 512, seed=3))


@pytest.mark.parametrize("columns", [64, 70, 512])
def test_the_metric_is_a_factor_of_the_damped_moments(columns, monkeypatch):
    monkeypatch.setattr("lmkin.calibration.metric.has_fast_bfloat16", lambda: False)
    inputs = correlated(3000, columns, seed=3)
    metric, moments = Metric(inputs), inputs.T @ inputs
    back = metric.order.argsort()[:columns]
    rebuilt = (metric.shares.T * metric.cost @ metric.shares).cpu()[back][:, back]
    sizes = moments.diagonal().sqrt()
    kept = rebuilt.triu(1).norm() / moments.triu(1).norm()
    assert 0.99 < kept <= 1
    assert ((rebuilt - kept * moments).triu(1) / sizes / sizes[:, None]).abs().max() < 1e-4
    assert (rebuilt.diagonal() > moments.diagonal()).all()


@pytest.mark.parametrize("low_bit", WRITTEN)
def test_every_type_has_far_less_error_on_new_inputs_as_ggml_decodes_it(low_bit, metric):
    weights, new = draw(19, 512), correlated(500, 512, seed=4)
    blocks, claimed = round_rows(weights, metric, HELD_FORMATS[low_bit])
    errors = decoded(blocks, low_bit) - weights
    assert (new @ errors.T).square().sum() < 0.3 * (new @ (plain(weights, low_bit) - weights).T).square().sum()
    torch.testing.assert_close(claimed.cpu(), -errors[:, metric.order], atol=1e-5, rtol=0)


@pytest.mark.parametrize("low_bit", WRITTEN)
def test_every_instruction_set_writes_the_same_blocks_and_numpy_as_good_ones(low_bit, metric, monkeypatch):
    weights, found = draw(19, 512), []
    for name in native.instruction_sets():
        if name == native.REFERENCE and low_bit in CODEBOOK_TYPES:
            name = "portable"
        monkeypatch.setenv("LMKIN_INSTRUCTION_SET", name)
        found.append(round_rows(weights, metric, HELD_FORMATS[low_bit]))
    assert all(np.array_equal(blocks, found[0][0]) for blocks, _ in found[:-1])
    assert cost(found[-1][1], metric) == pytest.approx(cost(found[0][1], metric), rel=0.03)


@pytest.mark.parametrize("low_bit", CODEBOOK_TYPES)
def test_each_four_weights_take_the_nearest_entry_of_ggmls_codebook(low_bit):
    kind, weights = getattr(gguf.quants, low_bit.upper()), draw(24, 256).abs()
    kind.init_grid()
    grid = grid_of(HELD_FORMATS[low_bit])
    no_feedback = Feedback(
        *map(np.float32, (np.eye(256), np.ones(256))),
        np.arange(256, dtype=np.uint8) % 8,
        np.zeros((24, 256), np.float32),
    )
    rounded = grid.round(weights.numpy(), units := grid.units(weights.numpy()), no_feedback)
    missed = (decoded(grid.blocks(rounded, units), low_bit) - weights).view(24, 8, 8, 4).square().sum(-1)
    entries = torch.from_numpy(kind.grid).view(-1, 4) / kind.grid_map[0]
    scales = torch.from_numpy(rounded.groups[..., 0])[..., None, None]
    least = torch.cdist(weights.view(24, 8, 8, 4), scales * entries).square().amin(-1)
    assert (missed <= least + 0.01 * scales[..., 0] ** 2 + 1e-3 * least).all()


def test_without_the_kernels_no_codebook_type_is_chosen(monkeypatch):
    with_kernels = {form.name for form in types_for(256)}
    monkeypatch.setenv("LMKIN_INSTRUCTION_SET", native.REFERENCE)
    assert with_kernels - {form.name for form in types_for(256)} == set(CODEBOOK_TYPES)


@pytest.mark.parametrize("low_bit", SUPER_BLOCKS)
@pytest.mark.parametrize("damage", [np.nan, np.inf, 1e12])
def test_weights_that_no_super_block_holds_are_refused(low_bit, damage):
    weights = draw(3, 256).numpy()
    weights[1, 77] = damage
    with pytest.raises(CheckpointError, match="w cannot be quantised"):
        matrix.quantize(weights, HELD_FORMATS[low_bit], "w")


@settings(max_examples=40)
@given(st.sampled_from(WRITTEN), st.integers(2, 40), st.integers(32, 100), st.integers(-3, 2), st.integers(0, 99))
def test_any_shape_and_size_stays_near_the_weights_with_silent_inputs_and_empty_rows(
    low_bit, rows, columns, exponent, seed
):
    form = HELD_FORMATS[low_bit]
    columns = columns if form.is_plain else 256
    weights, inputs = draw(rows, columns, seed=seed) * 10.0**exponent, draw(256, columns, seed=seed + 1)
    weights[0], inputs[:, ::3] = 0, 0
    for found in (fitted(weights, low_bit, inputs), plain(weights, low_bit)):
        assert found[0].abs().max() < 1e-7
        assert (found - weights).norm() <= 2.5 * 2.0**-form.bits * weights.norm()


@pytest.mark.parametrize("length", [0.1, 1, 300])
def test_the_errors_on_first_tokens_are_cancelled_at_little_cost_to_the_others(length):
    weights, inputs, new = draw(64, 512), draw(1024, 512, seed=1), draw(512, 512, seed=2)
    inputs[::128] = length * (first := draw(512, seed=3))
    marks = mark_anchors(inputs.norm(dim=1), torch.empty(8, 128))
    assert marks.nonzero().flatten().tolist() == list(range(0, 1024, 128))
    usual = fitted(weights, "iq4_xs", inputs[~marks]) - weights
    anchored = round_rows(weights, Metric(inputs, anchors=Anchors(marks, 1e6)), HELD_FORMATS["iq4_xs"])[0]
    errors = decoded(anchored, "iq4_xs") - weights
    assert (errors @ first).square().sum() < 0.01 * (usual @ first).square().sum()
    assert (errors @ new.T).square().sum() < 1.05 * (usual @ new.T).square().sum()


def test_first_tokens_that_all_differ_cost_the_others_nothing():
    weights, inputs, marks = draw(256, 64), draw(1024, 64, seed=1), torch.arange(1024) % 64 == 0
    metrics = Metric(inputs, anchors=Anchors(marks, 1e6)), Metric(inputs[~marks])
    anchored, usual = (round_rows(weights, one, HELD_FORMATS["iq4_nl"])[1].square().sum() for one in metrics)
    assert anchored < 1.05 * usual


@pytest.mark.parametrize("rows", [64, 200])
def test_rows_undo_each_others_errors_where_new_gradients_show_that_it_pays(rows):
    weights, metric, form = draw(rows, 64), Metric(draw(500, 64, seed=1)), HELD_FORMATS["sym_int4"]
    known, new, unseen = (torch.nn.functional.normalize(correlated(400, rows, seed)) for seed in (3, 4, 5))
    moments, left = tried(gradient_moments(known), gradient_moments(new))
    found = round_runs(weights, moments, metric, form), round_rows(weights, metric, form)[0]
    with_feedback, without = ((unseen @ (decoded(one, "sym_int4") - weights)).square().sum() for one in found)
    assert with_feedback / without == pytest.approx(left, rel=0.4) and left < 0.3

    moments, left = tried(gradient_moments(known), gradient_moments(draw(400, rows)))
    assert left == 1 and np.array_equal(round_runs(weights, moments, metric, form), found[1])


def test_an_experts_anchors_are_known_by_their_size_alone():
    lengths = torch.tensor([1.0, 2, 500, 3, 1])
    assert mark_anchors(lengths, torch.empty(2, 8)).tolist() == [False, False, True, False, False]


def test_a_layer_that_is_given_only_zeros_is_rounded_as_usual():
    weights = draw(8, 64)
    found = fitted(weights, "sym_int4", torch.zeros(128, 64))
    assert (found - weights).norm() < 1.05 * (plain(weights, "sym_int4") - weights).norm()


@pytest.mark.parametrize("low_bit", ["sym_int4", "asym_int4", "iq4_nl", "sym_int5"])
@pytest.mark.parametrize("tokens", [64, 100, 400])
def test_few_tokens_are_no_worse_than_none_even_where_they_have_nothing_to_teach(low_bit, tokens):
    weights = draw(128, 128)
    found = fitted(weights, low_bit, draw(tokens, 128, seed=1))
    assert (found - weights).square().sum() <= (plain(weights, low_bit) - weights).square().sum()


@given(
    st.lists(st.lists(st.tuples(st.integers(1, 40), st.floats(0, 1)), min_size=1, max_size=3), max_size=4), st.data()
)
def test_no_other_choice_within_the_bytes_loses_less(groups, data):
    groups = [sorted(options) for options in groups]
    cheapest, spare = sum(options[0][0] for options in groups), data.draw(st.integers(0, 100))
    prices, losses = ({str(name): [one[part] for one in own] for name, own in enumerate(groups)} for part in range(2))
    chosen = [groups[int(name)][option] for name, option in allocate(prices, losses, spare).items()]
    allowed = (one for one in itertools.product(*groups) if sum(price for price, _ in one) <= cheapest + spare)
    assert sum(price for price, _ in chosen) <= cheapest + spare
    assert sum(loss for _, loss in chosen) == pytest.approx(min(sum(loss for _, loss in one) for one in allowed))


@pytest.mark.gpu
def test_the_linear_algebra_is_on_the_gpu(metric):
    assert metric.shares.is_cuda
