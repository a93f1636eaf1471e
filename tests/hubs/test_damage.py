"""Damaged downloads, refusals, Ctrl-C, and caches that other tools filled."""

import os
import shutil
import signal
import subprocess
import sys
import time

import pytest
import torch
from huggingface_hub import snapshot_download

import lmkin
from lmkin.errors import HubError
from lmkin.host.resolve import resolve
from lmkin.hubs import Access, ledger
from tests.hubs.servers import QWEN, SHARD
from tests.support import checkpoint, write_llama

OFFLINE = Access(local_files_only=True)
RIGHT = (checkpoint("qwen-7b") / SHARD).read_bytes()


@pytest.fixture(autouse=True)
def quick_retries(monkeypatch):
    monkeypatch.setattr("modelscope_hub._download.DOWNLOAD_INTEGRITY_RETRY_BACKOFF", 0)


def fill_cache(server, model_id, **patterns):
    return snapshot_download(model_id, endpoint=server.url, cache_dir=os.environ["HF_HUB_CACHE"], **patterns)


def test_a_shard_with_wrong_bytes_is_fetched_again_and_checked_only_once(server, hub, monkeypatch):
    server.garbled[SHARD] = 1
    assert (resolve("qwen-7b", hub=hub).folder / SHARD).read_bytes() == RIGHT
    assert server.downloads.count(SHARD) == 2
    monkeypatch.setattr(ledger, "hashlib", None)
    resolve("qwen-7b", hub=hub)


def test_a_shard_that_is_always_wrong_is_named_and_not_kept(server, hub, tmp_path):
    server.garbled[SHARD] = 99
    with pytest.raises(HubError, match=rf"{SHARD}.*damaged|damaged.*{SHARD}"):
        resolve("qwen-7b", hub=hub)
    assert not list(tmp_path.rglob(SHARD))


def test_a_shard_that_arrived_in_a_failed_run_is_still_checked(servers):
    server = servers["huggingface"]
    server.garbled[SHARD], server.refused[SHARD.replace("00002", "00001")] = 1, 400
    with pytest.raises(HubError):
        resolve("qwen-7b", hub="huggingface")
    server.refused.clear()
    assert (resolve("qwen-7b", hub="huggingface").folder / SHARD).read_bytes() == RIGHT


@pytest.mark.parametrize("unseen", [False, True])
def test_a_shard_that_changed_in_the_cache(server, hub, unseen):
    path = resolve("qwen-7b", hub=hub).folder / SHARD
    written = path.stat().st_mtime_ns
    path.write_bytes(RIGHT[:-8] + bytes(8))
    os.utime(path, ns=(written, written if unseen else written + 10**9))
    if not unseen:
        with pytest.raises(HubError, match=f"has a damaged {SHARD}"):
            resolve("qwen-7b", hub=hub, access=OFFLINE)
    resolve("qwen-7b", hub=hub, access=Access(refresh=unseen))
    assert path.read_bytes() == RIGHT


@pytest.mark.parametrize("name", ["config.json", SHARD])
def test_a_refusal_is_no_connection_problem(server, hub, name):
    server.refused[name] = 403
    with pytest.raises(HubError, match=r"access.*log in") as raised:
        resolve("qwen-7b", hub=hub)
    assert "connection" not in str(raised.value)


@pytest.mark.skipif(os.name != "posix", reason="sends a signal")
def test_ctrl_c_ends_a_download_that_has_stalled(server, hub, tmp_path):
    server.stalled.add(SHARD)
    command = [sys.executable, "-m", "lmkin", "download", "qwen-7b", "--hub", hub]
    with subprocess.Popen(
        command, stderr=subprocess.PIPE, preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)
    ) as process:
        while SHARD not in server.downloads and process.poll() is None:
            time.sleep(0.02)
        process.send_signal(signal.SIGINT)
        errors = process.communicate()[1]
    assert process.returncode == 130 and b"Traceback" not in errors
    assert server.downloads.count(SHARD) == 1, "it sat out the client's timeout, and asked again"
    assert not list(tmp_path.glob("hf/*/blobs/*.incomplete"))


def test_a_cache_without_the_licence_opens_offline(servers):
    server = servers["huggingface"]
    server.publish("Qwen/Qwen-7B", checkpoint("qwen-7b"), LICENSE=b"terms", **{"requirements.txt": b"torch"})
    fill_cache(server, "Qwen/Qwen-7B", ignore_patterns=["LICENSE", "*.txt"])
    folder = resolve("qwen-7b", access=OFFLINE).folder
    (folder / "generation_config.json").unlink()
    with pytest.raises(HubError, match=r"lacks generation_config\.json"):
        resolve("qwen-7b", access=OFFLINE)
    assert (resolve("qwen-7b").folder / "LICENSE").is_file()


@pytest.mark.parametrize("offline", [False, True])
def test_a_cache_of_the_other_format_is_used(servers, tmp_path, offline):
    server, folder = servers["huggingface"], write_llama(tmp_path / "both", max_shard_size="200KB")
    tensors = lmkin.get_model_tokenizer(folder)[0].state_dict()
    torch.save(tensors, folder / "pytorch_model.bin")
    server.publish("someone/both", folder)
    fill_cache(server, "someone/both", ignore_patterns="*.safetensors")
    server.downloads.clear()
    model = lmkin.get_model_tokenizer("someone/both", local_files_only=offline)[0]
    torch.testing.assert_close(model.state_dict(), tensors)
    assert not server.downloads


def test_a_cache_under_a_former_id_is_used(servers):
    servers["huggingface"].publish("THUDM/chatglm2-6b", checkpoint("chatglm2-6b"))
    folder = fill_cache(servers["huggingface"], "THUDM/chatglm2-6b")
    assert str(resolve("chatglm2-6b", access=OFFLINE).folder) == str(resolve("chatglm2-6b").folder) == folder


def test_an_old_sdks_folder_serves_only_its_own_revision(servers, tmp_path):
    old = shutil.copytree(checkpoint("qwen-7b"), tmp_path / "ms" / "models" / QWEN["modelscope"][0])
    (old / ".mv").write_text("Revision:master,CreatedAt:1700000000")
    (old / SHARD).write_bytes(RIGHT[:-8] + bytes(8))
    before = {file.name: file.read_bytes() for file in old.iterdir()}
    assert resolve("qwen-7b", hub="modelscope", revision="master", access=OFFLINE).folder == old
    with pytest.raises(HubError, match="no complete copy"):
        resolve("qwen-7b", hub="modelscope", access=OFFLINE)
    pinned = resolve("qwen-7b", hub="modelscope").folder
    assert (pinned / SHARD).read_bytes() == RIGHT
    assert {file.name: file.read_bytes() for file in old.iterdir()} == before
    assert resolve("qwen-7b", hub="modelscope", access=OFFLINE).folder == pinned


def test_an_id_is_not_pinned_as_its_name_is(servers):
    servers["modelscope"].publish(QWEN["modelscope"][0], checkpoint("qwen-7b"), "master")
    assert resolve("Qwen/Qwen-7B", hub="modelscope").revision == "master"
    assert resolve("qwen-7b", hub="modelscope").revision == "v1.0.0"
