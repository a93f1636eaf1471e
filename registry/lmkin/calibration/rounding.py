"""Rounding whole rows with error feedback. engine/rounding.py rounds each panel, and its errors go on to the rest."""

import numpy as np
import torch
from torch import Tensor

from lmkin.calibration.metric import Metric
from lmkin.engine.rounding import Feedback, Rounded, grid_of
from lmkin.weights.block_formats import BlockFormat
from lmkin.weights.blocks import whole_blocks

_PANEL = 128


def round_rows(weights: Tensor, metric: Metric, form: BlockFormat) -> tuple[np.ndarray, Tensor]:
    """Float32 `[rows, columns]` to the blocks that cost least, as far as a greedy search finds.

    Their errors come too, with the columns in the metric's order.
    """
    grid, order, shares = grid_of(form), metric.order.numpy(), metric.shares
    padded, cost = whole_blocks(weights.numpy()), metric.cost.numpy(force=True)
    units, groups = grid.units(padded), order[:: grid.group] // grid.group
    errors, panels, places = shares.new_empty(padded.shape), [], (order % 8).astype(np.uint8)
    for start in range(0, len(order), _PANEL):
        panel, own = slice(start, start + _PANEL), groups[start // grid.group :][: _PANEL // grid.group]
        carried = (errors[:, :start] @ shares[panel, :start].T).cpu()
        feedback = Feedback(
            shares[panel, panel].contiguous().numpy(force=True), cost[panel], places[panel], carried.numpy()
        )
        wanted, own_units = padded.take(order[panel], 1), None if units is None else units.take(own, 1)
        panels.append(grid.round(wanted, own_units, feedback, torch.get_num_threads()))
        errors[:, panel] = carried
    levels, found = (np.concatenate(parts, axis=1) for parts in zip(*panels, strict=True))
    rounded = Rounded(levels.take(order.argsort(), 1), found.take(groups.argsort(), 1))
    return grid.blocks(rounded, units), errors
