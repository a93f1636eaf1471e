"""Loss and time left on standard error: a bar on a terminal, a line now and then in a log."""

import math
import sys
import time
from typing import Any

from tqdm import tqdm
from transformers import TrainerCallback

from lmkin.errors import UsageError
from lmkin.progress import progress_bar, shows_bars

_SECONDS_BETWEEN_LINES = 30


class Progress(TrainerCallback):
    def __init__(self) -> None:
        self._bar: Any = None
        self._losses: list[float] = []
        self._first_step = 0
        self._started = self._last_line = 0.0

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._first_step = state.global_step
        self._started = self._last_line = time.monotonic()
        if state.is_world_process_zero and shows_bars():
            layout = "step {n}/{total} {bar} {desc}, {remaining} left"
            self._bar = progress_bar(
                "", total=state.max_steps, initial=state.global_step, bar_format=layout, smoothing=0.05, leave=True
            )

    def on_log(self, args: Any, state: Any, control: Any, logs: dict[str, float], **_: Any) -> None:
        if "loss" in logs and not math.isfinite(logs["loss"]):
            raise UsageError(
                f"the loss became {logs['loss']} at step {state.global_step}. "
                "Lower --learning-rate, or give --dtype bfloat16 or float32 if it is float16. At the first step, it "
                "can also mean that the base holds NaN, which `lmkin check` would show."
            )
        if not state.is_world_process_zero:
            return
        if "eval_loss" in logs:
            tqdm.write(f"step {state.global_step}/{state.max_steps}: held-out loss {logs['eval_loss']:.4f}", sys.stderr)
        if "loss" in logs:
            self._losses.append(logs["loss"])
            self._show(state.global_step, state.max_steps)

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()

    def _show(self, step: int, steps: int) -> None:
        if self._bar is not None:
            self._losses = self._losses[-10:]
            self._bar.set_description_str(f"loss {sum(self._losses) / len(self._losses):.4f}", refresh=False)
            self._bar.update()
            return
        now, done = time.monotonic(), step - self._first_step
        is_milestone = done == 1 or step == steps or step % max(steps // 10, 1) == 0
        if is_milestone or now - self._last_line > _SECONDS_BETWEEN_LINES:
            left = tqdm.format_interval((now - self._started) / done * (steps - step))
            loss = sum(self._losses) / len(self._losses)
            print(f"step {step}/{steps}: loss {loss:.4f}, {left} left", file=sys.stderr, flush=True)
            self._losses, self._last_line = [], now
