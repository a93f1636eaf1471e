"""Running any model's own forward pass as far as its head, in a dtype of our choice."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import torch
from torch import Tensor, nn

from lmkin.modeling.lowbit.weight import CompactWeight


class _ReachedHead(Exception):
    pass


def run_to_head(model: Any, ids: Tensor, dtype: torch.dtype) -> Tensor:
    """What the head is given. Logits are never computed: for all the tokens they would take gigabytes."""
    given: list[Tensor] = []

    def stop(_: nn.Module, arguments: tuple[Tensor, ...]) -> None:
        given.append(arguments[0])
        raise _ReachedHead

    narrowed = {name: one.to(dtype) for name, one in float_parameters(model).items()}
    with ExitStack() as hooks, suppress(_ReachedHead):
        hooks.enter_context(model.get_output_embeddings().register_forward_pre_hook(stop))
        for module in model.modules():
            if isinstance(module, nn.Embedding):
                hooks.enter_context(module.register_forward_hook(lambda _, __, output: output.to(dtype)))
        arguments = {"input_ids": ids, "use_cache": False}
        torch.func.functional_call(model, narrowed, kwargs=arguments, tie_weights=False)
    return given.pop()


def float_parameters(model: nn.Module) -> dict[str, Tensor]:
    """Those that take part in the arithmetic as they are: norms, biases, routers, layers that stay in float."""
    return {
        f"{path}.{name}".lstrip("."): one
        for path, module in model.named_modules()
        if not isinstance(module, nn.Embedding)
        for name, one in module.named_parameters(recurse=False)
        if one.is_floating_point() and not isinstance(one, CompactWeight)
    }


@contextmanager
def watching_norms(model: nn.Module, see: Callable[[Tensor], object]) -> Iterator[None]:
    """Show `see` each value of the residual stream that a norm is given."""
    width = model.get_input_embeddings().weight.shape[1]  # type: ignore[operator]

    def hook(_: nn.Module, arguments: tuple[Any, ...]) -> None:
        if arguments and arguments[0].ndim == 3 and arguments[0].shape[2] == width:
            see(arguments[0])

    with ExitStack() as hooks:
        for module in model.modules():
            if type(module).__name__.endswith("Norm"):
                hooks.enter_context(module.register_forward_pre_hook(hook))
        yield
