"""What can be chosen about a run. Nothing here imports torch, so a bad value is refused at once."""

import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from lmkin.checkpoints.tensor_info import parse_dtype
from lmkin.errors import UsageError

ALL_LINEAR = "all-linear"
FAMILY_TARGETS = "family"
QUANTIZATIONS = ("nf4", "fp4", "int8")
SCHEDULES = ("cosine", "linear", "constant")
OPTIMIZERS = ("adamw", "adamw-8bit", "adafactor", "sgd")


@dataclass(frozen=True, kw_only=True)
class TuneSettings:
    """Each field is the `lmkin tune` flag of the same name, and docs/tuning.md describes them."""

    from_adapter: str | os.PathLike[str] | None = None
    qlora: bool = False
    quant: str | None = None
    rank: int = 16
    alpha: float | None = None
    dropout: float = 0.0
    targets: str | Sequence[str] = ALL_LINEAR
    control_tokens: bool | None = None

    learning_rate: float = 2e-4
    epochs: float = 3.0
    max_steps: int | None = None
    batch_size: int = 8
    optimizer: str = "adamw"
    schedule: str = "cosine"
    warmup: float = 0.05
    weight_decay: float = 0.0
    max_grad_norm: float = 1.0
    seed: int = 0

    max_length: int | None = None
    held_out: float = 0.0
    validation: str | os.PathLike[str] | None = None
    keep_best: bool = False
    columns: str | Mapping[str, str] | None = None
    encoding: str | None = None
    skip_bad: bool = False

    dtype: str | None = None
    micro_batch_tokens: int = 2048
    gradient_checkpointing: bool = False
    fsdp: bool = False
    save_steps: int | None = None
    report_to: str | Sequence[str] | None = None

    def __post_init__(self) -> None:
        for name in ("rank", "max_steps", "batch_size", "max_length", "micro_batch_tokens", "save_steps"):
            value = getattr(self, name)
            self._require(name, value is None or (isinstance(value, int) and value > 0), "a whole number above 0")
        for name in ("alpha", "learning_rate", "epochs"):
            self._require(name, getattr(self, name) is None or 0 < getattr(self, name) < math.inf, "above 0")
        for name in ("weight_decay", "max_grad_norm"):
            self._require(name, 0 <= getattr(self, name) < math.inf, "0 or more")
        for name in ("dropout", "warmup", "held_out"):
            self._require(name, 0 <= getattr(self, name) < 1, "a share from 0 up to 1, such as 0.1")
        self._require("seed", 0 <= self.seed < 2**32, f"between 0 and {2**32 - 1}")
        object.__setattr__(self, "dtype", parse_dtype(self.dtype))
        choices = {"quant": QUANTIZATIONS, "schedule": SCHEDULES, "optimizer": OPTIMIZERS}
        for name, allowed in choices.items():
            if (value := getattr(self, name)) is not None:
                object.__setattr__(self, name, str(value).lower())
                self._require(name, getattr(self, name) in allowed, f"one of {', '.join(allowed)}")
        self._require("targets", bool(self.target_names), f"{ALL_LINEAR}, {FAMILY_TARGETS}, or module names")
        if self.validation is not None and self.held_out:
            raise UsageError("--validation and --held-out both say what to measure on; give one of them")
        if self.keep_best and self.validation is None and not self.held_out:
            raise UsageError("--keep-best goes by the validation loss, so it needs --validation or --held-out")

    def _require(self, name: str, holds: bool, expected: str) -> None:
        if not holds:
            raise UsageError(f"{flag(name)} must be {expected}, not {getattr(self, name)!r}")

    @property
    def quantization(self) -> str | None:
        return self.quant or ("nf4" if self.qlora else None)

    @property
    def lora_alpha(self) -> float:
        alpha = 2 * self.rank if self.alpha is None else self.alpha
        return int(alpha) if alpha == int(alpha) else alpha

    @property
    def target_names(self) -> list[str]:
        return _names(self.targets)

    @property
    def reporters(self) -> list[str]:
        return [name.lower() for name in _names(self.report_to or ()) if name.lower() != "none"]


def _names(given: str | Sequence[str]) -> list[str]:
    items = [given] if isinstance(given, str) else given
    return sorted({name for item in items for name in item.replace(",", " ").split()})


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")
