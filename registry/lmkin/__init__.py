"""A plugin registry of language-model families."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from lmkin._version import __version__
from lmkin.dispatch import list_models
from lmkin.errors import LmkinError
from lmkin.hookspecs import ChatFormat, ModelSource, ModelSpec, hookimpl
from lmkin.registry import register_plugin, unregister_plugin

if TYPE_CHECKING:
    from lmkin.auto_classes import register_auto_classes
    from lmkin.loading import get_model_tokenizer
    from lmkin.resolve import lora_targets

# Imported on first use, so that `import lmkin` costs neither torch nor transformers.
_LAZY = {
    "get_model_tokenizer": "lmkin.loading",
    "lora_targets": "lmkin.resolve",
    "register_auto_classes": "lmkin.auto_classes",
}

__all__ = [
    "ChatFormat",
    "LmkinError",
    "ModelSource",
    "ModelSpec",
    "__version__",
    "get_model_tokenizer",
    "hookimpl",
    "list_models",
    "lora_targets",
    "register_auto_classes",
    "register_plugin",
    "unregister_plugin",
]


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module 'lmkin' has no attribute {name!r}")
    return getattr(import_module(_LAZY[name]), name)


def __dir__() -> list[str]:
    return sorted(__all__)
