import threading

import pytest

from tests.hubs.servers import QWEN, Hub, HuggingFace, ModelScope
from tests.support import checkpoint

CLUTTER = {
    "modeling_qwen.py": b"raise SystemExit('downloaded code ran')",
    "pytorch_model.bin": b"another format",
    "pytorch_model.bin.index.json": b"{}",
    "consolidated.safetensors": b"the same weights again",
    "onnx/config.json": b"{}",
}


@pytest.fixture
def servers(monkeypatch, tmp_path):
    started = {"huggingface": Hub(HuggingFace), "modelscope": Hub(ModelScope)}
    monkeypatch.delenv("LMKIN_HUB")
    monkeypatch.setenv("HF_ENDPOINT", started["huggingface"].url)
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "hf"))
    monkeypatch.setenv("MODELSCOPE_ENDPOINT", started["modelscope"].url)
    monkeypatch.setenv("MODELSCOPE_HOME", str(tmp_path / "ms-home"))
    monkeypatch.setenv("MODELSCOPE_CACHE", str(tmp_path / "ms"))
    for name, (model_id, revision) in QWEN.items():
        started[name].publish(model_id, checkpoint("qwen-7b"), revision, **CLUTTER)
    yield started
    for server in started.values():
        server.released.set()
    # A request that lmkin gave up on goes on retrying, and its log lines would land in a later test's capture.
    for thread in threading.enumerate():
        if thread.name == "lmkin-hub-listing":
            thread.join(60)
            assert not thread.is_alive()
    for server in started.values():
        server.stop()


@pytest.fixture(params=list(QWEN))
def hub(request):
    return request.param


@pytest.fixture
def server(servers, hub):
    return servers[hub]
