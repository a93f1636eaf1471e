"""Our families pass the suite that strangers get, and planted faults do not."""

import dataclasses
import importlib

import pytest
import torch
from safetensors.torch import save_file
from transformers import LlamaForCausalLM

import lmkin
import lmkin_llama2
from lmkin import hookimpl
from lmkin.kit.checks import CHECKS
from lmkin.testing import FamilyChecks, write_tiny_checkpoint
from tests.families.modern import CONFIGS, SIZES, write_modern
from tests.support import ALL_VARIANTS, FAMILIES, checkpoint, copy_of, edit_json, write_llama


class TestOurFamilies(FamilyChecks):
    @pytest.fixture(params=[*ALL_VARIANTS, "llama2-7b-chat"])
    def model(self, request, tmp_path):
        return checkpoint(request.param) if request.param in ALL_VARIANTS else (request.param, write_llama(tmp_path))


class Sound:
    @hookimpl
    def model_specs(self):
        return [lmkin.ModelSpec(name="planted")]

    @hookimpl
    def lora_targets(self):
        return ["q_proj", "v_proj"]

    @hookimpl
    def get_tokenizer(self, model_dir):
        return lmkin_llama2.get_tokenizer("llama2-7b-chat", model_dir)


class WrongTarget(Sound):
    @hookimpl
    def lora_targets(self):
        return ["q_proj", "W_pack"]


class UnknownStopToken(Sound):
    @hookimpl
    def chat_format(self):
        return lmkin.ChatFormat(template="", stop_tokens=["<|never|>"])


class LowerCasing(Sound):
    @hookimpl
    def get_tokenizer(self, model_dir):
        from tokenizers import normalizers

        tokenizer = super().get_tokenizer(model_dir)
        backend = tokenizer.backend_tokenizer
        backend.normalizer = normalizers.Sequence([normalizers.Lowercase(), backend.normalizer])
        return tokenizer


class WrongDescription(Sound):
    @hookimpl
    def describe_decoder(self, config):
        architecture = lmkin_llama2.describe_decoder(config)
        return dataclasses.replace(
            architecture, positions=dataclasses.replace(architecture.positions, interleaved=True)
        )


def loading_with(change):
    class Plugin(Sound):
        @hookimpl
        def load_weights(self, default):
            model = default()
            change(model)
            return model

    return Plugin


def randomise(model):
    torch.nn.init.normal_(model.model.norm.weight)


def rescale(model):
    model.model.layers[0].self_attn.v_proj.weight.data *= 2


def forgetting(argument, replacement):
    class Forgetful(LlamaForCausalLM):
        def prepare_inputs_for_generation(self, *args, **kwargs):
            inputs = super().prepare_inputs_for_generation(*args, **kwargs)
            return {**inputs, argument: replacement(inputs)}

    return lambda model: setattr(model, "__class__", Forgetful)


@pytest.mark.parametrize(
    ("plugin", "check"),
    [
        (Sound, None),
        (UnknownStopToken, "hooks"),
        (loading_with(randomise), "weights"),
        (WrongTarget, "lora_targets"),
        (LowerCasing, "tokenizer"),
        (loading_with(forgetting("position_ids", lambda given: torch.zeros_like(given["position_ids"]))), "cache"),
        (loading_with(forgetting("attention_mask", lambda given: None)), "padding"),
        (loading_with(rescale), "save_and_reload"),
        (loading_with(rescale), "merge"),
        (WrongDescription, "low_bit"),
        (WrongDescription, "hooks"),
    ],
)
def test_a_planted_fault_fails_its_check(plugin, check, register, run_cli, tmp_path):
    register(plugin(), "planted")
    status, output, message = run_cli("check", "planted", "--model-dir", write_llama(tmp_path))
    assert len(output.splitlines()) >= len(CHECKS)
    if check is None:
        assert status == 0 and output.split()[::2] == ["ok"] * len(CHECKS), output
    else:
        assert status == 1 and f"FAILED   {check}: " in output and check in message


@pytest.mark.parametrize("name", CONFIGS)
def test_todays_families_pass(name, run_cli, tmp_path):
    status, output, _ = run_cli("check", write_modern(tmp_path, name))
    assert status == 0, output


@pytest.mark.parametrize(("changes", "passes"), [({}, True), ({"rotary_emb_base": 500}, False)])
def test_reference_logits_show_what_no_other_check_can(changes, passes, run_cli, tmp_path):
    folder, recorded = copy_of("qwen-7b", tmp_path / "model"), FAMILIES / "qwen-7b" / "expected.safetensors"
    edit_json(folder / "config.json", **changes)
    status, output, _ = run_cli("check", folder, "--reference", recorded)
    assert (status == 0) == passes and output.count("FAILED") == (not passes), output
    assert output.splitlines()[-1].split()[1].startswith("reference")


@pytest.mark.parametrize("tensors", [None, {"logits": torch.ones(2, 3)}, {"input_ids": torch.ones(4).long()}])
def test_an_unusable_reference_is_a_message(tensors, run_cli, tmp_path):
    if tensors:
        save_file({"logits": torch.ones(2, 3)} | tensors, tmp_path / "reference")
    status, output, message = run_cli("check", checkpoint("qwen-7b"), "--reference", tmp_path / "reference")
    assert status == 1 and not output and "input_ids" in message


@pytest.mark.parametrize(
    "rope", [{"rope_theta": 50.0}, {"rope_parameters": {"rope_type": "default", "rope_theta": 50}}]
)
def test_the_scaffold_computes_what_a_llama_does(rope, run_cli, register, tmp_path, monkeypatch):
    name = f"fresh{len(str(rope))}"
    assert run_cli("new-plugin", tmp_path / name)[0] == 0
    monkeypatch.syspath_prepend(tmp_path / name)
    register(importlib.import_module(f"lmkin_{name}"))
    folder = write_tiny_checkpoint(tmp_path / "model", {**SIZES, **rope, "model_type": "llama", "hidden_act": "gelu"})
    ids = torch.arange(20)[None]
    wanted = LlamaForCausalLM.from_pretrained(folder)(ids).logits
    edit_json(folder / "config.json", model_type=name)
    torch.testing.assert_close(lmkin.get_model_tokenizer(folder)[0](ids).logits, wanted, atol=1e-4, rtol=0)
    edit_json(folder / "config.json", residual_multiplier=0.2)
    with pytest.raises(lmkin.LmkinError, match="residual_multiplier"):
        lmkin.get_model_tokenizer(folder)


def test_a_model_that_nobody_knows_is_one_error(run_cli, tmp_path):
    edit_json(write_llama(tmp_path) / "config.json", model_type="nobodys")
    status, results, errors = run_cli("check", tmp_path)
    assert (status, results) == (1, "") and "neither a plugin nor transformers knows" in errors


@pytest.mark.parametrize("special", [True, False])
def test_only_a_control_token_may_lack_a_row(special, run_cli, tmp_path):
    """As Gemma 3's token for images does in the models that take none."""
    tokenizer = lmkin.get_model_tokenizer(write_llama(tmp_path), load_model=False)[1]
    write_llama(tmp_path, vocab_size=len(tokenizer))
    tokenizer.add_tokens(["<image_soft_token>"], special_tokens=special)
    tokenizer.save_pretrained(tmp_path)
    status, results, _ = run_cli("check", tmp_path)
    assert (status == 0) == special == ("FAILED   tokenizer" not in results)
