"""Measuring the KL divergence that each matrix would add in each type.

For small errors that is half the squared change in the log-probability of tokens that the float model itself draws.
An error `e` in row r changes it by `gradient[t, r] * (e @ inputs[t])` at token t. So one backward pass tells how much
each row matters, and rounding a sample of the rows in earnest tells how large their errors will be.
"""

import math
import statistics
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import avg_pool1d

from lmkin.calibration.anchors import Anchors, mark_anchors
from lmkin.calibration.choice import Emphasis
from lmkin.calibration.metric import Metric, for_products
from lmkin.calibration.rounding import round_rows
from lmkin.calibration.row_feedback import gradient_moments, tried
from lmkin.calibration.sources import float_product, float_rows, float_runs, is_same, standing_in
from lmkin.errors import CheckpointError
from lmkin.modeling.lowbit.conversion import Source
from lmkin.weights.block_formats import BLOCK, SUPER_BLOCK, BlockFormat
from lmkin.weights.tensor import peak

_SEED = 0
_KNOWN_SHARE = 0.66
_LEFT_BY_DOUBLING = 0.92
"""Of the loss on other text, when feedback knows twice as many tokens. Measured on SmolLM2, alike for all layers."""
_ROWS_ROUNDED = 24, 8
"""For the ordinary tokens, and for the anchors, whose loss may lie in a single row."""
_EXPERTS_ROUNDED = 2
_GRAPH_BYTES = 3 * 2**29
# A sixteenth of what float16 holds, since other text may give more. Past that, llama.cpp writes nonsense.
_SAFE_SUM, _RUIN = 2**12, 10.0


@dataclass
class _Inputs:
    """Those of one pass, for all the matrices that share them."""

    directions: Tensor
    lengths: Tensor
    is_anchor: Tensor
    weights: Tensor = field(default_factory=lambda: torch.zeros(2))
    """As a `_Use`'s, summed over the rows."""


@dataclass
class _Use:
    """What the passes have shown of one matrix."""

    weights: Tensor
    """`[2, rows]`: squared gradients times their inputs' squared length, from ordinary tokens and from anchors."""
    blind: float = 0.0
    """The part of their sum that comes from its use as an embedding."""
    of_inputs: dict[int, float] = field(default_factory=lambda: defaultdict(float))
    """The squared change that comes of rounding its inputs to 8 bits, by the size of their blocks."""
    largest_sum: float = 0.0
    """Of a block of its inputs."""
    row_moments: Tensor | None = None
    """From the known tokens and from the new ones, where rows get feedback."""
    inputs: list[_Inputs] = field(default_factory=list)
    waiting: list[_Inputs] = field(default_factory=list)
    """Those whose gradients have not come back yet."""

    @cached_property
    def row_feedback(self) -> tuple[Tensor | None, float]:
        """Its moments, if it pays, and the share of the loss that it leaves."""
        moments, left = (None, 1.0) if self.row_moments is None else tried(*self.row_moments)
        self.row_moments = None
        return moments if left < 1 else None, left

    @property
    def blind_share(self) -> float:
        return min(1.0, self.blind / float(self.weights[0].sum())) if self.blind else 0.0


