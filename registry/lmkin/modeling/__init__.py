"""What plugins build from. The classes import torch and transformers, so plugins take them inside their hooks."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from lmkin.text.sentencepiece_bpe import convert_sentencepiece
from lmkin.text.tiktoken_bpe import convert_tiktoken
from lmkin.text.tokenization import CLEAN_UP, build_tokenizer

if TYPE_CHECKING:
    from lmkin.compat.transformers import attention_implementation
    from lmkin.modeling.config import DecoderConfig
    from lmkin.modeling.decoder import DecoderForCausalLM
    from lmkin.modeling.pretrained import load_pretrained
    from lmkin.text.family_tokenizer import FamilyTokenizer

__all__ = [
    "CLEAN_UP",
    "DecoderConfig",
    "DecoderForCausalLM",
    "FamilyTokenizer",
    "attention_implementation",
    "build_tokenizer",
    "convert_sentencepiece",
    "convert_tiktoken",
    "load_pretrained",
]
_HOMES = {
    "attention_implementation": "compat.transformers",
    "DecoderConfig": "modeling.config",
    "DecoderForCausalLM": "modeling.decoder",
    "load_pretrained": "modeling.pretrained",
    "FamilyTokenizer": "text.family_tokenizer",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"lmkin.{_HOMES[name]}"), name)
