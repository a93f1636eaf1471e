"""What lmkin takes from transformers 5.27 that is outside its documented interface."""

# ruff: noqa: F401
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    Chunk,
    Concatenate,
    MergeModulelist,
    Split,
    WeightConverter,
    WeightRenaming,
    dot_natural_key,
    rename_source_key,
)
from transformers.modeling_utils import slice_logits_to_keep
from transformers.models.gemma2.modeling_gemma2 import eager_attention_forward
from transformers.quantizers.base import get_keys_to_not_convert
from transformers.utils.deprecation import deprecate_kwarg
from transformers.utils.generic import merge_with_config_defaults
from transformers.utils.output_capturing import capture_outputs
