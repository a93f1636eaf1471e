"""Progress with an estimate: a bar on a terminal, and a line now and then in a log."""

import logging
import time
from typing import Self

from lmkin.progress import progress_bar, shows_bars

logger = logging.getLogger(__name__)

_BAR = "{desc}: {percentage:3.0f}%|{bar}| {elapsed}, about {remaining} left"
_FIRST_LINE_SECONDS = 10
_LONGEST_SILENCE_SECONDS = 300


class Progress:
    def __init__(self, title: str, total: int) -> None:
        self._title, self._total, self._done = title, total, 0
        self._bar = progress_bar(title, total=total, bar_format=_BAR, smoothing=0)
        self._start, self._next_line = time.monotonic(), float(_FIRST_LINE_SECONDS)

    def __enter__(self) -> Self:
        if not shows_bars():
            logger.info("%s.", self._title)
        return self

    def __exit__(self, *_: object) -> None:
        self._bar.close()

    def advance(self, amount: int) -> None:
        self._done += amount
        self._bar.update(amount)
        elapsed = time.monotonic() - self._start
        if not shows_bars() and elapsed >= self._next_line and 0 < self._done < self._total:
            self._next_line = elapsed + min(elapsed, _LONGEST_SILENCE_SECONDS)
            minutes, seconds = divmod(round(elapsed * (self._total / self._done - 1)), 60)
            percent = 100 * self._done // self._total
            logger.info("%s: %d%%, about %d:%02d left.", self._title, percent, minutes, seconds)
