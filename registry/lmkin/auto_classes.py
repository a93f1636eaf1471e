"""Teaching transformers' Auto classes the plugins' families, for tools that call those themselves."""

from contextvars import ContextVar
from pathlib import Path
from typing import Any

import transformers
from transformers import (
    AutoConfig,
    AutoModel,
    AutoModelForCausalLM,
    AutoTokenizer,
    PreTrainedConfig,
    PreTrainedModel,
    TokenizersBackend,
)

from lmkin.architecture import NAME_KEY
from lmkin.checkpoints.jsonfile import read_json
from lmkin.errors import UsageError
from lmkin.host import dispatch
from lmkin.host.resolve import Location, ResolvedModel, resolve_keywords
from lmkin.loading.model import load_model
from lmkin.modeling.classes import family_class
from lmkin.text.loading import load_tokenizer
from lmkin.text.overlay import with_adapter
from lmkin.weights import bigdl, low_bit
from lmkin.weights.folder import is_low_bit

_HUB_KEYWORDS = ("cache_dir", "local_files_only", "revision", "subfolder", "token")
_INTERNAL_KEYWORDS = ("_from_auto", "_from_pipeline", "_commit_hash", "adapter_kwargs", "name_or_path", "code_revision")
# A plugin may leave its tokenizer to AutoTokenizer, which must not hand the call back.
_loading_tokenizer = ContextVar("lmkin_loading_tokenizer", default=False)


def register_auto_classes() -> None:
    """Let `AutoConfig`, `AutoTokenizer`, `AutoModel` and `AutoModelForCausalLM` open every plugin's family.

    They then load as `get_model_tokenizer` does, and run none of the folder's code, whatever `trust_remote_code` says.
    `AutoModelForCausalLM` also opens these families' low-bit folders. All goes by the `model_type` in config.json.
    """
    classes = {(entry.spec.config_type, entry.ask("model_class")): None for entry in dispatch.entries()}
    for config_type, model_class in classes:
        if model_class is not None:
            _register_family(model_class)
        elif config_type in transformers.CONFIG_MAPPING:
            _register_low_bit(transformers.CONFIG_MAPPING[config_type])


def _register_family(model_class: Any) -> None:
    config_class = model_class.config_class
    config_reader = _stand_in(config_class, config_class.__name__, from_dict=_config_from_dict)
    for model_type in (config_class.model_type, *getattr(config_class, "older_model_types", ())):
        AutoConfig.register(model_type, type(config_class.__name__, (config_reader,), {"model_type": model_type}), True)
    model_loader = _stand_in(model_class, model_class.__name__, from_pretrained=_model_from_pretrained)
    for auto_class in (AutoModelForCausalLM, AutoModel):  # Some vendors load with the latter, head and all.
        auto_class.register(config_class, model_loader, exist_ok=True)
    # Registered by name, under a config class that no config has: only then does AutoTokenizer prefer a local class
    # to the code that the folder names. The last name is what `save_pretrained` writes.
    for name in (*getattr(config_class, "tokenizer_classes", ()), "TokenizersBackend"):
        tokenizer_loader = _stand_in(TokenizersBackend, name, from_pretrained=_tokenizer_from_pretrained)
        AutoTokenizer.register(config_reader, tokenizer_class=tokenizer_loader, exist_ok=True)


def _register_low_bit(config_class: type) -> None:
    """For a family on transformers' own class, which goes on loading every other folder."""
    stock = transformers.MODEL_FOR_CAUSAL_LM_MAPPING.get(config_class, None)
    if stock is None or "from_pretrained" in vars(stock):
        return

    def from_pretrained(cls: type, location: Location, *arguments: Any, **keywords: Any) -> Any:
        is_whole = isinstance(keywords.get("config"), config_class)  # Of a wrapper's, it may be only the text section.
        stored = vars(keywords["config"]) if is_whole else _stored_config(location, keywords) if location else {}
        if not (stored.get(low_bit.CONFIG_KEY) or stored.get(bigdl.CONFIG_KEY)):
            return stock.from_pretrained(location, *arguments, **keywords)
        return _model_from_pretrained(cls, location, **keywords)

    loader = _stand_in(stock, stock.__name__, from_pretrained=from_pretrained)
    loader.__module__ = stock.__module__  # Or transformers would prefer it to code that the user chose to trust.
    # For a wrapper, `stock` is its text model, with another config class than `register` accepts.
    loader.config_class = config_class
    AutoModelForCausalLM.register(config_class, loader, exist_ok=True)
    del loader.config_class


