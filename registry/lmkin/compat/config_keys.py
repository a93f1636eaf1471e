"""Config keys that some of transformers 5.27's classes follow and others pass over, by the start of the model type."""

from collections.abc import Callable
from typing import Any

_FOLLOWED_BY = {
    "partial_rotary": ("phi3", "glm", "qwen3_next", "qwen3_5", "gemma4"),
    "use_sliding_window": ("qwen2", "qwen3", "smollm3"),
    "max_window_layers": ("qwen2", "qwen3"),
    "layer_types": ("qwen2", "qwen3", "smollm3", "gemma", "gpt_oss", "olmo3"),
}


def is_read_plainly(model_type: str, stated: Callable[[str], Any], *, partial_rotary: bool) -> bool:
    """Whether the class is known to do what each of these keys says."""
    in_use = [key for key in _FOLLOWED_BY if stated("sliding_window") and stated(key) is not None]
    in_use += ["partial_rotary"] * partial_rotary
    return all(model_type.startswith(_FOLLOWED_BY[key]) for key in in_use)
