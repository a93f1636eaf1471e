"""A fast tokenizer as one of llama.cpp's two BPE vocabularies: sentencepiece's kind, or the byte-level kind."""

import json
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

from jinja2 import TemplateError

from lmkin.errors import UsageError
from lmkin.gguf import vocabulary as keys
from lmkin.gguf.vocabulary import BYTE, CONTROL, NORMAL, SPACE, UNUSED, USER_DEFINED, WHOLE_WORDS, Splitters
from lmkin.hookspecs import ExportMapping


def respelled(text: str, spellings: Mapping[str, str]) -> str:
    """`text` with the control tokens under the names that they have in the file."""
    for old, new in spellings.items():
        text = re.sub(rf"(?<!\w){re.escape(old)}(?!\w)", new.replace("\\", r"\\"), text)
    return text


def added_start_token(tokenizer: Any) -> int | None:
    """The token that llama.cpp should put before every text. It can put one, not several.

    It puts it before a chat too, so a model whose chats start without it gets none.
    """
    ids = tokenizer.encode("a")
    before = ids[: ids.index(tokenizer.encode("a", add_special_tokens=False)[0])]
    if len(before) == 1 and tokenizer.chat_template:
        with suppress(TemplateError):
            chat = tokenizer.apply_chat_template([{"role": "user", "content": "a"}], add_generation_prompt=True)
            return before[0] if chat["input_ids"][:1] == before else None
    return before[0] if len(before) == 1 else None


def vocabulary_keys(
    tokenizer: Any, rows: int, stop_ids: list[int], mapping: ExportMapping, splitters: Splitters, name: str
) -> dict[str, Any]:
    """All but the templates, for an embedding with this many `rows`. `name` is the model's, for messages."""
    spellings = mapping.gguf_spellings
    backend = getattr(tokenizer, "backend_tokenizer", None)
    saved = json.loads(backend.to_str()) if backend else {"model": {}}
    if saved["model"].get("type") != "BPE":
        raise UsageError(f"The tokenizer of {name} is not BPE, the only kind that lmkin writes to GGUF.")
    by_id = {index: text for text, index in tokenizer.get_vocab().items()}
    tokens = [by_id.get(index, f"[PAD{index}]") for index in range(rows)]
    types = [NORMAL if index in by_id else UNUSED for index in range(rows)]
    added = {index: token for index, token in tokenizer.added_tokens_decoder.items() if index < rows}
    is_sentencepiece = saved["model"].get("byte_fallback")
    found = _sentencepiece(backend, saved, tokens, types) if is_sentencepiece else _byte_level(saved, splitters, name)
    for index, token in added.items():
        # llama.cpp would print a user-defined token's mark for a space as it stands.
        if token.special or not (is_sentencepiece and SPACE in tokens[index]):
            types[index] = CONTROL if token.special and token.content not in mapping.gguf_visible else USER_DEFINED
    start = added_start_token(tokenizer)
    found |= {
        keys.TOKENS: [spellings.get(text, text) for text in tokens],
        keys.TYPES: [CONTROL if text in spellings else kind for text, kind in zip(tokens, types, strict=True)],
        keys.ADDS_START: start is not None,
        keys.ADDS_END: False,
        keys.ID_KEYS["bos"]: tokenizer.bos_token_id if start is None else start,
        keys.ID_KEYS["unk"]: tokenizer.unk_token_id,
        keys.ID_KEYS["pad"]: tokenizer.pad_token_id,
        **dict(zip(keys.STOP_KEYS.values(), stop_ids, strict=False)),
    }
    return {keys.PREFIX + key: value for key, value in found.items()}


