"""The first generation of Qwen: fused qkv with a bias, a tiktoken vocabulary, and two corrections for long prompts."""

from __future__ import annotations

from collections.abc import Mapping
from importlib.resources import files
from pathlib import Path
from typing import TYPE_CHECKING, Any

from lmkin import ChatFormat, ChatOrBase, ExportMapping, ModelSource, ModelSpec, hookimpl
from lmkin.architecture import Architecture, ModuleNames, Rotary, require, size
from lmkin.checkpoints.jsonfile import read_optional_json

if TYPE_CHECKING:
    from transformers import PreTrainedModel, PreTrainedTokenizerBase

_PARAMETERS = {"1.8b": 1.8e9, "7b": 7.7e9, "14b": 14.2e9, "72b": 72.3e9}
_BY_HIDDEN_SIZE = {2048: "1.8b", 4096: "7b", 5120: "14b", 8192: "72b"}
_KINDS = {"": "base", "-chat": "chat", "-chat-int4": "chat, 4-bit GPTQ", "-chat-int8": "chat, 8-bit GPTQ"}
SPLIT_PATTERN = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_NAMES = ModuleNames(
    embedding="transformer.wte",
    blocks="transformer.h",
    final_norm="transformer.ln_f",
    attention_norm="ln_1",
    qkv=("attn.c_attn",),
    attention_out="attn.c_proj",
    mlp_norm="ln_2",
    gate_up=("mlp.w2", "mlp.w1"),
    down="mlp.c_proj",
)


@hookimpl
def model_specs() -> list[ModelSpec]:
    return [
        ModelSpec(
            name=f"qwen-{scale}{suffix}",
            description=f"Qwen {scale.upper()}, {kind}",
            dtype="float16" if "-int" in suffix else "bfloat16",
            parameters=parameters,
            family="Qwen",
            config_type="qwen",
        )
        for scale, parameters in _PARAMETERS.items()
        for suffix, kind in _KINDS.items()
    ]


@hookimpl
def resolve_model_id(model_type: str, hub: str) -> ModelSource:
    if (model_type, hub) == ("qwen-7b", "modelscope"):
        return ModelSource(model_id="QWen/qwen-7b", revision="v1.0.0")
    return ModelSource(model_id=f"Qwen/{model_type.title().replace('.', '_')}")


def _stated_format(model_dir: Path) -> str | None:
    return read_optional_json(model_dir / "generation_config.json").get("chat_format")


@hookimpl
def identify_model(config: Mapping[str, Any], model_dir: Path) -> str | ChatOrBase | None:
    if config.get("model_type") != "qwen" or "visual" in config or "audio" in config:
        return None
    base = f"qwen-{_BY_HIDDEN_SIZE.get(size(config, 'n_embd', 'hidden_size'), '7b')}"
    bits, stated = (config.get("quantization_config") or {}).get("bits"), _stated_format(model_dir)
    chat = f"{base}-chat-int{bits}" if bits in (4, 8) else f"{base}-chat"
    return ChatOrBase(chat=chat, base=base) if stated is None else base if stated == "raw" else chat


@hookimpl
def identify_tokenizer(tokenizer_class: str) -> str | None:
    return "qwen-7b" if tokenizer_class == "QWenTokenizer" else None


@hookimpl
def sample_config() -> dict[str, Any]:
    return {"kv_channels": 128, "seq_length": 2048, "use_dynamic_ntk": True, "use_logn_attn": True}


@hookimpl
def describe_decoder(model_type: str, config: Mapping[str, Any]) -> Architecture:
    """Where there are two keys, the first is the spelling of August 2023."""
    require(config, no_bias=True, scale_attn_weights=True, apply_residual_connection_post_layernorm=False)
    num_heads, head_dim = size(config, "n_head", "num_attention_heads"), size(config, "kv_channels")
    training_length = size(config, "seq_length")
    return Architecture(
        names=_NAMES,
        vocab_size=size(config, "vocab_size", "padded_vocab_size"),
        hidden_size=size(config, "n_embd", "hidden_size"),
        num_layers=size(config, "n_layer", "num_hidden_layers"),
        num_heads=num_heads,
        num_kv_heads=num_heads,
        head_dim=head_dim,
        mlp_size=size(config, "ffn_hidden_size", "intermediate_size") // 2,
        norm_eps=config.get("layer_norm_epsilon", 1e-6),
        max_positions=max(training_length, size(config, "n_positions", "max_position_embeddings", "seq_length")),
        positions=Rotary(
            dims=int(head_dim * config.get("rotary_pct", 1.0)),
            base=float(config.get("rotary_emb_base", 10000)),
            ntk_length=training_length if config.get("use_dynamic_ntk") else None,
            logn_length=training_length if config.get("use_logn_attn") else None,
        ),
        qkv_bias=True,
        tied_head=bool(config.get("tie_word_embeddings")),
        attention_dropout=config.get("attn_pdrop") or config.get("attn_dropout_prob") or 0.0,
    )


@hookimpl
def model_class() -> type[PreTrainedModel]:
    from lmkin_qwen.model import QWenLMHeadModel

    return QWenLMHeadModel


@hookimpl
def lora_targets() -> list[str]:
    return ["c_attn"]


@hookimpl
def chat_format() -> ChatFormat:
    template = (files(__name__) / "chatml.jinja").read_text("utf-8")
    return ChatFormat(template=template, stop_tokens=("<|im_end|>", "<|im_start|>", "<|endoftext|>"))


@hookimpl
def get_tokenizer(model_type: str, model_dir: Path) -> PreTrainedTokenizerBase:
    from lmkin_qwen.tokenizer import qwen_tokenizer

    chats = "-chat" in model_type or _stated_format(model_dir) == "chatml"
    return qwen_tokenizer(model_dir, chat_format().template if chats else None)


@hookimpl
def export_mapping() -> ExportMapping:
    return ExportMapping(stock_type="qwen2", template_edits={"'\\ufdd0' if would_merge": "'' if would_merge"})
