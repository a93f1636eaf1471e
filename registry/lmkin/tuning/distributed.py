"""Several processes: who am I, doing a thing once for all, and sharding the frozen base with FSDP2."""

import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import nn

from lmkin.compat.transformers import block_class_names
from lmkin.errors import LmkinError, UsageError

T = TypeVar("T")

_ACCELERATE_FSDP = "ACCELERATE_USE_FSDP"


def is_first_process() -> bool:
    return (dist.get_rank() if dist.is_initialized() else int(os.environ.get("RANK", "0"))) == 0


def on_first_process(action: Callable[[], T]) -> T:
    """Run `action` once. Every process waits for it, and gets its result or its error."""
    if not dist.is_initialized():
        return action()
    outcome: list[Any] = [None]
    if is_first_process():
        try:
            outcome[0] = action()
        except (LmkinError, OSError) as error:
            outcome[0] = error
    dist.broadcast_object_list(outcome)
    if isinstance(outcome[0], Exception):
        raise outcome[0]
    return outcome[0]


@contextmanager
def held_by_first_process(resource: AbstractContextManager[None]) -> Iterator[None]:
    with ExitStack() as stack:
        on_first_process(lambda: stack.enter_context(resource))
        yield


def require_agreement(facts: dict[str, Any]) -> None:
    """Machines fetch their own copies, and averaging gradients over different ones would go unnoticed."""
    if not dist.is_initialized():
        return
    everyones: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(everyones, facts)
    for rank, theirs in enumerate(everyones):
        if different := [name for name, value in everyones[0].items() if theirs[name] != value]:
            raise UsageError(f"processes 0 and {rank} differ in {', '.join(different)}; all must have the same")


def wait_for_everyone() -> None:
    if dist.is_initialized():
        dist.barrier()


@contextmanager
def launched_run() -> Iterator[bool]:
    """Yield whether `accelerate launch` asked for FSDP, and close a process group that the run opens.

    The request is hidden from accelerate, which would shard a second time, and gather the whole base to save.
    """
    had_group = dist.is_initialized()
    request = os.environ.pop(_ACCELERATE_FSDP, None)
    try:
        yield request is not None and request.lower() == "true"
    finally:
        if request is not None:
            os.environ[_ACCELERATE_FSDP] = request
        if dist.is_initialized() and not had_group:
            dist.destroy_process_group()


def shard_base(model: Any, device: torch.device) -> None:
    """Spread the frozen weights over all processes, moving them to `device` a block at a time.

    Each process keeps the whole adapter, which is small. So checkpoints are the same as without sharding, and a run
    can resume on another number of devices.
    """
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    base = model.get_base_model()
    blocks = [module for module in base.modules() if type(module).__name__ in block_class_names(base)]
    if not blocks:
        raise UsageError(f"{type(base).__name__} does not say what its blocks are, so --fsdp cannot shard it")
    adapter = {parameter for parameter in model.parameters() if parameter.requires_grad}
    for parameter in adapter:
        parameter.data = parameter.data.to(device)
    mesh = init_device_mesh(device.type, (dist.get_world_size(),))
    # Inner blocks first, as FSDP2 requires.
    for module in (*reversed(blocks), model):
        fully_shard(module, mesh=mesh, ignored_params=adapter)


def average_gradients(parameters: Iterable[nn.Parameter]) -> None:
    """What DDP does after a backward pass, for an adapter on a sharded base."""
    trained = [parameter for parameter in parameters if parameter.requires_grad]
    for parameter in trained:
        if parameter.grad is None:
            parameter.grad = torch.zeros_like(parameter)
    gradients = [parameter.grad for parameter in trained if parameter.grad is not None]
    joined = nn.utils.parameters_to_vector(gradients).div_(dist.get_world_size())
    dist.all_reduce(joined)
    nn.utils.vector_to_parameters(joined, gradients)
