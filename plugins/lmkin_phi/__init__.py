"""Phi-3 and Phi-4 on transformers' own class: a Llama with fused layers, and long-rope."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from lmkin import ExportMapping, ExportTarget, ModelSource, ModelSpec, StockTokenizer, hookimpl
from lmkin.architecture import GGUF_NAMES, Architecture, ModuleNames, llama_style, require

_BILLIONS = {
    "Phi-3-mini-4k-instruct": 3.82,
    "Phi-3-mini-128k-instruct": 3.82,
    "Phi-3-medium-4k-instruct": 14.0,
    "Phi-3-medium-128k-instruct": 14.0,
    "Phi-3.5-mini-instruct": 3.82,
    "phi-4": 14.7,
    "Phi-4-mini-instruct": 3.84,
}
_TITLES = {title.lower(): title for title in _BILLIONS}
_NAMES = ModuleNames(qkv=("self_attn.qkv_proj",), gate_up=("mlp.gate_up_proj",))
_DEFAULTS = {"max_position_embeddings": 4096, "original_max_position_embeddings": 4096, "rms_norm_eps": 1e-5}


@hookimpl
def model_specs() -> list[ModelSpec]:
    shared: dict[str, Any] = {"family": "Phi-3, Phi-4", "config_type": "phi3"}
    return [
        *(ModelSpec(name=t.lower(), description=t, parameters=b * 1e9, **shared) for t, b in _BILLIONS.items()),
        ModelSpec(name="phi3", description="Any other phi3 model", generic=True, **shared),
    ]


@hookimpl
def resolve_model_id(model_type: str, hub: str) -> ModelSource | None:
    owner = "LLM-Research" if hub == "modelscope" else "microsoft"
    return ModelSource(model_id=f"{owner}/{_TITLES[model_type]}") if model_type in _TITLES else None


@hookimpl
def identify_model(config: Mapping[str, Any]) -> str | None:
    return "phi3" if config.get("model_type") == "phi3" else None


@hookimpl
def stock_tokenizers() -> list[StockTokenizer]:
    return [StockTokenizer(config_types=("phi3",))]


@hookimpl
def describe_decoder(config: Mapping[str, Any]) -> Architecture:
    if config.get("sliding_window"):  # The class has it in every block.
        require(config, use_sliding_window=True, max_window_layers=0, layer_types=None)
    rope = config.get("rope_scaling") or config.get("rope_parameters")
    if isinstance(rope, Mapping) and "short_factor" in rope:  # The first releases called long-rope "yarn" or "su".
        config = {**config, "rope_scaling": {**rope, "rope_type": "longrope"}}
    return llama_style({**_DEFAULTS, **config}, names=_NAMES)


@hookimpl
def export_mapping() -> ExportMapping:
    return ExportMapping(gguf_type="phi3")


@hookimpl
def export_targets() -> list[ExportTarget]:
    names = replace(GGUF_NAMES, qkv=("attn_qkv",), gate_up=("ffn_up",))
    features = ("partial_rotary", "long_rope", "amplitude")
    return [
        ExportTarget(
            to="gguf",
            name="phi3",
            names=names,
            features=features,
            settings=_gguf_settings,
            reopen=_reopen,
            stripping_names=("phi-3", "phi3"),
        )
    ]


def _reopen(config: dict[str, Any], metadata: Mapping[str, Any]) -> dict[str, Any]:
    length = config.get("rope_scaling", {}).get("original_max_position_embeddings", config["max_position_embeddings"])
    window = metadata.get("attention.sliding_window") or None
    own = {"original_max_position_embeddings": length, "sliding_window": window}
    return config | own | {"architectures": ["Phi3ForCausalLM"]}


def _gguf_settings(network: Architecture) -> dict[str, Any]:
    """llama.cpp goes by the file's name to drop spaces after control tokens, as only Phi-3's vocabulary does."""
    title = "Phi-3" if network.vocab_size == 32064 else "Phi"
    return {"general.name": title, "phi3.attention.sliding_window": next(iter(network.windows), None) or 0}


@hookimpl
def gguf_splitters() -> dict[str, tuple[str, ...]]:
    before, upper, lower = r"[^\r\n\p{L}\p{N}]?", r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
    after, rest = "(?i:'s|'t|'re|'ve|'m|'ll|'d)?", r"\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
    return {"gpt-4o": (f"{before}{upper}*{lower}+{after}|{before}{upper}+{lower}*{after}|{rest}",)}
