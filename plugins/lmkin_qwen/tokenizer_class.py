"""The helpers that the vendor's tokenizer class has."""

from typing import Any

from lmkin.errors import UsageError
from lmkin.modeling import FamilyTokenizer
from lmkin_qwen.tokenizer import SPECIAL_TOKENS


class QWenTokenizer(FamilyTokenizer):
    eod_id = property(lambda self: self.convert_tokens_to_ids("<|endoftext|>"))
    im_start_id = property(lambda self: self.convert_tokens_to_ids("<|im_start|>"))
    im_end_id = property(lambda self: self.convert_tokens_to_ids("<|im_end|>"))

    @property
    def special_tokens(self) -> dict[str, int]:
        return dict(zip(SPECIAL_TOKENS, self.convert_tokens_to_ids(SPECIAL_TOKENS), strict=True))

    def encode(self, text: Any, *arguments: Any, **options: Any) -> Any:
        return super().encode(text, *arguments, **_without_tiktoken_options(options))

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        return super().__call__(*arguments, **_without_tiktoken_options(options))


def _without_tiktoken_options(options: dict[str, Any]) -> dict[str, Any]:
    allowed, disallowed = options.pop("allowed_special", "all"), options.pop("disallowed_special", ())
    if disallowed or (allowed and allowed != "all"):
        raise UsageError('allowed_special is "all" or empty here, and disallowed_special is empty.')
    return options if allowed else {**options, "split_special_tokens": True}
