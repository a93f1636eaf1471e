"""`lmkin.serve`: a model behind OpenAI's and Anthropic's protocols. docs/serving.md describes it."""

import logging
import os
import signal
import threading
from collections.abc import Mapping, Sequence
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
    api_key: Annotated[
        str | Sequence[str] | None,
        Flag("What clients must send. May be repeated.", metavar="KEY", unset="LMKIN_API_KEY", repeats=True),
    ] = None,
    allow_origin: Annotated[
        str | Sequence[str] | None, Flag("Let this site's pages in. May be repeated.", metavar="ORIGIN", repeats=True)
    ] = None,
    low_bit: flags.LowBit = None,
    adapter: Annotated[
        Mapping[str, Location] | None, Flag("Offer an adapter too. May be repeated.", metavar="NAME=DIR", repeats=True)
    ] = None,
    name: Annotated[str | None, Flag("What clients call the model.", unset="MODEL")] = None,
    parallel: flags.Parallel = flags.DEFAULT_PARALLEL,
    max_queue: Annotated[int, Flag("How many more replies may wait.")] = 256,
    cache_size: flags.CacheSize = flags.DEFAULT_CACHE_SIZE,
    prompt_cache: flags.PromptCache = None,
    prompt_cache_size: flags.PromptCacheSize = flags.DEFAULT_PROMPT_CACHE_SIZE,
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
    from lmkin.serving.access import checked_keys, checked_origins
    from lmkin.serving.server import Server, bind, is_loopback

    capacity, adapters = Capacity.of(parallel, cache_size), dict(adapter or {})
    # A path may hold bytes that JSON cannot.
    names = [text.encode(errors="replace").decode() for text in (name or os.fspath(model), *adapters)]
    if len(set(names)) < len(names) or not all(names):
        raise UsageError("Each adapter needs a name of its own, which is not the base's.")
    if max_queue < 0:
        raise UsageError(f"max_queue must be 0 or more, not {max_queue}.")
    if api_key is None:
        api_key = [line for line in os.environ.get("LMKIN_API_KEY", "").splitlines() if line]
    access: dict[str, Any] = {"keys": checked_keys(api_key), "origins": checked_origins(allow_origin or ())}
    with bind(host, port) as listener:  # A port that is taken should not cost the loading of a model.
        if not access["keys"] and not is_loopback(listener):
            logger.warning("Anyone who can reach %s can use this model. Set LMKIN_API_KEY or --api-key.", host)
        source: dict[str, Any] = {"hub": hub, "revision": revision, "model_dir": model_dir}
        source |= {"trust_remote_code": trust_remote_code}
        capacity = capacity.with_prompt_cache(prompt_cache, prompt_cache_size)
        models = open_models(model, [None, *adapters.values()], low_bit=low_bit, dtype=dtype, **source)
        offered = dict(zip(names, capacity.fit(models), strict=True))
        server = Server(offered, capacity, listener, host=host, max_queue=max_queue, speculate=speculate, **access)
        with ExitStack() as afterwards:
            for number in (signal.SIGINT, signal.SIGTERM) if _is_main_thread() else ():
                afterwards.callback(signal.signal, number, signal.signal(number, lambda *_: server.stop()))
            how = f" ({models[0].runs_on})" if models[0].runs_on else ""
            logger.info("Serving %s%s at %s", ", ".join(names), how, server.url)
            server.run()


def _is_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()
