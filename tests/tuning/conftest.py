import pytest

from tests.support import write_llama
from tests.tuning.helpers import write_examples


@pytest.fixture
def data(tmp_path):
    return write_examples(tmp_path / "examples.jsonl")


@pytest.fixture(scope="session")
def llama(tmp_path_factory):
    return write_llama(tmp_path_factory.mktemp("llama"))
