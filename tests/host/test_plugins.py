"""Discovery and dispatch, with plugins that behave and plugins that do not."""

import dataclasses
import sys

import pytest
import torch

import lmkin
from lmkin import ModelSource, ModelSpec, hookimpl
from lmkin.errors import PluginError
from lmkin.host import registry as registry_module
from tests.support import checkpoint, write_llama

GOOD = """
from lmkin import ModelSpec, hookimpl
@hookimpl
def model_specs():
    return [ModelSpec(name="NAME")]
@hookimpl
def lora_targets():
    return ["theirs"]
"""


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Installs a package with an entry point, as far as importlib.metadata can tell."""
    monkeypatch.syspath_prepend(tmp_path)

    def install_package(name, source, entry_name=None):
        (tmp_path / f"{name}.py").write_text(source)
        metadata = tmp_path / f"{name}-1.0.dist-info"
        metadata.mkdir()
        (metadata / "METADATA").write_text(f"Name: {name}\nVersion: 1.0\n")
        (metadata / "entry_points.txt").write_text(f"[lmkin]\n{entry_name or name} = {name}\n")
        monkeypatch.delitem(sys.modules, name, raising=False)
        monkeypatch.setattr(registry_module, "_registry", None)

    return install_package


def names():
    return [spec.name for spec in lmkin.list_models()]


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("import not_installed", "not_installed"),
        ("raise SystemExit('old')", "old"),
        ("def broken(:", "SyntaxError"),
        (GOOD.replace("lora_targets", "lora_target"), "lora_target"),
        (GOOD.replace("lora_targets()", "lora_targets(modeltype)"), "modeltype"),
        (GOOD.replace('[ModelSpec(name="NAME")]', '["NAME"]'), "ModelSpec"),
        (GOOD.replace('[ModelSpec(name="NAME")]', "1 / 0"), "ZeroDivisionError"),
        (GOOD.replace("@hookimpl", ""), "hookimpl"),
    ],
)
def test_a_broken_plugin_is_named_and_the_others_work(install, run_cli, source, cause):
    install("a_broken", source)
    install("z_sound", GOOD.replace("NAME", "sound-1b"))
    status, output, warnings = run_cli("plugins")
    assert status == 0 and "a_broken" in warnings
    assert cause in next(line for line in output.splitlines() if line.startswith("a_broken"))
    assert {"sound-1b", "qwen-7b"} <= set(names()) and "NAME" not in names()
    assert lmkin.lora_targets("sound-1b") == ["theirs"]
    with pytest.raises(ValueError, match="a_broken"):
        lmkin.lora_targets("NAME")


def test_two_claims_on_one_name(install, monkeypatch):
    install("rival", GOOD.replace("NAME", "Qwen_7B"))
    with pytest.raises(PluginError, match="'qwen' and 'rival'"):
        lmkin.get_model_tokenizer("qwen-7b")
    assert lmkin.lora_targets("rival:qwen-7b") == ["theirs"]
    assert lmkin.lora_targets("qwen:qwen-7b") == lmkin.lora_targets("qwen-14b") == ["c_attn"]
    monkeypatch.setenv("LMKIN_DISABLED_PLUGINS", "rival")
    monkeypatch.setattr(registry_module, "_registry", None)
    assert lmkin.lora_targets("qwen-7b") == ["c_attn"]


def test_two_packages_with_one_entry_point_name(install):
    install("another", GOOD.replace("NAME", "other-1b"), entry_name="qwen")
    assert {"other-1b", "qwen-7b"} <= set(names())


def test_registering_from_code_checks_at_once():
    class Misspelt:
        @hookimpl
        def model_spec(self):
            return []

    with pytest.raises(PluginError, match=r"'Misspelt'.*model_spec"):
        lmkin.register_plugin(Misspelt())
    with pytest.raises(PluginError, match="No plugin is called"):
        lmkin.unregister_plugin("Misspelt")


class Tiny:
    def __init__(self, folder):
        self.folder, self.calls = folder, []

    @hookimpl
    def model_specs(self):
        return [ModelSpec(name="tiny", dtype="bfloat16")]

    @hookimpl
    def resolve_model_id(self):
        return ModelSource(model_id=str(self.folder))

    @hookimpl
    def special_tokens(self, model_type):
        self.calls.append(model_type)
        return {"pad_token": "<unk>"}


def test_only_the_owner_is_called_and_defaults_fill_the_rest(register, tmp_path):
    plugin = Tiny(write_llama(tmp_path))
    register(plugin)
    lmkin.get_model_tokenizer(checkpoint("qwen-7b"), load_model=False)
    assert plugin.calls == []
    model, tokenizer, folder = lmkin.get_model_tokenizer("Tiny")
    assert (model.dtype, tokenizer.pad_token, folder) == (torch.bfloat16, "<unk>", str(tmp_path))
    assert plugin.calls == ["tiny"] and lmkin.lora_targets("tiny") == []


def test_a_specific_claim_beats_the_generic_one_and_a_failing_one_is_passed_over(register, tmp_path, caplog):
    class Claims(Tiny):
        @hookimpl
        def identify_model(self, config):
            return "tiny" if config["hidden_size"] == 64 else None

    class Fails:
        @hookimpl
        def identify_model(self, config):
            return config["absent"]

    register(Claims(write_llama(tmp_path)))
    register(Fails())
    assert lmkin.get_model_tokenizer(tmp_path)[0].dtype == torch.bfloat16
    assert "'Fails' failed in identify_model" in caplog.text


def test_a_plugins_own_loader_cannot_leave_a_weight_random(register, tmp_path):
    from safetensors.torch import load_file, save_file
    from transformers import LlamaForCausalLM

    class Lenient(Tiny):
        @hookimpl
        def load_weights(self, model_dir, torch_dtype, model_kwargs):
            return LlamaForCausalLM.from_pretrained(model_dir, dtype=torch_dtype, **model_kwargs)

    register(Lenient(write_llama(tmp_path)))
    assert lmkin.get_model_tokenizer("tiny")[0].dtype == torch.bfloat16
    tensors = load_file(tmp_path / "model.safetensors")
    del tensors["model.norm.weight"]
    save_file(tensors, tmp_path / "model.safetensors")
    with pytest.raises(ValueError, match=r"Missing: model\.norm\.weight"):
        lmkin.get_model_tokenizer("tiny")


def test_the_records_are_frozen_and_keyword_only():
    for record, first in ((ModelSpec, "name"), (ModelSource, "model_id")):
        with pytest.raises(TypeError):
            record("positional")
        with pytest.raises(dataclasses.FrozenInstanceError):
            setattr(record(**{first: "a"}), first, "b")
