"""A float model on the engine: with no flag, from its mapped files, and with neither torch nor transformers."""

import json
import shutil
import subprocess
import sys

import numpy as np
import psutil
import pytest
import torch
from safetensors.torch import load_file, save_file

import lmkin
from lmkin.adapters.record import AdapterRecord, write_record
from lmkin.chat import Conversation
from lmkin.checkpoints.fingerprint import fingerprint
from lmkin.checkpoints.jsonfile import write_json
from lmkin.engine.step import Feed
from lmkin.errors import CheckpointError
from lmkin.generation import accelerators
from lmkin.generation.opening import open_models
from lmkin.generation.plan import make_plan
from lmkin.host.resolve import resolve
from lmkin.loading.trust import trusted_network
from tests.families import current
from tests.families.modern import CONFIGS, write_modern
from tests.generation.support import TEMPLATE, write_adapter, write_chat_model
from tests.support import ALL_VARIANTS, ROOT, checkpoint, edit_json, load_for_inference, read

FLOAT_VARIANTS = [one for one in ALL_VARIANTS if one not in ("chatglm-6b", "chatglm2-6b-int4")]
IDS = list(range(3, 43))


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return write_chat_model(tmp_path_factory.mktemp("base"))


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    modern = {name: write_modern(tmp_path_factory.mktemp(name), name) for name in CONFIGS}
    for folder in modern.values():
        (folder / "chat_template.jinja").write_text(TEMPLATE)
    return modern | {variant: checkpoint(variant) for variant in FLOAT_VARIANTS}


def engine_logits(model, cache_dtype="float32"):
    return model.backend.step([Feed(model.backend.new_cache(cache_dtype), IDS, len(IDS), model.adapter, len(IDS))])[0]


def true_logits(folder, adapter=None):
    with torch.no_grad():
        return load_for_inference(folder, adapter, dtype="float32")[0](torch.tensor([IDS])).logits[0].numpy()


def stored_as(dtype, source, target):
    file = shutil.copytree(source, target) / "model.safetensors"
    save_file({name: one.to(dtype) for name, one in load_file(file).items()}, file, {"format": "pt"})
    return target


@pytest.mark.parametrize("name", [*CONFIGS, *FLOAT_VARIANTS])
def test_logits_are_those_of_transformers_in_float32(folders, name):
    (model,) = open_models(folders[name])
    np.testing.assert_allclose(engine_logits(model), true_logits(folders[name]), atol=2e-4)


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
def test_each_dtype_is_read_as_it_is_stored_and_takes_an_adapter(base, tmp_path, dtype):
    folder = stored_as(getattr(torch, dtype), base, tmp_path / "model")
    (model,) = open_models(folder, [adapter := write_adapter(folder, tmp_path / "adapter")])
    wanted = true_logits(folder, adapter)
    assert model.runs_on.startswith(dtype)
    np.testing.assert_allclose(engine_logits(model), wanted, atol=1e-4)
    assert (engine_logits(model, model.cache_dtype) - wanted).std() < 2e-3 * wanted.std()


@pytest.mark.skipif(sys.platform != "linux", reason="reads the process's maps")
def test_all_the_matrices_of_a_file_share_one_map(base, tmp_path):
    folder, process = stored_as(torch.float16, base, tmp_path / "model"), psutil.Process()
    (model,) = open_models(folder)
    assert sum(one.path.startswith(str(folder)) for one in process.memory_maps(grouped=False)) == 1
    assert np.isfinite(engine_logits(model)).all()


def test_a_folder_with_float_and_low_bit_layers_runs_on_the_engine(base, tmp_path):
    lmkin.quantize(base, tmp_path / "mixed", low_bit="sym_int8", keep_float=["down_proj", "k_proj"])
    (model,) = open_models(tmp_path / "mixed")
    assert model.module is None and (engine_logits(model) - true_logits(base)).std() < 0.03 * true_logits(base).std()


def test_weights_that_are_no_numbers_give_an_error_and_no_reply(base, tmp_path):
    tensors = load_file(file := shutil.copytree(base, tmp_path / "model") / "model.safetensors")
    tensors["model.layers.0.mlp.up_proj.weight"][3, 4] = torch.nan
    save_file(tensors, file, {"format": "pt"})
    with pytest.raises(CheckpointError, match=r"NaN|not numbers"):
        Conversation.open(file.parent).reply("Hello", max_new_tokens=2)


