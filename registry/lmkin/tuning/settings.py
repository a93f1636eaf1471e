"""What can be chosen about a run. Nothing here imports torch, so a bad value is refused at once."""

import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Annotated

from lmkin.checkpoints.tensor_info import parse_dtype
from lmkin.errors import UsageError
from lmkin.flags import Flag

ALL_LINEAR = "all-linear"
FAMILY_TARGETS = "family"
QUANTIZATIONS = ("nf4", "fp4", "int8")
SCHEDULES = ("cosine", "linear", "constant")
OPTIMIZERS = ("adamw", "adamw-8bit", "adafactor", "sgd")

_File = str | os.PathLike[str] | None
_adapter = partial(Flag, panel="Adapter")
_optimiser = partial(Flag, panel="Optimiser")
_examples = partial(Flag, panel="Examples")
_memory = partial(Flag, panel="Memory and devices")


@dataclass(frozen=True, kw_only=True)
class TuneSettings:
    """The keywords of `lmkin.tune`, and the flags of its command."""

    save_steps: Annotated[int | None, Flag("Steps between checkpoints.", unset="a tenth of the run, 10 to 500")] = None
    report_to: Annotated[
        str | Sequence[str] | None,
        Flag("Also log to this tracker, such as tensorboard or wandb.", metavar="NAME", repeats=True),
    ] = None

    from_adapter: Annotated[_File, _adapter("Start from this adapter, with its rank and targets.", metavar="DIR")] = (
        None
    )
    qlora: Annotated[bool, _adapter("Train on a base quantised to NF4.")] = False
    quant: Annotated[str | None, _adapter("QLoRA with this type: nf4, fp4 or int8.")] = None
    rank: Annotated[int, _adapter("LoRA rank.", also="--lora-rank")] = 16
    alpha: Annotated[float | None, _adapter("LoRA alpha.", also="--lora-alpha", unset="twice the rank")] = None
    dropout: Annotated[float, _adapter("LoRA dropout.", also="--lora-dropout")] = 0.0
    targets: Annotated[
        str | Sequence[str], _adapter("all-linear, family (the plugin's), or module names with commas.")
    ] = ALL_LINEAR
    control_tokens: Annotated[
        bool | None, _adapter("Train the rows of the chat format's tokens.", unset="on base models")
    ] = None

    learning_rate: Annotated[float, _optimiser("The peak rate.")] = 2e-4
    epochs: Annotated[float, _optimiser("Passes over the examples.")] = 3.0
    max_steps: Annotated[int | None, _optimiser("Make this many steps, whatever --epochs says.")] = None
    batch_size: Annotated[int, _optimiser("Examples in a step, over all devices.")] = 8
    optimizer: Annotated[str, _optimiser("adamw, adamw-8bit, adafactor or sgd.")] = "adamw"
    schedule: Annotated[str, _optimiser("cosine, linear or constant.")] = "cosine"
    warmup: Annotated[float, _optimiser("Share of the steps in which the rate rises.")] = 0.05
    weight_decay: Annotated[float, _optimiser("Weight decay.")] = 0.0
    max_grad_norm: Annotated[float, _optimiser("Clip gradients; 0 for never.")] = 1.0
    seed: Annotated[int, _optimiser("For the adapter's start, the order and the split.")] = 0

    max_length: Annotated[
        int | None, _examples("Cut conversations, and split texts, at this many tokens.", unset="cut nothing")
    ] = None
    held_out: Annotated[float, _examples("Share of examples only to measure on.")] = 0.0
    validation: Annotated[_File, _examples("Other examples, only to measure on.", metavar="FILE")] = None
    keep_best: Annotated[bool, _examples("Save the checkpoint with the lowest validation loss.")] = False
    columns: Annotated[
        str | Mapping[str, str] | None,
        _examples("Rename fields, as in ask=prompt,reply=completion.", metavar="THEIRS=OURS"),
    ] = None
    encoding: Annotated[str | None, _examples("DATA's encoding.", unset="UTF-8")] = None
    skip_bad: Annotated[bool, _examples("Leave bad records out instead of stopping.")] = False

    dtype: Annotated[str | None, _memory("The base's: float32, bfloat16 or float16.", unset="the fastest")] = None
    micro_batch_tokens: Annotated[int, _memory("Most tokens in one forward pass; gradients accumulate.")] = 2048
    gradient_checkpointing: Annotated[bool, _memory("Recompute activations: far less memory, slower.")] = False
    fsdp: Annotated[bool, _memory("Under a launcher, shard the base with FSDP2.")] = False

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
