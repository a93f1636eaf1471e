"""Qwen's tokenizer: tiktoken ranks on NFC text, then 208 special tokens."""

from pathlib import Path

from tokenizers import Regex, Tokenizer, normalizers, pre_tokenizers
from transformers import PreTrainedTokenizerBase

from lmkin.modeling import build_tokenizer, convert_tiktoken
from lmkin_qwen import SPLIT_PATTERN

_SPECIAL_TOKENS = ("<|endoftext|>", "<|im_start|>", "<|im_end|>", *(f"<|extra_{index}|>" for index in range(205)))
# The vendor encodes a role's line break apart from the content. Where the two would merge, the template puts this
# noncharacter between them.
_AFTER_ROLE = r"(?<=\Asystem\n|\Auser\n|\Aassistant\n)\x{fdd0}(?=\s*[\r\n])"


def qwen_tokenizer(model_dir: Path, chat_template: str | None) -> PreTrainedTokenizerBase:
    return build_tokenizer(model_dir, "qwen.tiktoken", _convert, chat_template=chat_template, eos_token="<|endoftext|>")


def _convert(path: Path) -> Tokenizer:
    tokenizer = convert_tiktoken(path, SPLIT_PATTERN, _SPECIAL_TOKENS)
    tokenizer.normalizer = normalizers.NFC()
    boundary = pre_tokenizers.Split(Regex(_AFTER_ROLE), "removed")
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([boundary, *tokenizer.pre_tokenizer])
    return tokenizer
