"""ChatGLM's tokenizers: sentencepiece, or tiktoken in GLM-4, then tokens of their own, two of which open every text."""

import re
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from tokenizers import AddedToken, Regex, Tokenizer, normalizers, pre_tokenizers, processors
from transformers import BatchEncoding, PreTrainedTokenizerBase

from lmkin.chat.vendor_calls import Rounds, as_messages
from lmkin.checkpoints.jsonfile import read_optional_json
from lmkin.errors import UsageError
from lmkin.modeling import FamilyTokenizer, build_tokenizer, convert_sentencepiece, convert_tiktoken
from lmkin_chatglm2 import chat_format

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


class ChatGLMTokenizer(FamilyTokenizer):
    """The helpers of all three generations."""

    def get_command(self, token: str) -> int:
        spelling = {"<bos>": "<s>", "<eos>": self.eos_token, "<pad>": self.pad_token}.get(token, token)
        if (index := self.backend_tokenizer.token_to_id(spelling)) is None:
            raise UsageError(f"{token!r} is not a special token of this model.")
        return int(index)

    def get_prefix_tokens(self) -> list[int]:
        return list(self.encode(""))

    def build_inputs_with_special_tokens(
        self, token_ids_0: list[int], token_ids_1: list[int] | None = None
    ) -> list[int]:
        ending = [] if token_ids_1 is None else [*token_ids_1, self.eos_token_id]
        return [*self.get_prefix_tokens(), *token_ids_0, *ending]

    def build_prompt(self, query: str, history: Rounds | None = None) -> str:
        """ChatGLM2's, without the two opening tokens."""
        messages, template = as_messages(history, query), chat_format("chatglm2-6b").template
        prompt = self.apply_chat_template(messages, chat_template=template, tokenize=False, add_generation_prompt=True)
        return str(prompt).removeprefix("[gMASK]sop")

    def build_single_message(self, role: str, metadata: str, message: str, tokenize: bool = True) -> list[int] | str:
        marker = self.get_command(f"<|{role}|>")
        if not tokenize:
            return f"<|{role}|>{metadata}\n{message}"
        return [marker, *self.text_ids(f"{metadata}\n"), *self.text_ids(message)]

    def build_chat_input(
        self, query: str, history: Sequence[Mapping[str, Any]] | None = None, role: str = "user"
    ) -> BatchEncoding:
        messages = [*(history or ()), {"role": role, "content": query}]
        ids = self.conversation_ids(messages)
        columns = {"input_ids": [ids], "attention_mask": [[1] * len(ids)], "position_ids": [list(range(len(ids)))]}
        return BatchEncoding(columns, tensor_type="pt")


def chatglm_tokenizer(model_dir: Path, chat_template: str | None, *, with_roles: bool) -> PreTrainedTokenizerBase:
    tokenizer = build_tokenizer(
        model_dir,
        "tokenizer.model",
        partial(_convert, roles=_ROLES if with_roles else ()),
        chat_template=chat_template,
        replace_equal_template=True,
        tokenizer_class=ChatGLMTokenizer,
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
        tokenizer_class=ChatGLMTokenizer,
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
