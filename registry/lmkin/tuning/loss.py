"""The next-token loss, with logits only where something is trained."""

from typing import Any

import torch
from torch import nn

from lmkin.data.windows import UNTRAINED


def summed_loss(
    model: nn.Module, base: Any, input_ids: torch.Tensor, targets: torch.Tensor, **inputs: Any
) -> torch.Tensor:
    """Cross-entropy summed over the trained positions. `model` is `base` inside its wrappers.

    Logits are the largest tensors of a step, and those of prompts and padding would be thrown away. Picking the
    positions just before the head works for any model, and leaves in place whatever it does to its logits afterwards.
    """
    trained = targets != UNTRAINED
    # An idle pass still needs one position, for the backward pass that the other processes wait for.
    trained[0, 0] = True

    def keep_trained(_: nn.Module, given: tuple[torch.Tensor, ...]) -> tuple[torch.Tensor, ...]:
        if not given or given[0].shape[:2] != trained.shape:
            return given
        return (given[0][trained.to(given[0].device)].unsqueeze(0), *given[1:])

    with base.get_output_embeddings().register_forward_pre_hook(keep_trained):
        logits = model(input_ids=input_ids, use_cache=False, **inputs).logits
    logits = (logits[trained.to(logits.device)] if logits.shape[:2] == trained.shape else logits.squeeze(0)).float()
    labels = targets[trained].to(logits.device)
    loss = nn.functional.cross_entropy(logits, labels, ignore_index=UNTRAINED, reduction="sum")
    if weight := getattr(getattr(base, "architecture", None), "z_loss_weight", 0.0):
        loss = loss + weight * logits.amax(-1)[labels != UNTRAINED].square().sum()
    return loss.to(input_ids.device)
