"""What `lmkin info` and the README say works is what works."""

import importlib
import runpy

import pytest
import torch
from transformers import AutoModelForCausalLM

import lmkin
from lmkin import lowbit
from lmkin.host import dispatch
from lmkin.host.resolve import resolve
from lmkin.kit.jobs import jobs_for_name
from lmkin.kit.outlook import jobs_for_folder
from lmkin.testing import write_tiny_checkpoint
from tests.export.test_modern import assert_llama_cpp_gives, stock_logits
from tests.families.modern import CONFIGS, SIZES, write_modern
from tests.support import ALL_VARIANTS, ROOT, accepting, checkpoint


def rows(output):
    return {key: value.strip() for key, _, value in (line.partition("  ") for line in output.splitlines())}


def test_the_readme_and_the_docs_are_up_to_date():
    script = runpy.run_path(str(ROOT / "scripts" / "update_docs.py"))
    assert "| Gemma 3 |" in script["updated"](ROOT / "README.md")
    for page in script["PAGES"]:
        assert script["updated"](page) == page.read_text("utf-8"), "run scripts/update_docs.py"


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("variant", [*ALL_VARIANTS, *CONFIGS])
def test_what_is_said_of_a_name_holds_for_its_folder(variant, tmp_path):
    folder = write_modern(tmp_path / "model", variant) if variant in CONFIGS else checkpoint(variant)
    resolved = resolve(folder)
    named, found = jobs_for_name(resolved.entry), jobs_for_folder(resolved)[1]
    model = lowbit.AutoModelForCausalLM.from_pretrained(folder, load_in_4bit=True)
    assert named.fast_path.works == found.fast_path.works == (lowbit.runtime_info(model).path == "fast")
    for to in ("gguf", "transformers"):
        try:
            written = bool(lmkin.export_model(folder, tmp_path / to, to))
        except lmkin.LmkinError:
            written = False
        needs_consent = to == "gguf" and accepting(folder)["allow_other_ids"]
        is_too_shallow = to == "gguf" and "13b" in variant  # The published ones have the 40 layers that it takes.
        assert ("--allow-other-ids" in getattr(named, to).detail) == needs_consent
        assert ("--allow-other-ids" in getattr(found, to).detail) == (needs_consent and not is_too_shallow)
        assert (getattr(named, to).works and not is_too_shallow) == getattr(found, to).works == written


def test_the_readmes_plugin_is_fast_and_exports(register, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "examples")
    register(importlib.import_module("lmkin_ernie"))
    own = {"head_dim": 32, "rms_norm_eps": 1e-5, "rope_theta": 5e5, "use_bias": False}
    folder = write_tiny_checkpoint(tmp_path / "model", {**SIZES, "model_type": "ernie4_5", **own})
    model, ids = lowbit.AutoModelForCausalLM.from_pretrained(folder, load_in_low_bit="sym_int8"), torch.arange(20)[None]
    with torch.no_grad():
        found, wanted = model(ids).logits, AutoModelForCausalLM.from_pretrained(folder)(ids).logits
    assert lowbit.runtime_info(model).native_passes == 1 and (found - wanted).norm() < 0.05 * wanted.norm()
    assert_llama_cpp_gives(
        file := lmkin.export_model(folder, tmp_path / "a.gguf", "gguf")[0], stock_logits(folder), 0.005
    )
    with torch.no_grad():
        assert (lmkin.get_model_tokenizer(file, "float32")[0](ids).logits - wanted).norm() < 0.005 * wanted.norm()


def test_info_on_names(run_cli):
    facts = rows(run_cli("info", "qwen3-30b-a3b")[1])
    assert facts["fast path"].startswith("yes") and facts["export to gguf"] == "yes, as qwen3moe"
    facts = rows(run_cli("info", "baichuan2-13b")[1])
    assert facts["export to gguf"] == "yes, as baichuan" and "ALiBi" in facts["export to transformers"]


def test_info_and_quantize_say_why_the_path_is_ordinary(run_cli, tmp_path):
    unknown, known = write_modern(tmp_path / "a", "qwen3", qk_clip=2), write_modern(tmp_path / "b", "mixtral")
    facts = rows(run_cli("info", unknown)[1])
    assert "qk_clip" in facts["fast path"] and facts["stored as"] == "float32 (safetensors)"
    assert "qk_clip" in run_cli("quantize", unknown, tmp_path / "c", "--low-bit", "q4_0")[2]
    assert "ordinary" not in run_cli("quantize", known, tmp_path / "d", "--low-bit", "q4_0")[2]
    facts = rows(run_cli("info", tmp_path / "d")[1])
    assert facts["fast path"].startswith("yes") and facts["stored as"].startswith("sym_int4")
    mixed = run_cli("quantize", known, tmp_path / "e", "--low-bit", "q4_0", "--keep-float", "o_proj")[2]
    assert "ordinary" not in mixed and rows(run_cli("info", tmp_path / "e")[1])["fast path"].startswith("yes")


def test_list_takes_words_and_groups_by_family_in_a_terminal(run_cli, monkeypatch):
    lines = run_cli("list", "Qwen3", "30b")[1].splitlines()
    assert [line.split()[0] for line in lines[1:]] == ["qwen3-30b-a3b-base", "qwen3-30b-a3b"]
    assert run_cli("list", "qwen9")[0] == 1
    monkeypatch.setattr("sys.stdout.isatty", lambda: True)
    monkeypatch.setenv("COLUMNS", "120")
    output = run_cli("list")[1]
    assert {entry.name for entry in dispatch.entries()} <= set(output.split()) and output.count("\n") < len(
        dispatch.entries()
    ) / 3
