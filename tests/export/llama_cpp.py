"""The real llama.cpp, as its own server on the loopback address."""

import json
import os
import shutil
import socket
import subprocess
import tempfile
import time
import urllib.request
from contextlib import contextmanager

import pytest
import torch

from tests.support import ROOT


class LlamaCpp:
    def __init__(self, port):
        self._url = f"http://127.0.0.1:{port}"
        self._opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def call(self, path, **body):
        request = urllib.request.Request(self._url + path, json.dumps(body).encode() if body else None)
        with self._opener.open(request, timeout=120) as response:
            return json.loads(response.read().decode(errors="replace"))

    def encode(self, text, *, add_special=False):
        return self.call("/tokenize", content=text, add_special=add_special, parse_special=True)["tokens"]

    def chat_ids(self, messages):
        return self.encode(self.call("/apply-template", messages=messages)["prompt"], add_special=True)

    def log_probabilities(self, ids, vocab_size, harmless_token):
        """Of the token after `ids`. The server reports them only along with a token that is whole text."""
        options = {"n_predict": 1, "n_probs": vocab_size, "cache_prompt": False, "logit_bias": [[harmless_token, 1000]]}
        reported = self.call("/completion", prompt=ids, **options)["completion_probabilities"][0]["top_logprobs"]
        return torch.tensor([entry["logprob"] for entry in sorted(reported, key=lambda entry: entry["id"])])


def find_program(name):
    program = shutil.which(name, path=os.pathsep.join([*map(str, ROOT.glob(".tools/*/bin")), os.environ["PATH"]]))
    if program is None:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{name} is not installed; scripts/test installs it")
    return program


def run_llama_cpp(program, *arguments):
    """For the files that it writes. What it prints is of no use: its logger may drop the last lines at exit."""
    subprocess.run([find_program(program), *map(str, arguments)], check=True, capture_output=True)


@contextmanager
def serve(gguf):
    program = find_program("llama-server")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    exact = ["-ctk", "f32", "-ctv", "f32", "-fa", "off"]
    command = [program, "-m", gguf, "--host", "127.0.0.1", "--port", port, "-c", 512, "-np", 1, "-t", 1, "--offline"]
    with tempfile.TemporaryFile("w+", errors="replace") as log:
        process = subprocess.Popen([*map(str, command), *exact, "--no-warmup"], stdout=log, stderr=log)
        try:
            client = LlamaCpp(port)
            for _ in range(3000):
                if process.poll() is not None:
                    log.seek(0)
                    pytest.fail(f"llama.cpp did not load {gguf}:\n{log.read()[-2000:]}")
                try:
                    client.call("/health")
                    break
                except OSError:
                    time.sleep(0.02)
            yield client
        finally:
            process.kill()
            process.wait()
