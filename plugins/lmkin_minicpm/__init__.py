"""The first generation of MiniCPM: a Llama with a tied head, whose embedding, branches and logits are scaled."""

from __future__ import annotations

from collections.abc import Mapping
from importlib.resources import files
from pathlib import Path
from typing import TYPE_CHECKING, Any

from lmkin import ChatFormat, ExportMapping, ExportTarget, ModelSource, ModelSpec, hookimpl
from lmkin.architecture import Architecture, llama_style, size
from lmkin.errors import CheckpointError

if TYPE_CHECKING:
    from transformers import PreTrainedModel, PreTrainedTokenizerBase

_MODELS = {
    "minicpm-1b": ("MiniCPM-1B-sft-bf16", 1.36e9),
    "minicpm-2b": ("MiniCPM-2B-dpo-bf16", 2.72e9),
    "minicpm-2b-sft": ("MiniCPM-2B-sft-bf16", 2.72e9),
}


@hookimpl
def model_specs() -> list[ModelSpec]:
    return [
        ModelSpec(name=name, description=f"{repository}, chat", dtype="bfloat16", parameters=count, family="MiniCPM")
        for name, (repository, count) in _MODELS.items()
    ]


@hookimpl
def resolve_model_id(model_type: str, hub: str) -> ModelSource:
    return ModelSource(model_id=f"{'openbmb' if hub == 'huggingface' else 'OpenBMB'}/{_MODELS[model_type][0]}")


@hookimpl
def identify_model(config: Mapping[str, Any]) -> str | None:
    """The vendor's config has no model type."""
    kind = config.get("model_type")
    if kind == "minicpm" or (not kind and config.get("architectures") == ["MiniCPMForCausalLM"]):
        return "minicpm-1b" if config.get("hidden_size") == 1536 else "minicpm-2b"
    return None


@hookimpl
def sample_config() -> dict[str, Any]:
    return {"model_type": "minicpm", "scale_emb": 12, "scale_depth": 1.4, "dim_model_base": 128}


@hookimpl
def describe_decoder(model_type: str, config: Mapping[str, Any]) -> Architecture:
    if identify_model(config) is None:
        raise CheckpointError(f"config.json describes no MiniCPM. Leave the name {model_type} out.")
    # The defaults are those of the vendor's config class.
    config = {"tie_word_embeddings": True, "scale_emb": 1, "scale_depth": 1, "dim_model_base": 1, **config}
    return llama_style(
        config,
        known=("scale_emb", "scale_depth"),
        embedding_scale=float(config["scale_emb"]),
        residual_scale=config["scale_depth"] / size(config, "num_hidden_layers") ** 0.5,
        logit_scale=size(config, "dim_model_base") / size(config, "hidden_size"),
    )


@hookimpl
def model_class() -> type[PreTrainedModel]:
    from lmkin_minicpm.model import MiniCPMForCausalLM

    return MiniCPMForCausalLM


@hookimpl
def lora_targets() -> list[str]:
    return ["q_proj", "v_proj"]


@hookimpl
def chat_format() -> ChatFormat:
    return ChatFormat(
        template=(files(__name__) / "chat.jinja").read_text("utf-8"),
        stop_tokens=("</s>",),
        stop_strings=("<用户>", "<AI>"),
        sampling={"do_sample": True, "top_p": 0.8, "temperature": 0.3},
    )


@hookimpl
def get_tokenizer(model_dir: Path) -> PreTrainedTokenizerBase:
    from lmkin_minicpm.tokenizer import minicpm_tokenizer

    return minicpm_tokenizer(model_dir, chat_format().template)


@hookimpl
def export_mapping() -> ExportMapping:
    return ExportMapping(stock_type="granite", gguf_type="minicpm")


def _granite_settings(network: Architecture) -> dict[str, Any]:
    return {
        "architectures": ["GraniteForCausalLM"],
        "embedding_multiplier": network.embedding_scale,
        "residual_multiplier": network.residual_scale,
        "logits_scaling": 1 / network.logit_scale,
        "attention_multiplier": network.head_dim**-0.5,
    }


def _gguf_settings(network: Architecture) -> dict[str, Any]:
    return {
        "minicpm.embedding_scale": float(network.embedding_scale),
        "minicpm.residual_scale": float(network.residual_scale),
        "minicpm.logit_scale": 1 / network.logit_scale,
    }


def _reopen(config: dict[str, Any], metadata: Mapping[str, Any]) -> dict[str, Any]:
    """Early files have no scales, and llama.cpp then takes the 2B's."""
    root = config["num_hidden_layers"] ** 0.5
    return config | {
        "scale_emb": metadata.get("embedding_scale", 12),
        "scale_depth": metadata.get("residual_scale", 1.4 / root) * root,
        "dim_model_base": round(config["hidden_size"] / metadata.get("logit_scale", config["hidden_size"] / 256)),
    }


@hookimpl
def export_targets() -> list[ExportTarget]:
    """Granite has the same three scales, so no weight is rounded again."""
    able = ("embedding_scale", "residual_scale", "logit_scale", "position_divisor")
    return [
        ExportTarget(to="transformers", name="granite", features=able, settings=_granite_settings),
        ExportTarget(
            to="gguf", name="minicpm", interleaved=True, features=able, settings=_gguf_settings, reopen=_reopen
        ),
    ]
