"""LFM2 in llama.cpp, where a block without key/value heads is a convolution."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from lmkin import ExportTarget, hookimpl
from lmkin.architecture import GGUF_NAMES, Architecture, ShortConv
from lmkin.errors import CheckpointError

_KV_HEADS, _TAPS, _DENSE = "attention.head_count_kv", "shortconv.l_cache", "leading_dense_block_count"
_GATING, _SIGMOID = "expert_gating_func", 2


@hookimpl
def export_targets() -> list[ExportTarget]:
    def target(name: str, *needs: str) -> ExportTarget:
        return ExportTarget(
            to="gguf",
            name=name,
            names=replace(GGUF_NAMES, final_norm="token_embd_norm"),
            needs=("short_conv", "qk_norms", "own_blocks", *needs),
            features=("position_divisor", "yarn", "amplitude", *(["dense_blocks"] if needs else [])),
            settings=lambda network: {f"{name}.{key}": value for key, value in _settings(network).items()},
            refusal=_refusal,
            reopen=_reopen,
            general=True,
        )

    return [target("lfm2"), target("lfm2moe", "experts", "sigmoid_router", "choice_bias")]


def _convolution(network: Architecture) -> ShortConv:
    return next(block.mixer for block in network.blocks if isinstance(block.mixer, ShortConv))


def _settings(network: Architecture) -> dict[str, Any]:
    heads = [getattr(block.mixer, "num_kv_heads", 0) for block in network.blocks]
    experts = {_DENSE: min(network.mixtures), _GATING: _SIGMOID} if network.mixtures else {}
    return {_KV_HEADS: heads, _TAPS: _convolution(network).taps, **experts}


def _refusal(network: Architecture) -> str | None:
    if _convolution(network).channels != network.hidden_size:
        return "llama.cpp's convolutions are as wide as the model."
    if network.mixtures and min(network.mixtures) + len(network.mixtures) != network.num_layers:
        return "llama.cpp has blocks without experts only before the first one with them."
    if not all(one.experts.renormalized for one in network.mixtures.values()):
        return "llama.cpp always scales the chosen experts' weights to add up to 1, and norm_topk_prob is off."
    return None


def _reopen(config: dict[str, Any], metadata: Mapping[str, Any]) -> dict[str, Any]:
    if metadata.get("attention.sliding_window") or metadata.get(_GATING, _SIGMOID) != _SIGMOID:
        raise CheckpointError(f"The file has a sliding window or another {_GATING}, which lmkin cannot follow.")
    heads = metadata[_KV_HEADS]
    heads = [heads] * config["num_hidden_layers"] if isinstance(heads, int) else heads
    config |= {"layer_types": ["full_attention" if one else "conv" for one in heads], "conv_L_cache": metadata[_TAPS]}
    config["norm_eps"] = config.pop("rms_norm_eps")
    if config["model_type"] == "lfm2":
        return config | {"block_auto_adjust_ff_dim": False, "architectures": ["Lfm2ForCausalLM"]}
    config["num_experts"], config["num_dense_layers"] = config.pop("num_local_experts"), metadata.get(_DENSE, 0)
    config["moe_intermediate_size"] = metadata["expert_feed_forward_length"]
    return config | {"model_type": "lfm2_moe", "architectures": ["Lfm2MoeForCausalLM"]}
