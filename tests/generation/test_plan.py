"""The plan is made before any weight is read, and chat, eval and `runtime_info` all go by it."""

import json
import subprocess
import sys

import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from transformers import AutoModelForCausalLM

import lmkin
from lmkin import lowbit
from lmkin.generation import opening
from lmkin.generation.plan import make_plan
from tests.generation.support import write_adapter, write_chat_model
from tests.support import checkpoint, load_for_inference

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


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize("whole", [["lm_head"], ["lm_head", "embed_tokens"]])
@torch.no_grad()
def test_an_adapters_own_head_takes_the_place_of_a_low_bit_one(tied, whole, tmp_path):
    base, ids = write_chat_model(tmp_path / "base", tie_word_embeddings=tied), torch.arange(9)[None]
    adapter = write_adapter(base, tmp_path / "adapter", modules_to_save=whole)
    wanted = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(base), adapter)(ids).logits
    tuned, plain = opening.open_models(base, [adapter, None], low_bit="sym_int8")
    assert (tuned.module(ids).logits - wanted).norm() < 0.05 * wanted.norm()
    untouched = AutoModelForCausalLM.from_pretrained(base)(ids).logits
    assert (plain.module(ids).logits - untouched).norm() < 0.05 * untouched.norm()


def test_an_adapters_own_head_is_refused_where_the_low_bit_one_is_normalised(tmp_path):
    model = lmkin.get_model_tokenizer(checkpoint("baichuan2-7b"), "float32")[0]
    get_peft_model(model, LoraConfig(target_modules=["W_pack"], modules_to_save=["lm_head"])).save_pretrained(tmp_path)
    with pytest.raises(lmkin.LmkinError, match="replaces lm_head, which is low-bit"):
        opening.open_models(checkpoint("baichuan2-7b"), [tmp_path], low_bit="sym_int8")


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

    monkeypatch.setenv("LMKIN_INSTRUCTION_SET", "reference")
    assert not make_plan(saved).on_engine
    found, ordinary = json.loads(done.stdout), lmkin.evaluate(saved, data, adapter=adapter, reference=saved)
    assert found.pop("top1_agreement") == pytest.approx(ordinary.pop("top1_agreement"), abs=0.02)
    assert found == pytest.approx(ordinary, rel=0.01)
