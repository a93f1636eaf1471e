"""One forward pass that rounds each layer at the moment when the model reaches it.

So each is fitted to the inputs that the layers before it give once they are rounded, and only one layer's inputs and
statistics are held at a time.
"""

from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from lmkin.calibration.anchors import Anchors, mark_anchors
from lmkin.calibration.choice import Emphasis
from lmkin.calibration.journal import Journal
from lmkin.calibration.metric import TOKENS_AT_ONCE, Metric
from lmkin.calibration.rounding import round_rows
from lmkin.calibration.row_feedback import round_runs
from lmkin.calibration.sources import ROW_RUN, float_runs, is_same, standing_in
from lmkin.engine.matrix import checked_blocks
from lmkin.errors import CheckpointError
from lmkin.modeling.lowbit.conversion import Source
from lmkin.modeling.lowbit.matrix import PackedMatrix
from lmkin.weights.tensor import peak

# With fewer tokens than this, or than one for every 32 inputs, the statistics are noise and plain rounding is as good.
_FEWEST_TOKENS = 64
# Layers that share an input share its statistics, but larger ones than this are not kept on the off chance.
_WIDEST_KEPT = 8192


class _ReachedHead(Exception):
    pass


class Sweep:
    """Fills every matrix, from the `journal` if that has it. `on_done` hears of each."""

    def __init__(
        self, emphases: Mapping[Source, Emphasis], ids: Tensor, journal: Journal, on_done: Callable[[Source], object]
    ) -> None:
        self._emphases, self._ids, self._journal, self._on_done = emphases, ids, journal, on_done
        self._sources, self._waiting = list(emphases), set(emphases)
        self._latest: tuple[Tensor, Metric] | None = None

    def run(self, model: Any, head: Source | None) -> None:
        def finish(_: nn.Module, arguments: tuple[Tensor, ...]) -> None:
            if head:
                self._fill(head, arguments[0].flatten(0, -2))
            raise _ReachedHead  # The logits of all the tokens would take gigabytes.

        stop = model.get_output_embeddings().register_forward_pre_hook(finish)
        with stop, standing_in(self._sources, self._multiply), suppress(_ReachedHead):
            model(input_ids=self._ids, use_cache=False)
        for source in self._sources:
            self._fill(source)

    def _multiply(self, source: Source, inputs: Tensor, bias: Tensor | None) -> Tensor:
        self._fill(source, inputs)
        if source.matrix.columns > _WIDEST_KEPT:
            self._latest = None
        out = inputs.new_empty(len(inputs), source.matrix.rows)
        for some, outputs in zip(inputs.split(TOKENS_AT_ONCE), out.split(TOKENS_AT_ONCE), strict=True):
            outputs.copy_(PackedMatrix.multiply(source.matrix, some, bias))
        return out

    def _fill(self, source: Source, inputs: Tensor | None = None) -> None:
        if source not in self._waiting:  # A layer that is used again keeps what it got the first time.
            return
        self._waiting.remove(source)
        blocks, enough = self._journal.array(name := str(source.number)), source.matrix.columns // 32
        if blocks is None and inputs is not None and len(inputs) >= max(_FEWEST_TOKENS, enough) and not source.is_exact:
            blocks = _rounded(source, self._metric(source, inputs), self._emphases[source].row_moments)
            self._journal.keep_array(name, blocks)
        source.fill(blocks)
        self._on_done(source)

    def _metric(self, source: Source, inputs: Tensor) -> Metric:
        if self._latest is None or not is_same(self._latest[0], inputs):
            self._latest = None
            if not peak(inputs) < 1e15:
                raise CheckpointError(f"{source.rows.label} is given NaN or infinity: the model is damaged")
            blind_share, odds, _ = self._emphases[source]
            lengths = torch.cat([some.float().norm(dim=1) for some in inputs.split(TOKENS_AT_ONCE)])
            self._latest = inputs, Metric(inputs, blind_share, Anchors(mark_anchors(lengths, self._ids), odds))
        return self._latest[1]


def _rounded(source: Source, metric: Metric, row_moments: Tensor | None) -> np.ndarray:
    form = source.matrix.form
    blocks = np.empty((source.matrix.rows, form.row_bytes(source.matrix.columns)), np.uint8)
    for run, weights in float_runs(source.rows):
        if row_moments is None:
            blocks[run] = round_rows(weights.float(), metric, form)[0]
        else:
            own = row_moments[run.start // ROW_RUN : -(-run.stop // ROW_RUN)]
            blocks[run] = round_runs(weights.float(), own, metric, form)
    return checked_blocks(blocks, form, source.rows.label)
