"""CodeShell: GPT-2's blocks, with rotary positions and shared key/value heads."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from importlib.resources import files
from pathlib import Path
from typing import TYPE_CHECKING, Any

from lmkin import ChatFormat, ChatOrBase, ExportTarget, ModelSource, ModelSpec, hookimpl
from lmkin.architecture import GGUF_NAMES, Architecture, ModuleNames, Rotary, require, size
from lmkin.errors import CheckpointError

if TYPE_CHECKING:
    from transformers import PreTrainedModel, PreTrainedTokenizerBase

_BASE, _CHAT = "codeshell-7b", "codeshell-7b-chat"
_REPOSITORIES = {_BASE: "CodeShell-7B", _CHAT: "CodeShell-7B-Chat"}
_NAMES = ModuleNames(
    embedding="transformer.wte",
    blocks="transformer.h",
    final_norm="transformer.ln_f",
    attention_norm="ln_1",
    qkv=("attn.c_attn",),
    attention_out="attn.c_proj",
    mlp_norm="ln_2",
    gate_up=("mlp.c_fc",),
    down="mlp.c_proj",
)
_KEYS = {
    "n_embd": "hidden_size",
    "n_layer": "num_hidden_layers",
    "n_head": "num_attention_heads",
    "num_query_groups": "num_key_value_heads",
    "n_inner": "intermediate_size",
    "n_positions": "max_position_embeddings",
}


@hookimpl
def model_specs() -> list[ModelSpec]:
    return [
        ModelSpec(name=name, description=text.replace("-", " "), dtype="bfloat16", parameters=7.7e9, family="CodeShell")
        for name, text in _REPOSITORIES.items()
    ]


@hookimpl
def resolve_model_id(model_type: str) -> ModelSource:
    return ModelSource(model_id=f"WisdomShell/{_REPOSITORIES[model_type]}")


@hookimpl
def identify_model(config: Mapping[str, Any]) -> str | ChatOrBase | None:
    """Only the base model's first release has the type `kclgpt`."""
    kind = config.get("model_type")
    return _BASE if kind == "kclgpt" else ChatOrBase(chat=_CHAT, base=_BASE) if kind == "codeshell" else None


@hookimpl
def sample_config() -> dict[str, Any]:
    sizes = {"n_embd": 256, "n_layer": 2, "n_head": 2, "num_query_groups": 2, "n_positions": 4096}
    return {"model_type": "codeshell", **sizes}


@hookimpl
def describe_decoder(model_type: str, config: Mapping[str, Any]) -> Architecture:
    if identify_model(config) is None:
        raise CheckpointError(f"config.json describes no CodeShell. Leave the name {model_type} out.")
    require(
        config,
        group_query_attention=True,
        position_embedding_type="rope",
        rope_scaling=None,
        scale_attn_weights=True,
        activation_function="gelu_pytorch_tanh",
    )
    hidden_size, num_heads = size(config, "n_embd"), size(config, "n_head")
    return Architecture(
        names=_NAMES,
        vocab_size=size(config, "vocab_size"),
        hidden_size=hidden_size,
        num_layers=size(config, "n_layer"),
        num_heads=num_heads,
        num_kv_heads=size(config, "num_query_groups"),
        head_dim=hidden_size // num_heads,
        mlp_size=size(config, "n_inner") if config.get("n_inner") else 4 * hidden_size,
        norm_eps=config.get("layer_norm_epsilon", 1e-5),
        max_positions=size(config, "n_positions"),
        positions=Rotary(dims=hidden_size // num_heads),
        layer_norm=True,
        activation="gelu_tanh",
        ungated_mlp=True,
        qkv_bias=True,
        out_bias=True,
        mlp_bias=True,
        tied_head=bool(config.get("tie_word_embeddings", True)),
        attention_dropout=config.get("attn_pdrop") or 0.0,
        embedding_dropout=config.get("embd_pdrop") or 0.0,
        residual_dropout=config.get("resid_pdrop") or 0.0,
    )


@hookimpl
def model_class() -> type[PreTrainedModel]:
    from lmkin_codeshell.model import CodeShellForCausalLM

    return CodeShellForCausalLM


@hookimpl
def lora_targets() -> list[str]:
    return ["c_attn"]


@hookimpl
def chat_format() -> ChatFormat:
    return ChatFormat(
        template=(files(__name__) / "chat.jinja").read_text("utf-8"),
        stop_tokens=("<|endoftext|>",),
        stop_strings=("|<end>|", "|end|", "## human"),
    )


@hookimpl
def get_tokenizer(model_type: str, model_dir: Path) -> PreTrainedTokenizerBase:
    from lmkin_codeshell.tokenizer import codeshell_tokenizer

    return codeshell_tokenizer(model_dir, chat_format().template if model_type == _CHAT else None)


def _starcoder2_settings(network: Architecture) -> dict[str, Any]:
    own = {"architectures": ["Starcoder2ForCausalLM"], "hidden_act": "gelu_pytorch_tanh", "use_bias": True}
    dropouts = {"embedding_dropout": network.embedding_dropout, "residual_dropout": network.residual_dropout}
    return own | dropouts | {"norm_epsilon": network.norm_eps, "rms_norm_eps": None}


def _refusal(network: Architecture) -> str | None:
    return None if network.activation == "gelu_tanh" else "an MLP without a gate needs the tanh form of GELU."


def _reopen(config: dict[str, Any], metadata: Mapping[str, Any]) -> dict[str, Any]:
    renamed = {own: config[usual] for own, usual in _KEYS.items()}
    kept = {key: value for key, value in config.items() if key not in _KEYS.values() and not key.startswith("rope")}
    return kept | renamed | {"layer_norm_epsilon": metadata["attention.layer_norm_epsilon"]}


@hookimpl
def export_targets() -> list[ExportTarget]:
    needs = ("layer_norm", "activation", "ungated_mlp", "qkv_bias", "out_bias", "mlp_bias")
    shared: dict[str, Any] = {"needs": needs, "refusal": _refusal, "general": True}
    stock_names = ModuleNames(gate_up=("mlp.c_fc",), down="mlp.c_proj")
    gguf_names = replace(GGUF_NAMES, qkv=("attn_qkv",), gate_up=("ffn_up",))
    return [
        ExportTarget(to="transformers", name="starcoder2", names=stock_names, settings=_starcoder2_settings, **shared),
        ExportTarget(to="gguf", name="codeshell", names=gguf_names, separate_head=True, reopen=_reopen, **shared),
    ]
