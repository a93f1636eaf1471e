"""Reaching the checkpoints that transformers 5.27's tables of Auto classes cannot.

`AutoConfig` looks a config up by its `model_type` alone, and runs the folder's code if there is none. `AutoTokenizer`
trusts a `tokenizer_class` such as `LlamaTokenizer`, even where that gives other ids than the vendor's files.
"""

import functools
from collections.abc import Callable
from typing import Any

from transformers.models.auto.configuration_auto import CONFIG_MAPPING_NAMES


def is_native(model_type: Any) -> bool:
    """Whether transformers itself has this type, whatever has been registered since."""
    return isinstance(model_type, str) and model_type in CONFIG_MAPPING_NAMES


def divert(auto_class: Any, load: Callable[[Any, dict[str, Any]], Any]) -> None:
    """Offer every `from_pretrained` call to `load` first. Where that gives `None`, the call goes on untouched."""
    original = auto_class.from_pretrained.__func__
    if getattr(original, "diverted_to", None) is load:
        return

    @functools.wraps(original)
    def from_pretrained(cls: type, pretrained_model_name_or_path: Any, *arguments: Any, **keywords: Any) -> Any:
        loaded = load(pretrained_model_name_or_path, dict(keywords))
        return original(cls, pretrained_model_name_or_path, *arguments, **keywords) if loaded is None else loaded

    from_pretrained.diverted_to = load  # type: ignore[attr-defined]
    auto_class.from_pretrained = classmethod(from_pretrained)
