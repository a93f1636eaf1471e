"""A plugin registry of language-model families."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from lmkin._version import __version__
from lmkin.catalog import Catalog
from lmkin.errors import LmkinError
from lmkin.hookspecs import (
    ChatFormat,
    ChatOrBase,
    ExportMapping,
    ExportTarget,
    ModelSource,
    ModelSpec,
    StockTokenizer,
    ToolCallFormat,
    hookimpl,
)
from lmkin.host.dispatch import list_models
from lmkin.host.registry import register_plugin, unregister_plugin

if TYPE_CHECKING:
    from lmkin.auto_classes import register_auto_classes
    from lmkin.batching.job import batch
    from lmkin.evaluation.job import evaluate
    from lmkin.export import export_model
    from lmkin.host.resolve import lora_targets
    from lmkin.loading.entry import get_model_tokenizer
    from lmkin.merging import merge_adapter
    from lmkin.quantizing import quantize
    from lmkin.serving.job import serve
    from lmkin.tuning.builders import build_lora_model, build_model, build_qlora_model
    from lmkin.tuning.job import tune

# Imported on first use, so that `import lmkin` costs neither torch nor transformers.
_LAZY = {
    "batch": "lmkin.batching.job",
    "build_lora_model": "lmkin.tuning.builders",
    "build_model": "lmkin.tuning.builders",
    "build_qlora_model": "lmkin.tuning.builders",
    "evaluate": "lmkin.evaluation.job",
    "export_model": "lmkin.export",
    "get_model_tokenizer": "lmkin.loading.entry",
    "lora_targets": "lmkin.host.resolve",
    "merge_adapter": "lmkin.merging",
    "quantize": "lmkin.quantizing",
    "register_auto_classes": "lmkin.auto_classes",
    "serve": "lmkin.serving.job",
    "tune": "lmkin.tuning.job",
}

__all__ = [
    "Catalog",
    "ChatFormat",
    "ChatOrBase",
    "ExportMapping",
    "ExportTarget",
    "LmkinError",
    "ModelSource",
    "ModelSpec",
    "StockTokenizer",
    "ToolCallFormat",
    "__version__",
    "batch",
    "build_lora_model",
    "build_model",
    "build_qlora_model",
    "evaluate",
    "export_model",
    "get_model_tokenizer",
    "hookimpl",
    "list_models",
    "lora_targets",
    "merge_adapter",
    "quantize",
    "register_auto_classes",
    "register_plugin",
    "serve",
    "tune",
    "unregister_plugin",
]


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module 'lmkin' has no attribute {name!r}")
    return getattr(import_module(_LAZY[name]), name)


def __dir__() -> list[str]:
    return sorted(__all__)
