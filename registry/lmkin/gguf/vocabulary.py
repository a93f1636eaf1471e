"""What reading and writing agree on about llama.cpp's two BPE vocabularies."""

from collections.abc import Mapping, Sequence

PREFIX = "tokenizer.ggml."
TEMPLATE_KEY = "tokenizer.chat_template"
"""Any but the default one has its name after a dot."""
TEMPLATE_NAMES_KEY = "tokenizer.chat_templates"
# The keys under PREFIX.
KIND, SPLITTER, TOKENS, TYPES, SCORES, MERGES = "model", "pre", "tokens", "token_type", "scores", "merges"
COMPOSES = "normalizer.nfc"
ADDS_SPACE, ADDS_START, ADDS_END = "add_space_prefix", "add_bos_token", "add_eos_token"
ID_KEYS = {"bos": "bos_token_id", "unk": "unknown_token_id", "pad": "padding_token_id"}
STOP_KEYS = {"eos": "eos_token_id", "eot": "eot_token_id", "eom": "eom_token_id"}
"""llama.cpp stops at any of these three."""

SENTENCEPIECE, BYTE_LEVEL = "llama", "gpt2"
NORMAL, UNKNOWN, CONTROL, USER_DEFINED, UNUSED, BYTE = range(1, 7)
SPACE = "▁"
NEVER_STRIPPING = ("<unk>", "<s>", "<|endoftext|>")
"""Where llama.cpp drops the white space after whole tokens, it keeps it after these."""

Splitters = Mapping[str, Sequence[str]]
"""The steps of each of llama.cpp's rules for splitting text, as the hook `gguf_splitters` gives them."""
WHOLE_WORDS = "ignore_merges"
"""The step that takes a word whole if it is a token."""
AS_PIECES = "byte_fallback"
"""The only step of a rule whose tokens are spelled as sentencepiece's are, though it goes by a list of merges."""
