"""Tiny random checkpoints of the families that run on transformers' own classes.

Their windows are 16 tokens and their original lengths 32, so 48 tokens are past both.
"""

import re

import torch
from safetensors.torch import load_file, save_file

from lmkin.testing import write_tiny_checkpoint

SIZES = {
    "vocab_size": 288,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 128,
    "pad_token_id": 256,
    "bos_token_id": None,
    "eos_token_id": 256,
}
_SCALED = {"factor": 4.0, "original_max_position_embeddings": 32}
_LLAMA3 = {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0, **_SCALED}
_LONG_ROPE = {"type": "longrope", "short_factor": [1, 1.1, 1.2, 1.3, 1.5, 2], "long_factor": [1, 1.5, 2, 3, 4, 6]}
_GEMMA = {"head_dim": 32, "query_pre_attn_scalar": 24, "sliding_window": 16, "num_hidden_layers": 3}
_MIXTURE = {"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 64, "norm_topk_prob": True}
CONFIGS = {
    name: SIZES | {"model_type": name} | own
    for name, own in {
        "llama3": {"model_type": "llama", "rope_theta": 500.0, "rope_scaling": _LLAMA3, "tie_word_embeddings": True},
        "qwen2": {"rope_theta": 1000.0, "rope_scaling": {"type": "yarn", **_SCALED}},
        "qwen3": {"head_dim": 32, "rope_parameters": {"rope_type": "default", "rope_theta": 1e6}},
        "qwen3_moe": {"head_dim": 32, **_MIXTURE},
        "mistral": {"sliding_window": 16},
        "mixtral": {"num_local_experts": 4},
        "gemma2": {**_GEMMA, "attn_logit_softcapping": 5.0, "final_logit_softcapping": 3.0},
        "gemma3_text": {
            **_GEMMA,
            "sliding_window_pattern": 3,
            "rope_local_base_freq": 100.0,
            "rope_scaling": {"rope_type": "linear", "factor": 2.0},
        },
        "phi3": {"partial_rotary_factor": 0.75, "original_max_position_embeddings": 32, "rope_scaling": _LONG_ROPE},
        "glm": {"head_dim": 16},
        "glm4": {"head_dim": 16},
    }.items()
}


def write_modern(folder, name, **changes):
    return write_tiny_checkpoint(folder, CONFIGS[name] | changes)


def make_routing_decisive(folder):
    """No rounding can then tip a choice between experts, so every token can be compared. Other models stay as they are.

    The first dimensions of each token's embedding rank the experts in wide steps. No layer writes to them, and each
    router reads only them, in an order of its own.
    """
    tensors, random = load_file(folder / "model.safetensors"), torch.Generator().manual_seed(0)
    routers = [tensor for name, tensor in tensors.items() if re.search(r"\.gate\.weight|router", name)]
    if not routers:
        return folder
    count = len(routers[0])
    for router in routers:
        router.copy_(3 * torch.eye(*router.shape)[torch.randperm(count, generator=random)])
    for name, tensor in tensors.items():
        if "embed_tokens" in name:
            tensor[:, :count] = torch.rand(len(tensor), count, generator=random).argsort() / count - 0.5
        elif name.endswith("post_attention_layernorm.weight"):
            tensor[:count] = 1
        elif re.search(r"\.(o_proj|down_proj|w2|output_linear)\b", name):
            tensor[..., :count, :] = 0
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return folder