def _stand_in(base: type, name: str, **class_methods: Any) -> Any:
    """A subclass for the Auto classes to call, whose class methods return instances of the real class."""
    methods: dict[str, Any] = {key: classmethod(function) for key, function in class_methods.items()}
    if issubclass(base, PreTrainedModel):
        methods["__new__"] = lambda _, *arguments, **keywords: base(*arguments, **keywords)  # For `from_config`.
    return type(name, (base,), {**methods, "__module__": __name__})


def _resolve(location: Location, keywords: dict[str, Any], *, weights: bool) -> ResolvedModel:
    if keywords.pop("subfolder", None):
        raise UsageError("subfolder= is not supported for this family. Give the path of the folder itself.")
    for key in (*_INTERNAL_KEYWORDS, "trust_remote_code"):
        keywords.pop(key, None)
    revision = keywords.pop("revision", None)
    return resolve_keywords(location, keywords, hub="huggingface", revision=revision and str(revision), weights=weights)


def _config_from_dict(cls: type[PreTrainedConfig], keys: dict[str, Any], **keywords: Any) -> Any:
    if NAME_KEY in keys and (entry := dispatch.find_name(keys[NAME_KEY])):
        return entry.ask("model_class").config_class.from_dict(keys, **keywords)
    return _family_config(_resolve(keywords.get("name_or_path", ""), dict(keywords), weights=False), keys, keywords)


def _family_config(resolved: ResolvedModel, keys: dict[str, Any], keywords: dict[str, Any]) -> Any:
    """In the class of the folder's own plugin, since two families may share a model type."""
    if resolved.entry is None or (model_class := family_class(resolved)) is None:
        raise UsageError(f"No plugin knows the {keys.get('model_type')} model in {resolved.folder}.")
    return model_class.config_class.from_dict({**keys, NAME_KEY: resolved.entry.spec.name}, **keywords)


def _base_of_adapter(folder: Path) -> str | None:
    if (folder / "adapter_config.json").is_file() and not (folder / "config.json").is_file():
        return read_json(folder / "adapter_config.json").get("base_model_name_or_path")
    return None


def _model_from_pretrained(cls: type, location: Location, **keywords: Any) -> Any:
    resolved = _resolve(location, keywords, weights=True)
    config = keywords.get("config")
    asked = keywords.pop("dtype", None) or keywords.pop("torch_dtype", None)
    dtype = asked or getattr(config, "dtype", None)
    if is_low_bit(resolved):  # It keeps the dtype that it was saved with, unless asked for another.
        dtype = asked
        for key in ("config", "gguf_file", "force_download", "proxies"):
            keywords.pop(key, None)
    keywords.setdefault("device_map", None)
    return load_model(resolved, dtype, **keywords)


def _tokenizer_from_pretrained(cls: type, location: Location, *arguments: Any, **keywords: Any) -> Any:
    base = _base_of_adapter(Path(location))
    # A family may use the name of one of transformers' own tokenizers, which all other models keep.
    stock = getattr(transformers, cls.__name__, None)
    if stock and (_loading_tokenizer.get() or not _has_family_class(base or location, keywords)):
        return stock.from_pretrained(location, *arguments, **keywords)
    resolved = _resolve(base or location, keywords, weights=False)
    if base:
        resolved = with_adapter(resolved, Path(location)).as_model(resolved)
    token = _loading_tokenizer.set(True)
    try:
        return _with_settings(load_tokenizer(resolved), keywords)
    finally:
        _loading_tokenizer.reset(token)


def _stored_config(location: Location, keywords: dict[str, Any]) -> dict[str, Any]:
    try:
        return PreTrainedConfig.get_config_dict(location, **{k: keywords[k] for k in _HUB_KEYWORDS if k in keywords})[0]
    except OSError:
        return {}


def _has_family_class(location: Location, keywords: dict[str, Any]) -> bool:
    kind = _stored_config(location, keywords).get("model_type")
    return kind in transformers.CONFIG_MAPPING and __name__ in (
        base.__module__ for base in transformers.CONFIG_MAPPING[kind].__mro__
    )


def _with_settings(tokenizer: Any, keywords: dict[str, Any]) -> Any:
    for key, value in keywords.items():
        if key in tokenizer.SPECIAL_TOKENS_ATTRIBUTES and value is not None:
            tokenizer.add_special_tokens({key: value})
        elif key in ("additional_special_tokens", "extra_special_tokens"):
            tokenizer.add_special_tokens({"extra_special_tokens": value}, replace_extra_special_tokens=False)
        elif hasattr(tokenizer, key):
            setattr(tokenizer, key, value)
    return tokenizer
