"""MiniCPM's tokenizer, as its tokenizer.json has it: a dummy prefix, and no piece that is matched whole."""

from functools import partial
from pathlib import Path
from typing import Any

from transformers import PreTrainedTokenizerBase

from lmkin.modeling import FamilyTokenizer, build_tokenizer, convert_sentencepiece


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


def minicpm_tokenizer(model_dir: Path, chat_template: str) -> PreTrainedTokenizerBase:
    return build_tokenizer(
        model_dir,
        "tokenizer.model",
        partial(convert_sentencepiece, keep_whole=False, dummy_prefix=True),
        chat_template=chat_template,
        replace_equal_template=True,
        tokenizer_class=MiniCPMTokenizer,
        bos_token="<s>",
        eos_token="</s>",
        unk_token="<unk>",
        pad_token="<unk>",
        add_bos_token=True,
    )
