"""Llama-2 and OpenBuddy on transformers' own Llama, and the generic name `llama` for other models of that shape."""

from __future__ import annotations

from collections.abc import Mapping
from importlib.resources import files
from pathlib import Path
from typing import TYPE_CHECKING, Any

from lmkin import ChatFormat, ExportTarget, ModelSource, ModelSpec, hookimpl
from lmkin.architecture import Architecture, Rotary, size

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

_GENERIC, _OPENBUDDY = "llama", "openbuddy-llama2-13b"
_PARAMETERS = {"7b": 6.7e9, "13b": 13.0e9, "70b": 69.0e9}
_SHAPES: dict[tuple[Any, ...], str] = {(4096, 32, 11008): "7b", (5120, 40, 13824): "13b", (8192, 80, 28672): "70b"}
_MODELSCOPE_REVISIONS = {"llama2-7b": "v1.0.2", "llama2-13b": "v1.0.2", _OPENBUDDY: "v1.0.0"}


@hookimpl
def model_specs() -> list[ModelSpec]:
    rows = [
        (f"llama2-{scale}{suffix}", f"Llama-2 {scale.upper()}, {kind}", parameters)
        for scale, parameters in _PARAMETERS.items()
        for suffix, kind in (("", "base"), ("-chat", "chat"))
    ]
    rows.append((_OPENBUDDY, "OpenBuddy v8.1 on Llama-2 13B, multilingual chat", 13.1e9))
    return [
        *(
            ModelSpec(
                name=name, description=text, parameters=count, dtype="float16", family="Llama-2", config_type="llama"
            )
            for name, text, count in rows
        ),
        ModelSpec(
            name=_GENERIC, description="Any other Llama-shaped model", family="Llama", config_type="llama", generic=True
        ),
    ]


@hookimpl
def resolve_model_id(model_type: str, hub: str) -> ModelSource | None:
    if model_type == _GENERIC:
        return None
    variant = model_type.removeprefix("llama2-")
    if model_type == _OPENBUDDY:
        model_id = "OpenBuddy/openbuddy-llama2-13b-v8.1-fp16"
    else:
        model_id = f"modelscope/Llama-2-{variant}-ms" if hub == "modelscope" else f"meta-llama/Llama-2-{variant}-hf"
    return ModelSource(
        model_id=model_id, revision=_MODELSCOPE_REVISIONS.get(model_type) if hub == "modelscope" else None
    )


@hookimpl
def identify_model(config: Mapping[str, Any], model_dir: Path) -> str | None:
    if config.get("model_type") != "llama":
        return None
    scale = _SHAPES.get(tuple(config.get(key) for key in ("hidden_size", "num_hidden_layers", "intermediate_size")))
    origin = str(config.get("_name_or_path", "")).lower()
    if scale == "13b" and "openbuddy-llama2" in origin:
        return _OPENBUDDY
    # The first LLaMA and Code Llama have these shapes too, with other lengths and vocabularies.
    if scale is None or (config.get("vocab_size"), config.get("max_position_embeddings")) != (32000, 4096):
        return _GENERIC
    return (
        f"llama2-{scale}" if origin.endswith((f"llama-2-{scale}-hf", f"llama-2-{scale}-ms")) else f"llama2-{scale}-chat"
    )


@hookimpl
def lora_targets() -> list[str]:
    return ["q_proj", "k_proj", "v_proj"]


@hookimpl
def chat_format(model_type: str) -> ChatFormat | None:
    if model_type == _GENERIC:
        return None
    template = files(__name__) / ("openbuddy.jinja" if model_type == _OPENBUDDY else "llama2.jinja")
    return ChatFormat(template=template.read_text("utf-8"), stop_tokens=("</s>",))


@hookimpl
def get_tokenizer(model_type: str, model_dir: Path) -> PreTrainedTokenizerBase | None:
    from lmkin_llama2.tokenizer import is_sentencepiece_llama, llama_tokenizer

    if not is_sentencepiece_llama(model_dir, named=model_type != _GENERIC):
        return None
    own_format = chat_format(model_type) if model_type.endswith("-chat") or model_type == _OPENBUDDY else None
    return llama_tokenizer(model_dir, own_format.template if own_format else None)


@hookimpl
def describe_decoder(config: Mapping[str, Any]) -> Architecture | None:
    """`None` for the variants that transformers' Llama runs but an `Architecture` cannot express."""
    rope = config.get("rope_scaling") or config.get("rope_parameters") or {}
    scaling = rope.get("rope_type", rope.get("type", "default"))
    if scaling not in ("default", "linear") or config.get("hidden_act", "silu") != "silu":
        return None
    if config.get("attention_bias") or config.get("mlp_bias"):
        return None
    hidden_size, num_heads = size(config, "hidden_size"), size(config, "num_attention_heads")
    head_dim = config.get("head_dim") or hidden_size // num_heads
    return Architecture(
        vocab_size=size(config, "vocab_size"),
        hidden_size=hidden_size,
        num_layers=size(config, "num_hidden_layers"),
        num_heads=num_heads,
        num_kv_heads=size(config, "num_key_value_heads", "num_attention_heads"),
        head_dim=head_dim,
        mlp_size=size(config, "intermediate_size"),
        norm_eps=config.get("rms_norm_eps", 1e-6),
        max_positions=config.get("max_position_embeddings", 2048),
        positions=Rotary(
            dims=head_dim,
            base=float(rope.get("rope_theta") or config.get("rope_theta") or 10000.0),
            position_divisor=float(rope["factor"]) if scaling == "linear" else 1.0,
        ),
        tied_head=bool(config.get("tie_word_embeddings")),
        attention_dropout=config.get("attention_dropout") or 0.0,
    )


@hookimpl
def export_targets() -> list[ExportTarget]:
    shared: dict[str, Any] = {"name": "llama", "features": ("position_divisor", "own_head_dim"), "general": True}
    return [
        ExportTarget(to="transformers", settings=lambda _: {"architectures": ["LlamaForCausalLM"]}, **shared),
        ExportTarget(to="gguf", interleaved=True, **shared),
    ]


@hookimpl
def gguf_splitters() -> dict[str, tuple[str, ...]]:
    words = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}"
    rest = r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
    return {"llama-bpe": (words + rest,), "smollm": ("Digits", "ByteLevel"), "gpt-2": ("ByteLevel",)}
