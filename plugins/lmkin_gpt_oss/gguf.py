"""gpt-oss in llama.cpp."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from lmkin import ExportTarget, hookimpl
from lmkin.architecture import GGUF_NAMES, Architecture

_CLAMPS = 7.0, 1.702


@hookimpl
def export_targets() -> list[ExportTarget]:
    biases = ("qkv_bias", "out_bias", "mlp_bias", "router_bias")
    return [
        ExportTarget(
            to="gguf",
            name="gpt-oss",
            names=replace(GGUF_NAMES, mlp_norm="post_attention_norm"),
            needs=(*biases, "sinks", "windows", "experts", "glu_limit", "glu_slope", "own_blocks"),
            features=("own_head_dim", "position_divisor", "yarn", "smooth_yarn", "amplitude"),
            window_period=2,
            separate_head=True,
            refusal=_refusal,
            reopen=_reopen,
            general=True,
        )
    ]


def _refusal(network: Architecture) -> str | None:
    mixture = network.mixtures[0]
    if (mixture.mlp.glu_limit, mixture.mlp.glu_slope) != _CLAMPS or not mixture.experts.renormalized:
        return "llama.cpp's gpt-oss always has a swiglu_limit of 7 and a swiglu_alpha of 1.702."
    return None


def _reopen(config: dict[str, Any], metadata: Mapping[str, Any]) -> dict[str, Any]:
    """Most files do not say that the published models' YaRN has a smooth ramp."""
    rope = config.pop("rope_scaling", {"rope_type": "default"}) | {"rope_theta": config.pop("rope_theta")}
    config["rope_parameters"] = {"truncate": False} | rope if rope["rope_type"] == "yarn" else rope
    config["intermediate_size"] = metadata["expert_feed_forward_length"]
    return config | {"model_type": "gpt_oss", "architectures": ["GptOssForCausalLM"]}
