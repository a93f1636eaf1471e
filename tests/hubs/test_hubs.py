"""The real hub clients, against servers on the loopback address."""

import json
import sys
from pathlib import Path

import pytest
import torch

import lmkin
from lmkin import hubs
from lmkin.errors import HubError
from lmkin.host.resolve import resolve
from lmkin.hubs import fetching
from tests.hubs.servers import QWEN, SHARD
from tests.support import checkpoint, expected_tensors, write_llama


def files_in(folder):
    return {path.name for path in Path(folder).iterdir() if not path.name.startswith(".")}


def test_each_hub_is_asked_for_its_own_id_and_revision_and_only_what_is_needed(servers, hub, capsys):
    model, _, folder = lmkin.get_model_tokenizer("qwen-7b", "float32", hub=hub, trust_remote_code=True)
    expected = expected_tensors("qwen-7b")
    torch.testing.assert_close(model(expected["input_ids"]).logits, expected["logits"], atol=1e-4, rtol=0)
    assert files_in(folder) == set(servers[hub].downloads) == files_in(checkpoint("qwen-7b"))
    assert [name for name, server in servers.items() if server.requests] == [hub]
    output, progress = capsys.readouterr()
    assert not output and f"Using {QWEN[hub][0]} from" in progress and f"revision {Path(folder).name}" in progress


@pytest.mark.parametrize("terminal", [False, True])
def test_progress_bars_go_only_to_a_terminal(server, hub, run_cli, monkeypatch, terminal):
    monkeypatch.setattr(type(sys.stderr), "isatty", lambda stream: terminal and stream is sys.stderr)
    status, output, progress = run_cli("download", "qwen-7b", "--hub", hub)
    assert status == 0 and (Path(output.strip()) / SHARD).is_file()
    assert "%|" in progress if terminal else len(progress.splitlines()) == 1


def test_bin_files_are_fetched_when_there_is_nothing_else(server, hub):
    server.publish("someone/tuned", checkpoint("baichuan2-13b"), **{"training_args.bin": b"pickle"})
    resolved = resolve("someone/tuned", hub=hub)
    assert resolved.model_type == "baichuan2-13b-chat"
    assert files_in(resolved.folder) == files_in(checkpoint("baichuan2-13b"))


def test_no_weights_without_load_model(server, hub):
    model, tokenizer, _ = lmkin.get_model_tokenizer("qwen-7b", load_model=False, hub=hub)
    assert model is None and tokenizer.eos_token == "<|endoftext|>"
    assert not [name for name in server.downloads if name.endswith((".safetensors", ".bin"))]
    assert (resolve("qwen-7b", hub=hub).folder / SHARD).is_file()


def test_a_revision_replaces_the_plugins(server, hub):
    server.publish(QWEN[hub][0], checkpoint("qwen-7b-aug2023"), "august")
    assert "n_embd" in resolve("qwen-7b", hub=hub, revision="august").config
    assert "n_embd" not in resolve("qwen-7b", hub=hub).config
    with pytest.raises(HubError, match="revision 'nope'"):
        resolve("qwen-7b", hub=hub, revision="nope")


def test_an_interrupted_download_is_not_used_and_then_completed(server, hub, monkeypatch):
    server.cut.add(SHARD)
    with pytest.raises(HubError, match="try again"):
        resolve("qwen-7b", hub=hub)
    with pytest.raises(HubError, match="no complete copy"):
        resolve("qwen-7b", hub=hub, access=hubs.Access(local_files_only=True))
    server.cut.clear()
    server.downloads.clear()
    assert (resolve("qwen-7b", hub=hub).folder / SHARD).read_bytes() == (checkpoint("qwen-7b") / SHARD).read_bytes()
    assert SHARD in server.downloads and "qwen.tiktoken" not in server.downloads


