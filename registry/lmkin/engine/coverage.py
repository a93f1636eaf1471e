"""Which networks the kernels can run. This imports neither NumPy nor the kernels."""

from lmkin.architecture import Architecture
from lmkin.architecture.decoder import TRAINING_ONLY

_FEATURES = (
    *("alibi", "interleaved", "partial_rotary", "position_divisor", "ntk_length", "logn_length", "llama3", "yarn"),
    *("long_rope", "dynamic", "amplitude", "own_head_dim", "qkv_bias", "out_bias", "mlp_bias", "head_bias"),
    *("layer_norm", "offset_norms", "qk_norms", "post_norms", "grouped_qkv", "attention_scale", "attention_softcap"),
    *("windows", "window_positions", "activation", "ungated_mlp", "experts", "embedding_scale", "residual_scale"),
    *("logit_scale", "logit_softcap", "tied_head", "normalized_head", "packed_bits"),
    *TRAINING_ONLY,
)


def why_not_covered(architecture: Architecture) -> str:
    """Empty if it is covered."""
    lacking = architecture.unimplemented(_FEATURES)
    return lacking and f"the kernels do not implement {lacking}"
