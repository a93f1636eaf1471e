import json
import threading
from contextlib import closing, contextmanager
from dataclasses import replace
from http.client import HTTPConnection
from urllib.parse import urlsplit

import anthropic
import numpy as np
import openai

from lmkin.generation.capacity import Capacity
from lmkin.serving.server import Server, bind
from tests.generation.test_scheduler import ToyCache

HELLO = [{"role": "user", "content": "Hello"}]
CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
CALL = '<tool_call>\n{"name": "weather", "arguments": {"city": "北京"}}\n</tool_call>'
THOUGHT = "<think>\nHm, rain?\n</think>\n\n"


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


def claude(client, **options):
    """Anthropic's client for the same server."""
    direct = anthropic.DefaultHttpxClient(trust_env=False)
    options = {"api_key": client.api_key, "max_retries": 0, "timeout": 120, "http_client": direct} | options
    return anthropic.Anthropic(
        base_url=client.server.url.removesuffix("/v1"), _strict_response_validation=True, **options
    )


def send(client, path, body=None, *, method="POST", **headers):
    """With no client's manners. It gives the status, the headers and the bytes."""
    content = body if isinstance(body, bytes | None) else json.dumps(body)
    with closing(HTTPConnection(urlsplit(client.server.url).netloc, timeout=120)) as connection:
        connection.request(method, path, content, {name.replace("_", "-"): value for name, value in headers.items()})
        response = connection.getresponse()
        return response.status, response.headers, response.read()


class Script:
    """A back end that writes the given tokens, or those given as the adapter. A step waits for `gate`."""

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
            tokens = feed.adapter or self.tokens
            results.append(logits := np.zeros((feed.wanted, self.vocabulary), np.float32))
            for row, written in enumerate(range(feed.cache.length - feed.wanted + 1, feed.cache.length + 1)):
                token = tokens[min(max(written - feed.prompt_length, 0), len(tokens) - 1)]
                logits[row, token or 0] = np.nan if token is None else 50
        return results


def scripted(model, tokens, state=ToyCache, **changes):
    return replace(model, backend=Script(tokens, model.vocabulary, state), module=None, adapter=None, **changes)


def writing(model, reply):
    ids = model.tokenizer.backend_tokenizer.encode(reply, add_special_tokens=False).ids
    return scripted(model, [*ids, model.stop_ids[0]], context_length=4096)


def each_writing(model, replies):
    """Models of one back end, as a server needs them."""
    base = writing(model, "")
    return {name: replace(base, adapter=writing(model, reply).backend.tokens) for name, reply in replies.items()}


def last_prompt(model):
    return model.tokenizer.backend_tokenizer.decode(model.backend.prompts[-1], skip_special_tokens=False)
