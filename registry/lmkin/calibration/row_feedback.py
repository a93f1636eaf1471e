"""Error feedback from row to row, for queries and keys.

Attention hardly notices some changes to a head's outputs, such as a shift of all its keys, so a row can undo what the
rows before it did. Errors `E` in a run of rows then cost as `E.T @ moments @ E` does, where `moments` are those of the
outputs' gradients. For other layers this gains nothing.
"""

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize, pad

from lmkin.architecture import Architecture
from lmkin.calibration.metric import Metric
from lmkin.calibration.rounding import round_rows
from lmkin.calibration.sources import ROW_RUN
from lmkin.weights.block_formats import BlockFormat

_AT_ONCE = 8
_DAMPING = 0.4
_WORTH_IT = 0.9


def queries_and_keys(network: Architecture | None) -> set[str]:
    return {path for path, layer in network.layers() if {"q", "k"} & set(layer.roles)} if network else set()


def gradient_moments(gradient: Tensor) -> Tensor:
    """`[runs, ROW_RUN, ROW_RUN]` from `[tokens, rows]`. Each token counts the same."""
    runs = pad(normalize(gradient.float()), (0, -gradient.shape[1] % ROW_RUN)).unflatten(1, (-1, ROW_RUN))
    return runs.permute(1, 2, 0) @ runs.transpose(0, 1)


def tried(known: Tensor, new: Tensor) -> tuple[Tensor, float]:
    """Both moments, for the runs where feedback from `known` pays on `new`, and the share of the loss left."""
    order, shares = _factored(known)
    undone = torch.linalg.inv(shares)
    after, before = (undone @ _ordered(new, order) * undone).sum((1, 2)), new.diagonal(dim1=1, dim2=2).sum(1)
    pays = after < _WORTH_IT * before
    left = float(after.where(pays, before).sum() / before.sum()) if pays.any() else 1.0
    return (known + new) * pays[:, None, None], left


def round_runs(weights: Tensor, moments: Tensor, metric: Metric, form: BlockFormat) -> np.ndarray:
    """As `round_rows`, but only the blocks."""
    (count, columns), (order, shares) = weights.shape, _factored(moments)
    rows, back = order + ROW_RUN * torch.arange(len(order))[:, None], metric.order.argsort()[:columns]
    errors = pad(weights, (0, 0, 0, rows.numel() - count))[rows]  # Each takes the place of its row.
    blocks = np.empty((rows.numel(), form.row_bytes(columns)), np.uint8)
    for stop in range(ROW_RUN, 0, -_AT_ONCE):
        step = slice(stop - _AT_ONCE, stop)
        carried = shares[:, stop:, step].mT @ errors[:, stop:]
        blocks[rows[:, step].flatten()], missed = round_rows((errors[:, step] + carried).flatten(0, 1), metric, form)
        errors[:, step] = missed.cpu()[:, back].view_as(carried) - carried
    return blocks[:count]


def _ordered(moments: Tensor, order: Tensor) -> Tensor:
    return moments.take_along_dim(order[:, :, None], 1).take_along_dim(order[:, None], 2)


def _factored(moments: Tensor) -> tuple[Tensor, Tensor]:
    """Each run's rows with the dearest last, and `shares[j, i]`: how much of row j's error row i takes on."""
    own, order = moments.diagonal(dim1=1, dim2=2).sort(dim=1, stable=True)
    damped = _ordered(moments, order) + torch.diag_embed(_DAMPING * own + 1e-3 * own.mean(1, keepdim=True) + 1e-20)
    factor, steps = torch.linalg.cholesky(damped), torch.arange(ROW_RUN) // _AT_ONCE
    return order, torch.linalg.solve_triangular(factor * (steps == steps[:, None]), factor, upper=False, left=False)
