"""Wren, a made-up family: fused projections, rotary pairs on half of each head, a tied head, its own chat format."""

from collections.abc import Mapping
from typing import Any

from lmkin import ChatFormat, ModelSpec, hookimpl
from lmkin.architecture import Architecture, ModuleNames, Rotary, size

TEMPLATE = (
    "{% for message in messages %}<|turn|>{{ message.role }}: {{ message.content }}<|over|>{% endfor %}"
    "{% if add_generation_prompt %}<|turn|>assistant:{% endif %}"
)


@hookimpl
def model_specs() -> list[ModelSpec]:
    return [ModelSpec(name="wren", description="A made-up example family", family="Wren", config_type="wren")]


@hookimpl
def identify_model(config: Mapping[str, Any]) -> str | None:
    return "wren" if config.get("model_type") == "wren" else None


@hookimpl
def describe_decoder(model_type: str, config: Mapping[str, Any]) -> Architecture:
    head_dim = size(config, "width") // size(config, "heads")
    return Architecture(
        names=ModuleNames(
            embedding="nest.tokens",
            blocks="nest.floors",
            final_norm="nest.roof",
            head="song",
            attention_norm="before_look",
            qkv=("look.qkv",),
            attention_out="look.out",
            mlp_norm="before_think",
            gate_up=("think.wide",),
            down="think.narrow",
        ),
        vocab_size=size(config, "vocab_size"),
        hidden_size=size(config, "width"),
        num_layers=size(config, "floors"),
        num_heads=size(config, "heads"),
        num_kv_heads=size(config, "kv_heads"),
        head_dim=head_dim,
        mlp_size=2 * size(config, "width"),
        norm_eps=1e-5,
        max_positions=size(config, "context"),
        positions=Rotary(dims=head_dim // 2, base=500.0, interleaved=True),
        tied_head=config.get("tie_word_embeddings", True),
    )


@hookimpl
def model_class() -> type:
    from lmkin_wren.model import WrenForCausalLM

    return WrenForCausalLM


@hookimpl
def lora_targets() -> list[str]:
    return ["qkv", "wide"]


@hookimpl
def chat_format() -> ChatFormat:
    return ChatFormat(template=TEMPLATE, stop_tokens=("<|over|>",))
