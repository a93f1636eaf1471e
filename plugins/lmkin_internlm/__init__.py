"""InternLM: a Llama with biases in its attention. InternLM2 and 2.5 have other names, and qkv grouped by head."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from importlib.resources import files
from pathlib import Path
from typing import TYPE_CHECKING, Any

from lmkin import ChatFormat, ChatOrBase, ExportTarget, ModelSource, ModelSpec, hookimpl
from lmkin.architecture import Architecture, ModuleNames, llama_style, size
from lmkin.checkpoints.jsonfile import read_optional_json
from lmkin.errors import CheckpointError

if TYPE_CHECKING:
    from transformers import PreTrainedModel, PreTrainedTokenizerBase

_PARAMETERS = {"internlm-7b": 7.3e9, "internlm-20b": 20.1e9}
_PARAMETERS |= {
    f"{generation}-{scale}": count
    for generation in ("internlm2", "internlm2_5")
    for scale, count in (("1_8b", 1.9e9), ("7b", 7.7e9), ("20b", 19.9e9))
}
_BY_HIDDEN_SIZE = {2048: "1_8b", 5120: "20b", 6144: "20b"}
_STRETCHED_LENGTH = 200_000
"""What the vendor gives for InternLM2 with dynamic rotary scaling."""
_SECOND_NAMES = ModuleNames(
    embedding="model.tok_embeddings",
    head="output",
    attention_norm="attention_norm",
    qkv=("attention.wqkv",),
    attention_out="attention.wo",
    mlp_norm="ffn_norm",
    gate_up=("feed_forward.w1", "feed_forward.w3"),
    down="feed_forward.w2",
)
SYSTEM = (
    "You are an AI assistant whose name is InternLM (书生·浦语).\n"
    "- InternLM (书生·浦语) is a conversational language model that is developed by Shanghai AI Laboratory "
    "(上海人工智能实验室). It is designed to be helpful, honest, and harmless.\n"
    "- InternLM (书生·浦语) can understand and communicate fluently in the language chosen by the user such as "
    "English and 中文."
)


def _is_second(model_type: str) -> bool:
    return model_type.startswith("internlm2")


def _says_second(config: Mapping[str, Any]) -> bool:
    """Its first uploads have the first generation's model type."""
    return config.get("model_type") == "internlm2" or config.get("architectures") == ["InternLM2ForCausalLM"]


@hookimpl
def model_specs() -> list[ModelSpec]:
    return [
        ModelSpec(
            name=base + suffix,
            description=f"{base.upper().replace('INTERNLM', 'InternLM').replace('_', '.').replace('-', ' ')}, {kind}",
            dtype="float16" if base == "internlm-7b" else "bfloat16",
            parameters=parameters,
            family="InternLM",
        )
        for base, parameters in _PARAMETERS.items()
        for suffix, kind in (("", "base"), ("-chat", "chat"))
    ]


@hookimpl
def resolve_model_id(model_type: str, hub: str) -> ModelSource:
    generation, scale, *chat = model_type.split("-")
    repository = model_type if generation == "internlm2_5" else "-".join([generation, *chat, scale])
    return ModelSource(model_id=f"{'internlm' if hub == 'huggingface' else 'Shanghai_AI_Laboratory'}/{repository}")


@hookimpl
def identify_model(config: Mapping[str, Any], model_dir: Path) -> str | ChatOrBase | None:
    """2 and 2.5 compute and converse alike, so it matters little that only a late config key tells them apart."""
    if config.get("model_type") not in ("internlm", "internlm2") or "Reward" in str(config.get("architectures")):
        return None
    generation = ("internlm2_5" if "pretraining_tp" in config else "internlm2") if _says_second(config) else "internlm"
    base = f"{generation}-{_BY_HIDDEN_SIZE.get(size(config, 'hidden_size'), '7b')}"
    base = base if base in _PARAMETERS else f"{generation}-7b"
    settings = read_optional_json(model_dir / "tokenizer_config.json")
    if config["model_type"] == "internlm2" and settings.get("tokenizer_class") and "<|im_end|>" not in str(settings):
        return base
    return ChatOrBase(chat=f"{base}-chat", base=base)


@hookimpl
def identify_tokenizer(tokenizer_class: str) -> str | None:
    return {"InternLMTokenizer": "internlm-7b", "InternLM2Tokenizer": "internlm2-7b"}.get(tokenizer_class)


@hookimpl
def sample_config(model_type: str) -> dict[str, Any]:
    is_second = _is_second(model_type)
    return {"model_type": "internlm2" if is_second else "internlm", "bias": not is_second and "7b" in model_type}


@hookimpl
def describe_decoder(model_type: str, config: Mapping[str, Any]) -> Architecture:
    if config.get("model_type") not in ("internlm", "internlm2") or _is_second(model_type) != _says_second(config):
        raise CheckpointError(
            f"config.json describes {config.get('architectures') or config.get('model_type')}, not {model_type}. "
            "Leave the name out to have the folder recognised from its files."
        )
    bias = bool(config.get("bias", True))
    differences: dict[str, Any] = {"known": ("bias", "rotary"), "qkv_bias": bias, "out_bias": bias}
    if _is_second(model_type):
        network = llama_style(config, names=_SECOND_NAMES, grouped_qkv=True, **differences)
        stretches = "dynamic" in network.features()  # The config's length is then only where that begins.
        return replace(network, max_positions=max(network.max_positions, _STRETCHED_LENGTH)) if stretches else network
    if rotary := config.get("rotary"):
        scaling = {"type": rotary.get("type"), "factor": rotary.get("scaling_factor", 1.0)}
        is_plain = scaling["type"] == "origin"
        config = {**config, "rope_theta": rotary.get("base"), "rope_scaling": None if is_plain else scaling}
    return llama_style(config, **differences)


@hookimpl
def model_class(model_type: str) -> type[PreTrainedModel]:
    from lmkin_internlm.model import InternLM2ForCausalLM, InternLMForCausalLM

    return InternLM2ForCausalLM if _is_second(model_type) else InternLMForCausalLM


@hookimpl
def lora_targets(model_type: str) -> list[str]:
    return ["wqkv"] if _is_second(model_type) else ["q_proj", "v_proj"]


@hookimpl
def chat_format(model_type: str) -> ChatFormat:
    second = _is_second(model_type)
    template = (files(__name__) / ("internlm2.jinja" if second else "internlm.jinja")).read_text("utf-8")
    return ChatFormat(
        template=template.replace("SYSTEM", SYSTEM.replace("\n", "\\n")),
        stop_tokens=("<|im_end|>" if second else "<eoa>", "</s>"),
        sampling={"do_sample": True, "top_p": 0.8, "temperature": 0.8},
    )


@hookimpl
def get_tokenizer(model_type: str, model_dir: Path) -> PreTrainedTokenizerBase:
    from lmkin_internlm.tokenizer import internlm_tokenizer

    template = chat_format(model_type).template if model_type.endswith("-chat") else None
    return internlm_tokenizer(model_dir, template, is_second=_is_second(model_type))


@hookimpl
def export_targets() -> list[ExportTarget]:
    """Both generations are exported as Llama. llama.cpp's own converter calls the same tensors `internlm2`."""
    as_llama = {"model_type": "llama"}
    return [ExportTarget(to="gguf", name="internlm2", interleaved=True, reopen=lambda config, _: config | as_llama)]
