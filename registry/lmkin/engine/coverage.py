"""Which networks the kernels can run. This imports neither NumPy nor the kernels."""

from lmkin.architecture import Architecture
from lmkin.architecture.decoder import TRAINING_ONLY

_MLP = ("mlp_size", "activation", "ungated_mlp")
PART_FIELDS = {
    "attention": (
        *("num_heads", "num_kv_heads", "head_dim", "window", "rotary", "slopes"),
        *("grouped_qkv", "score_scale", "attention_softcap"),
    ),
    "mlp": _MLP,
    "experts": ("experts.count", "experts.chosen", "experts.renormalized", *(f"mlp.{name}" for name in _MLP)),
}
"""For each kind of part, the attributes that its file in csrc/parts reads. It gets its layers too, by role."""

_FEATURES = (
    *("alibi", "interleaved", "partial_rotary", "position_divisor", "ntk_length", "logn_length", "llama3", "yarn"),
    *("long_rope", "dynamic", "amplitude", "own_head_dim", "qkv_bias", "out_bias", "mlp_bias", "head_bias"),
    *("layer_norm", "offset_norms", "qk_norms", "post_norms", "grouped_qkv", "attention_scale", "attention_softcap"),
    *("windows", "window_positions", "activation", "ungated_mlp", "embedding_scale", "residual_scale"),
    *("logit_scale", "logit_softcap", "tied_head", "normalized_head", "packed_bits", "own_blocks"),
    *TRAINING_ONLY,
)
MAX_SIZE = 2**26  # As in csrc/bindings.h.


def why_not_covered(architecture: Architecture) -> str:
    """Empty if it is covered."""
    if lacking := architecture.unimplemented((*_FEATURES, *PART_FIELDS)):
        return f"the kernels do not implement {lacking}"
    each_kind = {block: index for index, block in enumerate(architecture.blocks)}.values()
    for layers in (architecture.outer_layers(), *map(architecture.block_layers, each_kind)):
        if large := next((layer for layer in layers if max(layer.rows, layer.columns or 0) > MAX_SIZE), None):
            return f"{large.path} has more than the kernels' {MAX_SIZE:,} rows or columns"
    return ""
