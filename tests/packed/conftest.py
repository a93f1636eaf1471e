import functools

import pytest

import lmkin
from tests.export.llama_cpp import run_llama_cpp
from tests.support import write_llama


@pytest.fixture(scope="session")
def gguf_of(tmp_path_factory):
    """A small Llama in float16, or in a type that the real llama-quantize has written. K types need rows of 256."""
    place = tmp_path_factory.mktemp("gguf")
    sizes = {"hidden_size": 256, "intermediate_size": 256, "initializer_range": 0.05}
    source = write_llama(place / "model", **sizes)
    lmkin.export_model("llama2-7b-chat", place / "F16.gguf", "gguf", model_dir=source)

    @functools.cache
    def file_in(kind):
        if kind != "F16":
            run_llama_cpp("llama-quantize", place / "F16.gguf", place / f"{kind}.gguf", kind, 1)
        return place / f"{kind}.gguf"

    return file_in
