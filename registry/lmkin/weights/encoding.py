"""What an encoding is given, and gives back."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from lmkin.architecture import Architecture
from lmkin.checkpoints.config_edits import Config
from lmkin.checkpoints.reader import Checkpoint, mapped_rows
from lmkin.host.resolve import ResolvedModel
from lmkin.weights.block_formats import BlockFormat
from lmkin.weights.tensor import LazyTensor

ShapeOf = Callable[[str], tuple[int, int] | None]
Source = Callable[[], np.ndarray]
"""Gives a stored tensor, read-only. uint16 stands for bfloat16."""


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
    """The type that a low-bit folder was saved in, or that most of another tool's packed weights become."""
    in_memory: bool = False
    """Another tool's packed tensors are read once and kept, as for a model that unpacks them at every pass."""
    network: Architecture | None = None
    """The layout that a GGUF file's tensors are asked for in, if it is not the family's own."""

    def source(self, name: str) -> Source:
        """A map that is made anew for each use, so that the pages of one tensor do not pile up on those of the last."""
        info = self.checkpoint.tensors[name]

        def read() -> np.ndarray:
            if not info.strides:
                return mapped_rows(info)
            tensor = self.checkpoint.read(name)
            return (tensor.float() if info.is_float else tensor).numpy()

        if not self.in_memory:
            return read
        held = np.array(read())
        held.flags.writeable = False
        return lambda: held

    @property
    def name(self) -> str:
        return str(self.resolved.model_id or self.resolved.folder)

    @property
    def architecture(self) -> Architecture | None:
        return None if self.is_paddle else self.network or self.resolved.architecture
