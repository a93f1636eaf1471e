"""Qwen 3.5 and later, and Qwen3-Next: three blocks of the gated delta rule to each one of gated attention."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from lmkin import Catalog, StockTokenizer, hookimpl
from lmkin.architecture import (
    Architecture,
    Block,
    Experts,
    GatedDelta,
    Mixture,
    Mlp,
    ModuleNames,
    full_attention,
    llama_style,
    require,
    size,
    unwrapped,
    without_rotary_keys,
    wrapped,
)
from lmkin_qwen3_5.gguf import export_mapping as export_mapping
from lmkin_qwen3_5.gguf import export_targets as export_targets
from lmkin_qwen3_5.gguf import gguf_splitters as gguf_splitters

_DENSE = {"0.8B": 0.873, "2B": 2.27, "4B": 4.66, "9B": 9.65}
_MODELS = {
    **{f"3.5-{scale}{ending}": ("qwen3_5", _DENSE[scale]) for scale in _DENSE for ending in ("-Base", "")},
    **dict.fromkeys(("3.5-27B", "3.6-27B", "3.8-27B"), ("qwen3_5", 27.8)),
    **dict.fromkeys(("3.5-35B-A3B-Base", "3.5-35B-A3B", "3.6-35B-A3B"), ("qwen3_5_moe", 36.0)),
    "3.5-122B-A10B": ("qwen3_5_moe", 125.1),
    "3.5-397B-A17B": ("qwen3_5_moe", 403.4),
    **dict.fromkeys(("3-Next-80B-A3B-Instruct", "3-Next-80B-A3B-Thinking"), ("qwen3_next", 81.3)),
    **dict.fromkeys(("3-Coder-Next-Base", "3-Coder-Next"), ("qwen3_next", 79.7)),
}
_TYPES = ("qwen3_5", "qwen3_5_text", "qwen3_5_moe", "qwen3_5_moe_text", "qwen3_next")
model_specs, resolve_model_id, identify_model = Catalog(
    family="Qwen 3.5, Qwen3-Next",
    generic={kind: kind.replace("3_5", "3.5").replace("_", "-") for kind in _TYPES},
    models={f"Qwen/Qwen{title}": facts for title, facts in _MODELS.items()},
).hooks

_DEFAULTS = {
    "vocab_size": 248320,
    "max_position_embeddings": 32768,
    "num_attention_heads": 16,
    "head_dim": 256,
    "partial_rotary_factor": 0.25,
    "full_attention_interval": 4,
    "linear_conv_kernel_dim": 4,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
}
_EXPERTS = {"moe_intermediate_size": 512, "shared_expert_intermediate_size": 512, "num_experts": 256}
_EXPERTS |= {"num_experts_per_tok": 8}
_MULTI_TOKEN_HEAD = (r"mtp\.",)
_NAMES = ModuleNames(expert_files="stacks", unused=_MULTI_TOKEN_HEAD)
_NEXT_NAMES = ModuleNames(
    delta_qkvz=("linear_attn.in_proj_qkvz",), delta_ba=("linear_attn.in_proj_ba",), unused=_MULTI_TOKEN_HEAD
)


@hookimpl
def stock_tokenizers() -> list[StockTokenizer]:
    tokens = dict.fromkeys(("unk_token", "eos_token", "pad_token"), "<|endoftext|>")
    kinds, (pattern,) = ("qwen3_5", "qwen3_5_moe", "qwen3_5_moe_text"), gguf_splitters()["qwen35"]
    return [StockTokenizer(name="Qwen3_5Tokenizer", config_types=kinds, tokens=tokens, pattern=pattern)]


@hookimpl
def sample_config() -> dict[str, Any]:
    return {"num_hidden_layers": 4}


@hookimpl
def ollama_parsers() -> dict[str, tuple[str, ...]]:
    return {"qwen3-coder": ("<tool_call>", "<function=", "<parameter=", "<|im_end|>")}


@hookimpl
def describe_decoder(config: Mapping[str, Any]) -> Architecture:
    kind = config["model_type"]
    if kind == "qwen3_next":
        own = {"vocab_size": 151936, "num_experts": 512, "num_experts_per_tok": 10, "intermediate_size": 5632}
        return _text({**own, **config}, _NEXT_NAMES, has_experts=True)
    if not kind.endswith("_text"):
        return wrapped(config, lambda text: _three_five(text, _NAMES, kind), "visual")
    return unwrapped(_three_five(config, _NAMES, kind))


def _three_five(config: Mapping[str, Any], names: ModuleNames, kind: str) -> Architecture:
    require(config, norm_topk_prob=True, decoder_sparse_step=1, mlp_only_layers=[])
    # Text has the same position on all three axes of an image.
    config, _ = without_rotary_keys(config, "mrope_section", "mrope_interleaved")
    return _text(config, names, has_experts="moe" in kind)


def _text(config: Mapping[str, Any], names: ModuleNames, *, has_experts: bool) -> Architecture:
    require(config, attn_output_gate=True, output_gate_type="swish", hidden_act="silu", mlp_bias=False)
    config = {
        **_DEFAULTS,
        **(_EXPERTS if has_experts else {}),
        "num_key_value_heads": 2 if has_experts else 4,
        **config,
    }
    network = llama_style(
        config,
        known=(*(_EXPERTS if has_experts else ()), "norm_topk_prob"),
        names=names,
        offset_norms=True,
        qk_norms=True,
        windows=(),
        mlp_size=size(config, "moe_intermediate_size" if has_experts else "intermediate_size"),
    )
    attention = replace(network.attentions[0], gated_output=True)
    delta = GatedDelta(
        key_heads=size(config, "linear_num_key_heads"),
        value_heads=size(config, "linear_num_value_heads"),
        key_dim=size(config, "linear_key_head_dim"),
        value_dim=size(config, "linear_value_head_dim"),
        taps=size(config, "linear_conv_kernel_dim"),
    )
    interval = size(config, "full_attention_interval")
    full = full_attention(config, "linear_attention", usual=lambda index: (index + 1) % interval == 0)
    step, dense = size({"decoder_sparse_step": 1, **config}, "decoder_sparse_step"), config.get("mlp_only_layers") or ()

    def block(index: int, _: Block) -> Block:
        is_mixture = has_experts and (index + 1) % step == 0 and index not in dense
        feed_forward = _mixture(config) if is_mixture else Mlp(mlp_size=size(config, "intermediate_size"))
        return Block(mixer=attention if full[index] else delta, feed_forward=feed_forward)

    return network.with_blocks(block)


def _mixture(config: Mapping[str, Any]) -> Mixture:
    count, chosen = size(config, "num_experts"), size(config, "num_experts_per_tok")
    return Mixture(
        experts=Experts(count=count, chosen=chosen, renormalized=bool(config.get("norm_topk_prob", True))),
        mlp=Mlp(mlp_size=size(config, "moe_intermediate_size")),
        shared_expert=Mlp(mlp_size=size(config, "shared_expert_intermediate_size")),
        shared_router=True,
    )
