"""What lmkin takes from transformers 5.27 that is outside its documented interface."""

# ruff: noqa: F401
import copy
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import Any

from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    Chunk,
    Concatenate,
    MergeModulelist,
    Split,
    Transpose,
    WeightConverter,
    WeightRenaming,
    dot_natural_key,
    rename_source_key,
)
from transformers.modeling_utils import slice_logits_to_keep
from transformers.models.gemma2.modeling_gemma2 import eager_attention_forward
from transformers.quantizers.base import get_keys_to_not_convert
from transformers.utils import logging
from transformers.utils.deprecation import deprecate_kwarg
from transformers.utils.generic import merge_with_config_defaults
from transformers.utils.output_capturing import capture_outputs


def is_plain_experts(module: Any) -> bool:
    """Whether it holds gated experts as two stacks, in a layout of `ModuleNames.expert_files`, and at most biases."""
    stacks = {"gate_up_proj", "down_proj"}
    return (
        hasattr(module, "_apply_gate")
        and getattr(module, "has_gate", False)
        and module.is_concatenated != module.is_transposed
        and dict(module.named_parameters()).keys() in (stacks, stacks | {f"{name}_bias" for name in stacks})
    )


class ExpertGate:
    """What such a module computes from a row of its `gate_up_proj`'s outputs. It keeps none of the weights."""

    def __init__(self, module: Any) -> None:
        self._shell = copy.copy(module)
        self._shell._parameters = {}

    def __call__(self, gate_up: Any) -> Any:
        return self._shell._apply_gate(gate_up)


@contextmanager
def quietly() -> Iterator[None]:
    """Without transformers' warnings and bars, for models that the user never asked for."""
    verbosity = logging.get_verbosity()
    previous = logging.set_tqdm_hook(lambda make, arguments, options: make(*arguments, **options | {"disable": True}))
    logging.set_verbosity_error()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        logging.set_tqdm_hook(previous)


def attention_implementation(config: Any) -> str | None:
    """What `attn_implementation` chose, or `None` before a model is built."""
    chosen: str | None = config._attn_implementation
    return chosen


def choose_attention(config: Any, implementation: str) -> None:
    """For a constructor, where `set_attn_implementation` cannot be called yet."""
    config._attn_implementation = implementation


def is_failed_conversion(error: RuntimeError) -> bool:
    """Whether `from_pretrained` could not join stored tensors, such as a block's experts. Only the wording tells."""
    return "automatic conversion of the weights" in str(error)


def block_class_names(model: Any) -> Collection[str]:
    """The names of the classes of the blocks that a model repeats."""
    return model._no_split_modules or ()
