"""How much text a model is calibrated on, and the work that each stage will take with it."""

from collections import Counter
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from lmkin.calibration.sources import float_product, standing_in
from lmkin.modeling.lowbit.conversion import Source

_LENGTH = 128
_USUAL_TOKENS, _MOST_TOKENS = 3 * 2**10, 2**14
_FEWEST_PER_INPUT, _MOST_PER_INPUT = 1, 16
_FEWEST_SEQUENCES = 8
_ACTIVATION_BYTES = 7 * 2**28


@dataclass(frozen=True)
class Work:
    """Amounts are in multiplications, and need only be roughly right."""

    traffic: dict[Source, float]
    """The share of all tokens that each matrix can expect to be multiplied by."""
    count: int
    length: int
    probed = 6
    """Of the `count` sequences, so many are used to choose the types."""
    held_out = 4
    """So many more are kept for judging the result."""

    @classmethod
    def plan(cls, model: Any, sources: list[Source], opening: list[int], context: int | None) -> "Work":
        """More tokens for wide layers and for experts, but no more than fit in memory while the widest block runs."""
        traffic = _traffic(model, sources, torch.tensor([[*opening, 4, 5, 6]]))
        length, hidden = min(_LENGTH, context or _LENGTH), model.get_input_embeddings().weight.shape[1]
        used = [(source.matrix.columns, min(share, 1)) for source, share in traffic.items() if share] or [(hidden, 1)]
        inputs = max(columns / share for columns, share in used)
        wanted = min(max(_USUAL_TOKENS, _FEWEST_PER_INPUT * inputs), _MOST_PER_INPUT * inputs, _MOST_TOKENS)
        # Three tensors of a gated MLP's width, and several of the residual stream's.
        fitting = _ACTIVATION_BYTES / (4 * (3 * max(max(used)[0], 2 * hidden) + 5 * hidden))
        return cls(traffic, max(int(min(wanted, fitting)) // length, _FEWEST_SEQUENCES), length)

    @property
    def per_token(self) -> float:
        return sum(share * source.matrix.rows * source.matrix.columns for source, share in self.traffic.items())

    def measuring(self, source: Source) -> float:
        columns, tokens = source.matrix.columns, self.probed * self.length * self.traffic[source]
        return 0 if source.is_expert else columns * (1e6 + columns * (tokens + columns) / 4)

    def rounding(self, source: Source, is_kept: bool) -> float:
        rows, columns = source.matrix.rows, source.matrix.columns
        tokens = self.count * self.length * self.traffic[source] * (not source.embeddings)
        fitting = columns * (columns * (tokens + rows + columns / 2) / 2 + 1500 * rows)
        return tokens * rows * columns + (0 if is_kept else fitting)


def _traffic(model: Any, sources: list[Source], ids: Tensor) -> dict[Source, float]:
    counts, members = Counter[str](), Counter(source.group for source in sources)

    def multiply(source: Source, inputs: Tensor, bias: Tensor | None) -> Tensor:
        counts[source.group] += len(inputs)
        return float_product(source, inputs, bias)

    with standing_in(sources, multiply):
        model(input_ids=ids, use_cache=False)
    return {source: counts[source.group] / members[source.group] / ids.numel() for source in sources}
