"""A fast tokenizer as one of llama.cpp's two BPE vocabularies: sentencepiece's kind, or the byte-level kind."""

import json
import logging
import re
from collections.abc import Iterator
from functools import partial
from typing import Any

import gguf
from gguf import TokenType

from lmkin.errors import UsageError
from lmkin.export.model import ExportedModel
from lmkin.host import dispatch

logger = logging.getLogger(__name__)


def respelled(text: str, model: ExportedModel) -> str:
    """`text` with the control tokens under the names that they have in the GGUF file."""
    for old, new in model.mapping.gguf_spellings.items():
        text = re.sub(rf"(?<!\w){re.escape(old)}(?!\w)", new.replace("\\", r"\\"), text)
    return text


def added_start_token(model: ExportedModel) -> int | None:
    """The token that llama.cpp should put before every text. It can put one, not several."""
    ids = model.tokenizer.encode("a")
    before = ids[: ids.index(model.tokenizer.encode("a", add_special_tokens=False)[0])]
    return before[0] if len(before) == 1 else None


def add_vocabulary(writer: gguf.GGUFWriter, model: ExportedModel) -> None:
    tokenizer, spellings = model.tokenizer, model.mapping.gguf_spellings
    backend = getattr(tokenizer, "backend_tokenizer", None)
    saved = json.loads(backend.to_str()) if backend else {"model": {}}
    if saved["model"].get("type") != "BPE":
        raise UsageError(f"The tokenizer of {model.name} is not BPE, the only kind that lmkin writes to GGUF.")
    by_id = {index: text for text, index in tokenizer.get_vocab().items()}
    tokens = [by_id.get(index, f"[PAD{index}]") for index in range(model.architecture.vocab_size)]
    types = [TokenType.NORMAL if index in by_id else TokenType.UNUSED for index in range(len(tokens))]
    if saved["model"].get("byte_fallback"):
        _add_sentencepiece(writer, backend, saved, tokens, types)
        if _adds_space(saved):
            _warn_of_spaces(model)
    else:
        _add_byte_level(writer, saved, model)
    for index, added in _added_tokens(model).items():
        # llama.cpp would print a user-defined token's mark for a space as it stands.
        if added.special or not (saved["model"].get("byte_fallback") and "▁" in tokens[index]):
            types[index] = TokenType.CONTROL if added.special else TokenType.USER_DEFINED
    types = [TokenType.CONTROL if text in spellings else kind for text, kind in zip(tokens, types, strict=True)]
    writer.add_token_list([spellings.get(text, text) for text in tokens])
    writer.add_token_types(types)

    start = added_start_token(model)
    named_start = tokenizer.bos_token_id if start is None else start
    writer.add_add_bos_token(start is not None)
    writer.add_add_eos_token(False)
    if named_start is not None:
        writer.add_bos_token_id(named_start)
    if tokenizer.unk_token_id is not None:
        writer.add_unk_token_id(tokenizer.unk_token_id)
    writer.add_pad_token_id(tokenizer.pad_token_id)
    # llama.cpp stops at any of these three.
    for add, index in zip(
        (writer.add_eos_token_id, writer.add_eot_token_id, writer.add_eom_token_id), model.stop_ids, strict=False
    ):
        add(index)
    if tokenizer.chat_template:
        # Not every Jinja engine knows transformers' tag for marking replies.
        template = re.sub(r"(\{%-?\s*)generation(\s*-?%\})", r"\1if true\2", tokenizer.chat_template)
        writer.add_chat_template(respelled(template.replace("endgeneration", "endif"), model))


def _steps(node: dict[str, Any] | None) -> Iterator[dict[str, Any]]:
    if node is not None and node["type"] == "Sequence":
        for child in node.get("normalizers") or node.get("pretokenizers") or ():
            yield from _steps(child)
    elif node is not None:
        yield node


def _added_tokens(model: ExportedModel) -> dict[int, Any]:
    added = model.tokenizer.added_tokens_decoder
    return {index: token for index, token in added.items() if index < model.architecture.vocab_size}


def _adds_space(saved: dict[str, Any]) -> bool:
    steps = [*_steps(saved["normalizer"]), *_steps(saved["pre_tokenizer"])]
    return any(step["type"] == "Prepend" or step.get("prepend_scheme", "never") != "never" for step in steps)


