import pytest

from tests.generation.support import write_adapter, write_chat_model


@pytest.fixture(scope="package")
def base(tmp_path_factory):
    return write_chat_model(tmp_path_factory.mktemp("base"))


@pytest.fixture(scope="package")
def adapters(base, tmp_path_factory):
    folder = tmp_path_factory.mktemp("adapters")
    return {
        "plain": write_adapter(base, folder / "plain"),
        "rows": write_adapter(base, folder / "rows", seed=1, trainable_token_indices=[1, 2]),
    }
