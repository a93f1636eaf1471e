"""ChatGLM's tokenizers: sentencepiece, or tiktoken in GLM-4, then tokens of their own, two of which open every text."""

from __future__ import annotations

import re
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from tokenizers import AddedToken, Regex, Tokenizer, normalizers, pre_tokenizers, processors

from lmkin.checkpoints.jsonfile import read_optional_json
from lmkin.modeling import build_tokenizer, convert_sentencepiece, convert_tiktoken

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

_MASKS = ("[MASK]", "[gMASK]", "[sMASK]")
_ROLES = ("<|system|>", "<|user|>", "<|assistant|>", "<|observation|>")
_GLM4_TOKENS = (
    *("<|endoftext|>", *_MASKS, "<sop>", "<eop>", *_ROLES),
    *("<|begin_of_image|>", "<|end_of_image|>", "<|begin_of_video|>", "<|end_of_video|>"),
)
_GLM4_PATTERN = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)


def _tokenizer_class() -> type:
    from lmkin_chatglm2.tokenizer_class import ChatGLMTokenizer

    return ChatGLMTokenizer


def chatglm_tokenizer(model_dir: Path, chat_template: str | None, *, with_roles: bool) -> PreTrainedTokenizerBase:
    tokenizer = build_tokenizer(
        model_dir,
        "tokenizer.model",
        partial(_convert, roles=_ROLES if with_roles else ()),
        chat_template=chat_template,
        replace_equal_template=True,
        tokenizer_class=_tokenizer_class,
        eos_token="</s>",
        unk_token="<unk>",
        pad_token="<unk>",
        padding_side="left",
    )
    # The template in some of the vendor's configs does not give the ids that its own chat() uses.
    if "[gMASK]sop<|{{" in str(tokenizer.chat_template):
        tokenizer.chat_template = chat_template
    return tokenizer


def glm4_tokenizer(model_dir: Path, chat_template: str | None) -> PreTrainedTokenizerBase:
    settings = read_optional_json(model_dir / "tokenizer_config.json")
    # The prompts for the built-in tools, such as the browser, stay the vendor's.
    built_in = re.search(r"(?s)\{% elif tool\['type'\].*?(?=\{% endif)", str(settings.get("chat_template")))
    if chat_template and built_in:
        chat_template = chat_template.replace("{#- built-in tools -#}", built_in[0])
    added = settings.get("added_tokens_decoder") or {}
    ranks = min((int(index) for index in added if index.isdecimal()), default=0)
    return build_tokenizer(
        model_dir,
        "tokenizer.model",
        lambda path: _opened_by("<sop>", convert_tiktoken(path, _GLM4_PATTERN, _GLM4_TOKENS, rank_count=ranks)),
        chat_template=chat_template,
        replace_equal_template=True,
        tokenizer_class=_tokenizer_class,
        eos_token="<|endoftext|>",
        pad_token="<|endoftext|>",
        padding_side="left",
    )


def _opened_by(start: str, tokenizer: Tokenizer) -> Tokenizer:
    end = "</s>" if start == "sop" else "<|endoftext|>"
    tokenizer.post_processor = processors.TemplateProcessing(
        single=f"[gMASK] {start} $A",
        pair=f"[gMASK] {start} $A $B:1 {end}:1",
        special_tokens=[(token, tokenizer.token_to_id(token)) for token in ("[gMASK]", start, end)],
    )
    return tokenizer


def _convert(path: Path, roles: tuple[str, ...]) -> Tokenizer:
    tokenizer = convert_sentencepiece(path, extra_pieces=(*_MASKS, "sop", "eop", *roles), special=(*_MASKS, *roles))
    # As an ordinary special token, `sop` would be found in "philosophy". So it is matched after normalisation, where it
    # has a spelling that no other text has, with a real space. Only a stretch that is `sop` alone, or `sop` before
    # ChatGLM2's first round, gets that spelling.
    tokenizer.normalizer = normalizers.Sequence(
        [
            tokenizer.normalizer,
            normalizers.Replace(Regex(r"\A▁(?=sop(?:\z|\[Round▁))"), " "),
            normalizers.Replace(Regex(r"(?<=\A sop)\["), "▁["),
        ]
    )
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="never", split=False)
    tokenizer.add_special_tokens([AddedToken("sop", special=True, normalized=True)])
    return _opened_by("sop", tokenizer)
