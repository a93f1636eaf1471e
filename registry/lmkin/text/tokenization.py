"""A fast tokenizer from a vendor's vocabulary file, with what a fine-tune added to it."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tokenizers import AddedToken, Tokenizer

from lmkin.checkpoints.jsonfile import read_optional_json
from lmkin.checkpoints.side_files import as_chat_template, read_templates
from lmkin.compat.readable_folder import readable_folder
from lmkin.compat.tokenizers import PLAIN_CLASSES
from lmkin.errors import CheckpointError, UsageError
from lmkin.text.light_files import from_backend, from_files, light_will_do
from lmkin.text.template import render_template

if TYPE_CHECKING:
    from transformers import TokenizersBackend

    TokenizerClass = type[TokenizersBackend] | Callable[[], type[TokenizersBackend]]

_NAMED_TOKENS = ("bos_token", "eos_token", "unk_token", "pad_token")
_SETTINGS = ("model_max_length", "padding_side", "truncation_side", "add_bos_token", "add_eos_token", "chat_template")
CLEAN_UP: dict[str, Any] = {
    "clean_up_tokenization_spaces": True,
    "clean_up_tokenization_spaces_for_bpe_even_though_it_will_corrupt_output": True,
}
"""Defaults for `build_tokenizer` with which `decode` drops the space before punctuation, as transformers 4 did."""
_PROBE = [{"role": role, "content": f"Some {role} text"} for role in ("system", "user", "assistant", "user")]


def _plain_class() -> type[TokenizersBackend]:
    from transformers import TokenizersBackend

    return TokenizersBackend


def build_tokenizer(
    model_dir: Path,
    vocabulary: str,
    convert: Callable[[Path], Tokenizer],
    *,
    chat_template: str | None = None,
    replace_equal_template: bool = False,
    tokenizer_class: TokenizerClass = _plain_class,
    **defaults: Any,
) -> TokenizersBackend:
    """The tokenizer that `convert` makes of the folder's `vocabulary` file.

    The folder's own special tokens, added tokens and chat template win over `defaults` and `chat_template`. A folder
    that `save_pretrained` wrote has the converted tokenizer already, and that is used as it is.

    With `replace_equal_template`, the folder's template gives way if it writes the same prompts as `chat_template`,
    which may then add marks for replies, tools or a start token. `tokenizer_class` may be a function that
    imports the class.
    """
    settings = read_optional_json(model_dir / "tokenizer_config.json")
    is_light = light_will_do.get()
    tokenizer: Any
    has_vocabulary = (model_dir / vocabulary).is_file()
    if (model_dir / "tokenizer.json").is_file() and (
        settings.get("tokenizer_class") in PLAIN_CLASSES or not has_vocabulary
    ):
        light = is_light and from_files(model_dir)
        tokenizer = light or _load_whole(model_dir, _imported(tokenizer_class))
    elif has_vocabulary:
        backend = convert(model_dir / vocabulary)
        _add_tokens(backend, model_dir, settings)
        named = _named_tokens(backend, {**settings, **read_optional_json(model_dir / "special_tokens_map.json")})
        own = {key: settings[key] for key in _SETTINGS if settings.get(key) is not None}
        if templates := read_templates(model_dir):
            own["chat_template"] = as_chat_template(templates)
        options = {**defaults, **own, **named}
        if backend.post_processor is not None:  # These two would replace it.
            options = {key: value for key, value in options.items() if key not in ("add_bos_token", "add_eos_token")}
        light = is_light and from_backend(backend, options)
        tokenizer = light or _imported(tokenizer_class)(tokenizer_object=backend, **options)
    else:
        raise CheckpointError(
            f"{model_dir} has neither {vocabulary} nor tokenizer.json. Copy the tokenizer's files in from the model "
            "that it was made from."
        )
    tokenizer.name_or_path = str(model_dir)
    # Whatever the folder says, `cd ..` is not decoded as `cd..` unless the plugin or the caller asks.
    tokenizer.clean_up_tokenization_spaces = bool(defaults.get("clean_up_tokenization_spaces"))
    tokenizer.clean_up_tokenization_spaces_for_bpe_even_though_it_will_corrupt_output = True
    if not tokenizer.chat_template or (replace_equal_template and _writes_the_same(tokenizer, chat_template)):
        tokenizer.chat_template = chat_template
    return tokenizer


def _imported(tokenizer_class: TokenizerClass) -> Any:
    return tokenizer_class if isinstance(tokenizer_class, type) else tokenizer_class()


def _writes_the_same(tokenizer: TokenizersBackend, template: str | None) -> bool:
    own = tokenizer.chat_template
    if not template or not isinstance(own, str):
        return False

    def prompts(source: str) -> list[str]:
        variables = {**tokenizer.special_tokens_map, "add_generation_prompt": True}
        texts = (render_template(source, {**variables, "messages": messages})[0] for messages in (_PROBE, _PROBE[-1:]))
        return [text.removeprefix(tokenizer.bos_token or "") for text in texts]

    try:
        return "tool_calls" not in own and prompts(own) == prompts(template)
    except UsageError:
        return False


def _load_whole(model_dir: Path, tokenizer_class: type[TokenizersBackend]) -> TokenizersBackend:
    readable = readable_folder(model_dir)
    try:
        return tokenizer_class.from_pretrained(readable)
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
