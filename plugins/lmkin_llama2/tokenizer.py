"""Llama's tokenizer with sentencepiece's ids. transformers' own drops a token before a leading space."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

from tokenizers import normalizers, pre_tokenizers

from lmkin.checkpoints.jsonfile import read_optional_json
from lmkin.modeling import build_tokenizer, convert_sentencepiece

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase


def is_sentencepiece_llama(model_dir: Path, *, named: bool) -> bool:
    """Another Llama-shaped model keeps its own tokenizer, unless that is sentencepiece's with Llama-2's conventions."""
    if named:
        return True
    settings = read_optional_json(model_dir / "tokenizer_config.json")
    return (
        (model_dir / "tokenizer.model").is_file()
        and str(settings.get("tokenizer_class", "LlamaTokenizer")).removesuffix("Fast") == "LlamaTokenizer"
        and settings.get("legacy") is not False
        and settings.get("add_prefix_space") is not False
    )


def llama_tokenizer(model_dir: Path, chat_template: str | None) -> PreTrainedTokenizerBase:
    tokenizer = build_tokenizer(
        model_dir,
        "tokenizer.model",
        convert_sentencepiece,
        chat_template=chat_template,
        bos_token="<s>",
        eos_token="</s>",
        unk_token="<unk>",
        add_bos_token=True,
    )
    backend = tokenizer.backend_tokenizer
    # A folder that transformers saved has only a tokenizer.json, with the same fault.
    if isinstance(backend.pre_tokenizer, pre_tokenizers.Metaspace) and backend.pre_tokenizer.prepend_scheme != "never":
        backend.pre_tokenizer = None
        backend.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    return tokenizer
