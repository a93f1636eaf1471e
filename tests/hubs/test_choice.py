"""Which hub hears of a name, and mirrors that serve only part of a hub."""

import pytest

from lmkin import hubs
from lmkin.errors import HubError, LmkinError
from lmkin.host.resolve import resolve
from lmkin.hubs import fetching
from tests.hubs.servers import SHARD
from tests.hubs.test_hubs import files_in
from tests.support import checkpoint, copy_of

ADAPTER = checkpoint("qwen-7b").parent / "lora-default"


@pytest.mark.parametrize("trouble", ["absent", "gated", "hanging"])
def test_an_id_that_no_plugin_pairs_stays_with_one_hub(servers, trouble, monkeypatch):
    monkeypatch.setattr(fetching, "_PATIENCE_SECONDS", 0.3 if trouble == "hanging" else 30)
    first, other = servers.values()
    for server in (other, *([first] if trouble == "gated" else [])):
        server.publish("acme/model", checkpoint("qwen-7b"))
        server.publish("acme/adapter", ADAPTER)
    first.gated, first.hanging = {"acme/model", "acme/adapter"}, trouble == "hanging"
    for fetch, name in ((resolve, "acme/model"), (resolve, "acme/model:Q4_0"), (hubs.fetch_adapter, "acme/adapter")):
        with pytest.raises(HubError, match="--hub modelscope"):
            fetch(name)
    assert not other.requests
    assert resolve("acme/model", hub="modelscope").hub == "modelscope"
    with pytest.raises(HubError):  # Nor does the other hub's cache stand in.
        resolve("acme/model")


def test_a_mistyped_folder_is_told_to_no_hub(servers, tmp_path, monkeypatch, run_cli):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "acme").mkdir()
    for fetch in (resolve, hubs.fetch_adapter):
        for name in ("acme/model", "out/secret"):
            with pytest.raises(LmkinError, match=f"{name} is not there"):
                fetch(name)
    assert run_cli("info", "acme/model")[0] == 1
    assert not any(server.requests for server in servers.values())
    servers["huggingface"].publish("acme/model", checkpoint("qwen-7b"))
    assert resolve("acme/model", hub="huggingface").folder == resolve("acme/model").folder


@pytest.mark.parametrize(
    "unserved", [{"tree"}, {"tree", "siblings"}, {"tree", "revision"}], ids=lambda names: min(names)
)
def test_a_mirror_that_lists_no_files(servers, unserved):
    mirror = servers["huggingface"]
    mirror.unserved = unserved
    mirror.publish("acme/model", checkpoint("qwen-7b"))
    folder = resolve("acme/model").folder
    assert files_in(folder) == files_in(checkpoint("qwen-7b"))
    assert (folder / SHARD).read_bytes() == (checkpoint("qwen-7b") / SHARD).read_bytes()
    mirror.requests.clear()
    assert resolve("acme/model").folder == folder and not mirror.requests
    with pytest.raises(HubError, match="acme/other was not found"):
        resolve("acme/other")


def test_what_a_mirror_lacks_is_named(servers):
    mirror = servers["huggingface"]
    mirror.publish("acme/model", checkpoint("qwen-7b"))
    mirror.refused[SHARD] = 404
    with pytest.raises(HubError, match=f"lists {SHARD} .* HTTP 404"):
        resolve("acme/model")
    mirror.unserved = {"tree", "siblings"}
    with pytest.raises(HubError, match="HTTP 404 when asked for the list of its files") as raised:
        resolve("acme/model:Q4_0")
    assert str(raised.value).isascii()


def test_a_folder_under_a_registered_name_is_not_passed_over(servers, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    folder = copy_of("qwen-7b", tmp_path / "qwen-7b")
    with pytest.raises(LmkinError, match=r"\./qwen-7b for the folder, or qwen:qwen-7b"):
        resolve("qwen-7b")
    assert resolve("./qwen-7b").folder == resolve("qwen-7b", model_dir="qwen-7b").folder == folder
    assert resolve("qwen:qwen-7b").hub == "huggingface"
