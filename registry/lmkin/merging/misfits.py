"""The ways in which an adapter's tensors show that it was trained on another base."""

from pathlib import Path

from lmkin.errors import UsageError
from lmkin.weights.encoding import Weights
from lmkin.weights.tensor import LazyTensor


class Misfit(UsageError):
    """An adapter's tensor has no place in the model, or not the shape of its place."""


def no_place(label: str, base: Weights, trained_on: str = "") -> Misfit:
    hint = f" It was trained on {trained_on}." if trained_on else ""
    return Misfit(f"wrong base: the adapter's {label} has no place in {base.name}.{hint}")


def wrong_shape(tensor: LazyTensor, wanted: tuple[int, ...]) -> Misfit:
    return Misfit(f"wrong base: {tensor.label} has shape {list(tensor.shape)}, and the base calls for {list(wanted)}")


def skipped_target(config: Path, module: str, base: Weights) -> Misfit:
    return Misfit(
        f"wrong base: {config} targets {module}, but the adapter has no tensors for it. Either {base.name} has more "
        "layers than its base, or it is incomplete"
    )
