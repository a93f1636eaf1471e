"""Qwen 1.5 to 3 on transformers' own classes: biases or norms on the attention's inputs, and mixtures of experts."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from lmkin import ChatFormat, ExportTarget, ModelSource, ModelSpec, StockTokenizer, hookimpl
from lmkin.architecture import Architecture, Experts, llama_style, require, size
from lmkin.checkpoints.side_files import own_template

_GENERIC = {
    "qwen2": ("qwen2", "Qwen 1.5, 2, 2.5"),
    "qwen3": ("qwen3", "Qwen 3"),
    "qwen3_moe": ("qwen3-moe", "Qwen 3"),
}
# For each release: its config type, what the ids of its base and chat models end in, and its billions of parameters.
_RELEASES = (
    ("Qwen1.5", "qwen2", "", "-Chat", {"0.5B": 0.46, "1.8B": 1.84, "4B": 3.95, "7B": 7.72, "14B": 14.2, "72B": 72.3}),
    ("Qwen2", "qwen2", "", "-Instruct", {"0.5B": 0.49, "1.5B": 1.54, "7B": 7.62, "72B": 72.7}),
    ("Qwen2.5", "qwen2", "", "-Instruct", {"0.5B": 0.49, "1.5B": 1.54, "3B": 3.09, "7B": 7.62, "14B": 14.8}),
    ("Qwen2.5", "qwen2", "", "-Instruct", {"32B": 32.8, "72B": 72.7}),
    ("Qwen3", "qwen3", "-Base", "", {"0.6B": 0.6, "1.7B": 1.72, "4B": 4.02, "8B": 8.19, "14B": 14.8}),
    ("Qwen3", "qwen3", None, "", {"32B": 32.8}),
    ("Qwen3", "qwen3_moe", "-Base", "", {"30B-A3B": 30.5}),
    ("Qwen3", "qwen3_moe", None, "", {"235B-A22B": 235.1}),
)
_MODELS = {
    f"{release}-{scale}{ending}": (config_type, f"{release} {scale}, {kind}", billions)
    for release, config_type, base, chat, sizes in _RELEASES
    for scale, billions in sizes.items()
    for ending, kind in ((base, "base"), (chat, "chat"))
    if ending is not None
}
_IDS = {title.lower(): f"Qwen/{title}" for title in _MODELS}
_DEFAULTS = {"max_position_embeddings": 32768, "use_sliding_window": False, "sliding_window": 4096}
_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)


@hookimpl
def model_specs() -> list[ModelSpec]:
    named = [
        ModelSpec(
            name=title.lower(), description=text, parameters=billions * 1e9, family=_GENERIC[kind][1], config_type=kind
        )
        for title, (kind, text, billions) in _MODELS.items()
    ]
    return named + [
        ModelSpec(name=name, description=f"Any other {kind} model", family=family, config_type=kind, generic=True)
        for kind, (name, family) in _GENERIC.items()
    ]


@hookimpl
def resolve_model_id(model_type: str) -> ModelSource | None:
    return ModelSource(model_id=_IDS[model_type]) if model_type in _IDS else None


@hookimpl
def identify_model(config: Mapping[str, Any]) -> str | None:
    return next((name for kind, (name, _) in _GENERIC.items() if kind == config.get("model_type")), None)


@hookimpl
def chat_format(model_type: str, model_dir: Path) -> ChatFormat | None:
    """A fine-tune of Qwen 3 reasons also under a template that says nothing of it."""
    reasons = model_type.startswith("qwen3") and own_template(model_dir)
    return ChatFormat(reasoning=("<think>", "</think>")) if reasons else None


@hookimpl
def stock_tokenizers() -> list[StockTokenizer]:
    tokens = dict.fromkeys(("unk_token", "eos_token", "pad_token"), "<|endoftext|>")
    return [StockTokenizer(name="Qwen2Tokenizer", config_types=("qwen2",), tokens=tokens, pattern=_WORDS)]


@hookimpl
def sample_config(model_type: str) -> dict[str, Any]:
    return {"norm_topk_prob": True} if model_type.endswith("moe") or "b-a" in model_type else {}


@hookimpl
def describe_decoder(config: Mapping[str, Any]) -> Architecture:
    require(config, partial_rotary_factor=1.0)
    if config["model_type"] == "qwen2":
        return llama_style({**_DEFAULTS, "max_window_layers": 28, **config}, qkv_bias=True, out_bias=False)
    if config["model_type"] == "qwen3":
        return llama_style({**_DEFAULTS, "max_window_layers": 28, "head_dim": 128, **config}, qk_norms=True)
    experts = {"moe_intermediate_size": 768, "num_experts": 128, "num_experts_per_tok": 8}
    config = {**_DEFAULTS, **experts, "num_key_value_heads": 4, **config}
    network = llama_style(
        {**config, "max_window_layers": 0, "layer_types": None},  # A mixture that has a window has it in every block.
        known=(*experts, "num_local_experts", "norm_topk_prob", "use_qk_norm"),
        qk_norms=True,
        mlp_size=size(config, "moe_intermediate_size"),
        experts=Experts(
            count=size(config, "num_local_experts", "num_experts"),
            chosen=size(config, "num_experts_per_tok"),
            renormalized=bool(config.get("norm_topk_prob")),
        ),
    )
    blocks, step = list(network.blocks), size({"decoder_sparse_step": 1, **config}, "decoder_sparse_step")
    for index, mixture in network.mixtures.items():
        if (index + 1) % step or index in (config.get("mlp_only_layers") or ()):
            dense = replace(mixture.mlp, mlp_size=size({"intermediate_size": 6144, **config}, "intermediate_size"))
            blocks[index] = replace(blocks[index], feed_forward=dense)
    return replace(network, own_blocks=blocks)


@hookimpl
def export_targets() -> list[ExportTarget]:
    rotary = ("position_divisor", "yarn", "amplitude")
    qwen3: dict[str, Any] = {"to": "gguf", "features": (*rotary, "own_head_dim"), "general": True, "reopen": _reopen}
    return [
        ExportTarget(
            to="transformers",
            name="qwen2",
            needs=("qkv_bias",),
            features=("position_divisor", "own_head_dim"),
            settings=lambda _: {"architectures": ["Qwen2ForCausalLM"]},
            general=True,
        ),
        ExportTarget(to="gguf", name="qwen2", needs=("qkv_bias",), features=rotary, general=True, reopen=_reopen),
        ExportTarget(to="gguf", name="qwen", needs=("qkv_bias",), reopen=_reopen),
        ExportTarget(name="qwen3", needs=("qk_norms",), **qwen3),
        ExportTarget(name="qwen3moe", needs=("qk_norms", "experts"), refusal=_mixture_refusal, **qwen3),
    ]


def _reopen(config: dict[str, Any], metadata: Mapping[str, Any]) -> dict[str, Any]:
    """The first Qwen, as llama.cpp's converter writes it, computes what a Qwen2 does."""
    config.pop("qkv_bias", None)
    if config["model_type"] != "qwen3moe":
        kind = "qwen3" if config["model_type"] == "qwen3" else "qwen2"
        return config | {"model_type": kind, "architectures": [f"{kind.title()}ForCausalLM"]}
    config |= {"num_experts": config.pop("num_local_experts"), "moe_intermediate_size": config["intermediate_size"]}
    return config | {"model_type": "qwen3_moe", "architectures": ["Qwen3MoeForCausalLM"], "norm_topk_prob": True}


def _mixture_refusal(network: Architecture) -> str | None:
    if network.experts and not network.experts.renormalized:
        return "llama.cpp always scales the chosen experts' weights to add up to 1, and norm_topk_prob is off."
    return None


@hookimpl
def gguf_splitters() -> dict[str, tuple[str, ...]]:
    names = ("megrez", "kormo", "stablelm2", "deepseek-r1-qwen", "qwen2")
    return dict.fromkeys(names, (_WORDS,))  # Export writes the last name.
