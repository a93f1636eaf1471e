"""`lmkin.serve`: a model behind OpenAI's protocol. docs/serving.md describes it."""

import ipaddress
import logging
import os
import signal
import threading
from collections.abc import Mapping
from contextlib import ExitStack
from typing import Annotated, Any

from lmkin.errors import UsageError
from lmkin.flags import Flag
from lmkin.generation import flags
from lmkin.host.resolve import Location

logger = logging.getLogger(__name__)


def serve(
    model: Location,
    *,
    host: Annotated[str, Flag("0.0.0.0 opens it to other machines.")] = "127.0.0.1",
    port: Annotated[int, Flag("0 takes a free one.")] = 8000,
    api_key: Annotated[str | None, Flag("What clients must send.", metavar="KEY", unset="LMKIN_API_KEY")] = None,
    low_bit: flags.LowBit = None,
    adapter: Annotated[
        Mapping[str, Location] | None, Flag("Offer an adapter too. May be repeated.", metavar="NAME=DIR", repeats=True)
    ] = None,
    name: Annotated[str | None, Flag("What clients call the model.", unset="MODEL")] = None,
    parallel: flags.Parallel = flags.DEFAULT_PARALLEL,
    max_queue: Annotated[int, Flag("How many more replies may wait.")] = 256,
    cache_size: flags.CacheSize = flags.DEFAULT_CACHE_SIZE,
    speculate: flags.Speculate = True,
    dtype: flags.Dtype = None,
    hub: str | None = None,
    revision: str | None = None,
    model_dir: Location | None = None,
    trust_remote_code: bool = False,
) -> None:
    """Serve `model` until SIGTERM or Ctrl-C. `adapter` gives folders or hub ids by the names that clients use."""
    from lmkin.generation.capacity import Capacity
    from lmkin.generation.opening import open_models
    from lmkin.serving.server import Server, bind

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
        source: dict[str, Any] = {"hub": hub, "revision": revision, "model_dir": model_dir}
        source |= {"trust_remote_code": trust_remote_code}
        models = open_models(model, [None, *adapters.values()], low_bit=low_bit, dtype=dtype, **source)
        offered = dict(zip(names, capacity.fit(models), strict=True))
        server = Server(offered, capacity, listener, api_key=key, max_queue=max_queue, speculate=speculate)
        with ExitStack() as afterwards:
            for number in (signal.SIGINT, signal.SIGTERM) if _is_main_thread() else ():
                afterwards.callback(signal.signal, number, signal.signal(number, lambda *_: server.stop()))
            how = f" ({models[0].runs_on})" if models[0].runs_on else ""
            logger.info("Serving %s%s at %s", ", ".join(names), how, server.url)
            server.run()


def _key(given: str | None) -> str | None:
    key = (os.environ.get("LMKIN_API_KEY") or None) if given is None else given
    if key is not None and not (key.strip() and key.strip().isascii() and key.strip().isprintable()):
        raise UsageError("The API key must be printable ASCII, and not empty. Give none to serve without one.")
    return key and key.strip()


def _is_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()
