"""The plan is made before any weight is read, and chat, eval and `runtime_info` all go by it."""

import json
import subprocess
import sys

import pytest

import lmkin
from lmkin import lowbit
from lmkin.generation import opening
from lmkin.generation.plan import make_plan
from tests.generation.support import write_adapter, write_chat_model
from tests.support import load_for_inference

ADAPTERS = {
    "none": (None, ""),
    "lora": ({}, ""),
    "dora": ({"use_dora": True}, "DoRA"),
    "whole head": ({"modules_to_save": ["lm_head"]}, "whole tensors"),
}


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return write_chat_model(tmp_path_factory.mktemp("base"))


@pytest.fixture(scope="module")
def saved(base, tmp_path_factory):
    folder = tmp_path_factory.mktemp("saved")
    lowbit.AutoModelForCausalLM.from_pretrained(base, load_in_low_bit="sym_int8").save_low_bit(folder)
    return folder


@pytest.mark.parametrize("is_saved", [True, False])
@pytest.mark.parametrize("kind", ADAPTERS)
def test_the_weights_are_read_once_on_the_planned_path(kind, is_saved, base, saved, tmp_path, monkeypatch):
    from lmkin.loading import low_bit

    options, cause = ADAPTERS[kind]
    adapter = None if options is None else write_adapter(base, tmp_path / "adapter", **options)
    model, asked = (saved, None) if is_saved else (base, "sym_int8")
    reads = []
    for module, name in [(opening, "open_stepper"), (low_bit, "convert")]:
        read = getattr(module, name)
        monkeypatch.setattr(module, name, lambda *given, read=read, name=name: reads.append(name) or read(*given))
    plan = make_plan(model, [adapter], low_bit=asked)
    assert not reads and cause in plan.reason and plan.on_engine == (not cause)
    opening.open_models(model, [adapter], low_bit=asked)
    assert reads == ["convert" if cause else "open_stepper"]
    module, _ = load_for_inference(model, adapter, low_bit=asked)
    assert (lowbit.runtime_info(module).path == "fast") == plan.on_engine


def test_the_plan_gives_each_tensors_type(base):
    types = make_plan(base, low_bit="iq4_nl").types.by_name()
    assert types["model.layers.1.mlp.up_proj.weight"].name == "iq4_nl" and types["model.embed_tokens.weight"] is None


def test_eval_on_the_engine_needs_no_torch_and_gives_the_ordinary_paths_figures(base, saved, tmp_path, monkeypatch):
    adapter, data = write_adapter(base, tmp_path / "adapter"), tmp_path / "data.jsonl"
    records = [{"prompt": "say cat", "completion": "the cat sat"}, {"text": "The dog sat on the mat. " * 60}]
    data.write_text("\n".join(map(json.dumps, records)))
    arguments = ["eval", saved, data, "--adapter", adapter, "--reference", saved, "--json"]
    done = subprocess.run([sys.executable, "-X", "importtime", "-m", "lmkin", *arguments], capture_output=True)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.decode().splitlines()}
    assert done.returncode == 0 and "numpy" in imported and imported.isdisjoint({"torch", "transformers", "peft"})

    monkeypatch.setenv("LMKIN_FAST_PATH", "0")
    assert "switched off" in make_plan(saved).reason
    found, ordinary = json.loads(done.stdout), lmkin.evaluate(saved, data, adapter=adapter, reference=saved)
    assert found.pop("top1_agreement") == pytest.approx(ordinary.pop("top1_agreement"), abs=0.02)
    assert found == pytest.approx(ordinary, rel=0.01)
