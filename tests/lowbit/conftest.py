import pytest

from lmkin.engine import native
from tests.support import write_llama


@pytest.fixture(params=[name for name in native.instruction_sets() if name != native.REFERENCE])
def instruction_set(request, monkeypatch):
    """Forces each native path that this CPU has, in turn."""
    monkeypatch.setenv("LMKIN_INSTRUCTION_SET", request.param)
    return request.param


@pytest.fixture(scope="session")
def llama(tmp_path_factory):
    return write_llama(tmp_path_factory.mktemp("llama"))
