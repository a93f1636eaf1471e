"""The time that a calibration has left: a bar on a terminal, and a line now and then in a log."""

import logging
import time
from typing import Self

import torch

from lmkin.progress import progress_bar, shows_bars

logger = logging.getLogger(__name__)

_FIRST_LINE_SECONDS = 10
_LONGEST_SILENCE_SECONDS = 300
# The first estimate counts for as much as this share of the work, timed.
_TRUST = 0.05


class Progress:
    """Work is counted in multiplications, as in a product of matrices, which is timed for the first estimate."""

    def __init__(self, total: float) -> None:
        self._total, self._done, self._title = max(total, 1.0), 0.0, ""
        self._expected_seconds = total * _seconds_to_multiply()
        self._bar = progress_bar("", total=self._total, bar_format="{desc} {percentage:3.0f}%|{bar}| {elapsed}")
        self._start, self._next_line = time.monotonic(), float(_FIRST_LINE_SECONDS)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._bar.close()

    def begin(self, title: str) -> None:
        self._title = title
        self._show(is_due=True)

    def advance(self, work: float) -> None:
        self._done = min(self._done + work, self._total)
        self._show(is_due=time.monotonic() - self._start >= self._next_line)

    def _show(self, *, is_due: bool) -> None:
        elapsed, share = time.monotonic() - self._start, self._done / self._total
        minutes, seconds = divmod(
            round((1 - share) * (elapsed + _TRUST * self._expected_seconds) / (share + _TRUST)), 60
        )
        line = f"{self._title}: about {minutes}:{seconds:02} left in all."
        self._bar.set_description_str(line, refresh=is_due)
        self._bar.update(self._done - self._bar.n)
        if is_due:
            self._next_line = elapsed + min(max(elapsed, _FIRST_LINE_SECONDS), _LONGEST_SILENCE_SECONDS)
            if not shows_bars():
                logger.info(line)


def _seconds_to_multiply(size: int = 512) -> float:
    square, times = torch.ones(size, size), []
    for _ in range(3):
        start = time.perf_counter()
        square.mm(square)
        times.append(time.perf_counter() - start)
    return min(times) / size**3
