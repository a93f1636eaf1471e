"""GLM-4 on transformers' own classes. The releases that come with their own code are the ChatGLM plugin's."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from lmkin import ExportTarget, ModelSource, ModelSpec, StockTokenizer, hookimpl
from lmkin.architecture import GGUF_NAMES, Architecture, ModuleNames, llama_style, require

_GENERIC = ("glm", "glm4")
# Each title's config type and billions of parameters.
_MODELS = {
    "glm-4-9b-hf": ("glm", 9.4),
    "glm-4-9b-chat-hf": ("glm", 9.4),
    "GLM-4-9B-0414": ("glm4", 9.4),
    "GLM-4-32B-Base-0414": ("glm4", 32.6),
    "GLM-4-32B-0414": ("glm4", 32.6),
    "GLM-Z1-9B-0414": ("glm4", 9.4),
    "GLM-Z1-32B-0414": ("glm4", 32.6),
}
_TITLES = {title.lower(): title for title in _MODELS}
_NAMES = ModuleNames(gate_up=("mlp.gate_up_proj",))
_DEFAULTS = {
    "num_key_value_heads": 2,
    "head_dim": 128,
    "partial_rotary_factor": 0.5,
    "attention_bias": True,
    "rms_norm_eps": 1.5625e-7,
    "max_position_embeddings": 131072,
}


@hookimpl
def model_specs() -> list[ModelSpec]:
    def spec(kind: str, **more: Any) -> ModelSpec:
        return ModelSpec(family="GLM-4", config_type=kind, overflows_float16=kind == "glm4", **more)

    named = [
        spec(kind, name=title.lower(), description=title, parameters=count * 1e9)
        for title, (kind, count) in _MODELS.items()
    ]
    return named + [spec(kind, name=kind, description=f"Any other {kind} model", generic=True) for kind in _GENERIC]


@hookimpl
def resolve_model_id(model_type: str, hub: str) -> ModelSource | None:
    if (title := _TITLES.get(model_type)) is None:
        return None
    if hub == "modelscope":
        return ModelSource(model_id=f"ZhipuAI/{title}")
    return ModelSource(model_id=f"zai-org/{title}", former_ids=(f"THUDM/{title}",))


@hookimpl
def identify_model(config: Mapping[str, Any]) -> str | None:
    return next((kind for kind in _GENERIC if kind == config.get("model_type")), None)


@hookimpl
def stock_tokenizers() -> list[StockTokenizer]:
    return [StockTokenizer(config_types=_GENERIC)]


@hookimpl
def ollama_parsers() -> dict[str, tuple[str, ...]]:
    return {"glm-4.7": ("<tool_call>", "<arg_key>", "<|observation|>")}


@hookimpl
def describe_decoder(config: Mapping[str, Any]) -> Architecture:
    require(config, sliding_window=None)
    post_norms = config["model_type"] == "glm4"
    return llama_style({**_DEFAULTS, **config}, names=_NAMES, interleaved=True, out_bias=False, post_norms=post_norms)


@hookimpl
def export_targets() -> list[ExportTarget]:
    return [
        ExportTarget(
            to="gguf",
            name="glm4",
            names=replace(GGUF_NAMES, gate_up=("ffn_up",)),
            interleaved=True,
            needs=("post_norms",),
            features=("qkv_bias", "partial_rotary", "own_head_dim", "position_divisor", "yarn", "amplitude"),
            general=True,
            reopen=_reopen,
        )
    ]


def _reopen(config: dict[str, Any], metadata: Mapping[str, Any]) -> dict[str, Any]:
    own = {"attention_bias": config.pop("qkv_bias", False), "architectures": ["Glm4ForCausalLM"]}
    return {"partial_rotary_factor": 1.0} | config | own
