"""A low-bit model's matrices while they are being chosen: their float rows, and running the model on those."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import product
from typing import Any

import torch
from torch import Tensor

from lmkin.calibration.metric import for_products
from lmkin.modeling.lowbit.conversion import Source
from lmkin.weights.tensor import LazyTensor

ROW_RUN = 128
"""Rows that are always read together."""
_VALUES_AT_ONCE = 2**23

Multiply = Callable[[Source, Tensor, Tensor | None], Tensor]
"""Gives a layer's outputs, from its inputs `[tokens, columns]` and its bias."""


def float_runs(rows: LazyTensor) -> Iterator[tuple[slice, Tensor]]:
    count, columns = rows.shape
    step, read = max(1, _VALUES_AT_ONCE // columns // ROW_RUN) * ROW_RUN, rows.open("cpu")
    for start in range(0, count, step):
        run = slice(start, min(start + step, count))
        yield run, read(run)


def float_rows(source: Source, numbers: Tensor) -> Tensor:
    """Float32 `[*numbers.shape, columns]`."""
    read, (wanted, places) = source.rows.open("cpu"), numbers.unique(return_inverse=True)
    return torch.cat([read(slice(row, row + 1)) for row in wanted.tolist()]).float()[places]


def float_product(source: Source, inputs: Tensor, bias: Tensor | None) -> Tensor:
    given = for_products(inputs)
    parts = [given @ weights.to(given).T for _, weights in float_runs(source.rows)]
    out = (torch.cat(parts, dim=1) if len(parts) > 1 else parts[0]).to(inputs)
    return out if bias is None else out.add_(bias)


@contextmanager
def standing_in(
    sources: list[Source], multiply: Multiply = float_product, **more: Callable[..., Any]
) -> Iterator[None]:
    """Whichever module uses one of these matrices gets its products from `multiply`, and its rows in float.

    So the model's own forward pass does the rest, and nothing needs to be known about its architecture.
    """
    methods: dict[str, Callable[..., Any]] = {"multiply": multiply, "lookup": float_rows, **more}
    for source in sources:
        vars(source.matrix).update({name: partial(method, source) for name, method in methods.items()})
    try:
        yield
    finally:
        for source, name in product(sources, methods):
            delattr(source.matrix, name)


def is_same(one: Tensor, other: Tensor) -> bool:
    """Whether two layers were given one tensor. The caller keeps it alive, lest its memory be used again."""
    return (one.data_ptr(), one.shape, one.stride()) == (other.data_ptr(), other.shape, other.stride())
