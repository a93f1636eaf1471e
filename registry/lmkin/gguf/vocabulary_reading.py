"""llama.cpp's two BPE vocabularies as a tokenizer.json that gives llama.cpp's ids."""

from pathlib import Path
from typing import Any

from lmkin.bpe import merges_in_order
from lmkin.errors import CheckpointError, UsageError
from lmkin.gguf import vocabulary as keys
from lmkin.gguf.metadata import TITLE_KEY, Metadata
from lmkin.gguf.vocabulary import CONTROL, NORMAL, SPACE, UNKNOWN, UNUSED, USER_DEFINED, WHOLE_WORDS, Splitters
from lmkin.hookspecs import ExportTarget

_MAX_TOKEN_LENGTH = 1024
# llama.cpp also stops at control tokens with these names, and at those that part the files of a repository.
_ENDS = (
    *("<|eot_id|>", "<|eom_id|>", "<|eot|>", "<|im_end|>", "<|ifm|im_end|>", "<|end|>", "<|return|>", "<|call|>"),
    *("<|flush|>", "<|calls|>", "<end_of_turn>", "<end_of_utterance>", "<turn|>", "<|tool_response>", "<eos>", "</s>"),
    *("<|endoftext|>", "<|end_of_text|>", "<｜end▁of▁sentence｜>", "<EOT>", "_<EOT>", "[EOT]", "[EOS]", "[e~["),
    *("<|fim_pad|>", "<fim-pad>", "<fim_pad>", "<|fim_repo|>", "<|repo_name|>", "<fim-repo>", "<|file_sep|>"),
)
_FILLING_KEYS = ("fim_pad_token_id", "fim_rep_token_id", "fim_sep_token_id")


