"""Measuring the KL divergence that each matrix would add in each type.

For small errors that is half the squared change in the log-probability of tokens that the float model itself draws.
An error `e` in row r changes it by `gradient[t, r] * (e @ inputs[t])` at token t. So one backward pass tells how much
each row matters, and rounding a sample of the rows in earnest tells how large their errors will be.
"""

import statistics
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from lmkin.calibration.metric import Metric, for_products
from lmkin.calibration.rounding import round_rows
from lmkin.calibration.sources import float_product, float_rows, float_runs, is_same, standing_in
from lmkin.errors import CheckpointError
from lmkin.modeling.lowbit.conversion import Source
from lmkin.weights.block_formats import BlockFormat

_SEED = 0
_ROWS_ROUNDED = 32
_EXPERTS_ROUNDED = 2
_GRAPH_BYTES = 3 * 2**29


@dataclass
class _Use:
    """What the passes have shown of one matrix."""

    weights: Tensor
    """Each row's squared gradients, times the squared length of the inputs that they belong to."""
    blind: float = 0.0
    """The part of their sum that comes from its use as an embedding."""
    directions: list[Tensor] = field(default_factory=list)
    """Its inputs, at length 1."""
    lengths: list[Tensor] = field(default_factory=list)
    """Of the inputs whose gradients have not come back yet."""

    @property
    def blind_share(self) -> float:
        return min(1.0, self.blind / float(self.weights.sum())) if self.blind else 0.0


class Probe:
    """`traffic` has every matrix, with the share of the tokens that it gets."""

    def __init__(self, model: Any, traffic: Mapping[Source, float]) -> None:
        self._model, self._sources, self._traffic = model, list(traffic), traffic
        self._uses = {source: _Use(torch.zeros(source.matrix.rows)) for source in traffic}
        self._tokens, self._generator = 0, torch.Generator().manual_seed(_SEED)
        self._latest: tuple[Tensor, Tensor, Tensor] | None = None
        self._lookups: list[tuple[Source, Tensor, Tensor]] = []
        self._metric: tuple[Tensor, Metric] | None = None

    def run(self, ids: Tensor, advance: Callable[[int], object]) -> None:
        """`advance` hears of each batch's tokens."""
        kept = sum(share * (one.matrix.rows + one.matrix.columns) for one, share in self._traffic.items())
        at_once = max(32, int(_GRAPH_BYTES / (5 * kept + 16 * self._model.get_input_embeddings().weight.shape[0])))
        embeddings = {module: source for source in self._sources for module in source.embeddings}
        with ExitStack() as hooks, standing_in(self._sources, self._multiply, multiply_back=self._multiply_back):
            for module in {self._model.get_input_embeddings(), *embeddings}:
                hooks.enter_context(module.register_forward_hook(partial(self._look_up, embeddings.get(module))))
            for batch in ids.split(max(1, at_once // ids.shape[1])):
                self._pass(batch[:, :at_once])
                advance(batch.numel())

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
                self._uses[source].weights[rows] += squares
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
            self._latest = inputs, (inputs.float() / lengths.clamp(min=1e-20)[:, None]).bfloat16(), lengths
        self._uses[source].directions.append(self._latest[1])
        self._uses[source].lengths.append(self._latest[2])
        return float_product(source, inputs, bias)

    def _multiply_back(self, source: Source, gradient: Tensor) -> Tensor:
        use, narrow = self._uses[source], for_products(gradient)
        use.weights += use.lengths.pop().square() @ gradient.float().square()
        onward = sum(narrow[:, run] @ weights.to(narrow) for run, weights in float_runs(source.rows))
        return torch.as_tensor(onward).to(gradient)

    def blind_share(self, source: Source) -> float:
        return self._uses[source].blind_share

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
                losses[name] = (found * sum(weights.values()) / sum(weights[one] for one in chosen)).tolist()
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
        totals = (use.weights * sizes).double().cumsum(0)
        if not totals[-1] > 0:
            return torch.zeros(len(forms))
        rows = torch.searchsorted(totals, (torch.arange(_ROWS_ROUNDED) + 0.5) / _ROWS_ROUNDED * totals[-1])
        # Feedback flatters itself on the tokens that it was made for, so the errors are tried on others.
        directions = torch.cat(use.directions) if use.directions else torch.zeros(1, columns)
        known, new = directions[: max(1, 2 * len(directions) // 3)], directions[2 * len(directions) // 3 :].float()
        if self._metric is None or not use.directions or self._metric[0] is not use.directions[0]:
            self._metric = None
            self._metric = (use.directions or [known])[0], Metric(known, use.blind_share)
        sample, metric = float_rows(source, rows), self._metric[1]
        errors = torch.stack([round_rows(sample, metric, form)[1].cpu() for form in forms])
        errors = errors[..., metric.order.argsort()[:columns]]
        costs = (errors @ new.T).square().mean(2).lerp(errors.square().mean(2), use.blind_share)
        return (costs / sizes[rows]).mean(1).double() * totals[-1] / (2 * self._tokens)
