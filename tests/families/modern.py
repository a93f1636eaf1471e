"""Tiny random checkpoints of the families that run on transformers' own classes.

Their windows are 16 tokens and their original lengths 32, so 48 tokens are past both.
"""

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
