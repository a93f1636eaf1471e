"""Where transformers 5.27's tokenizer classes give other ids than the files that they were loaded from."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers

from lmkin.checkpoints.textfile import read_text
from lmkin.hookspecs import StockTokenizer

PLAIN_CLASSES = ("TokenizersBackend", "PreTrainedTokenizerFast")
_BYTE_LEVEL = StockTokenizer(
    name="GPT2Tokenizer", tokens=dict.fromkeys(("unk_token", "bos_token", "eos_token"), "<|endoftext|>")
)


def restore_pre_tokenizer(tokenizer: Any, saved: Path) -> None:
    """`GPT2Tokenizer` replaces the saved splitting rules by GPT-2's, so SmolLM2, for one, gets other ids."""
    backend = getattr(tokenizer, "backend_tokenizer", None)
    if backend is not None and isinstance(backend.pre_tokenizer, pre_tokenizers.ByteLevel) and saved.is_file():
        own = Tokenizer.from_str(read_text(saved, "utf-8")).pre_tokenizer
        if isinstance(own, pre_tokenizers.Sequence):
            backend.pre_tokenizer = own


def rebuild_as_its_class(
    backend: Tokenizer, settings: Mapping[str, Any], model_type: Any, classes: Sequence[StockTokenizer]
) -> dict[str, str] | None:
    """Most classes keep only a file's vocabulary and frame. Gives the class's own tokens; `None` if it is unknown."""
    name = next((one.name for one in classes if model_type in one.config_types), str(settings.get("tokenizer_class")))
    stock = next((one for one in (_BYTE_LEVEL, *classes) if one.name == name.removesuffix("Fast")), None)
    if "auto_map" in settings:
        return None
    if name in PLAIN_CLASSES or (stock and stock.spares_bytes and isinstance(backend.decoder, decoders.ByteLevel)):
        return {}
    model, space = backend.model, bool(settings.get("add_prefix_space"))
    if not stock or not isinstance(model, models.BPE) or model.continuing_subword_prefix or model.end_of_word_suffix:
        return None
    model.unk_token, model.dropout, model.ignore_merges = None, None, False
    model.fuse_unk = model.byte_fallback = stock.pieces is not None
    backend.normalizer, backend.decoder = None, decoders.ByteLevel()
    if stock.pieces:
        backend.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()])
        stock.pieces(backend, settings)
    elif stock.pattern:
        words = pre_tokenizers.Split(Regex(stock.pattern), "isolated")
        as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=space, use_regex=False)
        backend.normalizer, backend.pre_tokenizer = normalizers.NFC(), pre_tokenizers.Sequence([words, as_bytes])
    elif not isinstance(backend.pre_tokenizer, pre_tokenizers.Sequence):  # As `restore_pre_tokenizer`.
        backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=space)
    return dict(stock.tokens)
