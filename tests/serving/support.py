import threading
from contextlib import contextmanager
from dataclasses import replace

import numpy as np
import openai

from lmkin.generation.capacity import Capacity
from lmkin.serving.server import Server, bind
from tests.generation.test_scheduler import ToyCache

HELLO = [{"role": "user", "content": "Hello"}]


@contextmanager
def serving(models, *, parallel=4, cache_size="1GB", **options):
    """A real server on loopback, and the real client."""
    capacity = Capacity.of(parallel, cache_size)
    with bind("127.0.0.1", 0) as listener:
        server = Server(dict(zip(models, capacity.fit([*models.values()]), strict=True)), capacity, listener, **options)
        thread = threading.Thread(target=server.run)
        thread.start()
        try:
            with connect(server.url, next(iter(options.get("keys", ())), None)) as client:
                client.server = server
                yield client
        finally:
            server.stop()
            server.stop()
            thread.join()


def connect(url, key=None):
    direct = openai.DefaultHttpxClient(trust_env=False)
    options = {"max_retries": 0, "timeout": 120, "http_client": direct, "_strict_response_validation": True}
    return openai.OpenAI(base_url=url, api_key=key or "none", **options)


class Script:
    """A back end that writes the given tokens, each step only when `gate` is open."""

    architecture = None

    def __init__(self, tokens, vocabulary, state):
        self.tokens, self.vocabulary, self.state = tokens, vocabulary, state
        self.prompts, self.steps = [], []
        self.gate = threading.Event()
        self.gate.set()

    def new_cache(self, dtype):
        return self.state()

    def step(self, feeds):
        self.gate.wait(0.05)
        self.steps.append([len(feed.tokens) for feed in feeds])
        results = []
        for feed in feeds:
            feed.cache.advance(feed.tokens, feed.tentative)
            if feed.cache.length == feed.prompt_length:
                self.prompts.append(list(feed.cache.entries))
            results.append(logits := np.zeros((feed.wanted, self.vocabulary), np.float32))
            for row, written in enumerate(range(feed.cache.length - feed.wanted + 1, feed.cache.length + 1)):
                token = self.tokens[min(written - feed.prompt_length, len(self.tokens) - 1)]
                logits[row, token or 0] = np.nan if token is None else 50
        return results


def scripted(model, tokens, state=ToyCache, **changes):
    return replace(model, backend=Script(tokens, model.vocabulary, state), module=None, adapter=None, **changes)