class Probe:
    """`traffic` has every matrix, with the share of the tokens that it gets. The groups `by_rows` get row feedback.

    Feedback flatters itself on the tokens that it was made for, so it is made for known ones and tried on new ones.
    The real rounding will know `more_text` times as many as are run here.
    """

    def __init__(
        self,
        model: Any,
        traffic: Mapping[Source, float],
        by_rows: Collection[str] = (),
        more_text: float = _KNOWN_SHARE,
    ) -> None:
        self._model, self._sources, self._traffic = model, list(traffic), traffic
        self._left_with_more = _LEFT_BY_DOUBLING ** math.log2(more_text / _KNOWN_SHARE)
        self._uses = {source: _Use(torch.zeros(2, source.matrix.rows)) for source in traffic}
        self._tokens, self._generator = 0, torch.Generator().manual_seed(_SEED)
        self._by_rows, self._ids, self._is_new = by_rows, torch.empty(0, 0), torch.empty(0)
        self._latest: tuple[Tensor, _Inputs] | None = None
        self._lookups: list[tuple[Source, Tensor, Tensor]] = []
        self._metric: tuple[_Inputs | None, Metric] | None = None

    def run(self, ids: Tensor, advance: Callable[[int], object]) -> None:
        """`advance` hears of each batch's tokens."""
        kept = sum(share * (one.matrix.rows + one.matrix.columns) for one, share in self._traffic.items())
        at_once = max(32, int(_GRAPH_BYTES / (5 * kept + 16 * self._model.get_input_embeddings().weight.shape[0])))
        embeddings = {module: source for source in self._sources for module in source.embeddings}
        with ExitStack() as hooks, standing_in(self._sources, self._multiply, multiply_back=self._multiply_back):
            for module in {self._model.get_input_embeddings(), *embeddings}:
                hooks.enter_context(module.register_forward_hook(partial(self._look_up, embeddings.get(module))))
            for batch in torch.arange(len(ids)).split(max(1, at_once // ids.shape[1])):
                self._ids = ids[batch, :at_once]
                self._is_new = (batch >= _KNOWN_SHARE * len(ids)).repeat_interleave(self._ids.shape[1])
                self._pass(self._ids)
                advance(ids[batch].numel())

    @torch.enable_grad()
    def _pass(self, ids: Tensor) -> None:
        logits = self._model(input_ids=ids, use_cache=False).logits.flatten(0, -2).float()
        chances = logits.detach().softmax(1)
        if chances.isnan().any():
            raise CheckpointError(f"{self._model.name_or_path} gives NaN or infinite logits: the model is damaged")
        draws = torch.rand(len(chances), 1, generator=self._generator)
        drawn = torch.searchsorted(chances.cumsum(1), draws).clamp_(max=chances.shape[1] - 1)
        chances.scatter_add_(1, drawn, -torch.ones_like(draws))
        lookups, self._lookups, self._latest = self._lookups, [], None
        gradients = torch.autograd.grad(logits, [one[2] for one in lookups], chances, materialize_grads=True)
        for (source, looked_up, _), gradient in zip(lookups, gradients, strict=True):
            if source:  # A row's error is the same wherever its token comes.
                rows, places = looked_up.flatten().unique(return_inverse=True)
                summed = torch.zeros(len(rows), source.matrix.columns)
                squares = summed.index_add_(0, places, gradient.float().view(len(places), -1)).square_().sum(1)
                self._uses[source].weights[0, rows] += squares
                self._uses[source].blind += float(squares.sum())
        self._tokens += ids.numel()

    def _look_up(self, source: Any, _: nn.Module, arguments: tuple[Tensor, ...], output: Tensor) -> Tensor:
        """Adds a zero, whose gradient is that of the rows. An embedding may have scaled them."""
        zero = torch.zeros_like(output, requires_grad=True)
        self._lookups.append((source, arguments[0], zero))
        scale = output.norm() / float_rows(source, arguments[0]).norm() if source else 1.0
        return output + zero * float(scale)

    def _multiply(self, source: Source, inputs: Tensor, bias: Tensor | None) -> Tensor:
        inputs = inputs.detach()
        if self._latest is None or not is_same(self._latest[0], inputs):
            lengths = inputs.float().norm(dim=1)
            directions = (inputs.float() / lengths.clamp(min=1e-20)[:, None]).bfloat16()
            self._latest = inputs, _Inputs(directions, lengths, mark_anchors(lengths, self._ids))
        use, sums = self._uses[source], avg_pool1d(inputs.float(), BLOCK, ceil_mode=True) * BLOCK
        use.largest_sum = max(use.largest_sum, peak(sums))
        use.inputs.append(self._latest[1])
        use.waiting.append(self._latest[1])
        return float_product(source, inputs, bias)

    def _multiply_back(self, source: Source, gradient: Tensor) -> Tensor:
        use, narrow = self._uses[source], for_products(gradient)
        inputs = use.waiting.pop()
        by_kind = (torch.stack([~inputs.is_anchor, inputs.is_anchor]) * inputs.lengths**2) @ gradient.float().square()
        use.weights += by_kind
        inputs.weights += by_kind.sum(1)
        if source.group in self._by_rows and len(gradient) == len(self._is_new):
            moments = torch.stack([gradient_moments(gradient[some]) for some in (~self._is_new, self._is_new)])
            use.row_moments = moments if use.row_moments is None else use.row_moments + moments
        parts = (narrow[:, run] @ weights.to(narrow) for run, weights in float_runs(source.rows))
        onward = torch.as_tensor(sum(parts)).to(gradient)
        # llama.cpp rounds inputs in blocks as long as the weights', so one huge input costs a K type more.
        for size in () if source.matrix.columns % SUPER_BLOCK else (BLOCK, SUPER_BLOCK):
            changes = _rounding_errors(inputs.directions, size).mul_(onward)
            use.of_inputs[size] += float((changes.norm(dim=1) * inputs.lengths).square().sum())
        return onward

    def emphasis(self, source: Source) -> Emphasis:
        use = self._uses[source]
        ordinary, anchored = sum((one.weights for one in use.inputs), torch.zeros(2)).tolist()
        return Emphasis(use.blind_share, anchored / ordinary if ordinary else 0.0, use.row_feedback[0])

    def losses(
        self, options: Mapping[str, Sequence[BlockFormat]], on_done: Callable[[list[Source]], object]
    ) -> dict[str, list[float]]:
        """For each group of matrices, in nats a token, in each of its `options`."""
        groups, losses = defaultdict(list), {}
        for source in self._sources:
            groups[source.group].append(source)
        for name, forms in options.items():
            weights = {source: float(self._uses[source].weights.sum()) for source in groups[name]}
            chosen = sorted(filter(weights.get, weights), key=weights.__getitem__)[-_EXPERTS_ROUNDED:]
            if chosen and len(forms) > 1:
                found = torch.stack([self._measured(source, forms) for source in chosen]).sum(0)
                found *= sum(weights.values()) / sum(weights[one] for one in chosen)
                of_inputs = [sum(self._uses[one].of_inputs[form.block_size] for one in weights) for form in forms]
                losses[name] = ((found + torch.tensor(of_inputs)) / (2 * self._tokens)).tolist()
                if any(self._uses[one].largest_sum > _SAFE_SUM for one in weights):
                    losses[name] = [
                        loss + _RUIN * form.sums_inputs for loss, form in zip(losses[name], forms, strict=True)
                    ]
            on_done(groups[name])

        def usual(name: str, form: BlockFormat) -> float:
            return sum(one.matrix.rows * one.matrix.columns for one in groups[name]) * 4**-form.bits_per_weight

        # What no token reached is taken to matter as much as most.
        ratios = [found[0] / usual(name, options[name][0]) for name, found in losses.items()]
        typical = statistics.median(ratios or [1.0])
        return {name: losses.get(name) or [typical * usual(name, form) for form in options[name]] for name in options}

    def _measured(self, source: Source, forms: Sequence[BlockFormat]) -> Tensor:
        use, columns = self._uses[source], source.matrix.columns
        # A row is drawn in proportion to the loss that it is likely to add.
        sizes = torch.cat([weights.float().norm(dim=1).square() for _, weights in float_runs(source.rows)])
        totals = (use.weights * sizes).double().cumsum(1)
        if not totals.sum() > 0:
            return torch.zeros(len(forms))
        draws = ((torch.arange(count) + 0.5) / count for count in _ROWS_ROUNDED)
        rows = torch.cat([torch.searchsorted(own, own[-1] * some) for own, some in zip(totals, draws, strict=True)])
        directions = torch.cat([one.directions for one in use.inputs] or [torch.zeros(1, columns)])
        is_anchor = torch.cat([one.is_anchor for one in use.inputs] or [torch.zeros(1, dtype=torch.bool)])
        # The sweep will know several times as many anchors, so here none is kept back.
        new, known = slice(int(_KNOWN_SHARE * len(directions)), None), is_anchor.clone()
        known[: max(1, new.start)] = True
        first, (blind_share, odds, _) = next(iter(use.inputs), None), self.emphasis(source)
        if self._metric is None or first is None or self._metric[0] is not first:
            self._metric = None
            self._metric = first, Metric(directions[known], blind_share, Anchors(is_anchor[known], odds))
        sample, metric = float_rows(source, rows), self._metric[1]
        errors = torch.stack([round_rows(sample, metric, form)[1].cpu() for form in forms])
        errors = errors[..., metric.order.argsort()[:columns]]
        ordinary, anchored = (errors / sizes[rows, None].sqrt().clamp(min=1e-15)).split(_ROWS_ROUNDED, dim=1)
        unseen = directions[new][~is_anchor[new]]
        seeing = _mean_square(ordinary, unseen) * self._left_with_more
        usual = seeing.lerp(_mean_square(ordinary, unseen[:0]), blind_share)
        found = usual * totals[0, -1] + _mean_square(anchored, directions[is_anchor]) * totals[1, -1]
        return found.double() * use.row_feedback[1]


def _mean_square(errors: Tensor, directions: Tensor) -> Tensor:
    """For each type, of its errors' products with these inputs. Without any, with inputs of no special direction."""
    return (errors @ directions.float().T if len(directions) else errors).square().mean((1, 2))


def _rounding_errors(inputs: Tensor, size: int) -> Tensor:
    """In 8 bits, with a scale for each `size` values."""
    blocks = inputs.float().unflatten(1, (-1, size))
    steps = blocks.abs().amax(2, keepdim=True).clamp_(min=1e-20) / 127
    return (blocks / steps).round_().mul_(steps).sub_(blocks).flatten(1)
