"""Several downloads at once, which Ctrl-C ends at once. The clients' own thread pools wait for every file."""

import queue
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress

_WORKERS = 8
_thread = threading.local()


class _Cancelled(BaseException):
    """Not an `Exception`, which the clients would retry."""


def is_downloading() -> bool:
    return hasattr(_thread, "cancelled")


def stop_if_cancelled() -> None:
    """For a client's progress callback."""
    if is_downloading() and _thread.cancelled.is_set():
        raise _Cancelled


def fetch_each(names: Sequence[str], fetch: Callable[[str], object]) -> None:
    """After a failure the other files still arrive, so that the next attempt has less to do. The first is raised."""
    waiting, cancelled = list(reversed(names)), threading.Event()
    outcomes: queue.SimpleQueue[Exception | None] = queue.SimpleQueue()

    def work() -> None:
        _thread.cancelled = cancelled
        with suppress(IndexError, _Cancelled):
            while not cancelled.is_set():
                name = waiting.pop()
                try:
                    fetch(name)
                except Exception as error:
                    outcomes.put(error)
                else:
                    outcomes.put(None)

    finished: list[Exception | None] = []
    try:
        for _ in names[:_WORKERS]:
            # Daemons, since one that waits on a silent server cannot be woken.
            threading.Thread(target=work, name="lmkin-hub-download", daemon=True).start()
        while len(finished) < len(names):
            with suppress(queue.Empty):
                finished.append(outcomes.get(timeout=0.2))  # Windows interrupts no wait that has no end.
    finally:
        cancelled.set()
    if failure := next((outcome for outcome in finished if outcome is not None), None):
        raise failure