@pytest.mark.parametrize("name", [SHARD, "generation_config.json"])
@pytest.mark.parametrize("damage", ["removed", "cut"])
def test_a_damaged_cache_is_mended(server, hub, name, damage):
    path = resolve("qwen-7b", hub=hub).folder / name
    if damage == "removed":
        path.resolve().unlink()
        path.unlink(missing_ok=True)
    else:
        path.write_bytes(path.read_bytes()[:20])
    server.downloads.clear()
    assert (resolve("qwen-7b", hub=hub).folder / name).read_bytes() == (checkpoint("qwen-7b") / name).read_bytes()
    assert server.downloads == [name]


def test_a_full_cache_needs_no_server(servers, hub):
    folder = resolve("qwen-7b", hub=hub).folder
    for server in servers.values():
        server.requests.clear()
        server.hanging = True
    assert resolve("qwen-7b").folder == resolve("qwen-7b", hub=hub).folder == folder
    assert not any(server.requests for server in servers.values())


def test_a_cache_that_another_tool_filled_works_with_the_server_down(server, hub, monkeypatch, tmp_path, caplog):
    folder = resolve("qwen-7b", hub=hub).folder
    for record in (*tmp_path.rglob(".lmkin-listing"), *tmp_path.glob("hf/*/trees/*.json")):
        record.unlink()
    monkeypatch.setattr(fetching, "_PATIENCE_WITH_A_CACHE_SECONDS", 0.3)
    server.hanging = True
    assert resolve("qwen-7b").folder == folder
    (folder / SHARD).unlink()
    monkeypatch.setattr(fetching, "_PATIENCE_SECONDS", 0.3)
    with pytest.raises(HubError, match="did not answer"):
        resolve("qwen-7b", hub=hub)


def test_download_picks_up_a_change_on_the_hub(server, hub, run_cli):
    run_cli("download", "qwen-7b", "--hub", hub)
    server.publish(QWEN[hub][0], checkpoint("qwen-7b"), QWEN[hub][1], **{"generation_config.json": b'{"top_k": 7}'})
    folder = Path(run_cli("download", "qwen-7b", "--hub", hub)[1].strip())
    assert json.loads((folder / "generation_config.json").read_text()) == {"top_k": 7}


