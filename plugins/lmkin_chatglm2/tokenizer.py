"""ChatGLM's tokenizer: sentencepiece, then tokens of its own, of which `[gMASK]` and `sop` open every text."""

from functools import partial
from pathlib import Path

from tokenizers import AddedToken, Regex, Tokenizer, normalizers, pre_tokenizers, processors
from transformers import PreTrainedTokenizerBase

from lmkin.modeling import build_tokenizer, convert_sentencepiece

_MASKS = ("[MASK]", "[gMASK]", "[sMASK]")
_ROLES = ("<|system|>", "<|user|>", "<|assistant|>", "<|observation|>")


def chatglm_tokenizer(model_dir: Path, chat_template: str | None, *, with_roles: bool) -> PreTrainedTokenizerBase:
    tokenizer = build_tokenizer(
        model_dir,
        "tokenizer.model",
        partial(_convert, roles=_ROLES if with_roles else ()),
        chat_template=chat_template,
        eos_token="</s>",
        unk_token="<unk>",
        pad_token="<unk>",
        padding_side="left",
    )
    # The template in some of the vendor's configs does not give the ids that its own chat() uses.
    if "[gMASK]sop<|{{" in str(tokenizer.chat_template):
        tokenizer.chat_template = chat_template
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
    tokenizer.post_processor = processors.TemplateProcessing(
        single="[gMASK] sop $A",
        pair="[gMASK] sop $A $B:1 </s>:1",
        special_tokens=[(token, tokenizer.token_to_id(token)) for token in ("[gMASK]", "sop", "</s>")],
    )
    return tokenizer
