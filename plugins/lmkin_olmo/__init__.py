"""OLMo 2 and 3: norms after the parts and not before them, and one norm over all heads of q and of k."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from lmkin import Catalog, StockTokenizer, hookimpl
from lmkin.architecture import Architecture, ModuleNames, full_attention, llama_style, read_rotary, require, size
from lmkin_olmo.gguf import export_targets as export_targets

_BILLIONS = {
    **dict.fromkeys(("3-1025-7B", "3-7B-Instruct", "3-7B-Think"), 7.3),
    **dict.fromkeys(("3-1125-32B", "3.1-32B-Instruct", "3.1-32B-Think"), 32.2),
}
model_specs, resolve_model_id, identify_model = Catalog(
    family="OLMo 2, 3",
    generic={"olmo2": "olmo2", "olmo3": "olmo3"},
    models={f"allenai/Olmo-{title}": ("olmo3", billions) for title, billions in _BILLIONS.items()},
    on_modelscope=lambda model_id: model_id if model_id.endswith("3-7B-Think") else None,
).hooks

_NAMES = ModuleNames(attention_post_norm="post_attention_layernorm", mlp_post_norm="post_feedforward_layernorm")
_BASE = 500000.0


@hookimpl
def stock_tokenizers() -> list[StockTokenizer]:
    return [StockTokenizer(config_types=("olmo2", "olmo3"))]


@hookimpl
def sample_config() -> dict[str, Any]:
    return {"num_hidden_layers": 4}


@hookimpl
def describe_decoder(config: Mapping[str, Any]) -> Architecture:
    require(config, partial_rotary_factor=1.0, mlp_bias=False)
    config = {"vocab_size": 50304, "rms_norm_eps": 1e-5, **config}
    network = _third(config) if config["model_type"] == "olmo3" else _olmo(config, windows=())
    network = network.with_attentions(lambda attention: replace(attention, whole_qk_norms=True))
    return network.with_blocks(lambda _, block: replace(block, no_pre_norms=True))


def _olmo(config: Mapping[str, Any], **differences: Any) -> Architecture:
    return llama_style(config, names=_NAMES, qk_norms=True, post_norms=True, **differences)


def _third(config: Mapping[str, Any]) -> Architecture:
    """`rope_theta` and `rope_scaling` concern only the blocks that see all tokens."""
    config = {"sliding_window": 4096, "rope_theta": _BASE, **config}
    ropes = dict(config.get("rope_parameters") or {})
    far = (ropes.pop("full_attention", None) or {}) | (config.get("rope_scaling") or {})
    near = {"rope_theta": _BASE} | (ropes.pop("sliding_attention", None) or {})
    require({"rope_parameters": ropes or None}, rope_parameters=None)
    for rope in (far, near):
        require(rope, partial_rotary_factor=1.0, truncate=True)
    full = full_attention(config, usual=lambda index: index % 4 == 3)
    windows = tuple(None if is_full else size(config, "sliding_window") for is_full in full)
    network = _olmo({**config, "rope_scaling": far, "rope_parameters": None}, windows=windows)
    return replace(network, window_positions=read_rotary({**config, "rope_scaling": near}, network.head_dim))
