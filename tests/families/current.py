"""Tiny random checkpoints, in the published layout, of the families whose blocks have more parts than a Llama's.

Their windows are 16 tokens and their original lengths 32, so 48 tokens are past both. Every matrix is a whole number
of 32-wide blocks.
"""

import re

import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig

from lmkin.checkpoints.jsonfile import write_json
from lmkin.host.resolve import resolve
from lmkin.modeling.classes import stock_class
from lmkin.testing import write_tiny_checkpoint
from tests.families.modern import SIZES

_YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32}
_VISION = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
_DELTA = {
    "num_hidden_layers": 4,
    "head_dim": 32,
    "full_attention_interval": 4,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_conv_kernel_dim": 4,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 32,
}
_MROPE = {"rope_type": "default", "rope_theta": 1000.0, "partial_rotary_factor": 0.25, "mrope_interleaved": True}
_QWEN35 = _DELTA | {"rope_parameters": _MROPE | {"mrope_section": [2, 1, 1]}, "mtp_num_hidden_layers": 1}
_QWEN35 |= {"layer_types": ["linear_attention"] * 3 + ["full_attention"], "attn_output_gate": True}
_QWEN_VISION = {"depth": 1, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2, "out_hidden_size": 64}
_QWEN_VISION |= {"patch_size": 4, "num_position_embeddings": 16}
_SHARED = {"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
_SHARED |= {"shared_expert_intermediate_size": 96}
_GEMMA4 = {
    "num_hidden_layers": 4,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "head_dim": 32,
    "global_head_dim": 64,
    "sliding_window": 16,
    "final_logit_softcapping": 30.0,
    "rope_parameters": {
        "full_attention": {"partial_rotary_factor": 0.25, "rope_theta": 1e4, "rope_type": "proportional"},
        "sliding_attention": {"rope_theta": 100.0, "rope_type": "default"},
    },
    "hidden_size_per_layer_input": 0,
    "vocab_size_per_layer_input": 288,
    "num_kv_shared_layers": 0,
}
_SMALL = {"num_hidden_layers": 5, "layer_types": ["sliding_attention", *_GEMMA4["layer_types"]]}
_SMALL |= {"hidden_size_per_layer_input": 32, "num_kv_shared_layers": 2, "use_double_wide_mlp": True}
_LARGE = {"attention_k_eq_v": True, "num_global_key_value_heads": 1, "use_bidirectional_attention": "vision"}
_GEMMA_EXPERTS = {"enable_moe_block": True, "num_experts": 6, "top_k_experts": 2, "moe_intermediate_size": 32}
_GEMMA_VISION = _VISION | {"num_key_value_heads": 2, "head_dim": 16, "patch_size": 4, "position_embedding_size": 16}
_GRANITE = {"embedding_multiplier": 3.0, "residual_multiplier": 0.4, "attention_multiplier": 0.2, "logits_scaling": 2.0}
_HYBRID = _GRANITE | {"model_type": "granitemoehybrid", "layer_types": ["attention"] * 2, "mamba_n_heads": 8}
_HYBRID |= {"shared_intermediate_size": 128, "tie_word_embeddings": True}
_LFM = {"num_hidden_layers": 3, "layer_types": ["conv", "full_attention", "conv"], "norm_eps": 1e-5, "conv_L_cache": 3}
_MINISTRAL = _YARN | {"rope_theta": 1000.0, "mscale": 1.0, "mscale_all_dim": 1.0, "llama_4_scaling_beta": 0.4}
_PIXTRAL = _VISION | {"model_type": "pixtral", "head_dim": 16, "patch_size": 4, "image_size": 16}


def _wrapper(kind, title, text_type, text, vision, *, tied):
    return {
        "model_type": kind,
        "architectures": [f"{title}ForConditionalGeneration"],
        "text_config": SIZES | {"model_type": text_type, "tie_word_embeddings": tied} | text,
        "vision_config": vision,
        "tie_word_embeddings": tied,
    }


def _plain(kind, title, own):
    return SIZES | {"model_type": kind, "architectures": [f"{title}ForCausalLM"]} | own


CONFIGS = {
    "qwen3_5": _wrapper("qwen3_5", "Qwen3_5", "qwen3_5_text", _QWEN35, _QWEN_VISION, tied=True),
    "qwen3_5_moe": _wrapper(
        "qwen3_5_moe", "Qwen3_5Moe", "qwen3_5_moe_text", _QWEN35 | _SHARED, _QWEN_VISION, tied=False
    ),
    "qwen3_5_text": _plain("qwen3_5_text", "Qwen3_5", _QWEN35),
    "qwen3_next": _plain(
        "qwen3_next", "Qwen3Next", _DELTA | _SHARED | {"rope_theta": 1000.0, "partial_rotary_factor": 0.25}
    ),
    "gemma4_small": _wrapper("gemma4", "Gemma4", "gemma4_text", _GEMMA4 | _SMALL, _GEMMA_VISION, tied=True),
    "gemma4_dense": _wrapper("gemma4", "Gemma4", "gemma4_text", _GEMMA4 | _LARGE, _GEMMA_VISION, tied=True),
    "gemma4_moe": _wrapper(
        "gemma4", "Gemma4", "gemma4_text", _GEMMA4 | _LARGE | _GEMMA_EXPERTS, _GEMMA_VISION, tied=True
    ),
    "gemma4_unified": _wrapper(
        "gemma4_unified", "Gemma4Unified", "gemma4_unified_text", _GEMMA4 | _LARGE, None, tied=True
    ),
    "gpt_oss": _plain(
        "gpt_oss",
        "GptOss",
        {"head_dim": 32, "num_local_experts": 6, "num_experts_per_tok": 2, "sliding_window": 16, "swiglu_limit": 7.0}
        | {"rope_theta": 1000.0, "rope_scaling": _YARN | {"truncate": False}, "rms_norm_eps": 1e-5}
        | {"layer_types": ["sliding_attention", "full_attention"]},
    ),
    "granite": _plain("granite", "Granite", _GRANITE),
    "granitemoe": _plain("granitemoe", "GraniteMoe", _GRANITE | {"num_local_experts": 6, "num_experts_per_tok": 2}),
    "granite4": _plain(
        "",
        "GraniteMoeHybrid",
        _HYBRID | {"num_local_experts": 0, "num_experts_per_tok": 0, "position_embedding_type": "rope"},
    ),
    "granite4_moe": _plain(
        "",
        "GraniteMoeHybrid",
        _HYBRID | {"num_local_experts": 6, "num_experts_per_tok": 2, "position_embedding_type": "nope"},
    ),
    "lfm2": _plain(
        "lfm2",
        "Lfm2",
        _LFM
        | {
            "block_ff_dim": 130,
            "block_multiple_of": 32,
            "block_auto_adjust_ff_dim": True,
            "block_ffn_dim_multiplier": 1.0,
        },
    ),
    "lfm2_moe": _plain(
        "lfm2_moe",
        "Lfm2Moe",
        _LFM | {"num_dense_layers": 1, "num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 32},
    ),
    "smollm3": _plain(
        "smollm3", "SmolLM3", {"num_hidden_layers": 4, "no_rope_layers": [1, 1, 1, 0], "rope_theta": 1000.0}
    ),
    "olmo2": _plain("olmo2", "Olmo2", {"rope_theta": 1000.0}),
    "olmo3": _plain(
        "olmo3", "Olmo3", {"num_hidden_layers": 4, "sliding_window": 16, "rope_theta": 5e5, "rope_scaling": _YARN}
    ),
    "ministral3": _wrapper(
        "mistral3", "Mistral3", "ministral3", {"head_dim": 32, "rope_parameters": _MINISTRAL}, _PIXTRAL, tied=True
    ),
    "mistral3": _wrapper(
        "mistral3", "Mistral3", "mistral", {"head_dim": 32, "sliding_window": None}, _PIXTRAL, tied=False
    ),
    "gemma3": _wrapper(
        "gemma3",
        "Gemma3",
        "gemma3_text",
        {"head_dim": 32, "query_pre_attn_scalar": 32, "sliding_window": 16, "num_hidden_layers": 6}
        | {"rope_scaling": {"rope_type": "linear", "factor": 2.0}},
        _VISION | {"model_type": "siglip_vision_model", "image_size": 16, "patch_size": 4},
        tied=True,
    )
    | {"mm_tokens_per_image": 4},
}
# What the random weights are multiplied by, and then gain. Otherwise these networks would magnify every rounding.
_CALMING = {
    "": {r"embed_tokens\.": (3, 0), "sinks": (4, 0)},
    "qwen3": {r"embed_tokens\.": (10 / 3, 0), "A_log": (1, -5), "conv1d": (10, 0)},
    "gemma4": {r"language_model.*q_norm": (0.15, 0)},
}


# Settings that no published model has, and further model types, as `write_current` takes them.
VARIANTS = [
    (
        "qwen3_5_text",
        {"attention_bias": True}
        | {
            "rope_parameters": {
                "rope_type": "yarn",
                "rope_theta": 1000.0,
                "partial_rotary_factor": 0.25,
                "mrope_interleaved": True,
                "factor": 4.0,
                "original_max_position_embeddings": 32,
            }
        }
        | {"linear_key_head_dim": 16, "linear_num_value_heads": 6, "linear_conv_kernel_dim": 2},
    ),
    (
        "qwen3_5_text",
        {"rope_parameters": None, "layer_types": None, "full_attention_interval": 2}
        | {"model_type": "qwen3_5_moe_text", "num_experts": 4, "num_experts_per_tok": 2},
    ),
    ("qwen3_next", {"mlp_only_layers": [1], "norm_topk_prob": False}),
    (
        "gemma4_small",
        {"attention_k_eq_v": True, "num_global_key_value_heads": 1, "attention_bias": True}
        | {"rope_parameters": None, "enable_moe_block": True, "num_experts": 4, "top_k_experts": 2}
        | {"moe_intermediate_size": 32},
    ),
    (
        "gemma4_unified",
        {"layer_types": None, "num_hidden_layers": 8, "num_kv_shared_layers": 2, "use_double_wide_mlp": True}
        | {"attention_k_eq_v": False, "final_logit_softcapping": None},
    ),
    (
        "gpt_oss",
        {"rope_scaling": None, "layer_types": None, "swiglu_limit": 1.0, "swiglu_alpha": 1.2}
        | {"attention_bias": False},
    ),
    (
        "granitemoe",
        {"model_type": "granitemoeshared", "shared_intermediate_size": 32, "architectures": None}
        | {"attention_bias": True, "hidden_act": "gelu"},
    ),
    ("granite4", {"position_embedding_type": None}),
    (
        "lfm2",
        {"conv_bias": True, "layer_types": None, "full_attn_idxs": [0], "block_auto_adjust_ff_dim": False}
        | {"tie_embedding": False, "conv_L_cache": 4},
    ),
    ("lfm2_moe", {"routed_scaling_factor": 2.5, "norm_topk_prob": False, "use_expert_bias": False}),
    (
        "smollm3",
        {"no_rope_layers": None, "no_rope_layer_interval": 2, "use_sliding_window": True, "sliding_window": 8}
        | {"mlp_bias": True},
    ),
    ("olmo3", {"rope_theta": 100.0, "attention_bias": True}),
    (
        "olmo2",
        {"model_type": "ministral", "architectures": None, "head_dim": 16, "sliding_window": 8}
        | {"layer_types": ["full_attention", "sliding_attention"]},
    ),
    (
        "ministral3",
        {"sliding_window": 8}
        | {
            "rope_parameters": {
                "rope_type": "yarn",
                "factor": 4.0,
                "original_max_position_embeddings": 32,
                "rope_theta": 1000.0,
                "mscale": 0.7,
                "mscale_all_dim": 1.3,
                "llama_4_scaling_beta": 0.1,
            }
        },
    ),
    (
        "granite",
        {"model_type": "granite_swa", "architectures": None, "sliding_window": 8, "layer_rope_theta": [0, 50.0]},
    ),
    (
        "granitemoe",
        {"model_type": "granitemoe_swa", "architectures": None, "sliding_window": 8} | {"shared_intermediate_size": 32},
    ),
]
# No plugin describes this one, and transformers transposes its stacks as it loads them.
UNDESCRIBED = _wrapper(
    "qwen3_vl_moe",
    "Qwen3VLMoe",
    "qwen3_vl_moe_text",
    {"head_dim": 32, "num_experts": 4, "num_experts_per_tok": 4, "moe_intermediate_size": 96}
    | {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [8, 4, 4]}},
    _QWEN_VISION | {"deepstack_visual_indexes": [0]},
    tied=False,
)


def write_current(folder, name, *, decisive=False, **changes):
    """`changes` are keys of the text model's config. With `decisive`, no rounding can tip a choice between experts."""
    config = CONFIGS[name]
    config = config | ({"text_config": config["text_config"] | changes} if "text_config" in config else changes)
    folder = write_tiny_checkpoint(folder, config)
    tensors, random = load_file(folder / "model.safetensors"), torch.Generator().manual_seed(1)
    for pattern, (factor, gain) in (
        one for start in _CALMING if name.startswith(start) for one in _CALMING[start].items()
    ):
        tensors |= {key: value * factor + gain for key, value in tensors.items() if re.search(pattern, key)}
    for key, value in tensors.items():
        if key.endswith(("layer_scalar", "expert_bias")):  # Buffers, which are not random yet.
            value += 0.3 * (torch.rand(value.shape, generator=random) - 0.5)
        elif name == "gpt_oss" and key.endswith("gate_up_proj_bias"):  # So that the clamps are reached.
            value[:, ::7] += 7 * torch.randn(value[:, ::7].shape, generator=random).sign()
            tensors[key.replace("gate_up_proj_bias", "down_proj")] *= 0.3
    if decisive:
        _make_routing_decisive(tensors, resolve(folder).architecture, random)
    tensors = _as_published(name, tensors, resolve(folder).architecture)
    save_file(
        {key: value.contiguous() for key, value in tensors.items()}, folder / "model.safetensors", {"format": "pt"}
    )
    return folder


def stock_model(folder):
    """transformers' own class, loaded without lmkin's loader."""
    model_class = stock_class(AutoConfig.from_pretrained(folder))
    return model_class.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager").requires_grad_(False)


def write_mxfp4(source, folder):
    """A gpt-oss as it is published, with random MXFP4 experts. `source` gets their exact values as floats."""
    from shutil import copytree

    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    floats, random = load_file(source / "model.safetensors"), torch.Generator().manual_seed(2)
    packed = dict(floats)
    for key in [key for key in floats if key.endswith(("gate_up_proj", "down_proj"))]:
        experts, columns, rows = packed.pop(key).shape
        shape, lowest = (experts, rows, columns // 32), 121 if "gate" in key else 119
        blocks = torch.randint(256, (*shape, 16), generator=random, dtype=torch.uint8)
        scales = torch.randint(lowest, lowest + 3, shape, generator=random, dtype=torch.uint8)
        packed |= {f"{key}_blocks": blocks, f"{key}_scales": scales}
        floats[key] = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
    copytree(source, folder)
    for place, tensors in ((source, floats), (folder, packed)):
        save_file(tensors, place / "model.safetensors", {"format": "pt"})
    spared = ["model.layers.*.self_attn", "model.layers.*.mlp.router", "model.embed_tokens", "lm_head"]
    method = {"quant_method": "mxfp4", "modules_to_not_convert": spared}
    write_json(folder / "config.json", resolve(source).config | {"quantization_config": method})
    return folder


def _as_published(name, tensors, network):
    """Where the vendors' files differ from what transformers saves."""
    if name.startswith("qwen3"):
        tensors["mtp.fc.weight"], tensors["mtp.norm.weight"] = torch.ones(64, 128), torch.ones(64)
    for index, attention in network.attentions.items():
        if attention.keys_from is not None:
            for part in ("k_proj", "v_proj", "k_norm"):
                lender, own = (
                    f"{network.block_prefix(n)}self_attn.{part}.weight" for n in (attention.keys_from, index)
                )
                if lender in tensors:
                    tensors[own] = -tensors[lender]
    for index, mixture in network.mixtures.items() if name == "qwen3_5_moe" else ():
        place = f"{network.block_prefix(index)}mlp.experts"
        if f"{place}.down_proj" not in tensors:
            gate, up, down = (
                torch.stack([tensors.pop(f"{place}.{n}.{part}_proj.weight") for n in range(mixture.experts.count)])
                for part in ("gate", "up", "down")
            )
            tensors |= {f"{place}.gate_up_proj": torch.cat([gate, up], dim=1), f"{place}.down_proj": down}
    return tensors


def _make_routing_decisive(tensors, network, random):
    """The first dimensions of each token's embedding rank the experts in wide steps, and no layer writes to them."""
    if not network.mixtures:
        return
    names, count = network.names, next(iter(network.mixtures.values())).experts.count
    for stored, tensor in tensors.items():
        if names.is_unused(key := names.spelled(stored)):
            continue
        if key.endswith(f".{names.router}.weight"):
            tensor.copy_(3 * torch.eye(*tensor.shape)[torch.randperm(count, generator=random)])
        elif key.endswith((f".{names.router}.bias", names.choice_bias)):
            tensor *= 0.01
        elif key == f"{names.embedding}.weight":
            tensor[:, :count] = (torch.rand(len(tensor), count, generator=random).argsort() / count - 0.5) * 3
        elif key.endswith((f".{names.mlp_norm}.weight", names.router_scale)):
            tensor[:count] = 0 if network.offset_norms else 8 if key.endswith(names.router_scale) else 1
        elif re.search(r"\.(o_proj|out_proj|down_proj|w2|output_linear)(\b|_bias)", key):
            is_last = key.endswith("bias") or (names.expert_files == "transposed stacks" and tensor.ndim == 3)
            (tensor[..., :count] if is_last else tensor[..., :count, :]).zero_()
