"""`llama_style` and the rotary frequencies, against transformers' own."""

import pytest
import torch
from transformers import LlamaConfig
from transformers.models.llama.modeling_llama import LlamaRotaryEmbedding

from lmkin.architecture import llama_style
from lmkin.errors import UnknownSwitch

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
        *({"residual_multiplier": 0.2}, {"hidden_act": "relu2"}, {"rope_scaling": {"type": "yarn", "mscale": 2}}),
        *({"parallel_attn": True}, {"logit_softcap": 30.0}, {"nope_layer_interval": 4}),
    ],
)
def test_an_unknown_switch_is_refused(switch):
    with pytest.raises(UnknownSwitch, match=r"residual_multiplier|relu2|mscale|parallel_attn|softcap|nope"):
        llama_style(SIZES | switch)


def test_a_field_that_is_set_is_a_feature_that_a_back_end_must_list():
    assert llama_style(SIZES).features() == set()
    architecture = llama_style(SIZES | {"sliding_window": 8, "mlp_bias": True}, logit_scale=0.5)
    assert architecture.unimplemented(["mlp_bias"]) == "logit_scale, windows"
