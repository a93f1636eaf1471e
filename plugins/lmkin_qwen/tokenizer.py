"""Qwen's tokenizer: tiktoken ranks on NFC text, then 208 special tokens."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

from tokenizers import Regex, Tokenizer, normalizers, pre_tokenizers

from lmkin.checkpoints.jsonfile import read_optional_json
from lmkin.modeling import build_tokenizer, convert_tiktoken
from lmkin_qwen import SPLIT_PATTERN

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

_PUBLISHED_RANKS = 151_643
SPECIAL_TOKENS = ("<|endoftext|>", "<|im_start|>", "<|im_end|>", *(f"<|extra_{index}|>" for index in range(205)))
# The vendor encodes a role's line break apart from the content. Where the two would merge, the template puts this
# noncharacter between them.
_AFTER_ROLE = r"(?<=\Asystem\n|\Auser\n|\Aassistant\n)\x{fdd0}(?=\s*[\r\n])"


def _tokenizer_class() -> type:
    from lmkin_qwen.tokenizer_class import QWenTokenizer

    return QWenTokenizer


def qwen_tokenizer(model_dir: Path, chat_template: str | None) -> PreTrainedTokenizerBase:
    return build_tokenizer(
        model_dir,
        "qwen.tiktoken",
        _convert,
        chat_template=chat_template,
        tokenizer_class=_tokenizer_class,
        eos_token="<|endoftext|>",
    )


def _rank_count(model_dir: Path) -> int:
    """A model with a vocabulary of its own tells by the lowest special id that its configs name."""
    configs = [read_optional_json(model_dir / name) for name in ("config.json", "generation_config.json")]
    if isinstance(rows := configs[0].get("vocab_size"), int) and rows > _PUBLISHED_RANKS:
        return _PUBLISHED_RANKS
    named = (config.get(key) for config in configs for key in ("eos_token_id", "pad_token_id"))
    return min((index for index in named if isinstance(index, int)), default=0)


def _convert(path: Path) -> Tokenizer:
    tokenizer = convert_tiktoken(path, SPLIT_PATTERN, SPECIAL_TOKENS, rank_count=_rank_count(path.parent))
    tokenizer.normalizer = normalizers.NFC()
    boundary = pre_tokenizers.Split(Regex(_AFTER_ROLE), "removed")
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([boundary, *tokenizer.pre_tokenizer])
    return tokenizer
