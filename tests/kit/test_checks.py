"""Our families pass the suite that strangers get, and planted faults do not."""

import dataclasses

import pytest
import torch
from transformers import LlamaForCausalLM

import lmkin
import lmkin_llama2
from lmkin import hookimpl
from lmkin.kit.checks import CHECKS
from lmkin.testing import FamilyChecks
from tests.support import VARIANTS, checkpoint, write_llama


class TestOurFamilies(FamilyChecks):
    @pytest.fixture(params=[*VARIANTS, "llama2-7b-chat"])
    def model(self, request, tmp_path):
        return checkpoint(request.param) if request.param in VARIANTS else (request.param, write_llama(tmp_path))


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
        (WrongDescription, "description"),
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
