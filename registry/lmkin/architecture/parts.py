"""A block and its parts. Each part knows its layers by role, and the features that it uses."""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar

from lmkin.architecture.layers import Layer
from lmkin.architecture.records import Record, changed_fields, optional

if TYPE_CHECKING:
    from lmkin.architecture.decoder import Architecture


class Part(Record, ABC):
    """A mixer or a feed-forward, as a frozen dataclass. Its kind and its fields that have a default are features."""

    kind: ClassVar[str]

    @property
    def norms_its_input(self) -> bool:
        """Then the block puts no norm before it."""
        return False

    @abstractmethod
    def layers(self, network: Architecture) -> list[Layer]:
        """With their paths within the block."""

    def outer_layers(self, network: Architecture) -> list[Layer]:
        """Those that it shares with the other blocks' parts of its kind."""
        return []

    def features(self, network: Architecture) -> set[str]:
        inner = (value.features(network) for value in vars(self).values() if isinstance(value, Part))
        return changed_fields(self).union({self.kind}, *inner)


class Mixer(Part):
    """The part through which a token learns of earlier ones. So it has a state."""

    @abstractmethod
    def state_size(self, length: int) -> int:
        """How many numbers its state holds, at most, after `length` tokens."""


@dataclass(frozen=True, kw_only=True, repr=False)
class Block(Record):
    """Each part in turn reads the normed residual, and adds its output to the residual."""

    mixer: Mixer
    feed_forward: Part
    post_norms: bool = False
    """The parts' outputs are normed before they join the residual."""
    no_pre_norms: bool = optional(False)
    """The parts read the residual as it is."""
    layer_input: Part | None = optional(None)
    """A `LayerInput`, as a third part."""
    block_scale: bool = optional(False)
    """After the last part, the whole residual is multiplied by the vector of this name, which holds one number."""

    @property
    def parts(self) -> list[tuple[str | None, Part, str | None]]:
        """Each between the roles of the norms before and after it."""
        found: list[tuple[str | None, Part, str | None]] = []
        for name, part in (("attention", self.mixer), ("mlp", self.feed_forward)):
            before = None if self.no_pre_norms or part.norms_its_input else f"{name}_norm"
            found.append((before, part, f"{name}_post_norm" if self.post_norms else None))
        return [*found, (None, self.layer_input, "layer_input_norm")] if self.layer_input else found

    def features(self, network: Architecture) -> set[str]:
        return changed_fields(self).union(*(part.features(network) for _, part, _ in self.parts))
