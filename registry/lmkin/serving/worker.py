"""The thread that runs the model, and the queue between it and the server's event loop."""

import asyncio
import logging
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from itertools import islice
from queue import Empty, SimpleQueue

from lmkin.errors import LmkinError, UsageError
from lmkin.generation.pipeline import Answer, Pipeline
from lmkin.generation.request import Progress
from lmkin.serving.protocol import Refusal

logger = logging.getLogger(__name__)

News = tuple[int, Progress]
"""A choice's index, and what came of it."""


class Job:
    """One request's answers. It belongs to the event loop."""

    def __init__(self, answers: Sequence[Answer], places: int) -> None:
        self.answers, self.places, self.loop = answers, places, asyncio.get_running_loop()
        self.inbox: asyncio.Queue[News | Refusal | None] = asyncio.Queue()
        self.timer: asyncio.TimerHandle | None = None

    def nudge(self, seconds: float) -> None:
        """Have `news` come this often, if only empty, until the job is closed."""
        self.inbox.put_nowait(None)
        self.timer = self.loop.call_later(seconds, self.nudge, seconds)

    async def news(self) -> AsyncIterator[list[News]]:
        """All that has arrived each time, until every answer is finished."""
        unfinished = len(self.answers)
        while unfinished:
            arrived = [await self.inbox.get(), *(self.inbox.get_nowait() for _ in range(self.inbox.qsize()))]
            news = [item for item in arrived if isinstance(item, tuple)]
            unfinished -= sum(progress.finish is not None for _, progress in news)
            yield news
            for item in arrived if unfinished else ():
                if isinstance(item, Refusal):
                    raise item


class Worker:
    """`check_room`, `start` and `close` are for the event loop, and `work` for the thread that runs the model."""

    def __init__(self, pipeline: Pipeline, parallel: int, max_queue: int) -> None:
        self._pipeline, self._parallel, self._places = pipeline, parallel, parallel + max_queue
        self._open: set[Job] = set()
        self._orders: SimpleQueue[Callable[[], object]] = SimpleQueue()
        self._started: dict[Job, Iterator[int]] = {}
        """Each with the indices of its answers that the pipeline has yet to get."""
        self._mail: list[tuple[Job, News | Refusal]] = []

    def check_room(self, places: int) -> None:
        if places + sum(job.places for job in self._open) > self._places:
            raise Refusal(503, "The server's queue is full. Try again shortly.", code="queue_full")

    def start(self, answers: Sequence[Answer]) -> Job:
        """A long list takes no more places than can run at once. As each answer ends, the next joins the queue."""
        job = Job(answers, min(len(answers), self._parallel))
        self.check_room(job.places)
        self._open.add(job)
        self._orders.put(lambda: self._add(job))
        return job

    def close(self, job: Job) -> None:
        """Free the job's places, whether it has finished or not."""
        self._open.discard(job)
        if job.timer:
            job.timer.cancel()
        self._orders.put(lambda: self._drop(job))
        job.inbox.put_nowait(Refusal(499, "The client has left."))

    def wake(self) -> None:
        self._orders.put(lambda: None)

    def work(self) -> None:
        """Take the orders that have come, waiting for one if there is nothing else to do, and run a step."""
        if not self._pipeline:
            with suppress(Empty):  # On Windows, Ctrl-C cannot interrupt a wait.
                self._orders.get(timeout=0.5)()
        while not self._orders.empty():
            self._orders.get()()
        try:
            self._pipeline.step()
        except Exception as error:  # The pipeline keeps a reply's faults to itself, so this one is nobody's.
            self.refuse_all(_as_refusal(error))
        mail, self._mail = self._mail, []
        _post(mail)

    def refuse_all(self, refusal: Refusal) -> None:
        jobs = list(self._started)
        for job in jobs:
            self._drop(job)
        mail, self._mail = self._mail, []
        _post([*mail, *((job, refusal) for job in jobs)])

    def _add(self, job: Job) -> None:
        self._started[job] = iter(range(len(job.answers)))
        self._add_next(job, job.places)

    def _add_next(self, job: Job, count: int) -> None:
        for index in islice(self._started.get(job, ()), count):
            self._pipeline.add(job.answers[index], partial(self._hear, job, index))

    def _hear(self, job: Job, index: int, progress: Progress) -> None:
        failure = job.answers[index].reply.error
        self._mail.append((job, _as_refusal(failure) if failure else (index, progress)))
        if progress.finish:
            self._orders.put(lambda: self._add_next(job, 1))

    def _drop(self, job: Job) -> None:
        self._started.pop(job, None)
        for answer in job.answers:
            self._pipeline.cancel(answer)


def _post(mail: Sequence[tuple[Job, News | Refusal]]) -> None:
    """The loop is woken once for a whole step."""

    def deliver() -> None:
        for job, item in mail:
            job.inbox.put_nowait(item)

    if mail and not (loop := mail[0][0].loop).is_closed():
        loop.call_soon_threadsafe(deliver)


def _as_refusal(error: Exception) -> Refusal:
    if isinstance(error, UsageError):
        return Refusal(400, str(error))
    logger.warning("A request failed: %s", error if isinstance(error, LmkinError) else repr(error))
    return Refusal(500, str(error) if isinstance(error, LmkinError) else f"The model failed: {type(error).__name__}.")
