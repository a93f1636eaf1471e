"""The first ChatGLM-6B. Its prompt is not causal, so it has a network of its own and no `Architecture`."""

from __future__ import annotations

from collections.abc import Mapping
from importlib.resources import files
from pathlib import Path
from typing import TYPE_CHECKING, Any

from lmkin import ChatFormat, ExportMapping, ModelSource, ModelSpec, hookimpl

if TYPE_CHECKING:
    from transformers import PreTrainedModel, PreTrainedTokenizerBase


@hookimpl
def model_specs() -> list[ModelSpec]:
    return [
        ModelSpec(
            name="chatglm-6b",
            description="ChatGLM 6B, chat",
            dtype="float16",
            parameters=6.2e9,
            family="ChatGLM",
            config_type="chatglm",
        )
    ]


@hookimpl
def resolve_model_id(hub: str) -> ModelSource:
    if hub == "huggingface":
        return ModelSource(model_id="zai-org/chatglm-6b", former_ids=("THUDM/chatglm-6b",))
    return ModelSource(model_id="ZhipuAI/ChatGLM-6B")


@hookimpl
def identify_model(config: Mapping[str, Any]) -> str | None:
    is_first = config.get("model_type") == "chatglm" and "position_encoding_2d" in config
    return "chatglm-6b" if is_first and "eva_config" not in config else None  # That key is VisualGLM's.


@hookimpl
def model_class() -> type[PreTrainedModel]:
    from lmkin_chatglm.model import ChatGLMForConditionalGeneration

    return ChatGLMForConditionalGeneration


@hookimpl
def lora_targets() -> list[str]:
    return ["query_key_value"]


@hookimpl
def chat_format() -> ChatFormat:
    return ChatFormat(
        template=(files(__name__) / "chat.jinja").read_text("utf-8"),
        stop_tokens=("<eop>",),
        sampling={"do_sample": True, "top_p": 0.7, "temperature": 0.95},
    )


@hookimpl
def get_tokenizer(model_dir: Path) -> PreTrainedTokenizerBase:
    from lmkin_chatglm.tokenizer import chatglm_tokenizer

    return chatglm_tokenizer(model_dir, chat_format().template)


@hookimpl
def export_mapping() -> ExportMapping:
    return ExportMapping(
        refusal="its prompt is not causal and each token has two positions, which no architecture of llama.cpp or of "
        "stock transformers computes. Run it with lmkin."
    )
