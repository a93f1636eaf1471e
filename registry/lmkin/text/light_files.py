"""A `LightTokenizer` straight from a vendor's files. It gives the ids that transformers would, or it is `None`."""

from collections.abc import Callable, Mapping, Sequence
from contextvars import ContextVar, copy_context
from pathlib import Path
from typing import Any

from tokenizers import AddedToken, Tokenizer, processors

from lmkin.checkpoints.jsonfile import read_optional_json
from lmkin.checkpoints.side_files import TOKENIZER_CONFIG, as_chat_template, read_templates
from lmkin.checkpoints.textfile import read_text
from lmkin.compat.tokenizers import rebuild_as_its_class
from lmkin.hookspecs import StockTokenizer
from lmkin.text.light_tokenizer import LightTokenizer

_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")
_ONLY_IN_TRANSFORMERS = ("split_special_tokens", "fix_mistral_regex", "fast_tokenizer_files")
light_will_do = ContextVar("lmkin_light_will_do", default=False)


def lightly(load: Callable[[], Any]) -> Any:
    """What `load` gives when the functions that build tokenizers may give light ones."""
    context = copy_context()
    context.run(light_will_do.set, True)
    return context.run(load)


def from_backend(backend: Tokenizer, options: Mapping[str, Any]) -> LightTokenizer | None:
    """As transformers wraps a backend: its named tokens become special ones, and may frame every text."""
    extra = options.get("extra_special_tokens") or options.get("additional_special_tokens") or ()
    named = {key: one for key, one in options.items() if key.endswith("_token") and isinstance(one, str | dict)}
    named |= extra if isinstance(extra, dict) else {}
    tokens = [_added(one, special=True) for one in (*named.values(), *(() if isinstance(extra, dict) else extra))]
    template, texts = options.get("chat_template"), {key: _added(one).content for key, one in named.items()}
    if isinstance(template, list):
        template = {one["name"]: one["template"] for one in template}
    if any(backend.token_to_id(one.content) is None for one in tokens):
        return None
    known = {one.content for one in backend.get_added_tokens_decoder().values()}
    backend.add_tokens([one for one in tokens if one.content not in known])
    if "add_bos_token" in options or "add_eos_token" in options:
        start, end = (
            [texts[key]] if key in texts and options.get(f"add_{key}") else [] for key in ("bos_token", "eos_token")
        )
        ids = [(text, backend.token_to_id(text)) for text in (*start, *end)]
        backend.post_processor = processors.TemplateProcessing(single=[*start, "$A", *end], special_tokens=ids)
    backend.no_truncation()
    backend.no_padding()
    return LightTokenizer(backend, template, texts)


def from_files(folder: Path, classes: Sequence[StockTokenizer] | None = None) -> LightTokenizer | None:
    """As `from_pretrained` reads a folder with a tokenizer.json: with `classes` as `AutoTokenizer`, else as it is."""
    try:
        settings = read_optional_json(folder / TOKENIZER_CONFIG)
        backend = Tokenizer.from_str(read_text(folder / "tokenizer.json", "utf-8"))
        added = backend.get_added_tokens_decoder()
        if "added_tokens_decoder" in settings:
            listed = {int(index): _added(one) for index, one in settings["added_tokens_decoder"].items()}
        else:
            settings |= read_optional_json(folder / "special_tokens_map.json")
            listed = {
                index: _added(text) for text, index in read_optional_json(folder / "added_tokens.json").items()
            } | added
        model_type = read_optional_json(folder / "config.json").get("model_type")
        defaults = {} if classes is None else rebuild_as_its_class(backend, settings, model_type, classes)
        if (
            defaults is None
            or any(map(settings.get, _ONLY_IN_TRANSFORMERS))
            or (defaults and added.keys() - listed.keys())
        ):
            return None
        options = {
            key: one for key, one in (defaults | settings).items() if key not in ("add_bos_token", "add_eos_token")
        }
        named = {
            _added(one).content
            for key, one in options.items()
            if key.endswith("_token") and isinstance(one, str | dict)
        }
        for _, one in sorted(listed.items()):
            one.special |= one.content in named
        backend.add_tokens([one for _, one in sorted(listed.items())])
        if any(backend.token_to_id(one.content) != index for index, one in listed.items()):
            return None
        options["chat_template"] = as_chat_template(read_templates(folder)) or options.get("chat_template")
        return from_backend(backend, options)
    except Exception:  # tokenizers raises nothing narrower. The full loader says what is wrong with the files.
        return None


def _added(token: str | Mapping[str, Any], **flags: bool) -> AddedToken:
    if isinstance(token, str):
        return AddedToken(token, **flags)
    return AddedToken(token["content"], **{flag: token[flag] for flag in _FLAGS if flag in token} | flags)
