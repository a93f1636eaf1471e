"""ChatGLM 2 and 3, and GLM-4: fused projections, shared key/value heads, and rotary pairs on half of each head."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from importlib.resources import files
from pathlib import Path
from typing import TYPE_CHECKING, Any

from lmkin import ChatFormat, ChatOrBase, ExportMapping, ExportTarget, ModelSource, ModelSpec, hookimpl
from lmkin.architecture import GGUF_NAMES, Architecture, ModuleNames, Rotary, require, size
from lmkin.errors import UsageError
from lmkin_chatglm2 import recognition

if TYPE_CHECKING:
    from transformers import PreTrainedModel, PreTrainedTokenizerBase

_MODELS = {
    "chatglm2-6b": "ChatGLM2 6B, chat",
    "chatglm2-6b-32k": "ChatGLM2 6B, chat, 32k context",
    "chatglm2-6b-int4": "ChatGLM2 6B, chat, 4-bit weights",
    "chatglm3-6b": "ChatGLM3 6B, chat",
    "chatglm3-6b-base": "ChatGLM3 6B, base",
    "chatglm3-6b-32k": "ChatGLM3 6B, chat, 32k context",
    "glm-4-9b": "GLM-4 9B, base",
    "glm-4-9b-chat": "GLM-4 9B, chat",
    "glm-4-9b-chat-1m": "GLM-4 9B, chat, 1M context",
}
_NAMES = ModuleNames(
    embedding="transformer.embedding.word_embeddings",
    blocks="transformer.encoder.layers",
    final_norm="transformer.encoder.final_layernorm",
    head="transformer.output_layer",
    qkv=("self_attention.query_key_value",),
    attention_out="self_attention.dense",
    gate_up=("mlp.dense_h_to_4h",),
    down="mlp.dense_4h_to_h",
)
_STOP_TOKENS = {
    2: ("</s>",),
    3: ("</s>", "<|user|>", "<|observation|>"),
    4: ("<|user|>", "<|endoftext|>", "<|observation|>"),
}
# Go's templates cannot add, so the length of a string counts the rounds. A reply whose question Ollama dropped is
# left out, a last reply is continued, and a system message, which the format lacks, opens the first question.
_COUNTED_ROUNDS = (
    '[gMASK]<sop>{{ $round := "" }}{{ range .Messages }}{{ if eq .Role "assistant" }}'
    '{{ if $round }}{{ .Content }}{{ end }}{{ else if ne .Role "system" }}{{ if $round }}{{ "\\n\\n" }}{{ end }}'
    '{{ $round = print $round "." }}[Round {{ len $round }}]{{ "\\n\\n问：" }}'
    '{{ if and $.System (eq $round ".") }}{{ $.System }}{{ "\\n\\n" }}{{ end }}'
    '{{ .Content }}{{ "\\n\\n答：" }}{{ end }}{{ end }}'
)


def generation_of(model_type: str) -> int:
    return 4 if model_type.startswith("glm-4") else 3 if model_type.startswith("chatglm3") else 2


@hookimpl
def model_specs() -> list[ModelSpec]:
    return [
        ModelSpec(
            name=name,
            description=text,
            dtype="bfloat16" if generation_of(name) == 4 else "float16",
            parameters=9.4e9 if generation_of(name) == 4 else 6.2e9,
            family="ChatGLM",
            config_type="chatglm",
        )
        for name, text in _MODELS.items()
    ]


@hookimpl
def resolve_model_id(model_type: str, hub: str) -> ModelSource:
    if hub == "huggingface":
        return ModelSource(model_id=f"zai-org/{model_type}", former_ids=(f"THUDM/{model_type}",))
    return ModelSource(model_id=f"ZhipuAI/{model_type}", revision="v1.0.6" if model_type == "chatglm2-6b" else None)


@hookimpl
def identify_model(config: Mapping[str, Any], model_dir: Path) -> str | ChatOrBase | None:
    return recognition.identify(config, model_dir) if config.get("model_type") == "chatglm" else None


@hookimpl
def sample_config() -> dict[str, Any]:
    sizes = {"padded_vocab_size": 256, "num_layers": 2, "ffn_hidden_size": 256, "seq_length": 4096}
    return {**sizes, "kv_channels": 128, "multi_query_group_num": 2, "add_qkv_bias": True}


@hookimpl
def describe_decoder(model_type: str, config: Mapping[str, Any]) -> Architecture:
    if config.get("pre_seq_len"):
        raise UsageError("pre_seq_len asks for P-tuning, which lmkin does not have. Tune with LoRA: `lmkin tune`.")
    require(
        config,
        position_encoding_2d=None,
        multi_query_attention=True,
        rmsnorm=True,
        post_layer_norm=True,
        add_bias_linear=False,
        apply_residual_connection_post_layernorm=False,
    )
    head_dim, ratio = size(config, "kv_channels"), float(config.get("rope_ratio") or 1)
    is_second = generation_of(model_type) == 2
    return Architecture(
        names=_NAMES,
        vocab_size=size(config, "padded_vocab_size"),
        hidden_size=size(config, "hidden_size"),
        num_layers=size(config, "num_layers"),
        num_heads=size(config, "num_attention_heads"),
        num_kv_heads=size(config, "multi_query_group_num"),
        head_dim=head_dim,
        mlp_size=size(config, "ffn_hidden_size"),
        norm_eps=config.get("layernorm_epsilon", 1e-5),
        max_positions=size(config, "seq_length"),
        # The same key means one thing in ChatGLM2 and another in its successors.
        positions=Rotary(
            dims=head_dim // 2,
            interleaved=True,
            base=10000.0 if is_second else 10000.0 * ratio,
            position_divisor=ratio if is_second else 1.0,
        ),
        qkv_bias=bool(config.get("add_qkv_bias")),
        tied_head=bool(config.get("tie_word_embeddings")),
        packed_bits=config.get("quantization_bit") or None,
        attention_dropout=config.get("attention_dropout") or 0.0,
    )


@hookimpl
def model_class() -> type[PreTrainedModel]:
    from lmkin_chatglm2.model import ChatGLMForConditionalGeneration

    return ChatGLMForConditionalGeneration


@hookimpl
def lora_targets() -> list[str]:
    return ["query_key_value"]


@hookimpl
def chat_format(model_type: str) -> ChatFormat:
    generation = generation_of(model_type)
    return ChatFormat(
        template=(files(__name__) / f"chatglm{generation}.jinja").read_text("utf-8"),
        stop_tokens=_STOP_TOKENS[generation],
        sampling={"do_sample": True, "top_p": 0.8, "temperature": 0.8},
    )


@hookimpl
def get_tokenizer(model_type: str, model_dir: Path) -> PreTrainedTokenizerBase:
    from lmkin_chatglm2.tokenizer import chatglm_tokenizer, glm4_tokenizer

    template = None if model_type in ("chatglm3-6b-base", "glm-4-9b") else chat_format(model_type).template
    if generation_of(model_type) == 4:
        return glm4_tokenizer(model_dir, template)
    return chatglm_tokenizer(model_dir, template, with_roles=generation_of(model_type) == 3)


@hookimpl
def export_mapping(model_type: str) -> ExportMapping:
    return ExportMapping(
        stock_type="glm",
        gguf_type="chatglm",
        gguf_spellings={"sop": "<sop>", "eop": "<eop>"} if generation_of(model_type) < 4 else {},
        ollama_template=_COUNTED_ROUNDS if generation_of(model_type) == 2 else None,
    )


def _reopen(config: dict[str, Any], metadata: Mapping[str, Any]) -> dict[str, Any]:
    """As transformers' GLM, which can hold the rotary settings of every generation."""
    own = {"model_type": "glm", "architectures": ["GlmForCausalLM"], "attention_bias": config.pop("qkv_bias", False)}
    return {"partial_rotary_factor": 1.0} | config | own


def _stock_settings(architecture: Architecture) -> dict[str, Any]:
    assert isinstance(architecture.positions, Rotary)
    return {
        "architectures": ["GlmForCausalLM"],
        "attention_bias": architecture.qkv_bias,
        "partial_rotary_factor": architecture.positions.dims / architecture.head_dim,
    }


@hookimpl
def export_targets() -> list[ExportTarget]:
    features = ("qkv_bias", "partial_rotary", "position_divisor")
    return [
        ExportTarget(
            to="transformers",
            name="glm",
            names=ModuleNames(gate_up=("mlp.gate_up_proj",)),
            interleaved=True,
            features=(*features, "own_head_dim"),
            settings=_stock_settings,
            general=True,
        ),
        ExportTarget(
            to="gguf",
            name="chatglm",
            names=replace(GGUF_NAMES, qkv=("attn_qkv",), gate_up=("ffn_up",)),
            interleaved=True,
            features=features,
            general=True,
            reopen=_reopen,
        ),
    ]
