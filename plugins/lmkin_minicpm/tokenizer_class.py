"""The helpers that the vendor's tokenizer class has."""

from typing import Any

from lmkin.modeling import FamilyTokenizer


class MiniCPMTokenizer(FamilyTokenizer):
    def __call__(self, text: Any = None, *arguments: Any, **options: Any) -> Any:
        """The vendor's template lacks the start token, so its scripts encode a rendered prompt to have that added."""
        if options.get("add_special_tokens", True) and not arguments:
            text = _without_start(text)
        return super().__call__(text, *arguments, **options)


def _without_start(text: Any) -> Any:
    if isinstance(text, list):
        return [_without_start(one) for one in text]
    return text.removeprefix("<s>") if isinstance(text, str) and "<用户>" in text else text
