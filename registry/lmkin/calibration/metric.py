"""What an error in a layer's weights costs, given the inputs that the layer sees."""

import functools
import math

import torch
from torch import Tensor
from torch.nn.functional import pad

from lmkin.calibration.anchors import Anchors, weighed_anchors
from lmkin.modeling.devices import has_fast_bfloat16
from lmkin.weights.block_formats import BLOCK, SUPER_BLOCK, blocks_in

TOKENS_AT_ONCE = 2048
_PANEL = 128
# Each input's own energy is raised by this share, and by one for few tokens, since text in use differs from the sample.
_DAMPING, _SPARSE_DAMPING = 0.07, 1.2
# Keeps the factorisation within float32's precision.
_ANCHOR_DAMPING = 1e-3


@functools.cache
def device() -> torch.device:
    """Where the linear algebra is done. The model and its activations stay on the CPU."""
    return torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")


def for_products(values: Tensor) -> Tensor:
    """On that device, in the dtype that it multiplies fastest with enough precision."""
    is_narrow = device().type == "cpu" and has_fast_bfloat16()
    return values.to(device(), torch.bfloat16 if is_narrow else torch.float32)


class Metric:
    """An error `e` in a row costs `e @ moments @ e`, where `moments` is `inputs.T @ inputs`, damped.

    That is the sum over the columns j of `cost[j] * (shares[j] @ e) ** 2`, for a lower triangular `shares` with ones on
    its diagonal. Columns are numbered as in `order`. Only one square matrix is ever held: for a 7B model it takes up
    to 1.4 GB. `blind_share` of the whole cost is for the error as such, whatever the inputs. The `anchors` among the
    tokens are not damped.
    """

    def __init__(self, inputs: Tensor, blind_share: float = 0.0, anchors: Anchors | None = None) -> None:
        marks, odds = anchors or (torch.zeros(len(inputs), dtype=torch.bool), 0.0)
        ordinary, columns = (~marks).nonzero()[:, 0], inputs.shape[1]
        tokens, energy = max(len(ordinary), 1), torch.zeros(blocks_in(columns) * BLOCK)
        for some in ordinary.split(TOKENS_AT_ONCE):
            energy[:columns] += inputs[some].float().square_().sum(0)
        fixed = pad(weighed_anchors(inputs[marks], odds), (0, len(energy) - columns))
        fixed *= math.sqrt((1 - blind_share) * float(energy.sum()))
        runs = (BLOCK,) if columns % SUPER_BLOCK else (BLOCK, BLOCK // 2, BLOCK // 4)
        self.order = _dearest_first(energy + fixed.square().sum(0), runs)

        # Cholesky's factor is the one wanted when rows and columns are both taken backwards.
        backwards = self.order.flip(0)
        moments, own = _moments(inputs, ordinary, backwards), energy[backwards].to(device())
        moments *= (1 - _noise_share(moments, own, tokens)) * (1 - blind_share)
        # An input that the sample left silent may well speak later, the more likely the smaller the sample.
        floor = max(float(energy[:columns].median()), float(energy.mean()) * 1e-6, 1e-20) * (0.001 + 64 / tokens)
        damped = own * (1 + _DAMPING + _SPARSE_DAMPING * columns / tokens) + floor
        moments.diagonal().copy_(damped.lerp(own.mean().clamp(min=floor), blind_share))
        fixed = fixed[:, backwards].to(device())
        moments.addmm_(fixed.T, fixed).diagonal().add_(fixed.square().sum(0), alpha=_ANCHOR_DAMPING)
        torch.linalg.cholesky(moments.T, out=moments.T)
        _reverse(moments.view(-1))
        self.cost = moments.diagonal().square()
        self.shares = moments.div_(self.cost.sqrt()[:, None])


def _dearest_first(energy: Tensor, runs: tuple[int, ...]) -> Tensor:
    """When most others are left to make up for them. Columns that share a scale or signs stay together."""
    order = torch.arange(len(energy)).view(1, -1)
    for run in (*runs, 1):
        order = order.view(len(order), -1, run)
        ranks = energy[order].amax(2).argsort(dim=1, descending=True, stable=True)
        order = order.take_along_dim(ranks[..., None], dim=1).view(-1, run)
    return order.flatten()


def _moments(inputs: Tensor, tokens: Tensor, order: Tensor) -> Tensor:
    """The upper triangle of `inputs.T @ inputs` for these tokens, with the columns in this order, summed in float32."""
    moments = torch.zeros(len(order), len(order), device=device())
    for chosen in tokens.split(TOKENS_AT_ONCE):
        some = pad(for_products(inputs[chosen]), (0, len(order) - inputs.shape[1]))
        some = some.gather(1, order.to(some.device).expand(len(some), -1))
        for start in range(0, len(order), _PANEL):
            sums, panel = moments[start : start + _PANEL, start:], some[:, start : start + _PANEL].T
            if some.dtype == sums.dtype:
                sums.addmm_(panel, some[:, start:])
            else:
                sums += panel @ some[:, start:]
    return moments


def _noise_share(moments: Tensor, energy: Tensor, tokens: int) -> float:
    """How much of the inputs' correlation so few tokens would show by chance. Feedback on that would add error."""
    inverse, total = torch.where(energy > 0, 1 / energy, 0), 0.0
    for start in range(0, len(energy), _PANEL):
        panel = slice(start, start + _PANEL)
        scaled = moments[panel, start:].triu(1) * inverse[panel, None].sqrt()
        total += float(scaled.square_().mv(inverse[start:]).sum())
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
