"""A text that is longer than a model can take at once, as windows in which every token is predicted once."""

from collections.abc import Iterable, Iterator

import numpy as np

from lmkin.errors import UsageError

UNTRAINED = -100


def windows(parts: Iterable[list[int]], opening: list[int], max_length: int) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """The ids and targets of each. It opens as a text does, or else with the token before it."""
    lead, waiting = opening, list[int]()
    size = max_length - max(len(opening), 1)
    if size < 1:
        raise UsageError(f"--max-length {max_length} leaves no room after the tokens that open every text.")
    for part in parts:
        waiting += part
        if not lead:
            lead, waiting = waiting[:1], waiting[1:]
        whole = len(waiting) - len(waiting) % size
        for start in range(0, whole, size):
            yield _window(lead, waiting[start : start + size])
            lead = opening or [waiting[start + size - 1]]
        del waiting[:whole]
    if waiting:
        yield _window(lead, waiting)


def _window(lead: list[int], predicted: list[int]) -> tuple[np.ndarray, np.ndarray]:
    return np.array([*lead, *predicted[:-1]], np.int32), np.array([UNTRAINED] * (len(lead) - 1) + predicted, np.int32)