def test_no_job_imports_torch_or_transformers_for_any_family(folders, base, tmp_path):
    (tmp_path / "in.jsonl").write_text(json.dumps({"prompt": "say cat", "completion": "the cat sat"}))
    write_adapter(base, tmp_path / "first")
    merged = lmkin.merge_adapter(base, tmp_path / "first", tmp_path / "merged").folder
    write_record(write_adapter(merged, tmp_path / "second", 1), AdapterRecord(fingerprint=fingerprint(merged)))
    (tmp_path / "second" / "chat_template.jinja").write_text(TEMPLATE + " ")
    code = """
import http.client, json, sys, threading, urllib.parse
import lmkin, lmkin.cli, lmkin.generation.accelerators as accelerators
accelerators._DEVICE_FILES = ()
def run(*arguments):
    sys.argv = ["lmkin", *arguments]
    try:
        lmkin.cli.main()
    except SystemExit as leaving:
        assert not leaving.code, arguments
    assert not {"torch", "transformers"} & sys.modules.keys(), arguments
data, merged, adapter, *folders = sys.argv[1:]
run("chat", merged, "--adapter", adapter, "--prompt", "Hello", "--max-new-tokens", "2")
run("eval", folders[0], data)
run("batch", folders[0], data, data + ".out.jsonl", "--max-new-tokens", "2")
for folder in folders:
    run("chat", folder, "--prompt", "Hello", "--max-new-tokens", "2")
from lmkin.serving.server import Server
run_server = Server.run
def ask_once(server):
    def ask():
        try:
            body = json.dumps({"model": "m", "messages": [{"role": "user", "content": "Hi"}], "max_tokens": 2})
            address = urllib.parse.urlsplit(server.url)
            client = http.client.HTTPConnection(address.hostname, address.port)
            client.request("POST", "/v1/chat/completions", body, {"Content-Type": "application/json"})
            statuses.append(client.getresponse().status)
        finally:
            server.stop()
    threading.Thread(target=ask).start()
    run_server(server)
Server.run, statuses = ask_once, []
run("serve", folders[0], "--port", "0", "--name", "m")
assert statuses == [200]
"""
    command = [sys.executable, "-c", code, tmp_path / "in.jsonl", merged, tmp_path / "second", base, *folders.values()]
    done = subprocess.run(command, capture_output=True)
    assert done.returncode == 0, done.stderr[-2000:]


def test_it_goes_to_a_gpu_where_there_may_be_one(base, tmp_path, monkeypatch):
    monkeypatch.setattr("lmkin.modeling.devices.stays_on_cpu", lambda device_map: False)
    assert make_plan(base).reason == "it runs on the GPU" and make_plan(base, low_bit="sym_int4").on_engine
    monkeypatch.delitem(sys.modules, "torch")
    monkeypatch.setattr(sys, "platform", "linux")
    for build, file, wanted in [
        ("+cu130", base, True),
        ("", base, True),
        ("", tmp_path / "no", False),
        ("+cpu", base, False),
    ]:
        monkeypatch.setattr(accelerators, "version", lambda name, build=build: "2.13.0" + build)
        monkeypatch.setattr(accelerators, "_DEVICE_FILES", (file,))
        assert accelerators.may_have_accelerator() == wanted


@pytest.mark.parametrize(
    ("name", "keys"),
    [
        ("qwen3", {"partial_rotary_factor": 0.5}),
        ("mistral", {"sliding_window": 4, "use_sliding_window": False}),
        ("mixtral", {"sliding_window": 4, "max_window_layers": 1}),
        ("phi3", {"sliding_window": 4, "layer_types": ["full_attention", "sliding_attention"]}),
    ],
)
def test_a_key_that_the_class_reads_otherwise_keeps_the_model_with_transformers(folders, tmp_path, name, keys):
    edit_json(shutil.copytree(folders[name], tmp_path / "model") / "config.json", **keys)
    assert f"{[*keys][-1]}=" in make_plan(tmp_path / "model").reason


def test_the_families_usual_configs_need_no_comparison(tmp_path, monkeypatch):
    monkeypatch.setattr("lmkin.modeling.description_check.why_untrusted", lambda resolved: "it was compared")
    for name, config in (CONFIGS | current.CONFIGS | read(ROOT / "tests/data/modern-configs.json")).items():
        write_json(tmp_path / "config.json", config)
        assert not isinstance(trusted_network(resolve(tmp_path)), str), name
