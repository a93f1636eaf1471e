"""An adapter's trained token rows.

For inference they are written into the base. peft would instead copy the whole embedding and head for every token
that it generates.
"""

from typing import Any

import torch
from torch import nn

from lmkin.errors import CheckpointError, UsageError
from lmkin.modeling.lowbit.layers import LowBitLinear

_SUFFIX = ".token_adapter.trainable_tokens_delta"


def can_replace_rows(model: Any, layer: nn.Module) -> bool:
    """peft's trainable tokens bypass a linear layer's own `forward`, so a normalised head would be wrong."""
    if isinstance(layer, LowBitLinear) and not layer.is_exact:
        return not getattr(getattr(model, "architecture", None), "normalized_head", False)
    return isinstance(layer, nn.Embedding) or type(layer).forward is nn.Linear.forward


def check_token_rows(model: Any, config: Any) -> None:
    layers = getattr(config, "trainable_token_indices", None)
    for name, module in model.named_modules() if isinstance(layers, dict) else ():
        if any(name.endswith(layer) for layer in layers or ()) and not can_replace_rows(model, module):
            raise UsageError(f"peft's trainable_token_indices bypass what {name}, a {type(module).__name__}, computes")


def follow_devices(model: Any) -> None:
    """peft's trainable tokens do not call the layer that they wrap, whose hook would move its input to its device."""
    from peft.tuners.trainable_tokens import TrainableTokensLayer

    for module in model.modules():
        if isinstance(module, TrainableTokensLayer):
            module.register_forward_pre_hook(_move_input)


def _move_input(layer: Any, inputs: tuple[torch.Tensor, ...]) -> tuple[torch.Tensor, ...]:
    return (inputs[0].to(layer.get_base_layer().weight.device), *inputs[1:])


@torch.no_grad()
def replace_token_rows(base: Any, indices: list[int] | dict[str, list[int]], tensors: dict[str, torch.Tensor]) -> None:
    """Move the rows that `trainable_token_indices` lists out of `tensors` and into `base`."""
    embedding, head = base.get_input_embeddings(), base.get_output_embeddings()
    paths = {module: name for name, module in base.named_modules()}
    by_name = indices if isinstance(indices, dict) else {paths[embedding]: indices}
    listed = {module: ids for name, ids in by_name.items() for module, path in paths.items() if path.endswith(name)}
    is_tied = head is not None and getattr(base.config, "tie_word_embeddings", False) and embedding in listed
    # peft ties the head's rows to the embedding's, unless it was given other rows for the head.
    head_follows = is_tied and listed.get(head, listed[embedding]) == listed[embedding]
    if head_follows:
        listed.pop(head, None)
    elif head in listed and head.weight is embedding.weight:
        head.weight = nn.Parameter(head.weight.clone(), requires_grad=False)
    for module, ids in listed.items():
        name = paths[module] + _SUFFIX
        rows = tensors.pop(name, None)
        count, width = module.weight.shape
        if rows is None or rows.shape != (len(ids), width) or not all(0 <= token < count for token in ids):
            raise CheckpointError(f"the adapter's {name} is missing, or does not fit this model's {count} by {width}")
        for layer in (module, head) if head_follows and module is embedding else (module,):
            layer.weight[ids] = rows.to(layer.weight.device, layer.weight.dtype)