def test_offline_mode(server, hub, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    with pytest.raises(OSError, match="offline mode"):
        lmkin.get_model_tokenizer("qwen-7b", hub=hub)
    assert not server.requests
    monkeypatch.delenv("HF_HUB_OFFLINE")
    folder = resolve("qwen-7b", hub=hub).folder
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    assert resolve("qwen-7b").folder == folder


def test_gated_and_unknown_models(server, hub):
    server.gated.add(QWEN[hub][0])
    with pytest.raises(HubError, match=r"gated.*log in"):
        lmkin.get_model_tokenizer("qwen-7b", hub=hub)
    with pytest.raises(HubError, match="nobody/nothing was not found"):
        lmkin.get_model_tokenizer("nobody/nothing", hub=hub)


def test_token_and_cache_dir_are_used(servers, tmp_path):
    servers["huggingface"].gated.add("Qwen/Qwen-7B")
    options = {"hub": "huggingface", "token": "hf_allowed", "cache_dir": tmp_path / "elsewhere"}
    assert lmkin.get_model_tokenizer("qwen-7b", **options)[2].startswith(str(tmp_path / "elsewhere"))


@pytest.mark.parametrize("trouble", ["down", "hanging", "gated"])
def test_the_other_hub_steps_in(servers, trouble, monkeypatch):
    monkeypatch.setattr(fetching, "_HEAD_START_SECONDS", 0.2)
    first = servers["huggingface"]
    first.hanging, first.gated = trouble == "hanging", {"Qwen/Qwen-7B"}
    if trouble == "down":
        first.stop()
    assert resolve("qwen-7b").hub == "modelscope"


def test_the_order_of_choice(servers, monkeypatch):
    monkeypatch.setenv("LMKIN_HUB", "ModelScope")
    assert resolve("qwen-7b").hub == "modelscope"
    monkeypatch.delenv("LMKIN_HUB")
    assert resolve("qwen-7b").hub == "modelscope" and not servers["huggingface"].requests
    monkeypatch.setenv("LMKIN_HUB", "modelscope")
    assert resolve("qwen-7b", hub="huggingface").hub == "huggingface"
    with pytest.raises(ValueError, match="huggingface or modelscope"):
        resolve("qwen-7b", hub="github")


def test_a_listed_id_is_its_name(servers):
    assert resolve("Qwen/Qwen-7B").model_type == "qwen-7b"


def test_a_plugins_ignore_patterns(servers, register):
    class Plugin:
        @lmkin.hookimpl
        def model_specs(self):
            return [lmkin.ModelSpec(name="mine")]

        @lmkin.hookimpl
        def resolve_model_id(self, hub):
            source = lmkin.ModelSource(model_id="Qwen/Qwen-7B", ignore_patterns=["generation_*"])
            return source if hub == "huggingface" else None

    register(Plugin())
    assert "generation_config.json" not in files_in(resolve("mine").folder)
    with pytest.raises(HubError, match="not on ModelScope"):
        resolve("mine", hub="modelscope")


def test_an_index_cannot_point_outside(server, hub):
    index = json.dumps({"weight_map": {"lm_head.weight": "../../stolen.safetensors"}}).encode()
    server.publish("someone/sly", checkpoint("qwen-7b"), **{"model.safetensors.index.json": index})
    with pytest.raises(ValueError, match="stolen"):
        resolve("someone/sly", hub=hub)


def test_code_is_fetched_and_run_only_when_nothing_else_can_load_it_and_the_user_agrees(server, hub, tmp_path):
    folder = write_llama(tmp_path / "custom")
    config = json.loads((folder / "config.json").read_text())
    auto_map = {"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.OwnModel"}
    (folder / "config.json").write_text(json.dumps({**config, "model_type": f"own_{hub}", "auto_map": auto_map}))
    (folder / "own.py").write_text(
        "from transformers import LlamaConfig, LlamaForCausalLM\n"
        f"class OwnConfig(LlamaConfig):\n    model_type = 'own_{hub}'\n"
        "class OwnModel(LlamaForCausalLM):\n    config_class = OwnConfig\n"
    )
    server.publish("someone/custom", folder)
    with pytest.raises(ValueError, match=r"plugin.*trust_remote_code=True"):
        lmkin.get_model_tokenizer("someone/custom", hub=hub)
    assert {"own.py", "model.safetensors"}.isdisjoint(server.downloads)
    assert type(lmkin.get_model_tokenizer("someone/custom", hub=hub, trust_remote_code=True)[0]).__name__ == "OwnModel"


def test_an_adapter_by_its_hub_id(server, hub):
    folder = checkpoint("qwen-7b").parent / "lora-default"
    server.publish("someone/adapter", folder)
    assert files_in(hubs.fetch_adapter("someone/adapter", hub=hub)) == files_in(folder)


def test_info_says_whether_it_is_cached(server, hub, run_cli):
    assert run_cli("info", "qwen-7b")[1].split()[-2:] == ["cached", "no"] and not server.requests
    run_cli("download", "qwen-7b", "--hub", hub)
    assert f"yes, from {hub}" in run_cli("info", "qwen-7b")[1]


def test_an_adapters_base_comes_from_where_it_was_trained(servers, tmp_path, run_cli):
    (tmp_path / "data.jsonl").write_text('{"prompt": "Hi", "completion": "Yes"}')
    servers["modelscope"].publish(QWEN["modelscope"][0], checkpoint("qwen-7b-aug2023"), "august")
    source = ("--hub", "modelscope", "--revision", "august")
    assert run_cli("tune", "qwen-7b", tmp_path / "data.jsonl", tmp_path / "adapter", "--max-steps", 1, *source)[0] == 0
    chat = ("chat", "qwen-7b", "--adapter", tmp_path / "adapter", "--prompt", "Hi", "--max-new-tokens", 1)
    for command in (chat, ("merge", "qwen-7b", tmp_path / "adapter", tmp_path / "merged")):
        status, _, messages = run_cli(*command)
        assert status == 0 and "from ModelScope, revision august" in messages
    assert run_cli(*chat, "--hub", "huggingface")[0] == 1
