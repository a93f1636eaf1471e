"""What torch 2.13 offers no public way to ask."""

from typing import Any

from torch import nn
from torch.nn.modules import module as torch_module


def has_global_hooks() -> bool:
    return bool(torch_module._global_forward_hooks or torch_module._global_forward_pre_hooks)


def has_hooks(module: nn.Module) -> bool:
    after = module._forward_hooks
    return bool(module._forward_pre_hooks or (after and not all(map(_is_idle, after.values()))))


def _is_idle(hook: Any) -> bool:
    """transformers leaves hooks behind after a call for hidden states. They do nothing in other calls."""
    return getattr(hook, "__module__", None) == "transformers.utils.output_capturing"
