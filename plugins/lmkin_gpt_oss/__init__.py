"""gpt-oss: attention sinks, a window in every other block, and clamped experts with biases."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from lmkin import Catalog, hookimpl
from lmkin.architecture import (
    Architecture,
    Block,
    Experts,
    Mixture,
    Mlp,
    ModuleNames,
    full_attention,
    llama_style,
    require,
    size,
)
from lmkin_gpt_oss.gguf import export_targets as export_targets

model_specs, resolve_model_id, identify_model = Catalog(
    family="gpt-oss",
    generic={"gpt_oss": "gpt-oss"},
    models={"openai/gpt-oss-20b": ("gpt_oss", 20.9), "openai/gpt-oss-120b": ("gpt_oss", 116.8)},
    on_modelscope=lambda model_id: model_id.replace("openai/", "openai-mirror/"),
    overflows_float16=True,
).hooks

_EXPERTS = {"num_experts_per_tok": 4, "swiglu_limit": 7.0, "swiglu_alpha": 1.702}
_DEFAULTS = {
    "vocab_size": 201088,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "head_dim": 64,
    "max_position_embeddings": 131072,
    "rms_norm_eps": 1e-5,
    "rope_theta": 150000.0,
    "sliding_window": 128,
    "attention_bias": True,
    "num_local_experts": 128,
}
_YARN = {"rope_type": "yarn", "factor": 32.0, "truncate": False, "original_max_position_embeddings": 4096}


@hookimpl
def describe_decoder(config: Mapping[str, Any]) -> Architecture:
    require(config, partial_rotary_factor=1.0, hidden_act="silu")
    config = {**_DEFAULTS, **_EXPERTS, **config, "rope_parameters": config.get("rope_parameters") or _YARN}
    full = full_attention(config, usual=lambda index: index % 2)
    network = llama_style(
        config,
        known=(*_EXPERTS, "num_local_experts", "num_experts", "experts_per_token"),
        names=ModuleNames(router="mlp.router", expert_files="transposed stacks"),
        windows=tuple(None if is_full else size(config, "sliding_window") for is_full in full),
    )
    count, chosen = size(config, "num_experts", "num_local_experts"), size(config, "num_experts_per_tok")
    clamps = {"glu_limit": config["swiglu_limit"], "glu_slope": config["swiglu_alpha"]}
    if not clamps["glu_limit"]:
        require(config, swiglu_limit=7.0)
    mixture = Mixture(
        experts=Experts(count=count, chosen=chosen, router_bias=True),
        mlp=Mlp(mlp_size=network.mlp_size, mlp_bias=True, **clamps),
    )
    return network.with_blocks(
        lambda index, _: Block(mixer=replace(network.attentions[index], sinks=True), feed_forward=mixture)
    )
