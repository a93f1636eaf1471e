"""How near a calibrated model is to the float one."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Fidelity:
    """On text that took no part in calibration."""

    kl: float
    """The mean divergence from the float model, in nats."""
    top1_agreement: float
    """The share of tokens at which both find the same next one likeliest."""
    tokens: int

    def __str__(self) -> str:
        figures = f"KL {self.kl:.4f}, top-1 agreement {self.top1_agreement:.1%}"
        return f"{figures}, on {self.tokens:,} tokens that took no part in calibration"
