"""What an error in a layer's weights costs, given the inputs that the layer sees."""

import math

import torch
from torch import Tensor

from lmkin.weights.block_formats import BLOCK, blocks_in

TOKENS_AT_ONCE = 2048
_PANEL = 512
# Each input's own energy is raised by this share, and by columns / tokens, since text in use differs from the sample.
_DAMPING = 0.1


class Metric:
    """An error `e` in a row costs `e @ moments @ e`, where `moments` is `inputs.T @ inputs`, damped.

    With `moments = R @ R.T` for an upper triangular R, that is the sum over the columns j of
    `cost[j] * (e[j] + e[:j] @ feedback[:j, j]) ** 2`, whose terms can be made small one after another. Columns are
    numbered as in `order`. Only one square matrix is ever held: for a 7B model it takes up to 1.4 GB.
    """

    def __init__(self, inputs: Tensor) -> None:
        tokens, columns = inputs.shape
        energy = torch.zeros(blocks_in(columns) * BLOCK)
        for some in inputs.split(TOKENS_AT_ONCE):
            energy[:columns] += torch.linalg.vector_norm(some, dim=0, dtype=torch.float32).square()
        # The columns that matter most go first, when most others are left to make up for them. A block stays together.
        self.block_order = energy.view(-1, BLOCK).amax(1).argsort(descending=True, stable=True)
        within = energy.view(-1, BLOCK)[self.block_order].argsort(dim=1, descending=True, stable=True)
        self.order = (self.block_order[:, None] * BLOCK + within).flatten()

        # Cholesky's factor is the one wanted when rows and columns are both taken backwards.
        backwards = self.order.flip(0)
        moments = _moments(inputs, backwards)
        moments *= 1 - _noise_share(moments, energy[backwards], tokens)
        # An input that the sample left silent may well speak later, the more likely the smaller the sample.
        floor = energy[:columns].median().clamp(min=energy.mean() * 1e-6).clamp(min=1e-20) * (0.001 + 64 / tokens)
        moments.diagonal().copy_(energy[backwards] * (1 + _DAMPING + columns / tokens) + floor)
        torch.linalg.cholesky(moments.T, out=moments.T)
        _reverse(moments.view(-1))
        self.cost = moments.diagonal().square()
        self.feedback = moments.div_(self.cost.sqrt()[:, None]).T

    def solve(self, rows: Tensor) -> Tensor:
        """`rows @ inverse(moments)`."""
        solve = torch.linalg.solve_triangular
        ordered = torch.nn.functional.pad(rows, (0, len(self.order) - rows.shape[1])).T[self.order]
        halfway = solve(self.feedback, ordered, upper=True, unitriangular=True) / self.cost[:, None]
        solved = solve(self.feedback.T, halfway, upper=False, unitriangular=True)
        return solved[self.order.argsort()[: rows.shape[1]]].T


def _moments(inputs: Tensor, order: Tensor) -> Tensor:
    """The upper triangle of `inputs.T @ inputs` with the columns in this order, summed in float32."""
    moments = torch.zeros(len(order), len(order))
    for some in inputs.split(TOKENS_AT_ONCE):
        columns = some.new_zeros(len(order), len(some))
        columns[order.argsort()[: some.shape[1]]] = some.T
        for start in range(0, len(order), _PANEL):
            moments[start : start + _PANEL, start:] += columns[start : start + _PANEL] @ columns[start:].T
    return moments


def _noise_share(moments: Tensor, energy: Tensor, tokens: int) -> float:
    """How much of the inputs' correlation so few tokens would show by chance. Feedback on that would add error."""
    inverse, total = torch.where(energy > 0, 1 / energy, 0), 0.0
    for start in range(0, len(energy), _PANEL):
        panel = slice(start, start + _PANEL)
        total += float((moments[panel].triu(start + 1) * inverse[panel, None].sqrt()).square_().mv(inverse).sum())
    by_chance = math.comb(int((energy > 0).sum()), 2) / tokens
    return by_chance / total if total > by_chance else 1.0


def _reverse(values: Tensor) -> None:
    """In place, for an even number of values."""
    half = len(values) // 2
    for start in range(0, half, 2**20):
        stop = min(start + 2**20, half)
        front, back = values[start:stop], values[len(values) - stop : len(values) - start]
        saved = front.flip(0)
        front.copy_(back.flip(0))
        back.copy_(saved)
