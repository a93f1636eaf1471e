"""The server's limits, its key, and how it starts and ends."""

import gc
import re
import signal
import subprocess
import sys
import time

import openai
import pytest

from lmkin.generation.opening import open_models
from lmkin.generation.scheduler import Generation
from lmkin.serving.protocol import MAX_BODY_BYTES
from lmkin.serving.server import bind
from lmkin.serving.worker import Job
from tests.generation.test_scheduler import ToyCache
from tests.serving.support import HELLO, connect, scripted, serving

ASK = {"model": "base", "messages": HELLO, "temperature": 0}


@pytest.fixture(scope="module")
def model(base):
    return open_models(base)[0]


def eventually(attempt):
    deadline = time.monotonic() + 60
    while True:
        try:
            return attempt()
        except (AssertionError, openai.InternalServerError):
            if time.monotonic() > deadline:
                raise
            time.sleep(0.02)


def test_a_full_queue_refuses_at_once_and_a_client_that_leaves_frees_its_place(model):
    endless = scripted(model, [300], context_length=10**6)
    endless.backend.gate.clear()
    with serving({"base": endless}, parallel=1, max_queue=1, speculate=False, cache_size="9GB") as client:
        running, waiting = (client.chat.completions.create(**ASK, stream=True) for _ in range(2))
        with pytest.raises(openai.InternalServerError, check=lambda error: error.code == "queue_full") as refused:
            client.chat.completions.create(**ASK)
        assert refused.value.status_code == 503
        running.close()
        waiting.close()
        with pytest.raises(openai.APITimeoutError):
            eventually(lambda: client.chat.completions.create(**ASK, timeout=0.3))
        assert eventually(lambda: client.chat.completions.create(**ASK, n=2, max_tokens=1)).usage.completion_tokens == 2


def test_replies_to_several_clients_share_their_steps(model):
    endless = scripted(model, [300])
    endless.backend.gate.clear()
    with serving({"base": endless}, speculate=False) as client:
        streams = [client.chat.completions.create(**ASK, max_tokens=200, stream=True) for _ in range(4)]
        endless.backend.gate.set()
        assert [list(stream)[-1].choices[0].finish_reason for stream in streams] == ["length"] * 4
    assert endless.backend.steps.count([1, 1, 1, 1]) >= 100


def test_nothing_of_a_request_outlives_it_but_a_bounded_number_of_caches(model):
    def count(kind):
        return sum(type(thing) is kind for thing in gc.get_objects())

    gc.collect()
    before = {kind: count(kind) for kind in (Job, Generation, ToyCache)}
    with serving({"base": scripted(model, [300])}) as client:
        for number in range(60):
            messages = [{"role": "user", "content": f"{number} " + "the " * 20}]
            list(client.chat.completions.create(**ASK | {"messages": messages}, max_tokens=2, stream=number % 2 == 0))
        gc.collect()
        assert count(Job) - before[Job] <= 2 and count(Generation) - before[Generation] <= 2
        assert count(ToyCache) - before[ToyCache] <= 32


def test_the_cache_size_limits_the_context(model):
    with serving({"base": scripted(model, [300])}, cache_size=ToyCache().bytes_for(40)) as client:
        assert client.chat.completions.create(**ASK, n=3).usage.completion_tokens > 3 * 15
        assert client.chat.completions.create(**ASK).usage.total_tokens == 40
        with pytest.raises(openai.BadRequestError, check=lambda error: error.code == "context_length_exceeded"):
            client.completions.create(model="base", prompt=[5] * 40)


def test_a_large_body_is_refused_whether_or_not_its_length_is_given(model):
    body = b" " * (MAX_BODY_BYTES + 1)
    with serving({"base": model}) as client:
        for content in (body, iter([body])):
            with pytest.raises(openai.APIStatusError) as refused:
                client.post("/completions", content=content, cast_to=object)
            assert refused.value.status_code == 413


def test_a_failing_model_is_an_error_for_that_request_alone(model):
    with serving({"base": scripted(model, [300, None])}) as client:
        with pytest.raises(openai.InternalServerError, match="NaN"):
            client.chat.completions.create(**ASK)
        with pytest.raises(openai.APIError, match="NaN"):
            list(client.chat.completions.create(**ASK, stream=True))
        assert client.chat.completions.create(**ASK, max_tokens=1).choices[0].message.content


def test_stopping_tells_those_who_are_still_waiting(model):
    endless = scripted(model, [300], context_length=10**6)
    endless.backend.gate.clear()
    with serving({"base": endless}, speculate=False) as client:
        stream = client.chat.completions.create(**ASK, stream=True)
        next(stream)
        client.server.stop()
        assert next(stream).choices[0].delta.content
        client.server.stop()
        with pytest.raises(openai.APIError, match="shutting down"):
            list(stream)


def test_mistakes_at_the_start(run_cli, base, adapters, monkeypatch):
    plain = adapters["plain"]
    with bind("127.0.0.1", 0) as taken:
        taken.listen()
        assert "Choose another" in run_cli("serve", base, "--port", taken.getsockname()[1])[2]
    for arguments, message in (
        (["--adapter", plain], "NAME=DIR"),
        (["--adapter", f"a={plain}", "--adapter", f"a={base}"], "twice"),
        (["--adapter", f"a={plain}", "--name", "a"], "name of its own"),
        (["--api-key", ""], "not empty"),
        (["--allow-origin", "example.com"], "like https://example.com"),
        (["--cache-size", "lots"], "like 500MB"),
    ):
        status, _, error = run_cli("serve", base, "--port", 0, *arguments)
        assert status == 1 and message in error


def test_it_warns_before_it_is_opened_wider_without_a_key(run_cli, tmp_path, monkeypatch):
    """The model is missing, so it never listens."""
    monkeypatch.delenv("LMKIN_API_KEY", raising=False)
    wide = ("serve", tmp_path, "--port", 0, "--host", "0.0.0.0")
    assert "Anyone who can reach" in run_cli(*wide)[2]
    assert "Anyone" not in run_cli(*wide, "--api-key", "k")[2] + run_cli(*wide[:4])[2]


def test_the_command_serves_a_low_bit_folder_until_sigterm(base, tmp_path, run_cli, monkeypatch):
    assert run_cli("quantize", base, tmp_path / "low", "--low-bit", "sym_int4")[0] == 0
    monkeypatch.setenv("LMKIN_API_KEY", "another, key\r\nsecret\n")
    command = [sys.executable, "-m", "lmkin", "serve", tmp_path / "low", "--port", "0", "--name", "base"]
    command += ["--allow-origin", "HTTPS://App.example:443/"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            url = next(filter(None, (re.search(r"http://127.0.0.1:\d+/v1", line) for line in process.stderr)))[0]
            with pytest.raises(openai.AuthenticationError):
                connect(url).models.list()
            assert connect(url, "another, key").models.list(extra_headers={"Origin": "https://app.example"}).data
            stream = connect(url, "secret").chat.completions.create(**ASK, max_tokens=30, stream=True)
            process.send_signal(signal.SIGTERM)
            assert list(stream)[-1].choices[0].finish_reason
            assert (process.wait(60), process.stderr.read()) == (0, "")
        finally:
            process.kill()
