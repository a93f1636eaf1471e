import pytest

from lmkin.testing import FamilyChecks, write_tiny_checkpoint

CONFIG = {"model_type": "wren", "vocab_size": 288, "width": 64, "floors": 2, "heads": 4, "kv_heads": 2, "context": 256}
SPECIAL_TOKENS = ("<|over|>", "<|turn|>")


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_tiny_checkpoint(tmp_path_factory.mktemp("wren"), CONFIG, SPECIAL_TOKENS)


class TestWren(FamilyChecks):
    pass
