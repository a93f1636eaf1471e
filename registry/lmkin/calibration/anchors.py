"""The tokens that attention comes to rest on: the first of a text, and any with huge activations.

In some layers these few matter more than all others together. Where they are also the same in every text,
their errors can be cancelled outright, while the others only give statistics.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import normalize

_HUGE = 10
"""Times the usual length of a layer's inputs."""
_HIGHEST_ODDS = 100
_MOST = 512


class Anchors(NamedTuple):
    marks: Tensor
    """Whether each token is one."""
    odds: float
    """How much they matter, over how much the other tokens do."""


def mark_anchors(lengths: Tensor, ids: Tensor) -> Tensor:
    """From the lengths of a layer's inputs. An expert gets only some of the tokens `ids`, whose places are unknown."""
    marks = lengths > _HUGE * lengths.median()
    if len(lengths) == ids.numel() > len(ids):
        marks[:: ids.shape[1]] = True
    return marks


def weighed_anchors(inputs: Tensor, odds: float) -> Tensor:
    """Scaled to stand beside ordinary inputs whose squares add up to 1. One counts as far as it has a twin."""
    directions, odds = normalize(inputs[:_MOST].float()), min(odds, _HIGHEST_ODDS)
    if len(directions) < 2:
        return 0 * directions
    sameness = (directions @ directions.T).fill_diagonal_(0).square_().amax(1, keepdim=True).clamp_(max=1)
    return directions * torch.sqrt(odds * sameness / (1 + odds * (1 - sameness)) / len(directions))
