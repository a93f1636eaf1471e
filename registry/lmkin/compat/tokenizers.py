"""Where transformers 5.27's tokenizer classes give other ids than the files that they were loaded from."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers

from lmkin.checkpoints.textfile import read_text

PLAIN_CLASSES = ("TokenizersBackend", "PreTrainedTokenizerFast")
OWN_CLASS = {
    **dict.fromkeys(("glm", "glm4", "mistral", "mixtral", "ministral", "ministral3", "mistral3"), PLAIN_CLASSES[0]),
    **dict.fromkeys(("granite", "granitemoe", "granitemoehybrid", "olmo2", "olmo3", "phi3"), PLAIN_CLASSES[0]),
    **dict.fromkeys(("qwen3_5", "qwen3_5_moe", "qwen3_5_moe_text"), "Qwen3_5Tokenizer"),
    "qwen2": "Qwen2Tokenizer",
}
"""The model types for which `AutoTokenizer` passes over the class that the folder names."""
_WORDS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?%s+|\p{N}| ?[^\s%s\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
_SPLITS = {
    "Qwen2Tokenizer": _WORDS % (r"\p{L}", r"\p{L}"),
    "Qwen3_5Tokenizer": _WORDS % (r"[\p{L}\p{M}]", r"\p{L}\p{M}"),
}


def restore_pre_tokenizer(tokenizer: Any, saved: Path) -> None:
    """`GPT2Tokenizer` replaces the saved splitting rules by GPT-2's, so SmolLM2, for one, gets other ids."""
    backend = getattr(tokenizer, "backend_tokenizer", None)
    if backend is not None and isinstance(backend.pre_tokenizer, pre_tokenizers.ByteLevel) and saved.is_file():
        own = Tokenizer.from_str(read_text(saved, "utf-8")).pre_tokenizer
        if isinstance(own, pre_tokenizers.Sequence):
            backend.pre_tokenizer = own


def rebuild_as_its_class(backend: Tokenizer, settings: Mapping[str, Any], model_type: Any) -> dict[str, str] | None:
    """Most classes keep only a file's vocabulary and frame. Gives the class's own tokens; `None` if it is unknown."""
    name = OWN_CLASS.get(model_type) or str(settings.get("tokenizer_class"))
    if "auto_map" in settings:
        return None
    if name in PLAIN_CLASSES or (name.startswith("LlamaTok") and isinstance(backend.decoder, decoders.ByteLevel)):
        return {}
    model, name, space = backend.model, name.removesuffix("Fast"), settings.get("add_prefix_space")
    if not isinstance(model, models.BPE) or model.continuing_subword_prefix or model.end_of_word_suffix:
        return None
    in_pieces = name in ("LlamaTokenizer", "GemmaTokenizer")
    model.unk_token, model.dropout, model.ignore_merges = None, None, False
    model.fuse_unk = model.byte_fallback = in_pieces
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    backend.normalizer, backend.decoder = None, decoders.Sequence(steps) if in_pieces else decoders.ByteLevel()
    if name == "LlamaTokenizer":
        scheme = "never" if space is False else "always" if settings.get("legacy") else "first"
        backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=scheme, split=False)
        backend.decoder = decoders.Sequence(steps if space is False else [*steps, decoders.Strip(" ", left=1)])
        return {"unk_token": "<unk>", "bos_token": "<s>", "eos_token": "</s>"}
    if name == "GemmaTokenizer":
        backend.normalizer, model.unk_token = normalizers.Replace(" ", "▁"), "<unk>"
        backend.pre_tokenizer = pre_tokenizers.Split(" ", "merged_with_previous")
        return {f"{role}_token": f"<{role}>" for role in ("unk", "bos", "eos", "pad", "mask")}
    if name in _SPLITS:
        words = pre_tokenizers.Split(Regex(_SPLITS[name]), "isolated")
        as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=bool(space), use_regex=False)
        backend.normalizer, backend.pre_tokenizer = normalizers.NFC(), pre_tokenizers.Sequence([words, as_bytes])
        return dict.fromkeys(("unk_token", "eos_token", "pad_token"), "<|endoftext|>")
    if name == "GPT2Tokenizer":
        if not isinstance(backend.pre_tokenizer, pre_tokenizers.Sequence):  # As `restore_pre_tokenizer`.
            backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=bool(space))
        return dict.fromkeys(("unk_token", "bos_token", "eos_token"), "<|endoftext|>")
    return None
