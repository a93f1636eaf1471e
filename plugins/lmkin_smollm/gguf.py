"""SmolLM3 in llama.cpp."""

from collections.abc import Mapping
from typing import Any

from lmkin import ExportTarget, hookimpl
from lmkin.architecture import Architecture


@hookimpl
def export_targets() -> list[ExportTarget]:
    return [
        ExportTarget(
            to="gguf",
            name="smollm3",
            interleaved=True,
            needs=("no_positions", "own_blocks"),
            features=("own_head_dim", "position_divisor", "yarn", "amplitude"),
            refusal=_refusal,
            reopen=_reopen,
            general=True,
        )
    ]


def _usual_turns(layers: int) -> list[bool]:
    return [index % 4 != 3 for index in range(layers)]


def _refusal(network: Architecture) -> str | None:
    if [bool(one.positions) for one in network.attentions.values()] != _usual_turns(network.num_layers):
        return "llama.cpp's SmolLM3 has no positions in every fourth block, and no_rope_layers names others."
    return None


def _reopen(config: dict[str, Any], metadata: Mapping[str, Any]) -> dict[str, Any]:
    turns = metadata.get("attention.rope_pattern", _usual_turns(config["num_hidden_layers"]))
    return config | {"no_rope_layers": [int(bool(one)) for one in turns], "architectures": ["SmolLM3ForCausalLM"]}
