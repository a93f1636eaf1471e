"""What torch 2.13 offers no public way to ask."""

from typing import Any, TypeVar

import torch
from torch import nn
from torch.nn.modules import module as torch_module

Subclass = TypeVar("Subclass", bound=torch.Tensor)
NO_TORCH_FUNCTION: Any = torch._C._disabled_torch_function_impl


def tensor_without_storage(subclass: type[Subclass], shape: Any, dtype: torch.dtype) -> Subclass:
    return torch.Tensor._make_wrapper_subclass(subclass, shape, dtype=dtype, device=torch.device("cpu"))


def set_tensor_data(tensor: torch.Tensor, value: torch.Tensor) -> None:
    """`tensor.data = value`, for a subclass that has a `data` property of its own."""
    vars(torch._C.TensorBase)["data"].__set__(tensor, value)


def operator_arguments(operator: Any) -> tuple[list[str], set[str]]:
    """The names of its arguments, and of those that it writes to."""
    arguments = operator._schema.arguments
    written = {item.name for item in arguments if item.alias_info and item.alias_info.is_write}
    return [item.name for item in arguments], written


def has_global_hooks() -> bool:
    return bool(torch_module._global_forward_hooks or torch_module._global_forward_pre_hooks)


def has_hooks(module: nn.Module) -> bool:
    after = module._forward_hooks
    return bool(module._forward_pre_hooks or (after and not all(map(_is_idle, after.values()))))


def _is_idle(hook: Any) -> bool:
    """transformers leaves hooks behind after a call for hidden states. They do nothing in other calls."""
    return getattr(hook, "__module__", None) == "transformers.utils.output_capturing"
