"""Llama 2 and 3 and OpenBuddy on transformers' own Llama, and the generic name `llama` for others of that shape."""

from __future__ import annotations

from collections.abc import Mapping
from importlib.resources import files
from pathlib import Path
from typing import TYPE_CHECKING, Any

from lmkin import ChatFormat, ChatOrBase, ExportTarget, ModelSource, ModelSpec, StockTokenizer, ToolCallFormat, hookimpl
from lmkin.architecture import Architecture, llama_style, require
from lmkin.checkpoints.side_files import own_template
from lmkin_llama2.gguf import gguf_splitters as gguf_splitters

if TYPE_CHECKING:
    from tokenizers import Tokenizer
    from transformers import PreTrainedTokenizerBase

_GENERIC, _OPENBUDDY = "llama", "openbuddy-llama2-13b"
_PARAMETERS = {"7b": 6.7e9, "13b": 13.0e9, "70b": 69.0e9}
_SHAPES: dict[tuple[Any, ...], str] = {(4096, 32, 11008): "7b", (5120, 40, 13824): "13b", (8192, 80, 28672): "70b"}
_MODELSCOPE_REVISIONS = {"llama2-7b": "v1.0.2", "llama2-13b": "v1.0.2", _OPENBUDDY: "v1.0.0"}
# Each name's title on Hugging Face, and its billions of parameters.
_LLAMA3 = {
    f"llama{version}-{scale}b{ending.lower()}": (f"{prefix}Llama-{version}-{scale}B{ending}", billions)
    for prefix, version, sizes, endings in (
        ("Meta-", "3", {8: 8.03, 70: 70.6}, ("", "-Instruct")),
        ("", "3.1", {8: 8.03, 70: 70.6}, ("", "-Instruct")),
        ("", "3.2", {1: 1.24, 3: 3.21}, ("", "-Instruct")),
        ("", "3.3", {70: 70.6}, ("-Instruct",)),
    )
    for scale, billions in sizes.items()
    for ending in endings
}


def _is_llama2(model_type: str) -> bool:
    return model_type != _GENERIC and model_type not in _LLAMA3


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
        *(
            ModelSpec(name=name, description=title, parameters=billions * 1e9, family="Llama 3", config_type="llama")
            for name, (title, billions) in _LLAMA3.items()
        ),
        ModelSpec(
            name=_GENERIC, description="Any other Llama-shaped model", family="Llama", config_type="llama", generic=True
        ),
    ]


@hookimpl
def resolve_model_id(model_type: str, hub: str) -> ModelSource | None:
    if model_type == _GENERIC:
        return None
    if model_type in _LLAMA3:
        title = _LLAMA3[model_type][0]
        mirrored = f"LLM-Research/{'Meta-' if '3.1' in title else ''}{title}"
        return ModelSource(model_id=mirrored if hub == "modelscope" else f"meta-llama/{title}")
    variant = model_type.removeprefix("llama2-")
    if model_type == _OPENBUDDY:
        model_id = "OpenBuddy/openbuddy-llama2-13b-v8.1-fp16"
    else:
        model_id = f"modelscope/Llama-2-{variant}-ms" if hub == "modelscope" else f"meta-llama/Llama-2-{variant}-hf"
    return ModelSource(
        model_id=model_id, revision=_MODELSCOPE_REVISIONS.get(model_type) if hub == "modelscope" else None
    )


@hookimpl
def identify_model(config: Mapping[str, Any], model_dir: Path) -> str | ChatOrBase | None:
    if config.get("model_type") != "llama":
        return None
    scale = _SHAPES.get(tuple(config.get(key) for key in ("hidden_size", "num_hidden_layers", "intermediate_size")))
    origin = str(config.get("_name_or_path", "")).lower()
    if scale == "13b" and "openbuddy-llama2" in origin:
        return _OPENBUDDY
    # The first LLaMA and Code Llama have these shapes too, with other lengths and vocabularies.
    if scale is None or (config.get("vocab_size"), config.get("max_position_embeddings")) != (32000, 4096):
        return _GENERIC
    base, chat = f"llama2-{scale}", f"llama2-{scale}-chat"
    if origin.endswith((f"llama-2-{scale}-hf", f"llama-2-{scale}-ms")):
        return base
    return chat if "chat" in origin else ChatOrBase(chat=chat, base=base)


