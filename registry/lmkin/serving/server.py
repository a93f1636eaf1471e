"""`lmkin.serve`: a model behind OpenAI's protocol. docs/serving.md describes it."""

import ipaddress
import logging
import os
import signal
import socket
import threading
import time
from collections.abc import Mapping
from contextlib import ExitStack

import uvicorn

from lmkin.errors import LmkinError, UsageError
from lmkin.generation.capacity import DEFAULT_CACHE_SIZE, DEFAULT_PARALLEL, Capacity
from lmkin.generation.model import TextModel
from lmkin.generation.opening import open_models
from lmkin.generation.pipeline import Pipeline
from lmkin.host.resolve import Location
from lmkin.serving.app import build_app
from lmkin.serving.protocol import Refusal
from lmkin.serving.worker import Worker

logger = logging.getLogger(__name__)

GRACE_SECONDS = 5
"""How long replies may go on after the server is told to stop."""


def serve(
    model: Location,
    *,
    host: str = "127.0.0.1",
    port: int = 8000,
    api_key: str | None = None,
    low_bit: str | None = None,
    adapter: Mapping[str, Location] | None = None,
    name: str | None = None,
    parallel: int = DEFAULT_PARALLEL,
    max_queue: int = 256,
    cache_size: int | str = DEFAULT_CACHE_SIZE,
    speculate: bool = True,
    dtype: str | None = None,
    hub: str | None = None,
    revision: str | None = None,
    model_dir: Location | None = None,
    trust_remote_code: bool = False,
) -> None:
    """Serve `model` until SIGTERM or Ctrl-C.

    Args:
        port: 0 takes a free one.
        api_key: What clients must send. The default is `LMKIN_API_KEY`.
        adapter: Adapters' folders or hub ids, by the names under which they are offered.
        name: What clients call the base. The default is `model` as it is given.
        parallel: How many replies are written at once.
        max_queue: How many more may wait.
        cache_size: The memory for all caches together, in bytes or like `"4GB"`.
    """
    capacity, adapters = Capacity.of(parallel, cache_size), dict(adapter or {})
    # A path may hold bytes that JSON cannot.
    names = [text.encode(errors="replace").decode() for text in (name or os.fspath(model), *adapters)]
    if len(set(names)) < len(names) or not all(names):
        raise UsageError("Each adapter needs a name of its own, which is not the base's.")
    if max_queue < 0:
        raise UsageError(f"max_queue must be 0 or more, not {max_queue}.")
    key = _key(api_key)
    with bind(host, port) as listener:  # A port that is taken should not cost the loading of a model.
        if key is None and not ipaddress.ip_address(listener.getsockname()[0]).is_loopback:
            logger.warning("Anyone who can reach %s can use this model. Set LMKIN_API_KEY or --api-key.", host)
        models = open_models(
            model,
            [None, *adapters.values()],
            low_bit=low_bit,
            dtype=dtype,
            hub=hub,
            revision=revision,
            model_dir=model_dir,
            trust_remote_code=trust_remote_code,
        )
        offered = dict(zip(names, capacity.fit(models), strict=True))
        server = Server(offered, capacity, listener, api_key=key, max_queue=max_queue, speculate=speculate)
        with ExitStack() as afterwards:
            for number in (signal.SIGINT, signal.SIGTERM) if _is_main_thread() else ():
                afterwards.callback(signal.signal, number, signal.signal(number, lambda *_: server.stop()))
            how = f" ({models[0].runs_on})" if models[0].runs_on else ""
            logger.info("Serving %s%s at %s", ", ".join(names), how, server.url)
            server.run()


class Server:
    """The model runs on the thread that calls `run`, where its own threads already are, and HTTP on another."""

    def __init__(
        self,
        models: Mapping[str, TextModel],
        capacity: Capacity,
        listener: socket.socket,
        *,
        api_key: str | None = None,
        max_queue: int = 256,
        speculate: bool = True,
    ) -> None:
        pipeline = Pipeline(next(iter(models.values())), capacity, speculate=speculate)
        self._worker, self._listener = Worker(pipeline, capacity.parallel + max_queue), listener
        config = uvicorn.Config(
            build_app(models, self._worker, api_key),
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


def _key(given: str | None) -> str | None:
    key = (os.environ.get("LMKIN_API_KEY") or None) if given is None else given
    if key is not None and not (key.strip() and key.strip().isascii() and key.strip().isprintable()):
        raise UsageError("The API key must be printable ASCII, and not empty. Give none to serve without one.")
    return key and key.strip()


def _is_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()
