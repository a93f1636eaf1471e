"""Ministral 3 in llama.cpp. The other Mistrals are its Llama."""

import math
from collections.abc import Mapping
from typing import Any

from lmkin import ExportTarget, hookimpl
from lmkin.architecture import Architecture

_GROWTH, _LENGTH = "attention.temperature_scale", "rope.scaling.original_context_length"


@hookimpl
def export_targets() -> list[ExportTarget]:
    return [
        ExportTarget(
            to="gguf",
            name="mistral3",
            interleaved=True,
            needs=("query_growth",),
            features=("own_head_dim", "position_divisor", "yarn", "amplitude"),
            settings=_settings,
            refusal=_refusal,
            reopen=_reopen,
            general=True,
        )
    ]


def _settings(network: Architecture) -> dict[str, Any]:
    growth = network.rotaries[0].query_growth
    return {f"mistral3.{_GROWTH}": growth and float(growth.beta)}


def _refusal(network: Architecture) -> str | None:
    if len({one.length for one in (network.rotaries[0].yarn, network.rotaries[0].query_growth) if one}) > 1:
        return "llama.cpp has one original length, for YaRN and for the growth of queries."
    return None


def _reopen(config: dict[str, Any], metadata: Mapping[str, Any]) -> dict[str, Any]:
    """The converter also writes the text model of Mistral Small 3 this way, which is a plain Mistral."""
    rope = config.pop("rope_scaling", {"rope_type": "default"}) | {"rope_theta": config.pop("rope_theta")}
    if (share := metadata.get("rope.scaling.yarn_log_multiplier")) and rope["rope_type"] == "yarn":
        growth = 0.1 * math.log(max(rope["factor"], 1))
        rope["attention_factor"] = rope.get("attention_factor", 1 + growth) / (1 + share * growth)
    title = "Ministral3" if metadata.get(_GROWTH) else "Mistral"
    if title == "Ministral3":
        length = metadata.get(_LENGTH, config["max_position_embeddings"])
        rope |= {"llama_4_scaling_beta": metadata[_GROWTH], "original_max_position_embeddings": length}
    config |= {"rope_parameters": rope, "sliding_window": None}
    return config | {"model_type": title.lower(), "architectures": [f"{title}ForCausalLM"]}


@hookimpl
def gguf_splitters() -> dict[str, tuple[str, ...]]:
    before, upper, lower = r"[^\r\n\p{L}\p{N}]?", r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
    rest = r"\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
    return dict.fromkeys(
        ("pixtral", "tekken"), (f"{before}{upper}*{lower}+|{before}{upper}+{lower}*|{rest}", "ignore_merges")
    )
