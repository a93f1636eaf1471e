import os

import pytest
from hypothesis import HealthCheck, settings

# Only Hugging Face is ever reached, and only by tests marked real_model. Hub tests set their own loopback servers.
os.environ["LMKIN_HUB"] = "huggingface"
os.environ["MODELSCOPE_ENDPOINT"] = "http://127.0.0.1:9"
os.environ["MODELSCOPE_DOWNLOAD_INTRA_CLOUD"] = "false"
if "PYTEST_XDIST_WORKER" in os.environ:
    os.environ.setdefault("OMP_NUM_THREADS", "1")

# This imports torch, which reads the number of threads once.
from lmkin.compat.bitsandbytes import import_bitsandbytes

import_bitsandbytes()

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


@pytest.fixture
def register():
    """Registers a plugin from code for one test."""
    import lmkin

    names = []
    yield lambda plugin, name=None: names.append(lmkin.register_plugin(plugin, name))
    for name in names:
        lmkin.unregister_plugin(name)


@pytest.fixture
def through_transformers(monkeypatch):
    """Keeps every model off the engine."""
    monkeypatch.setenv("LMKIN_FAST_PATH", "0")


@pytest.fixture
def run_cli(monkeypatch, capsys):
    """Runs the command in this process, and gives its exit status, standard output and standard error."""
    import io
    import logging

    from lmkin.cli import main

    logger = logging.getLogger("lmkin")
    for setting in ("handlers", "level", "propagate"):
        monkeypatch.setattr(logger, setting, getattr(logger, setting))

    def run(*arguments, stdin=b""):
        monkeypatch.setattr("sys.argv", ["lmkin", *map(str, arguments)])
        monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(stdin)))
        capsys.readouterr()
        with pytest.raises(SystemExit) as leaving:
            main()
        return (leaving.value.code or 0, *capsys.readouterr())

    return run


def pytest_runtest_setup(item):
    if marker := item.get_closest_marker("gpu"):
        import torch

        if not (torch.cuda.is_available() or marker.kwargs.get("also_on_cpu") or os.getenv("LMKIN_GPU_TESTS_ON_CPU")):
            pytest.skip("there is no GPU")


def pytest_collection_modifyitems(items):
    """The longest test starts first, so that the other workers finish the rest meanwhile."""
    items.sort(key=lambda item: item.path.name != "test_journey.py")
