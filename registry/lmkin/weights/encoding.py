"""What an encoding is given, and gives back."""

from collections.abc import Callable
from dataclasses import dataclass

from lmkin.architecture import Architecture
from lmkin.checkpoints.config_edits import Config
from lmkin.checkpoints.reader import Checkpoint
from lmkin.resolve import ResolvedModel
from lmkin.weights.block_formats import BlockFormat
from lmkin.weights.tensor import LazyTensor

ShapeOf = Callable[[str], tuple[int, int] | None]


@dataclass(frozen=True, kw_only=True)
class Weights:
    """A model's tensors under the names and shapes of the float model, and the config of that float model."""

    resolved: ResolvedModel
    checkpoint: Checkpoint
    tensors: dict[str, LazyTensor]
    config: Config
    shape_of: ShapeOf
    """`[out, in]` for the name of a linear layer's weight, for encodings that store no shapes."""
    is_paddle: bool = False
    stored_quant: str | None = None
    """How its files are quantised."""
    form: BlockFormat | None = None
    """The type that a low-bit folder was saved in."""

    @property
    def name(self) -> str:
        return str(self.resolved.model_id or self.resolved.folder)

    @property
    def architecture(self) -> Architecture | None:
        return None if self.is_paddle else self.resolved.architecture