class Vocabulary:
    def __init__(self, file: Path, rows: int) -> None:
        self._metadata = metadata = Metadata(file, keys.PREFIX)
        self._kind, others = metadata.text(keys.KIND), Metadata(file, f"{keys.TEMPLATE_KEY}.")
        default = Metadata(file).text(keys.TEMPLATE_KEY, "")
        self._templates = {name: others.text(name) for name in others} | {"default": default} if default else {}
        if self._kind not in (keys.SENTENCEPIECE, keys.BYTE_LEVEL) and keys.MERGES not in metadata:
            raise UsageError(f"{metadata.file} has a vocabulary of the kind {self._kind!r:.40}; lmkin reads only BPE.")
        self.tokens = tokens = metadata.texts(keys.TOKENS)
        if not 0 < len(tokens) <= rows:
            raise CheckpointError(f"{metadata.file} has {len(tokens):,} tokens, but its embedding has {rows:,} rows.")
        if max(map(len, tokens)) > _MAX_TOKEN_LENGTH:
            raise metadata.wrong(keys.TOKENS, f"a list of tokens of at most {_MAX_TOKEN_LENGTH:,} characters")
        self._types = metadata.numbers(keys.TYPES, len(tokens), NORMAL)
        defaults = {"unk": 0, "bos": 1, "eos": 2} if self._kind == keys.SENTENCEPIECE else {}
        ids = {role: metadata.get(key, defaults.get(role)) for role, key in (keys.ID_KEYS | keys.STOP_KEYS).items()}
        self.ids: dict[str, int] = {role: n for role, n in ids.items() if type(n) is int and 0 <= n < len(tokens)}
        if "eos" not in self.ids:
            raise metadata.wrong(keys.STOP_KEYS["eos"], "the id of a token")
        self._types[self.ids["eos"]] = CONTROL
        # Converters fill the list up to the embedding's size.
        while self._types[len(tokens) - 1] == UNUSED and len(tokens) - 1 not in self.ids.values():
            tokens.pop()
        self._index = {text: index for index, text in enumerate(tokens)}
        if len(self._index) != len(tokens) or "" in self._index:  # As in llama.cpp, the last of equal texts counts.
            tokens[:] = [text if text and self._index[text] == n else f"[EMPTY_{n}]" for n, text in enumerate(tokens)]
            self._index = {text: index for index, text in enumerate(tokens)}

    def named_tokens(self) -> dict[str, str]:
        """An ordinary token is left out: naming it would make it special, and change how text is split."""
        ids = {role: self.ids[role] for role in ("bos", "eos", "unk", "pad") if role in self.ids}
        return {f"{role}_token": self.tokens[index] for role, index in ids.items() if self._types[index] != NORMAL}

    def stop_ids(self) -> list[int]:
        named = [self.ids[role] for role in keys.STOP_KEYS if role in self.ids]
        ends = {end: self._index[end] for end in _ENDS if end in self._index}
        if {"<|return|>", "<|call|>"} <= ends.keys() or {"<|flush|>", "<|calls|>"} <= ends.keys():
            ends.pop("<|end|>", None)  # There it only ends a channel.
        written = "".join(self._templates.values())
        # Some vocabularies have `</s>` as a word, or as a tag of HTML.
        kinds = {end: (CONTROL,) if end == "</s>" else (CONTROL, USER_DEFINED) for end in ends}
        found = [index for end, index in ends.items() if self._types[index] in kinds[end] or end in written]
        filling = [
            n for key in _FILLING_KEYS if type(n := self._metadata.get(key)) is int and 0 <= n < len(self.tokens)
        ]
        return list(dict.fromkeys(named + found + filling))

    def templates(self, tokenizer: dict[str, Any]) -> dict[str, str]:
        """llama.cpp puts the start token before a chat as before any text, where a template does not write it."""
        start = self.named_tokens().get("bos_token")
        framing = tokenizer["post_processor"]
        if not (start and framing and "SpecialToken" in framing["single"][0]):
            return self._templates
        lacks = {name: "bos_token" not in text and start not in text for name, text in self._templates.items()}
        return {name: "{{ bos_token }}" * lacks[name] + text for name, text in self._templates.items()}

    def tokenizer_json(self, target: ExportTarget, splitters: Splitters) -> dict[str, Any]:
        strips_spaces = target.strips_spaces(Metadata(self._metadata.file).text(TITLE_KEY, ""))
        parts = self._sentencepiece() if self._kind == keys.SENTENCEPIECE else self._with_merges(splitters)
        flags = dict.fromkeys(("single_word", "lstrip", "normalized"), False)
        added = [
            {"id": index, "content": text, "special": kind != USER_DEFINED, **flags}
            | {"rstrip": strips_spaces and text not in keys.NEVER_STRIPPING}
            for index, (text, kind) in enumerate(zip(self.tokens, self._types, strict=False))
            if kind in (UNKNOWN, CONTROL, USER_DEFINED)
        ]
        opens = parts["model"].get("byte_fallback") or parts["model"]["ignore_merges"]
        framing = self._framing(self._metadata.get(keys.ADDS_START, opens), self._metadata.get(keys.ADDS_END))
        return {"version": "1.0", "added_tokens": added, "post_processor": framing, **parts}

    def _sentencepiece(self) -> dict[str, Any]:
        scores = self._metadata.numbers(keys.SCORES, len(self._types), 0.0)
        pieces = zip(self.tokens, self._types, scores, strict=False)
        merges = merges_in_order({text: -score for text, kind, score in pieces if kind in (NORMAL, USER_DEFINED)})
        return self._as_pieces(merges, adds_space=bool(self._metadata.get(keys.ADDS_SPACE, True)))

    def _as_pieces(self, merges: list[tuple[str, str]], *, adds_space: bool) -> dict[str, Any]:
        unknown = self.tokens[self.ids["unk"]] if "unk" in self.ids else None
        normalizers = [{"type": "Prepend", "prepend": SPACE}] * adds_space + [_replace(" ", SPACE)]
        decoders = [_replace(SPACE, " "), {"type": "ByteFallback"}, {"type": "Fuse"}]
        decoders += [{"type": "Strip", "content": " ", "start": 1, "stop": 0}] * adds_space
        return {
            "normalizer": {"type": "Sequence", "normalizers": normalizers},
            "decoder": {"type": "Sequence", "decoders": decoders},
            "model": self._bpe(merges, unk_token=unknown, fuse_unk=True, byte_fallback=True),
        }

    def _with_merges(self, known: Splitters) -> dict[str, Any]:
        """Any other kind than the byte-level one is the name of its own rule."""
        name = self._metadata.text(keys.SPLITTER, "default") if self._kind == keys.BYTE_LEVEL else self._kind
        if name not in known:
            raise UsageError(
                f"{self._metadata.file} splits text by llama.cpp's rule {name!r:.40}, which no plugin knows, so its "
                f"ids would be wrong. These are known: {', '.join(sorted(known))}."
            )
        steps, index = known[name], self._index
        pairs = (merge.partition(" ") for merge in self._metadata.texts(keys.MERGES))
        merges = [
            (left, right) for left, _, right in pairs if left in index and right in index and left + right in index
        ]
        if keys.AS_PIECES in steps:
            return self._as_pieces(merges, adds_space=False)
        splits = [_splitter(step) for step in steps if step not in ("ByteLevel", WHOLE_WORDS)]
        as_bytes = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False}
        return {
            "normalizer": {"type": "NFC"} if self._metadata.get(keys.COMPOSES) else None,
            "pre_tokenizer": {
                "type": "Sequence",
                "pretokenizers": [*splits, {**as_bytes, "use_regex": "ByteLevel" in steps}],
            },
            "decoder": as_bytes,
            "model": self._bpe(merges, ignore_merges=WHOLE_WORDS in steps),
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
