"""Training the embedding and head rows of a chat format's control tokens."""

import logging
from typing import Any

import torch

from lmkin.data.chat_setup import ChatSetup
from lmkin.modeling.token_rows import can_replace_rows

logger = logging.getLogger(__name__)


def rows_to_train(
    model: Any, tokenizer: Any, chat: ChatSetup | None, asked: bool | None
) -> dict[str, list[int]] | None:
    """peft's `trainable_token_indices`. Unless the user says, rows are trained where the model has not seen them."""
    if chat is None or not chat.control_ids or asked is False:
        return None
    ids = list(chat.control_ids)
    embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
    if not (asked or chat.is_new_to_model or _look_untrained(embedding.weight, ids)):
        return None
    logger.info("Also training the rows of %s.", " ".join(tokenizer.convert_ids_to_tokens(ids)))
    # peft follows a tied head by itself. A normalised one has no faint rows: the adapter can steer towards any.
    layers = [embedding] if head.weight is embedding.weight or not can_replace_rows(model, head) else [embedding, head]
    return {name: ids for name, module in model.named_modules() if any(module is layer for layer in layers)}


def _look_untrained(weight: torch.Tensor, ids: list[int]) -> bool:
    """A row that no text reached is nearly zero from weight decay, or the same as the next one."""
    rows = weight.detach()[ids].float()
    usual_norm = weight.detach()[:: max(len(weight) // 1024, 1)].float().norm(dim=-1).median()
    # Not torch.pdist, which MPS lacks.
    twins = ((rows[:, None] - rows).norm(dim=-1) < usual_norm / 100).sum() > len(ids)
    return bool((rows.norm(dim=-1) < usual_norm / 20).any() or twins)