def template_keys(tokenizer: Any, spellings: Mapping[str, str]) -> dict[str, Any]:
    stored = tokenizer.chat_template
    templates = stored if isinstance(stored, Mapping) else {"default": stored or ""}
    names = {name: re.sub(r"\W", "_", name, flags=re.ASCII) for name in templates if name != "default"}
    found: dict[str, Any] = {keys.TEMPLATE_NAMES_KEY: list(names.values()) or None}
    for name, template in templates.items():
        # Not every Jinja engine knows transformers' tag for marking replies.
        plain = re.sub(r"(\{%-?\s*)generation(\s*-?%\})", r"\1if true\2", template).replace("endgeneration", "endif")
        key = f"{keys.TEMPLATE_KEY}.{names[name]}" if name in names else keys.TEMPLATE_KEY
        found[key] = respelled(plain, spellings) or None
    return found


def _steps(node: dict[str, Any] | None) -> Iterator[dict[str, Any]]:
    if node is not None and node["type"] == "Sequence":
        for child in node.get("normalizers") or node.get("pretokenizers") or ():
            yield from _steps(child)
    elif node is not None:
        yield node


def _adds_space(saved: dict[str, Any]) -> bool:
    steps = [*_steps(saved["normalizer"]), *_steps(saved["pre_tokenizer"])]
    return any(step["type"] == "Prepend" or step.get("prepend_scheme", "never") != "never" for step in steps)


def _sentencepiece(backend: Any, saved: dict[str, Any], tokens: list[str], types: list[int]) -> dict[str, Any]:
    """llama.cpp joins the neighbours that make the best-scoring token, so a token scores by its first merge."""
    ranks: dict[str, int] = {}
    for left, right in saved["model"]["merges"]:
        ranks.setdefault(left + right, len(ranks) + 1)
    adds_space, whole = _adds_space(saved), _user_defined(backend, saved, tokens)
    for index, text in enumerate(tokens):
        if re.fullmatch(r"<0x[0-9A-F]{2}>", text):
            types[index] = BYTE
        elif text in whole and not adds_space:  # Otherwise llama.cpp would put a space after each of them.
            types[index] = USER_DEFINED
    scores = [0.0 if text in whole else -float(ranks.get(text, len(ranks) + 1)) for text in tokens]
    return {keys.KIND: keys.SENTENCEPIECE, keys.SPLITTER: "default", keys.SCORES: scores, keys.ADDS_SPACE: adds_space}


def _user_defined(backend: Any, saved: dict[str, Any], tokens: list[str]) -> set[str]:
    """The pieces that the pre-tokenizer cuts out whole, as `convert_sentencepiece` has it do."""
    if not saved["model"].get("ignore_merges") or backend.pre_tokenizer is None:
        return set()
    return {
        text
        for text in tokens
        if [part for part, _ in backend.pre_tokenizer.pre_tokenize_str(f"a{text}a")] == ["a", text, "a"]
    }


def _byte_level(saved: dict[str, Any], splitters: Splitters, name: str) -> dict[str, Any]:
    rules = []
    for step in _steps(saved["pre_tokenizer"]):
        if step["type"] == "Split" and (step["behavior"] != "Removed" or step["invert"]):
            rules.append(step["pattern"].get("Regex"))
        elif step["type"] == "Digits" and not step["individual_digits"]:
            rules.append(r"\p{N}+")
        elif step["type"] != "Split" and (step.get("use_regex", True) or step.get("add_prefix_space")):
            rules.append(step["type"] + (" with a prefix space" if step.get("add_prefix_space") else ""))
    by_steps = {tuple(steps): splitter for splitter, steps in splitters.items()}
    plain, whole_words = by_steps.get(tuple(rules)), by_steps.get((*rules, WHOLE_WORDS))
    splitter = (whole_words or plain) if saved["model"].get("ignore_merges") else (plain or whole_words)
    if splitter is None:
        raise UsageError(f"llama.cpp would give other ids: it has no rule that splits text as {name} does ({rules}).")
    # The loader wants at least one merge. Two bytes that never occur in UTF-8 make one that never applies.
    merges = [" ".join(pair) for pair in saved["model"]["merges"]] or ["ÿ ÿ"]
    composes = any(step["type"] == "NFC" for step in _steps(saved["normalizer"])) or None
    return {keys.KIND: keys.BYTE_LEVEL, keys.SPLITTER: splitter, keys.MERGES: merges, keys.COMPOSES: composes}
