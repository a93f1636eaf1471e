"""Gemma 2 and 3 on transformers' own classes: four norms a block, and windows by layer."""

from collections.abc import Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from lmkin import ModelSource, ModelSpec, StockTokenizer, hookimpl
from lmkin.architecture import Architecture, ModuleNames, llama_style, read_rotary, require, size, unwrapped, wrapped
from lmkin_gemma.gguf import export_targets as export_targets

if TYPE_CHECKING:
    from tokenizers import Tokenizer

_GENERIC = {
    "gemma2": ("gemma2", "Gemma 2"),
    "gemma3_text": ("gemma3", "Gemma 3"),
    "gemma3": ("gemma3-vision", "Gemma 3"),
}
# Each name's config type and billions of parameters. Gemma 3 from 4B up also sees images, and is another type.
_MODELS = {
    **{f"gemma-2-2b{ending}": ("gemma2", 2.61) for ending in ("", "-it")},
    **{f"gemma-2-9b{ending}": ("gemma2", 9.24) for ending in ("", "-it")},
    **{f"gemma-2-27b{ending}": ("gemma2", 27.2) for ending in ("", "-it")},
    **{f"gemma-3-270m{ending}": ("gemma3_text", 0.268) for ending in ("", "-it")},
    **{f"gemma-3-1b{ending}": ("gemma3_text", 1.0) for ending in ("-pt", "-it")},
    **{f"gemma-3-4b{ending}": ("gemma3", 4.3) for ending in ("-pt", "-it")},
    **{f"gemma-3-12b{ending}": ("gemma3", 12.2) for ending in ("-pt", "-it")},
    **{f"gemma-3-27b{ending}": ("gemma3", 27.4) for ending in ("-pt", "-it")},
}
_NAMES = ModuleNames(
    attention_post_norm="post_attention_layernorm",
    mlp_norm="pre_feedforward_layernorm",
    mlp_post_norm="post_feedforward_layernorm",
)
_DEFAULTS = {
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "query_pre_attn_scalar": 256,
    "hidden_activation": "gelu_pytorch_tanh",
    "sliding_window": 4096,
    "tie_word_embeddings": True,
}
_KNOWN = (
    *("hidden_activation", "query_pre_attn_scalar", "attn_logit_softcapping", "final_logit_softcapping"),
    *("sliding_window_size", "sliding_window_pattern", "_sliding_window_pattern", "rope_local_base_freq"),
)


@hookimpl
def model_specs() -> list[ModelSpec]:
    named = [
        ModelSpec(
            name=name,
            description=f"{_GENERIC[kind][1]} {name.split('-')[2].upper()}, {'chat' if name[-2:] == 'it' else 'base'}",
            parameters=billions * 1e9,
            family=_GENERIC[kind][1],
            config_type=kind,
            overflows_float16=True,
        )
        for name, (kind, billions) in _MODELS.items()
    ]
    return named + [
        ModelSpec(
            name=name,
            description=f"Any other {kind} model",
            family=family,
            config_type=kind,
            generic=True,
            overflows_float16=True,
        )
        for kind, (name, family) in _GENERIC.items()
    ]


@hookimpl
def resolve_model_id(model_type: str, hub: str) -> ModelSource | None:
    owner = "LLM-Research" if hub == "modelscope" and "270m" not in model_type else "google"
    return ModelSource(model_id=f"{owner}/{model_type}") if model_type in _MODELS else None


@hookimpl
def identify_model(config: Mapping[str, Any]) -> str | None:
    return next((name for kind, (name, _) in _GENERIC.items() if kind == config.get("model_type")), None)


@hookimpl
def stock_tokenizers() -> list[StockTokenizer]:
    tokens = {f"{role}_token": f"<{role}>" for role in ("unk", "bos", "eos", "pad", "mask")}
    return [StockTokenizer(name="GemmaTokenizer", tokens=tokens, pieces=_mark_spaces)]


def _mark_spaces(backend: "Tokenizer", settings: Mapping[str, Any]) -> None:
    from tokenizers import normalizers, pre_tokenizers

    backend.normalizer, backend.model.unk_token = normalizers.Replace(" ", "▁"), "<unk>"
    backend.pre_tokenizer = pre_tokenizers.Split(" ", "merged_with_previous")


@hookimpl
def ollama_parsers() -> dict[str, tuple[str, ...]]:
    return {"functiongemma": ("<start_function_call>", "<escape>", "<end_of_turn>")}


@hookimpl
def describe_decoder(config: Mapping[str, Any]) -> Architecture:
    if config["model_type"] == "gemma3":
        return wrapped({"tie_word_embeddings": True, **config}, _text, "vision_tower", "multi_modal_projector")
    return _text(config) if config["model_type"] == "gemma2" else unwrapped(_text(config))


def _text(config: Mapping[str, Any]) -> Architecture:
    require(config, use_bidirectional_attention=False, use_sliding_window=True, partial_rotary_factor=1.0)
    if config.get("model_type") == "gemma2":
        own = {"max_position_embeddings": 8192, "attn_logit_softcapping": 50.0, "final_logit_softcapping": 30.0}
        config = {**_DEFAULTS, **own, "vocab_size": 256000, **config}
        return _gemma(config, 2, attention_softcap=config["attn_logit_softcapping"] or 0.0)
    own = {"max_position_embeddings": 131072, "rope_theta": 1e6, "sliding_window_pattern": 6}
    config = {**_DEFAULTS, **own, "vocab_size": 262208, **config}
    ropes, head_dim = config.get("rope_parameters") or {}, size(config, "head_dim")
    near = {"rope_theta": config.get("rope_local_base_freq"), "rope_parameters": ropes.get("sliding_attention")}
    far = {**(ropes.get("full_attention") or {}), **(config.get("rope_scaling") or {})}
    for rope in (near, far):
        require(rope, partial_rotary_factor=1.0)
    network = _gemma({**config, "rope_scaling": far, "rope_parameters": None}, size(config, "sliding_window_pattern"))
    return replace(network, qk_norms=True, window_positions=read_rotary(near, head_dim))


def _gemma(config: Mapping[str, Any], period: int, **differences: Any) -> Architecture:
    """Unless the config lists its layers' types, the last of every `period` blocks sees all tokens."""
    numbers = range(1, size(config, "num_hidden_layers") + 1)
    kinds = config.get("layer_types") or ["sliding_attention" if n % period else "full_attention" for n in numbers]
    return llama_style(
        {**config, "layer_types": kinds, "hidden_act": config["hidden_activation"]},
        known=_KNOWN,
        names=_NAMES,
        offset_norms=True,
        post_norms=True,
        embedding_scale=size(config, "hidden_size") ** 0.5,
        attention_scale=size(config, "query_pre_attn_scalar") ** -0.5,
        logit_softcap=config.get("final_logit_softcapping") or 0.0,
        **differences,
    )
