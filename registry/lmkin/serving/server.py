"""The HTTP server on one thread, and the model on another."""

import ipaddress
import os
import socket
import threading
import time
from collections.abc import Mapping, Sequence
from contextlib import ExitStack

import uvicorn

from lmkin.errors import LmkinError, UsageError
from lmkin.generation.capacity import Capacity
from lmkin.generation.model import TextModel
from lmkin.generation.pipeline import Pipeline
from lmkin.serving.access import Access
from lmkin.serving.app import build_app
from lmkin.serving.protocol import Refusal
from lmkin.serving.worker import Worker

GRACE_SECONDS = 5
"""How long replies may go on after the server is told to stop."""


class Server:
    """The model runs on the thread that calls `run`, where its own threads already are, and HTTP on another."""

    def __init__(
        self,
        models: Mapping[str, TextModel],
        capacity: Capacity,
        listener: socket.socket,
        *,
        keys: Sequence[str] = (),
        origins: Sequence[str] = (),
        host: str = "localhost",
        max_queue: int = 256,
        speculate: bool = True,
    ) -> None:
        pipeline = Pipeline(next(iter(models.values())), capacity, speculate=speculate)
        self._worker, self._listener = Worker(pipeline, capacity.parallel, max_queue), listener
        access = Access(keys, origins, host.lower() if is_loopback(listener) else None)
        config = uvicorn.Config(
            build_app(models, self._worker, access),
            log_config=None,
            access_log=False,
            lifespan="off",
            ws="none",
            timeout_graceful_shutdown=GRACE_SECONDS + 2,
        )
        self._http = uvicorn.Server(config)
        self._deadline: float | None = None
        try:
            listener.listen(config.backlog)
        except OSError as error:
            raise UsageError(f"Cannot listen at {self.url}: {error.strerror}. Choose another --port.") from None

    @property
    def url(self) -> str:
        host, port = self._listener.getsockname()[:2]
        return f"http://{f'[{host}]' if ':' in host else host}:{port}/v1"

    def run(self) -> None:
        ended = threading.Event()

        def listen() -> None:
            try:
                self._http.run([self._listener])
            finally:
                ended.set()
                self._worker.wake()

        threading.Thread(target=listen, name="lmkin-http", daemon=True).start()
        try:
            while not ended.is_set():
                self._worker.work()
                if self._deadline is not None and time.monotonic() >= self._deadline:
                    self._worker.refuse_all(Refusal(503, "The server is shutting down.", code="shutting_down"))
        finally:
            self._http.should_exit = True
        if self._deadline is None:
            raise LmkinError("The HTTP server has stopped by itself.")

    def stop(self) -> None:
        """Take no more requests. Those under way get a few seconds, or none if this is said twice."""
        self._deadline = time.monotonic() + (GRACE_SECONDS if self._deadline is None else 0)
        self._http.should_exit = True


def is_loopback(listener: socket.socket) -> bool:
    return ipaddress.ip_address(listener.getsockname()[0]).is_loopback


def bind(host: str, port: int) -> socket.socket:
    if not 0 <= port < 2**16:
        raise UsageError(f"The port must be from 0 to 65535, not {port}.")
    try:
        found = socket.getaddrinfo(host.strip("[]"), port, type=socket.SOCK_STREAM, proto=socket.IPPROTO_TCP)
        family, kind, protocol, _, address = min(found, key=lambda entry: entry[0] != socket.AF_INET)
        with ExitStack() as on_failure:
            listener = on_failure.enter_context(socket.socket(family, kind, protocol))
            if os.name == "posix":
                listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            listener.bind(address)
            on_failure.pop_all()
    except (OSError, UnicodeError) as error:
        cause = getattr(error, "strerror", error)
        raise UsageError(f"Cannot listen on {host!r}, port {port}: {cause}. Choose another --host or --port.") from None
    return listener
