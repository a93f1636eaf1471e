"""InternLM's tokenizers: sentencepiece, whose last user-defined pieces end a turn or mark a role."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

from tokenizers import Tokenizer

from lmkin.modeling import build_tokenizer, convert_sentencepiece

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

_MARKERS = ("<|plugin|>", "<|interpreter|>", "<|action_end|>", "<|action_start|>", "<|im_end|>", "<|im_start|>")


def internlm_tokenizer(model_dir: Path, chat_template: str | None, *, is_second: bool) -> PreTrainedTokenizerBase:
    return build_tokenizer(
        model_dir,
        "tokenizer.model",
        _convert_second if is_second else _convert_first,
        chat_template=chat_template,
        replace_equal_template=True,
        bos_token="<s>",
        eos_token="</s>",
        unk_token="<unk>",
        pad_token="</s>",
        add_bos_token=True,
    )


def _convert_first(path: Path) -> Tokenizer:
    return convert_sentencepiece(path, special=("<eoh>", "<eoa>"))


def _convert_second(path: Path) -> Tokenizer:
    """The chat models' configs rename the last six pieces. A base model gets those names too, for tuning."""
    return convert_sentencepiece(path, last_pieces=_MARKERS, special=_MARKERS, keep_whole=False)
