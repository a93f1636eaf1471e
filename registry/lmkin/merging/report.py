"""What a merge did."""

from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Verification:
    """How far three models' outputs are from the live adapter's, as shares of the norm of those."""

    unrounded: float
    as_written: float
    without_adapter: float


@dataclass(frozen=True, kw_only=True)
class MergeReport:
    folder: Path
    tensors: int
    changed: int
    """How many of the tensors differ from the base's in more than their dtype."""
    dtype: str
    """That of most of the changed values."""
    rounded_away: float
    """The norm of the rounding error, as a share of the norm of the update. Sampled in a large model."""
    base_quant: str
    verification: Verification | None = None

    def __str__(self) -> str:
        lines = [
            f"Merged into {self.folder}: {self.changed} of {self.tensors} tensors changed.",
            f"Rounding to {self.dtype} lost {self.rounded_away:.1%} of the update.",
        ]
        if self.base_quant != "none":
            lines.append(f"The base was taken as {self.base_quant} saw it: quantised, then dequantised.")
        if found := self.verification:
            lines.append(
                f"Verified. Distance from the live adapter's outputs: {found.unrounded:.1e} before rounding, "
                f"{found.as_written:.1e} as written, {found.without_adapter:.1e} without the adapter."
            )
        return "\n".join(lines)
