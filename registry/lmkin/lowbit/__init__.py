"""Models with 4-, 5- or 8-bit weights, for CPUs."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from lmkin.lowbit.auto import AutoModel, AutoModelForCausalLM, AutoModelForSeq2SeqLM, AutoModelForSpeechSeq2Seq
    from lmkin.lowbit.model import runtime_info

__all__ = ["AutoModel", "AutoModelForCausalLM", "AutoModelForSeq2SeqLM", "AutoModelForSpeechSeq2Seq", "runtime_info"]


# Imported on first use, so that reading a low-bit folder costs no transformers.
def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module 'lmkin.lowbit' has no attribute {name!r}")
    return getattr(import_module("lmkin.lowbit.model" if name == "runtime_info" else "lmkin.lowbit.auto"), name)


def __dir__() -> list[str]:
    return sorted(__all__)
