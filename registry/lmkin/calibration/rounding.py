"""Rounding with error feedback: each column is rounded so as to undo what the columns before it did to the output.

This is GPTQ's method (Frantar et al., 2022), with the scale chosen when a block is reached: the block is rounded with
every candidate, feedback included, and each row keeps the one that left the least error.
"""

import torch
from torch import Tensor

from lmkin.calibration.grids import Grid
from lmkin.calibration.metric import Metric
from lmkin.weights.block_formats import BLOCK

_PANEL = 8 * BLOCK


def round_rows(weights: Tensor, metric: Metric, grid: Grid) -> Tensor:
    """Float32 `[rows, columns]` to the blocks whose error costs least, as far as a greedy search finds."""
    wanted, feedback = weights.T[metric.order], metric.feedback
    errors, levels = torch.empty_like(wanted), torch.empty_like(wanted)
    scales, minimums = torch.empty(2, len(wanted) // BLOCK, len(weights))
    for first in range(0, len(wanted), _PANEL):
        carried = feedback[:first, first : first + _PANEL].T @ errors[:first]
        for start in range(first, first + len(carried), BLOCK):
            block, number = slice(start, start + BLOCK), metric.block_order[start // BLOCK]
            owed = carried[start - first :][:BLOCK].addmm_(feedback[first:start, block].T, errors[first:start])
            scale, minimum, levels[block] = _round_block(
                wanted[block], owed, feedback[block, block], metric.cost[block], grid
            )
            errors[block] = wanted[block] - minimum - levels[block] * scale
            scales[number], minimums[number] = scale, minimum
    return grid.blocks(scales.T, minimums.T, levels[metric.order.argsort()].T.contiguous())


def _round_block(
    wanted: Tensor, owed: Tensor, feedback: Tensor, cost: Tensor, grid: Grid
) -> tuple[Tensor, Tensor, Tensor]:
    """The scale, the minimum and the levels of blocks `[32, rows]`, to which earlier columns have passed `owed`."""
    ideal = wanted + torch.linalg.solve_triangular(feedback.T, owed, upper=False, unitriangular=True)
    scales, minimums = grid.candidates(ideal)
    # All in units of each candidate's scale. `left[j]` is column j's ideal value, and once rounded what was cut off.
    steps = ((ideal[:, None] - minimums) / scales if grid.form.has_minimum else ideal[:, None] / scales).flatten(1)
    left, shares = steps.clone(), feedback.T.contiguous()
    for column, values in enumerate(left):
        values -= grid.nearest_level(torch.mv(left[: column + 1].T, shares[column, : column + 1]))
    # Each candidate's scale is then fitted to the levels that it led to, by least squares.
    weighing = shares * cost.sqrt()[:, None]
    missed = weighing.mm(left).view(BLOCK, *scales.shape)
    held = weighing.mm(steps.sub_(left).round_()).view_as(missed)
    overlap = (missed * held).sum(0)
    stretch = (overlap / held.square_().sum(0)).nan_to_num_(0, 0, 0).clamp_(-0.5, 0.5)
    best = ((missed.square_().sum(0) - stretch * overlap) * scales.square()).min(0, keepdim=True).indices
    levels = steps.view_as(missed).gather(1, best.expand(BLOCK, 1, -1))[:, 0]
    return (scales * (1 + stretch)).gather(0, best)[0].half().float(), minimums.gather(0, best)[0], levels
