"""What a trial on a few tokens tells of a model: the dtype to work in, and which layers add to the residual stream."""

from contextlib import ExitStack, suppress
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from lmkin.calibration.running import float_parameters, run_to_head, watching_norms
from lmkin.modeling.devices import has_fast_bfloat16
from lmkin.modeling.lowbit.layers import LowBitLinear

_MOST_NARROWED = 2**27


@dataclass(frozen=True)
class Survey:
    dtype: torch.dtype
    residual_writers: set[nn.Module]
    """Their output is added to the residual stream as it is, so they can make up for the error that it carries."""


def survey(model: Any, opening: list[int]) -> Survey:
    """`opening` is what every text starts with."""
    ids = torch.tensor([[*opening, 4, 5, 6], [*opening, 7, 8, 9]])
    is_cheap = sum(one.numel() for one in float_parameters(model).values()) <= _MOST_NARROWED
    if is_cheap and has_fast_bfloat16():
        with suppress(RuntimeError):  # The model may insist on its own dtype somewhere.
            return _trial(model, ids, torch.bfloat16)
    return _trial(model, ids, torch.float32)


def _trial(model: Any, ids: Tensor, dtype: torch.dtype) -> Survey:
    writers: set[nn.Module] = set()
    residuals: list[Tensor] = []
    outputs: list[tuple[nn.Module, Tensor]] = []

    def see(residual: Tensor) -> None:
        for layer, output in outputs if residuals else ():
            if output.shape == residual.shape and torch.equal(residuals[-1] + output, residual):
                writers.add(layer)
        residuals.append(residual.clone())
        outputs.clear()

    with ExitStack() as hooks, watching_norms(model, see):
        for layer in model.modules():
            if isinstance(layer, LowBitLinear):
                hooks.enter_context(layer.register_forward_hook(lambda one, _, out: outputs.append((one, out.clone()))))
        run_to_head(model, ids, dtype)
    return Survey(dtype, writers)
