import functools

import pytest

from tests.merging.models import load, train, write_base


@pytest.fixture(scope="session")
def base(tmp_path_factory):
    """The folder of a tiny model, by name. Shared between tests, so never changed."""
    return functools.cache(lambda name: write_base(name, tmp_path_factory.mktemp(name)))


@pytest.fixture
def adapter(base, tmp_path):
    """The folder of a plain adapter for the Llama."""
    train(load(base("llama")), tmp_path / "adapter", target_modules=["q_proj", "v_proj"], task_type="CAUSAL_LM")
    return tmp_path / "adapter"
