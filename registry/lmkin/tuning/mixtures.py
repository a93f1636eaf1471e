"""What tuning must know of mixtures, whose experts transformers holds in stacks rather than in linear layers."""

import logging
import re
from typing import Any

from torch import nn

logger = logging.getLogger(__name__)


def _stacked_weights(model: Any) -> int:
    return sum(one.numel() for name, one in model.named_parameters() if one.ndim == 3 and "experts" in name)


def targets_under_dropout(model: Any) -> set[str]:
    """The attention's layers if the model is a mixture, since peft cannot adapt a stack with dropout. Else none."""
    if not _stacked_weights(model):
        return set()
    logger.warning(
        "LoRA with dropout cannot adapt experts, so only the attention is adapted. With a dropout of 0 they are too."
    )
    linears = (name for name, module in model.named_modules() if isinstance(module, nn.Linear))
    return {name.rpartition(".")[2] for name in linears if re.search("attn|attention", name)}


def warn_of_float_experts(model: Any) -> None:
    if getattr(model, "is_loaded_in_4bit", False) or getattr(model, "is_loaded_in_8bit", False):
        share = _stacked_weights(model) / model.num_parameters()
        if share > 0.5:
            logger.warning(
                "Most of this model's weights (%.0f%%) are experts, which bitsandbytes cannot quantise. They stay in "
                "float, so QLoRA needs almost as much memory as LoRA.",
                100 * share,
            )
