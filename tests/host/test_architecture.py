"""`llama_style` and the rotary frequencies, against transformers' own."""

from dataclasses import dataclass, replace

import pytest
import torch
from transformers import LlamaConfig
from transformers.models.llama.modeling_llama import LlamaRotaryEmbedding

from lmkin.architecture import Mixer, llama_style
from lmkin.engine.coverage import why_not_covered
from lmkin.errors import CheckpointError, UnknownSwitch

SIZES = {"vocab_size": 64, "hidden_size": 128, "intermediate_size": 64, "num_hidden_layers": 2}
SIZES |= {"num_attention_heads": 4, "max_position_embeddings": 256, "rope_theta": 5e5}
ORIGINAL = {"original_max_position_embeddings": 64}
SCALINGS = [
    None,
    {"type": "linear", "factor": 3.0},
    {"type": "dynamic", "factor": 2.0},
    {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, **ORIGINAL},
    {"rope_type": "yarn", "factor": 4.0, **ORIGINAL},
    {"rope_type": "longrope", "short_factor": [1.5] * 16, "long_factor": [1.0 + n for n in range(16)], **ORIGINAL},
]


@pytest.mark.parametrize("length", [10, 300])
@pytest.mark.parametrize("scaling", SCALINGS)
def test_both_spellings_give_the_frequencies_of_transformers(scaling, length):
    old = {**SIZES, "rope_scaling": scaling}
    config = LlamaConfig(**{**old, "rope_scaling": scaling and dict(scaling)})
    theirs = LlamaRotaryEmbedding(config)
    theirs(torch.zeros(1), torch.arange(length)[None])
    assert llama_style(old) == llama_style(config.to_dict())
    rotary = llama_style(old).positions
    torch.testing.assert_close(torch.from_numpy(rotary.frequencies(0, length)), theirs.inv_freq, rtol=1e-5, atol=0)
    assert rotary.amplitude == pytest.approx(theirs.attention_scaling)


@pytest.mark.parametrize(
    "switch",
    [
        *({"residual_multiplier": 0.2}, {"hidden_act": "relu2"}, {"rope_scaling": {"type": "yarn", "beta_medium": 2}}),
        *({"parallel_attn": True}, {"logit_softcap": 30.0}, {"nope_layer_interval": 4}),
    ],
)
def test_an_unknown_switch_is_refused(switch):
    with pytest.raises(UnknownSwitch, match=r"residual_multiplier|relu2|beta_medium|parallel_attn|softcap|nope"):
        llama_style(SIZES | switch)


def test_a_field_that_is_set_is_a_feature_that_a_back_end_must_list():
    assert llama_style(SIZES).features() == set()
    architecture = llama_style(SIZES | {"sliding_window": 8, "mlp_bias": True}, logit_scale=0.5)
    assert architecture.unimplemented(["mlp_bias"]) == "logit_scale, windows"


def test_blocks_that_are_all_the_usual_ones_are_the_short_description():
    usual = llama_style(SIZES)
    assert replace(usual, own_blocks=list(usual.blocks)) == usual
    assert all(block.mixer.qk_norms for block in replace(usual, qk_norms=True).blocks)


def test_a_field_of_one_block_and_a_new_kind_of_part_are_features():
    @dataclass(frozen=True)
    class Echo(Mixer):
        kind = "echo"

        def layers(self, network):
            return []

        def state_size(self, length):
            return 7

    first, second = (usual := llama_style(SIZES)).blocks
    capped = replace(first, mixer=replace(first.mixer, attention_softcap=2.0))
    network = replace(usual, own_blocks=[capped, replace(second, mixer=Echo())])
    assert network.features() == {"own_blocks", "attention_softcap", "echo"}
    assert why_not_covered(network) == "the kernels do not implement echo"
    assert network.state_size(10) == 2 * 128 * 10 + 7


def test_sizes_past_the_limits_are_refused():
    with pytest.raises(CheckpointError, match="1 blocks do not fit 2 layers"):
        llama_style(SIZES, own_blocks=llama_style(SIZES).blocks[:1])
    with pytest.raises(CheckpointError, match="limit is 10,000"):
        llama_style(SIZES | {"num_hidden_layers": 2**30})
    assert "mlp.gate_proj has more than" in why_not_covered(llama_style(SIZES, mlp_size=2**26 + 1))
