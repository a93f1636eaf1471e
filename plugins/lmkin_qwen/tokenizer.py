"""Qwen's tokenizer: tiktoken ranks on NFC text, then 208 special tokens."""

from pathlib import Path
from typing import Any

from tokenizers import Regex, Tokenizer, normalizers, pre_tokenizers
from transformers import PreTrainedTokenizerBase

from lmkin.checkpoints.jsonfile import read_optional_json
from lmkin.errors import UsageError
from lmkin.modeling import FamilyTokenizer, build_tokenizer, convert_tiktoken
from lmkin_qwen import SPLIT_PATTERN

_PUBLISHED_RANKS = 151_643
_SPECIAL_TOKENS = ("<|endoftext|>", "<|im_start|>", "<|im_end|>", *(f"<|extra_{index}|>" for index in range(205)))
# The vendor encodes a role's line break apart from the content. Where the two would merge, the template puts this
# noncharacter between them.
_AFTER_ROLE = r"(?<=\Asystem\n|\Auser\n|\Aassistant\n)\x{fdd0}(?=\s*[\r\n])"


class QWenTokenizer(FamilyTokenizer):
    eod_id = property(lambda self: self.convert_tokens_to_ids("<|endoftext|>"))
    im_start_id = property(lambda self: self.convert_tokens_to_ids("<|im_start|>"))
    im_end_id = property(lambda self: self.convert_tokens_to_ids("<|im_end|>"))

    @property
    def special_tokens(self) -> dict[str, int]:
        return dict(zip(_SPECIAL_TOKENS, self.convert_tokens_to_ids(_SPECIAL_TOKENS), strict=True))

    def encode(self, text: Any, *arguments: Any, **options: Any) -> Any:
        return super().encode(text, *arguments, **_without_tiktoken_options(options))

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        return super().__call__(*arguments, **_without_tiktoken_options(options))


def _without_tiktoken_options(options: dict[str, Any]) -> dict[str, Any]:
    allowed, disallowed = options.pop("allowed_special", "all"), options.pop("disallowed_special", ())
    if disallowed or (allowed and allowed != "all"):
        raise UsageError('allowed_special is "all" or empty here, and disallowed_special is empty.')
    return options if allowed else {**options, "split_special_tokens": True}


def qwen_tokenizer(model_dir: Path, chat_template: str | None) -> PreTrainedTokenizerBase:
    return build_tokenizer(
        model_dir,
        "qwen.tiktoken",
        _convert,
        chat_template=chat_template,
        tokenizer_class=QWenTokenizer,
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
    tokenizer = convert_tiktoken(path, SPLIT_PATTERN, _SPECIAL_TOKENS, rank_count=_rank_count(path.parent))
    tokenizer.normalizer = normalizers.NFC()
    boundary = pre_tokenizers.Split(Regex(_AFTER_ROLE), "removed")
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([boundary, *tokenizer.pre_tokenizer])
    return tokenizer
