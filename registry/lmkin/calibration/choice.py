"""What the measuring has decided for the sweep, and how the journal keeps that."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from lmkin.calibration.journal import Journal
from lmkin.modeling.lowbit.conversion import Source


class Emphasis(NamedTuple):
    """What rounding a matrix needs to know beyond its inputs."""

    blind_share: float
    anchor_odds: float
    row_moments: Tensor | None


class Choice(NamedTuple):
    options: dict[str, int]
    """Which of its options each group takes."""
    emphases: dict[Source, Emphasis]

    def keep(self, journal: Journal) -> None:
        rows = []
        for source, (*shares, moments) in self.emphases.items():
            rows.append([self.options[source.group], *shares, moments is not None])
            if moments is not None:
                journal.keep_array(f"rows-{source.number}", moments.numpy())
        journal.keep_array("choice", np.array(rows))

    @classmethod
    def kept(cls, journal: Journal, sources: list[Source]) -> "Choice | None":
        if (rows := journal.array("choice")) is None:
            return None
        choice = cls({}, {})
        for source, (option, blind_share, odds, has_moments) in zip(sources, rows.tolist(), strict=True):
            if (moments := journal.array(f"rows-{source.number}")) is None and has_moments:
                return None
            choice.options[source.group] = int(option)
            choice.emphases[source] = Emphasis(blind_share, odds, None if moments is None else torch.tensor(moments))
        return choice
