"""Calibrating one matrix, from what it is given in the float model and in the low-bit one."""

from collections.abc import Callable, Iterator
from functools import cached_property

import torch
from torch import Tensor

from lmkin.calibration.grids import Grid
from lmkin.calibration.metric import TOKENS_AT_ONCE, Metric
from lmkin.calibration.rounding import round_rows
from lmkin.errors import CheckpointError
from lmkin.modeling.lowbit.matrix import PackedMatrix
from lmkin.weights.block_formats import BLOCK
from lmkin.weights.blocks import scales_are_finite
from lmkin.weights.tensor import LazyTensor

# How far the weights move towards the least-squares fit of the float model's outputs. All the way would fit noise.
_CORRECTION = 0.5
# With fewer tokens than this, or than one for every 16 inputs, the statistics are noise and plain rounding stays.
_FEWEST_TOKENS = 64
_VALUES_AT_ONCE = 2**23
_WIDEST_SHARED = 8192


class Inputs:
    """What one or more layers are given, `[tokens, columns]`. `exact` is the same tokens' in the float model."""

    def __init__(self, actual: Tensor, exact: Tensor | None) -> None:
        self.actual, self.exact = actual, exact

    @property
    def are_enough(self) -> bool:
        tokens, columns = self.actual.shape
        return tokens >= max(_FEWEST_TOKENS, columns // 16)

    @cached_property
    def metric(self) -> Metric:
        return Metric(self.actual)

    @cached_property
    def correction(self) -> Tensor:
        """The linear map that best tells, from the actual input, what it lacks of the exact one."""
        assert self.exact is not None
        exact = self.exact
        return self.fit(lambda tokens: exact[tokens] - self.actual[tokens])

    def fit(self, wanted: Callable[[slice], Tensor]) -> Tensor:
        """Weights `[outputs, columns]` that give what is `wanted` for each run of tokens, by damped least squares."""
        products = ((wanted(tokens).T @ self.actual[tokens]).float() for tokens in token_runs(len(self.actual)))
        total = next(products)
        for product in products:
            total += product
        return self.metric.solve(total)


def token_runs(count: int) -> Iterator[slice]:
    return (slice(start, min(start + TOKENS_AT_ONCE, count)) for start in range(0, count, TOKENS_AT_ONCE))


def float_runs(rows: LazyTensor) -> Iterator[tuple[slice, Tensor]]:
    """As many rows at a time as keep the search for their scales within the processor's cache."""
    count, columns = rows.shape
    most = max(BLOCK, min(1024 * torch.get_num_threads(), _VALUES_AT_ONCE // columns))
    step, read = -(-count // -(-count // most)), rows.open("cpu")
    for start in range(0, count, step):
        run = slice(start, min(start + step, count))
        yield run, read(run).float()


def fit_matrix(matrix: PackedMatrix, rows: LazyTensor, inputs: Inputs, missing: Tensor | None = None) -> None:
    """Round `rows` into `matrix`. `missing` is what else the outputs should make up for, `[tokens, rows]`."""
    grid = Grid(matrix.form)
    blocks = torch.empty(matrix.rows, matrix.form.row_bytes(matrix.columns), dtype=torch.uint8)
    for run, weights in float_runs(rows):
        if inputs.exact is not None:
            change = _change(weights, inputs, None if missing is None else missing[:, run])
            weights = weights + _CORRECTION * change
        padded = torch.nn.functional.pad(weights, (0, -matrix.columns % BLOCK), "replicate")
        blocks[run] = round_rows(padded, inputs.metric, grid)
    if not scales_are_finite(blocks.numpy(), matrix.form):
        raise CheckpointError(f"{rows.label} cannot be calibrated: its scales go beyond float16's range")
    for run in matrix.runs():
        matrix.write(run, blocks[run])


def _change(weights: Tensor, inputs: Inputs, missing: Tensor | None) -> Tensor:
    """What, added to the weights, best brings the outputs back to the float model's."""
    actual, exact, narrow = inputs.actual, inputs.exact, weights.to(inputs.actual.dtype)
    assert exact is not None
    if missing is None and weights.shape[1] <= _WIDEST_SHARED:  # The same, but layers with one input share the work.
        return (narrow @ inputs.correction.to(narrow.dtype)).float()

    def lacking(tokens: slice) -> Tensor:
        outputs = (exact[tokens] - actual[tokens]) @ narrow.T
        return outputs if missing is None else outputs.add_(missing[tokens])

    return inputs.fit(lacking)
