"""`metrics.jsonl` and `loss.svg`, kept up to date while a run goes."""

import json
import math
import time
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from transformers import TrainerCallback

from lmkin.checkpoints.atomic import atomic_file
from lmkin.tuning.chart import loss_chart

METRICS_FILE, CHART_FILE = "metrics.jsonl", "loss.svg"
_SECONDS_BETWEEN_CHARTS = 10

Row = dict[str, Any]


def validation_losses(history: Iterable[Mapping[str, Any]]) -> dict[int, float]:
    """By step, from Trainer's log."""
    return {entry["step"]: entry["eval_loss"] for entry in history if math.isfinite(entry.get("eval_loss", math.nan))}


def rows_of(history: list[dict[str, Any]]) -> list[Row]:
    """One for each step. What was measured before the first goes with the first."""
    measured, rows = validation_losses(history), []
    for entry in history:
        if math.isfinite(entry.get("loss", math.nan)):
            row: Row = {key: entry[key] for key in ("step", "loss", "learning_rate", "grad_norm") if key in entry}
            row |= {"validation_loss": measured[row["step"]]} if row["step"] in measured else {}
            row |= {"initial_validation_loss": measured[0]} if row["step"] == 1 and 0 in measured else {}
            rows.append({key: value for key, value in row.items() if math.isfinite(value)})
    return rows


class Metrics(TrainerCallback):
    """Both files start from the history in the checkpoint, so a step that a resumed run repeats is there once."""

    def __init__(self, folder: Path, *, validates: bool) -> None:
        self._folder, self._validates = folder, validates
        self._rows: list[Row] = []
        self._entries_written = 0
        self._last_chart = -math.inf

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if state.is_world_process_zero:
            self._rows, self._entries_written = rows_of(state.log_history), len(state.log_history)
            self._replace(METRICS_FILE, _lines(self._rows))
            self.draw()

    def on_log(self, args: Any, state: Any, control: Any, logs: dict[str, float], **_: Any) -> None:
        awaits_validation = self._validates and control.should_evaluate and "eval_loss" not in logs
        if not state.is_world_process_zero or awaits_validation or not state.global_step:
            return
        rows = rows_of(state.log_history[self._entries_written :])
        self._rows += rows
        self._entries_written = len(state.log_history)
        with (self._folder / METRICS_FILE).open("a", encoding="ascii", newline="\n") as file:
            file.write(_lines(rows))
        if control.should_save or time.monotonic() - self._last_chart > _SECONDS_BETWEEN_CHARTS:
            self.draw()

    def draw(self) -> None:
        self._replace(CHART_FILE, loss_chart(self._rows))
        self._last_chart = time.monotonic()

    def _replace(self, name: str, text: str) -> None:
        with atomic_file(self._folder / name, overwrite=True) as file:
            file.write_bytes(text.encode())


def _lines(rows: Iterable[Row]) -> str:
    return "".join(json.dumps(row) + "\n" for row in rows)
