"""Baichuan 1 and 2: Llama with fused qkv. The 13B has ALiBi, and the second generation a normalised head."""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial
from importlib.resources import files
from pathlib import Path
from typing import TYPE_CHECKING, Any

from lmkin import ChatFormat, ChatOrBase, ExportMapping, ExportTarget, ModelSource, ModelSpec, hookimpl
from lmkin.architecture import NAME_KEY, Alibi, Architecture, ModuleNames, Rotary, require, size
from lmkin.errors import CheckpointError
from lmkin_baichuan import recognition

if TYPE_CHECKING:
    from transformers import PreTrainedModel, PreTrainedTokenizerBase

_MODELS = {
    "baichuan-7b": ("Baichuan-7B", "float16", 7.0e9),
    "baichuan-13b": ("Baichuan-13B-Base", "bfloat16", 13.3e9),
    "baichuan-13b-chat": ("Baichuan-13B-Chat", "bfloat16", 13.3e9),
    "baichuan2-7b": ("Baichuan2-7B-Base", "bfloat16", 7.5e9),
    "baichuan2-7b-chat": ("Baichuan2-7B-Chat", "bfloat16", 7.5e9),
    "baichuan2-13b": ("Baichuan2-13B-Base", "bfloat16", 13.9e9),
    "baichuan2-13b-chat": ("Baichuan2-13B-Chat", "bfloat16", 13.9e9),
    "baichuan2-7b-chat-4bits": ("Baichuan2-7B-Chat-4bits", "bfloat16", 7.5e9),
    "baichuan2-13b-chat-4bits": ("Baichuan2-13B-Chat-4bits", "bfloat16", 13.9e9),
}
_PINNED_ON_MODELSCOPE = {
    "baichuan-7b": ModelSource(model_id="baichuan-inc/baichuan-7B", revision="v1.0.7"),
    "baichuan-13b": ModelSource(model_id="baichuan-inc/Baichuan-13B-Base", revision="v1.0.3"),
}


@hookimpl
def model_specs() -> list[ModelSpec]:
    return [
        ModelSpec(
            name=name,
            description=repository.replace("-", " "),
            dtype=dtype,
            parameters=parameters,
            family="Baichuan",
            config_type="baichuan",
        )
        for name, (repository, dtype, parameters) in _MODELS.items()
    ]


@hookimpl
def resolve_model_id(model_type: str, hub: str) -> ModelSource:
    pinned = _PINNED_ON_MODELSCOPE.get(model_type) if hub == "modelscope" else None
    return pinned or ModelSource(model_id=f"baichuan-inc/{_MODELS[model_type][0]}")


@hookimpl
def identify_model(config: Mapping[str, Any], model_dir: Path) -> str | ChatOrBase | None:
    return recognition.identify(config, model_dir) if config.get("model_type") == "baichuan" else None


@hookimpl
def identify_tokenizer(tokenizer_class: str) -> str | None:
    """The generation and the chat format follow from the files, so one name serves for all."""
    return "baichuan2-7b" if tokenizer_class.lower() == "baichuantokenizer" else None


@hookimpl
def sample_config(model_type: str) -> dict[str, Any]:
    return {"hidden_size": 5120, "num_hidden_layers": 40} if "13b" in model_type else {}


@hookimpl
def describe_decoder(model_type: str, config: Mapping[str, Any]) -> Architecture:
    require(config, hidden_act="silu")
    is_13b, is_second = "13b" in model_type, model_type.startswith("baichuan2")
    if is_13b != recognition.is_13b(config):
        has, needs = ("rotary positions (7B)", "ALiBi") if is_13b else ("ALiBi (13B)", "rotary positions")
        raise CheckpointError(f"config.json describes a Baichuan with {has}, but {model_type} has {needs}.")
    hidden_size, num_heads = size(config, "hidden_size"), size(config, "num_attention_heads")
    return Architecture(
        names=ModuleNames(qkv=("self_attn.W_pack",)),
        vocab_size=size(config, "vocab_size"),
        hidden_size=hidden_size,
        num_layers=size(config, "num_hidden_layers"),
        num_heads=num_heads,
        num_kv_heads=num_heads,
        head_dim=hidden_size // num_heads,
        mlp_size=size(config, "intermediate_size"),
        norm_eps=config.get("rms_norm_eps", 1e-6),
        max_positions=config.get("max_position_embeddings") or config.get("model_max_length") or 4096,
        positions=Alibi() if is_13b else Rotary(dims=hidden_size // num_heads),
        tied_head=bool(config.get("tie_word_embeddings")),
        normalized_head=is_second,
        z_loss_weight=(config.get("z_loss_weight") or 0.0) if is_second else 0.0,
    )


@hookimpl
def model_class() -> type[PreTrainedModel]:
    from lmkin_baichuan.model import BaichuanForCausalLM

    return BaichuanForCausalLM


@hookimpl
def lora_targets() -> list[str]:
    return ["W_pack"]


@hookimpl
def chat_format(model_dir: Path) -> ChatFormat:
    """The role markers are fixed by id, and the two generations call those pieces differently."""
    user, assistant = (recognition.piece(model_dir, index) or "" for index in recognition.role_ids(model_dir))
    template = (files(__name__) / "chat.jinja").read_text("utf-8")
    return ChatFormat(template=template.replace("USER", user).replace("ASSISTANT", assistant), stop_tokens=("</s>",))


@hookimpl
def get_tokenizer(model_type: str, model_dir: Path) -> PreTrainedTokenizerBase:
    from lmkin.modeling import build_tokenizer, convert_sentencepiece

    chats = "-chat" in model_type or recognition.says_chat(model_dir)
    return build_tokenizer(
        model_dir,
        "tokenizer.model",
        partial(convert_sentencepiece, special=recognition.role_ids(model_dir)),
        chat_template=chat_format(model_dir).template if chats else None,
        bos_token="<s>",
        eos_token="</s>",
        unk_token="<unk>",
        pad_token="<unk>",
    )


@hookimpl
def export_mapping(model_type: str) -> ExportMapping:
    return ExportMapping(stock_type="llama", normalizes=not model_type.startswith("baichuan2"))


def _reopen(config: dict[str, Any], metadata: Mapping[str, Any]) -> dict[str, Any]:
    """A file's head is used as it is, as in the first generation. With rotary positions, the rest is a Llama."""
    if config["num_hidden_layers"] != 40:
        return config | {"model_type": "llama", "architectures": ["LlamaForCausalLM"]}
    config["model_max_length"] = config.pop("max_position_embeddings")
    return config | {NAME_KEY: "baichuan-13b", "architectures": ["BaichuanForCausalLM"]}


def _depth_refusal(architecture: Architecture) -> str | None:
    if architecture.num_layers == 40:
        return None
    return (
        "llama.cpp applies ALiBi to this kind of network only if it has 40 layers. This one has "
        f"{architecture.num_layers}, so llama.cpp would compute another model."
    )


@hookimpl
def export_targets() -> list[ExportTarget]:
    return [
        ExportTarget(
            to="gguf",
            name="baichuan",
            interleaved=True,
            needs=("alibi",),
            refusal=_depth_refusal,
            separate_head=True,
            general=True,
            reopen=_reopen,
        )
    ]