@hookimpl
def lora_targets() -> list[str]:
    return ["q_proj", "k_proj", "v_proj"]


@hookimpl
def chat_format(model_type: str, model_dir: Path) -> ChatFormat | None:
    if _is_llama2(model_type):
        return ChatFormat(template=_template(model_type), stop_tokens=("</s>",))
    # Llama 3 may put this token before a call, though not every template of it does.
    calls = ToolCallFormat(start="<|python_tag|>", opens_reply=True)
    return ChatFormat(tool_calls=calls) if "ipython" in own_template(model_dir) else None


def _template(model_type: str) -> str:
    return (files(__name__) / ("openbuddy.jinja" if model_type == _OPENBUDDY else "llama2.jinja")).read_text("utf-8")


@hookimpl
def get_tokenizer(model_type: str, model_dir: Path) -> PreTrainedTokenizerBase | None:
    from lmkin_llama2.tokenizer import is_sentencepiece_llama, llama_tokenizer

    if not is_sentencepiece_llama(model_dir, named=_is_llama2(model_type)):
        return None
    chats = model_type.endswith("-chat") or model_type == _OPENBUDDY
    return llama_tokenizer(model_dir, _template(model_type) if chats else None)


@hookimpl
def stock_tokenizers() -> list[StockTokenizer]:
    tokens = {"unk_token": "<unk>", "bos_token": "<s>", "eos_token": "</s>"}
    return [StockTokenizer(name="LlamaTokenizer", tokens=tokens, pieces=_mark_spaces, spares_bytes=True)]


def _mark_spaces(backend: Tokenizer, settings: Mapping[str, Any]) -> None:
    from tokenizers import decoders, pre_tokenizers

    scheme = "never" if settings.get("add_prefix_space") is False else "always" if settings.get("legacy") else "first"
    backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=scheme, split=False)
    if scheme != "never":
        backend.decoder = decoders.Sequence([backend.decoder, decoders.Strip(" ", left=1)])


@hookimpl
def describe_decoder(config: Mapping[str, Any]) -> Architecture:
    require(config, partial_rotary_factor=1.0)
    return llama_style(config, windows=())


@hookimpl
def export_targets() -> list[ExportTarget]:
    shared: dict[str, Any] = {"name": "llama", "general": True}
    plain = ("position_divisor", "own_head_dim")
    more = ("llama3", "yarn", "long_rope", "amplitude", "qkv_bias", "out_bias", "mlp_bias", "experts")
    return [
        ExportTarget(
            to="transformers",
            features=(*plain, "dynamic", "qkv_bias", "out_bias"),
            refusal=_stock_refusal,
            settings=lambda network: {"architectures": ["LlamaForCausalLM"], "attention_bias": network.qkv_bias},
            **shared,
        ),
        ExportTarget(
            to="gguf", interleaved=True, features=(*plain, *more), refusal=_gguf_refusal, reopen=_reopen, **shared
        ),
    ]


def _reopen(config: dict[str, Any], metadata: Mapping[str, Any]) -> dict[str, Any]:
    """llama.cpp's Llama also holds networks that transformers keeps apart."""
    if "num_local_experts" in config and (config.pop("qkv_bias", False) or config.get("attention_bias")):
        # Mixtral has no biases. A Granite whose multipliers do nothing is a Mixtral that has.
        own = {"attention_bias": True, "attention_multiplier": config["head_dim"] ** -0.5}
        return config | own | {"model_type": "granitemoe", "architectures": ["GraniteMoeForCausalLM"]}
    kind = "mixtral" if "num_local_experts" in config else "qwen2" if config.pop("qkv_bias", False) else "llama"
    return config | {"model_type": kind, "architectures": [f"{kind.title()}ForCausalLM"]}


def _stock_refusal(network: Architecture) -> str | None:
    if network.qkv_bias != network.out_bias:
        return "transformers' Llama has a bias in all four attention layers or in none."
    return None


def _gguf_refusal(network: Architecture) -> str | None:
    if network.experts and (network.mlp_bias or not network.experts.renormalized):
        return "llama.cpp's experts have no biases, and their chosen weights always add up to 1."
    return None
