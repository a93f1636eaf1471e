"""What plugins build from. Importing this imports torch and transformers, so plugins do it inside their hooks."""

from lmkin.compat.transformers import attention_implementation
from lmkin.modeling.config import DecoderConfig
from lmkin.modeling.decoder import DecoderForCausalLM
from lmkin.modeling.pretrained import load_pretrained
from lmkin.text.sentencepiece_bpe import convert_sentencepiece
from lmkin.text.tiktoken_bpe import convert_tiktoken
from lmkin.text.tokenization import CLEAN_UP, FamilyTokenizer, build_tokenizer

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
