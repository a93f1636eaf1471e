"""SmolLM3: a Llama in which every fourth block has no positions."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from lmkin import Catalog, hookimpl
from lmkin.architecture import Architecture, Block, full_attention, llama_style, require, size
from lmkin.errors import CheckpointError
from lmkin_smollm.gguf import export_targets as export_targets

model_specs, resolve_model_id, identify_model = Catalog(
    family="SmolLM3",
    generic={"smollm3": "smollm3"},
    models={f"HuggingFaceTB/SmolLM3-3B{ending}": ("smollm3", 3.075) for ending in ("-Base", "")},
    on_modelscope=lambda model_id: None if model_id.endswith("-Base") else model_id,
).hooks

_DEFAULTS = {
    "vocab_size": 128256,
    "num_key_value_heads": 4,
    "max_position_embeddings": 32768,
    "rope_theta": 2e6,
    "no_rope_layer_interval": 4,
    "tie_word_embeddings": True,
}


@hookimpl
def sample_config() -> dict[str, Any]:
    return {"num_hidden_layers": 4}


@hookimpl
def describe_decoder(config: Mapping[str, Any]) -> Architecture:
    require(config, partial_rotary_factor=1.0)
    config = {**_DEFAULTS, **config}
    network = llama_style(config, known=("no_rope_layers", "no_rope_layer_interval"), windows=())
    # Despite its name, the list has a 1 for each block that turns.
    interval = size(config, "no_rope_layer_interval")
    turns = config.get("no_rope_layers") or [(index + 1) % interval for index in range(network.num_layers)]
    if len(turns) < network.num_layers:
        raise CheckpointError(f"In config.json, no_rope_layers must have an entry for {network.num_layers} layers.")
    has_window = config.get("use_sliding_window") and config.get("sliding_window")
    full = full_attention(config, usual=lambda index: turns[index] or not has_window)

    def block(index: int, usual: Block) -> Block:
        positions, window = (
            network.positions if turns[index] else None,
            None if full[index] else size(config, "sliding_window"),
        )
        return replace(usual, mixer=replace(network.attentions[index], positions=positions, window=window))

    return network.with_blocks(block)
