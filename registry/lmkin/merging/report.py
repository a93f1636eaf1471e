"""What a merge did."""

from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True, kw_only=True)
class MergeReport:
    folder: Path
    tensors: int
    changed: int
    """How many of the tensors differ from the base's in more than their dtype."""
    dtype: str
    """That of most of the changed values."""
    rounded_away: float
    """The norm of the rounding error, as a share of the norm of the update. Sampled in large tensors."""
    base_quant: str
    output_error: float | None = None
    """With `verify`: the norm of the merged model's difference from the live adapter, as a share of the output's."""
    adapter_effect: float | None = None
    """With `verify`: the same for the base without the adapter."""

    def __str__(self) -> str:
        lines = [
            f"Merged into {self.folder}: {self.changed} of {self.tensors} tensors changed.",
            f"Rounding to {self.dtype} lost {self.rounded_away:.1%} of the update.",
        ]
        if self.base_quant != "none":
            lines.append(f"The base was taken as {self.base_quant} saw it: quantised, then dequantised.")
        if self.output_error is not None:
            lines.append(
                f"Verified: outputs differ from the live adapter's by {self.output_error:.1e} of their norm; "
                f"without the adapter they differ by {self.adapter_effect:.1e}."
            )
        return "\n".join(lines)
