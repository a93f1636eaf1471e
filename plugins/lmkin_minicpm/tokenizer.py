"""MiniCPM's tokenizer, as its tokenizer.json has it: a dummy prefix, and no piece that is matched whole."""

from __future__ import annotations

from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from lmkin.modeling import build_tokenizer, convert_sentencepiece

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase


def _tokenizer_class() -> type:
    from lmkin_minicpm.tokenizer_class import MiniCPMTokenizer

    return MiniCPMTokenizer


def minicpm_tokenizer(model_dir: Path, chat_template: str) -> PreTrainedTokenizerBase:
    return build_tokenizer(
        model_dir,
        "tokenizer.model",
        partial(convert_sentencepiece, keep_whole=False, dummy_prefix=True),
        chat_template=chat_template,
        replace_equal_template=True,
        tokenizer_class=_tokenizer_class,
        bos_token="<s>",
        eos_token="</s>",
        unk_token="<unk>",
        pad_token="<unk>",
        add_bos_token=True,
    )