def _warn_of_spaces(model: ExportedModel) -> None:
    """llama.cpp cuts an added token out of the text, and starts what follows it with a space of its own."""
    encode, template = partial(model.tokenizer.encode, add_special_tokens=False), model.tokenizer.chat_template or ""
    differing = [
        token.content
        for index, token in _added_tokens(model).items()
        if token.content not in model.mapping.gguf_spellings  # Those are no longer found in plain text.
        if not token.special or (token.content in template and not token.rstrip)
        if encode(f"a {token.content} b") != [*encode("a "), index, *encode(" b")]
        or encode(f"{token.content}b")[1:] != encode("b")
    ]
    if differing:
        logger.warning(
            "llama.cpp puts a space token beside added tokens such as %s, where this tokenizer does not, so text that "
            "holds them gets other ids there. Send it ids rather than text where that matters.",
            ", ".join(map(repr, differing[:3])),
        )


def _add_sentencepiece(
    writer: gguf.GGUFWriter, backend: Any, saved: dict[str, Any], tokens: list[str], types: list[TokenType]
) -> None:
    """llama.cpp joins the neighbours that make the best-scoring token, so a token scores by its first merge."""
    ranks: dict[str, int] = {}
    for left, right in saved["model"]["merges"]:
        ranks.setdefault(left + right, len(ranks) + 1)
    adds_space, whole = _adds_space(saved), _user_defined(backend, saved, tokens)
    for index, text in enumerate(tokens):
        if re.fullmatch(r"<0x[0-9A-F]{2}>", text):
            types[index] = TokenType.BYTE
        elif text in whole and not adds_space:  # Otherwise llama.cpp would put a space after each of them.
            types[index] = TokenType.USER_DEFINED
    writer.add_tokenizer_model("llama")
    writer.add_tokenizer_pre("default")
    writer.add_token_scores([0.0 if text in whole else -float(ranks.get(text, len(ranks) + 1)) for text in tokens])
    writer.add_add_space_prefix(adds_space)
    if any(step["type"] in ("Precompiled", "NFKC") for step in _steps(saved["normalizer"])):
        logger.warning(
            "llama.cpp does not apply this vocabulary's NFKC normalisation, and does not keep its markup pieces whole. "
            "Text with full-width letters or brackets, carriage returns or HTML tags gets other ids there."
        )


def _user_defined(backend: Any, saved: dict[str, Any], tokens: list[str]) -> set[str]:
    """The pieces that the pre-tokenizer cuts out whole, as `convert_sentencepiece` has it do."""
    if not saved["model"].get("ignore_merges") or backend.pre_tokenizer is None:
        return set()
    return {
        text
        for text in tokens
        if [part for part, _ in backend.pre_tokenizer.pre_tokenize_str(f"a{text}a")] == ["a", text, "a"]
    }


def _add_byte_level(writer: gguf.GGUFWriter, saved: dict[str, Any], model: ExportedModel) -> None:
    rules = []
    for step in _steps(saved["pre_tokenizer"]):
        if step["type"] == "Split" and (step["behavior"] != "Removed" or step["invert"]):
            rules.append(step["pattern"].get("Regex"))
        elif step["type"] != "Split" and (step.get("use_regex", True) or step.get("add_prefix_space")):
            rules.append(step["type"] + (" with a prefix space" if step.get("add_prefix_space") else ""))
    splitters = {tuple(steps): name for known in dispatch.ask_all("gguf_splitters") for name, steps in known.items()}
    plain, whole_words = splitters.get(tuple(rules)), splitters.get((*rules, "ignore_merges"))
    splitter = (whole_words or plain) if saved["model"].get("ignore_merges") else (plain or whole_words)
    if splitter is None:
        raise UsageError(
            f"llama.cpp would give other ids: it has no rule that splits text as {model.name} does ({rules})."
        )
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(splitter)
    # The loader wants at least one merge. Two bytes that never occur in UTF-8 make one that never applies.
    writer.add_token_merges([" ".join(pair) for pair in saved["model"]["merges"]] or ["ÿ ÿ"])
