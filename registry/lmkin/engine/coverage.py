"""Which networks the kernels can run. This imports neither NumPy nor the kernels."""

from lmkin.architecture import Architecture
from lmkin.architecture.decoder import TRAINING_ONLY

_MLP = ("mlp_size", "activation", "ungated_mlp", "glu_limit", "glu_slope")
PART_FIELDS = {
    "attention": (
        *("num_heads", "num_kv_heads", "head_dim", "window", "rotary", "slopes", "grouped_qkv", "score_scale"),
        *("attention_softcap", "whole_qk_norms", "gated_output", "value_norm", "keys_as_values", "keys_from"),
    ),
    "mlp": _MLP,
    "experts": (
        *(f"experts.{name}" for name in ("count", "chosen", "renormalized", "sigmoid_router", "routed_scale")),
        *(f"{mlp}.{name}" for mlp in ("mlp", "shared_expert") for name in _MLP),
    ),
    "gated_delta": ("key_heads", "value_heads", "key_dim", "value_dim", "taps"),
    "short_conv": ("channels", "taps"),
    "layer_input": ("size", "activation"),
}
"""For each kind of part, the attributes that its file in csrc/parts reads. It gets its layers too, by role."""

_FEATURES = (
    *PART_FIELDS,
    *(name.rpartition(".")[2] for names in PART_FIELDS.values() for name in names),
    *("alibi", "no_positions", "interleaved", "partial_rotary", "position_divisor", "ntk_length", "logn_length"),
    *("llama3", "yarn", "smooth_yarn", "long_rope", "dynamic", "amplitude", "turning_pairs", "query_growth"),
    *("own_head_dim", "qkv_bias", "out_bias", "mlp_bias", "head_bias", "router_bias", "conv_bias", "sinks"),
    *("layer_norm", "offset_norms", "qk_norms", "post_norms", "no_pre_norms", "own_norms", "attention_scale"),
    *("windows", "window_positions", "choice_bias", "expert_scales", "shared_expert", "shared_router"),
    *("embedding_scale", "residual_scale", "block_scale", "logit_scale", "logit_softcap", "tied_head"),
    *("normalized_head", "packed_bits", "own_blocks"),
    *TRAINING_ONLY,
)
MAX_SIZE = 2**26  # As in csrc/bindings.h.


def why_not_covered(architecture: Architecture) -> str:
    """Empty if it is covered."""
    if lacking := architecture.unimplemented(_FEATURES):
        return f"the kernels do not implement {lacking}"
    each_kind = {block: index for index, block in enumerate(architecture.blocks)}.values()
    for layers in (architecture.outer_layers(), *map(architecture.block_layers, each_kind)):
        if large := next((layer for layer in layers if max(layer.rows, layer.columns or 0) > MAX_SIZE), None):
            return f"{large.path} has more than the kernels' {MAX_SIZE:,} rows or columns"
    return ""
