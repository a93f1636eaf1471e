"""OLMo 2 and 3 in llama.cpp, which has one architecture for both."""

from collections.abc import Mapping
from typing import Any

from lmkin import ExportTarget, hookimpl
from lmkin.architecture import Architecture, Rotary


@hookimpl
def export_targets() -> list[ExportTarget]:
    return [
        ExportTarget(
            to="gguf",
            name="olmo2",
            needs=("post_norms", "no_pre_norms", "qk_norms", "whole_qk_norms", "own_blocks"),
            features=("windows", "window_positions", "position_divisor", "yarn", "amplitude"),
            window_period=4,
            separate_head=True,
            refusal=_refusal,
            reopen=_reopen,
            general=True,
        )
    ]


def _refusal(network: Architecture) -> str | None:
    base = network.rotaries[-1].base
    near = {one.positions for one in network.attentions.values() if one.window}
    if near - {Rotary(dims=network.head_dim, base=base)} or any(one.base != base for one in network.rotaries):
        return "llama.cpp's OLMo has one rope_theta for all blocks, and no rotary scaling in those with a window."
    return None


def _reopen(config: dict[str, Any], metadata: Mapping[str, Any]) -> dict[str, Any]:
    base = metadata.get("rope.freq_base_swa", config["rope_theta"])
    if "sliding_window" not in config:
        return config | {"architectures": ["Olmo2ForCausalLM"]}
    far = config.pop("rope_scaling", {"rope_type": "default"}) | {"rope_theta": config["rope_theta"]}
    ropes = {"full_attention": far, "sliding_attention": {"rope_type": "default", "rope_theta": base}}
    return config | {"rope_parameters": ropes, "model_type": "olmo3", "architectures": ["Olmo3ForCausalLM"]}
