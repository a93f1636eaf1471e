"""ChatGLM-6B's tokenizer: sentencepiece unigram, with pieces for white space, and `[gMASK]<sop>` after every text."""

from pathlib import Path

from tokenizers import Tokenizer, decoders, normalizers, processors
from transformers import PreTrainedTokenizerBase

from lmkin.checkpoints.jsonfile import read_optional_json
from lmkin.errors import CheckpointError
from lmkin.modeling import FamilyTokenizer, build_tokenizer, convert_sentencepiece

_BLANKS = {"\n": "<n>", "\t": "<|tab|>"} | {" " * count: f"<|blank_{count}|>" for count in range(80, 1, -1)}


class ChatGLMTokenizer(FamilyTokenizer):
    gmask_token = "[gMASK]"
    gmask_token_id = property(lambda self: self.convert_tokens_to_ids("[gMASK]"))
    end_token = "</s>"
    end_token_id = property(lambda self: self.convert_tokens_to_ids("</s>"))

    def build_inputs_with_special_tokens(
        self, token_ids_0: list[int], token_ids_1: list[int] | None = None
    ) -> list[int]:
        reply = [] if token_ids_1 is None else [*token_ids_1, self.eos_token_id]
        return [*token_ids_0, self.gmask_token_id, self.bos_token_id, *reply]


def chatglm_tokenizer(model_dir: Path, chat_template: str) -> PreTrainedTokenizerBase:
    settings = read_optional_json(model_dir / "tokenizer_config.json")
    if settings.get("num_image_tokens") or read_optional_json(model_dir / "config.json").get("vocab_size") == 150528:
        raise CheckpointError(
            f"{model_dir} is an upload of March 2023, with 20,000 image tokens before its own. Use the later upload "
            "of chatglm-6b, which is the same model without them."
        )
    return build_tokenizer(
        model_dir,
        "ice_text.model",
        _convert,
        chat_template=chat_template,
        tokenizer_class=ChatGLMTokenizer,
        bos_token="<sop>",
        eos_token="<eop>",
        unk_token="<unk>",
        pad_token="<pad>",
        mask_token="[MASK]",
        padding_side="left",
    )


def _convert(path: Path) -> Tokenizer:
    tokenizer = convert_sentencepiece(path)
    hide = [normalizers.Replace(blank, piece) for blank, piece in _BLANKS.items()]
    show = [decoders.Replace(piece, blank) for blank, piece in _BLANKS.items()]
    tokenizer.normalizer = normalizers.Sequence([*hide, tokenizer.normalizer])
    tokenizer.decoder = decoders.Sequence([tokenizer.decoder, *show])
    tokenizer.post_processor = processors.TemplateProcessing(
        single="$A [gMASK] <sop>",
        pair="$A [gMASK] <sop> $B:1 <eop>:1",
        special_tokens=[(token, tokenizer.token_to_id(token)) for token in ("[gMASK]", "<sop>", "<eop>")],
    )
    return tokenizer
