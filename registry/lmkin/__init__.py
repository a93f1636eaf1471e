"""A plugin registry of language-model families."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from lmkin._version import __version__
from lmkin.errors import LmkinError

if TYPE_CHECKING:
    pass

# Imported on first use, so that `import lmkin` costs neither torch nor transformers.
_LAZY = {
}

__all__ = [
    "LmkinError",
    "__version__",
]


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module 'lmkin' has no attribute {name!r}")
    return getattr(import_module(_LAZY[name]), name)


def __dir__() -> list[str]:
    return sorted(__all__)
