"""llama.cpp's two BPE vocabularies as a tokenizer.json that gives llama.cpp's ids."""

from typing import Any

from lmkin.checkpoints.vocabulary import merges_in_order
from lmkin.errors import CheckpointError, UsageError
from lmkin.gguf_source.metadata import Metadata
from lmkin.host import dispatch

_NORMAL, _UNKNOWN, _CONTROL, _USER_DEFINED, _UNUSED = 1, 2, 3, 4, 5
_SPACE = "▁"
_WHOLE_WORDS = "ignore_merges"
_MAX_TOKEN_LENGTH = 1024
_ID_KEYS = {"bos": "bos", "eos": "eos", "unk": "unknown", "pad": "padding", "eot": "eot", "eom": "eom"}
# llama.cpp also stops at control tokens with these names, whatever the file's keys say.
_TURN_ENDS = ("<|eot_id|>", "<|eom_id|>", "<|im_end|>", "<|end|>", "<end_of_turn>", "<|endoftext|>", "<EOT>")


class Vocabulary:
    """`metadata` has the keys under `tokenizer.ggml.`."""

    def __init__(self, metadata: Metadata, rows: int) -> None:
        self._metadata, self._kind = metadata, metadata.text("model")
        if self._kind not in ("llama", "gpt2"):
            raise UsageError(f"{metadata.file} has a vocabulary of the kind {self._kind!r:.40}; lmkin reads only BPE.")
        self.tokens = tokens = metadata.texts("tokens")
        if not 0 < len(tokens) <= rows:
            raise CheckpointError(f"{metadata.file} has {len(tokens):,} tokens, but its embedding has {rows:,} rows.")
        if max(map(len, tokens)) > _MAX_TOKEN_LENGTH:
            raise metadata.wrong("tokens", f"a list of tokens of at most {_MAX_TOKEN_LENGTH:,} characters")
        self._types = metadata.numbers("token_type", len(tokens), _NORMAL)
        defaults = {"unk": 0, "bos": 1, "eos": 2} if self._kind == "llama" else {}
        ids = {role: metadata.get(f"{key}_token_id", defaults.get(role)) for role, key in _ID_KEYS.items()}
        self.ids: dict[str, int] = {role: n for role, n in ids.items() if type(n) is int and 0 <= n < len(tokens)}
        if "eos" not in self.ids:
            raise metadata.wrong("eos_token_id", "the id of a token")
        self._types[self.ids["eos"]] = _CONTROL
        # Converters fill the list up to the embedding's size.
        while self._types[len(tokens) - 1] == _UNUSED and len(tokens) - 1 not in self.ids.values():
            tokens.pop()
        self._index = {text: index for index, text in enumerate(tokens)}
        if len(self._index) != len(tokens) or "" in self._index:  # As in llama.cpp, the last of equal texts counts.
            tokens[:] = [text if text and self._index[text] == n else f"[EMPTY_{n}]" for n, text in enumerate(tokens)]
            self._index = {text: index for index, text in enumerate(tokens)}

    def named_tokens(self) -> dict[str, str]:
        """An ordinary token is left out: naming it would make it special, and change how text is split."""
        ids = {role: self.ids[role] for role in ("bos", "eos", "unk", "pad") if role in self.ids}
        return {f"{role}_token": self.tokens[index] for role, index in ids.items() if self._types[index] != _NORMAL}

    def stop_ids(self, template: str) -> list[int]:
        named = [self.ids[role] for role in ("eos", "eot", "eom") if role in self.ids]
        return list(
            dict.fromkeys(named + [self._index[end] for end in _TURN_ENDS if end in template and end in self._index])
        )

    def tokenizer_json(self, *, strips_spaces: bool) -> dict[str, Any]:
        """`strips_spaces` drops white space after the tokens that are matched whole, but for those that open a text."""
        parts = self._sentencepiece() if self._kind == "llama" else self._byte_level()
        flags = dict.fromkeys(("single_word", "lstrip", "normalized"), False)
        keeps = ("<unk>", "<s>", "<|endoftext|>")
        added = [
            {"id": index, "content": text, "special": kind != _USER_DEFINED, **flags}
            | {"rstrip": strips_spaces and text not in keeps}
            for index, (text, kind) in enumerate(zip(self.tokens, self._types, strict=False))
            if kind in (_UNKNOWN, _CONTROL, _USER_DEFINED)
        ]
        opens = self._kind == "llama" or parts["model"]["ignore_merges"]
        framing = self._framing(self._metadata.get("add_bos_token", opens), self._metadata.get("add_eos_token"))
        return {"version": "1.0", "added_tokens": added, "post_processor": framing, **parts}

    def _sentencepiece(self) -> dict[str, Any]:
        scores = self._metadata.numbers("scores", len(self._types), 0.0)
        pieces = zip(self.tokens, self._types, scores, strict=False)
        merges = merges_in_order({text: -score for text, kind, score in pieces if kind in (_NORMAL, _USER_DEFINED)})
        unknown = self.tokens[self.ids["unk"]] if "unk" in self.ids else None
        adds_space = bool(self._metadata.get("add_space_prefix", True))
        normalizers = [{"type": "Prepend", "prepend": _SPACE}] * adds_space + [_replace(" ", _SPACE)]
        decoders = [_replace(_SPACE, " "), {"type": "ByteFallback"}, {"type": "Fuse"}]
        decoders += [{"type": "Strip", "content": " ", "start": 1, "stop": 0}] * adds_space
        return {
            "normalizer": {"type": "Sequence", "normalizers": normalizers},
            "decoder": {"type": "Sequence", "decoders": decoders},
            "model": self._bpe(merges, unk_token=unknown, fuse_unk=True, byte_fallback=True),
        }

    def _byte_level(self) -> dict[str, Any]:
        name, index = self._metadata.text("pre", "default"), self._index
        known = {key: steps for answer in dispatch.ask_all("gguf_splitters") for key, steps in answer.items()}
        if name not in known:
            raise UsageError(
                f"{self._metadata.file} splits text by llama.cpp's rule {name!r:.40}, which no plugin knows, so its "
                f"ids would be wrong. These are known: {', '.join(sorted(known))}."
            )
        steps = known[name]
        splits = [_splitter(step) for step in steps if step not in ("ByteLevel", _WHOLE_WORDS)]
        as_bytes = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False}
        pairs = (merge.partition(" ") for merge in self._metadata.texts("merges"))
        merges = [
            (left, right) for left, _, right in pairs if left in index and right in index and left + right in index
        ]
        return {
            "pre_tokenizer": {
                "type": "Sequence",
                "pretokenizers": [*splits, {**as_bytes, "use_regex": "ByteLevel" in steps}],
            },
            "decoder": as_bytes,
            "model": self._bpe(merges, ignore_merges=_WHOLE_WORDS in steps),
        }

    def _bpe(self, merges: list[tuple[str, str]], **options: Any) -> dict[str, Any]:
        return {"type": "BPE", "ignore_merges": False, **options, "vocab": self._index, "merges": merges}

    def _framing(self, opens: object, closes: object) -> dict[str, Any] | None:
        before = [self.tokens[self.ids["bos"]]] if opens and "bos" in self.ids else []
        after = [self.tokens[self.ids["eos"]]] if closes else []

        def framed(sequence: str, segment: int) -> list[dict[str, Any]]:
            pieces = [*(("SpecialToken", text) for text in before), ("Sequence", sequence)]
            pieces += [("SpecialToken", text) for text in after]
            return [{kind: {"id": text, "type_id": segment}} for kind, text in pieces]

        specials = {text: {"id": text, "ids": [self._index[text]], "tokens": [text]} for text in before + after}
        templates = {"single": framed("A", 0), "pair": framed("A", 0) + framed("B", 1)}
        return {"type": "TemplateProcessing", **templates, "special_tokens": specials} if specials else None


def _replace(old: str, new: str) -> dict[str, Any]:
    return {"type": "Replace", "pattern": {"String": old}, "content": new}


def _splitter(step: str) -> dict[str, Any]:
    if step == "Digits":
        return {"type": "Digits", "individual_digits": True}
    return {"type": "Split", "pattern": {"Regex": step}, "behavior": "Isolated", "invert": False}
