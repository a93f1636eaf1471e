"""A fast tokenizer from a vendor's vocabulary file, with what a fine-tune added to it."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from tokenizers import AddedToken, Tokenizer
from transformers import TokenizersBackend

from lmkin.checkpoints.jsonfile import read_optional_json
from lmkin.checkpoints.textfile import read_text
from lmkin.compat.readable_folder import readable_folder
from lmkin.errors import CheckpointError

_NAMED_TOKENS = ("bos_token", "eos_token", "unk_token", "pad_token")
_SETTINGS = ("model_max_length", "padding_side", "truncation_side", "add_bos_token", "add_eos_token", "chat_template")
_WHOLE_CLASSES = ("TokenizersBackend", "PreTrainedTokenizerFast")


def build_tokenizer(
    model_dir: Path,
    vocabulary: str,
    convert: Callable[[Path], Tokenizer],
    *,
    chat_template: str | None = None,
    **defaults: Any,
) -> TokenizersBackend:
    """The tokenizer that `convert` makes of the folder's `vocabulary` file.

    The folder's own special tokens, added tokens and chat template win over `defaults` and `chat_template`. A folder
    that `save_pretrained` wrote has the converted tokenizer already, and that is used as it is.
    """
    settings = read_optional_json(model_dir / "tokenizer_config.json")
    has_vocabulary = (model_dir / vocabulary).is_file()
    if (model_dir / "tokenizer.json").is_file() and (
        settings.get("tokenizer_class") in _WHOLE_CLASSES or not has_vocabulary
    ):
        tokenizer = _load_whole(model_dir)
    elif has_vocabulary:
        backend = convert(model_dir / vocabulary)
        _add_tokens(backend, model_dir, settings)
        named = _named_tokens(backend, {**settings, **read_optional_json(model_dir / "special_tokens_map.json")})
        own = {key: settings[key] for key in _SETTINGS if settings.get(key) is not None}
        if (model_dir / "chat_template.jinja").is_file():
            own["chat_template"] = read_text(model_dir / "chat_template.jinja")
        options = {**defaults, **own, **named}
        if backend.post_processor is not None:  # These two would replace it.
            options = {key: value for key, value in options.items() if key not in ("add_bos_token", "add_eos_token")}
        tokenizer = TokenizersBackend(tokenizer_object=backend, **options)
    else:
        raise CheckpointError(
            f"{model_dir} has neither {vocabulary} nor tokenizer.json. Copy the tokenizer's files in from the model "
            "that it was made from."
        )
    tokenizer.name_or_path = str(model_dir)
    tokenizer.chat_template = tokenizer.chat_template or chat_template
    return tokenizer


def _load_whole(model_dir: Path) -> TokenizersBackend:
    readable = readable_folder(model_dir)
    try:
        return TokenizersBackend.from_pretrained(readable)
    except Exception as error:
        raise CheckpointError(f"{model_dir / 'tokenizer.json'} cannot be loaded: {error}") from error


def _content(token: Any) -> Any:
    return token.get("content") if isinstance(token, dict) else token


def _named_tokens(backend: Tokenizer, settings: Mapping[str, Any]) -> dict[str, str]:
    named = {key: _content(settings.get(key)) for key in _NAMED_TOKENS}
    return {key: text for key, text in named.items() if isinstance(text, str) and backend.token_to_id(text) is not None}


def _add_tokens(backend: Tokenizer, model_dir: Path, settings: Mapping[str, Any]) -> None:
    """Tokens beyond the vocabulary file, from each of the three places where transformers has kept them."""
    named = {_content(settings.get(key)) for key in _NAMED_TOKENS}
    special = named | {_content(token) for token in settings.get("additional_special_tokens") or ()}
    added: dict[int, Any] = {
        index: {"content": text, "special": text in special}
        for text, index in read_optional_json(model_dir / "added_tokens.json").items()
    }
    added |= {token["id"]: token for token in read_optional_json(model_dir / "tokenizer.json").get("added_tokens", ())}
    added |= {int(index): token for index, token in settings.get("added_tokens_decoder", {}).items()}
    size = backend.get_vocab_size()
    for index, token in sorted(added.items()):
        if index < size:
            continue
        flags = {flag: bool(token.get(flag)) for flag in ("special", "lstrip", "rstrip", "single_word")}
        backend.add_tokens([AddedToken(token["content"], normalized=False, **flags)])
        if backend.token_to_id(token["content"]) != index:
            raise CheckpointError(
                f"{model_dir} adds the token {token['content']!r} with id {index}, but after its vocabulary file the "
                f"token has id {backend.token_to_id(token['content'])}. The tokenizer's files do not belong together."
            )
