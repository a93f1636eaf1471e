"""Teaching transformers' Auto classes the plugins' families, for tools that call those themselves."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from transformers import (
    AutoConfig,
    AutoModel,
    AutoModelForCausalLM,
    AutoTokenizer,
    PreTrainedConfig,
    PreTrainedModel,
    TokenizersBackend,
)

from lmkin import dispatch
from lmkin.architecture import NAME_KEY
from lmkin.checkpoints.jsonfile import read_json
from lmkin.compat.auto_diversion import divert, is_native
from lmkin.errors import UsageError
from lmkin.modeling.classes import family_class
from lmkin.modeling.loading import load_model
from lmkin.resolve import Location, ResolvedModel, resolve_keywords
from lmkin.text.loading import load_tokenizer
from lmkin.text.overlay import with_adapter
from lmkin.weights import bigdl, low_bit

_HUB_KEYWORDS = ("cache_dir", "force_download", "local_files_only", "revision", "token")
_INTERNAL_KEYWORDS = ("_from_auto", "_from_pipeline", "_commit_hash", "adapter_kwargs", "name_or_path", "code_revision")


def register_auto_classes() -> None:
    """Let `AutoConfig`, `AutoTokenizer`, `AutoModel` and `AutoModelForCausalLM` open every plugin's family.

    They then load as `get_model_tokenizer` does, and run none of the folder's code, whatever `trust_remote_code` says.
    `AutoModelForCausalLM` also opens low-bit folders, of any architecture.
    """
    for model_class in filter(None, dict.fromkeys(entry.ask("model_class") for entry in dispatch.entries())):
        config_class = model_class.config_class
        config_reader = _stand_in(config_class, config_class.__name__, from_dict=_config_from_dict)
        AutoConfig.register(config_class.model_type, config_reader, exist_ok=True)
        model_loader = _stand_in(model_class, model_class.__name__, from_pretrained=_model_from_pretrained)
        for auto_class in (
            AutoModelForCausalLM,
            AutoModel,
        ):  # The latter is how ChatGLM's vendor loads it, head and all.
            auto_class.register(config_class, model_loader, exist_ok=True)
        # Registered by name, under a config class that no config has: only then does AutoTokenizer prefer a local
        # class to the code that the folder names.
        for name in getattr(config_class, "tokenizer_classes", ()):
            tokenizer_loader = _stand_in(TokenizersBackend, name, from_pretrained=_tokenizer_from_pretrained)
            AutoTokenizer.register(config_reader, tokenizer_class=tokenizer_loader, exist_ok=True)
    divert(AutoConfig, _config_of_a_family)
    divert(AutoTokenizer, _tokenizer_of_a_family)
    divert(AutoModelForCausalLM, _low_bit_model)


def _low_bit_model(location: Location, keywords: dict[str, Any]) -> Any:
    keys = _config_keys(location, keywords)
    if not (keys.get(low_bit.CONFIG_KEY) or keys.get(bigdl.CONFIG_KEY)):
        return None
    for key in ("gguf_file", "force_download", "proxies"):
        keywords.pop(key, None)
    keywords["dtype"] = keywords.pop("torch_dtype", None) or keywords.get("dtype")
    trusted = bool(keywords.get("trust_remote_code"))
    return load_model(replace(_resolve(location, keywords, weights=True), trust_remote_code=trusted), **keywords)


def _stand_in(base: type, name: str, **class_methods: Any) -> type:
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


def _config_keys(location: Location, keywords: dict[str, Any]) -> dict[str, Any]:
    """Empty for what is left to transformers, its errors included."""
    if keywords.get("subfolder") or keywords.get("gguf_file") or Path(location).is_file():
        return {}
    try:
        return PreTrainedConfig.get_config_dict(location, **{k: keywords[k] for k in _HUB_KEYWORDS if k in keywords})[0]
    except OSError:
        return {}


def _of_a_family(location: Location, keywords: dict[str, Any]) -> ResolvedModel | None:
    """The model, if it needs a plugin's class."""
    keys = _config_keys(location, keywords)
    if not keys or is_native(keys.get("model_type")):
        return None
    try:
        resolved = _resolve(location, dict(keywords), weights=False)
    except OSError:
        return None
    return resolved if family_class(resolved) else None


def _config_of_a_family(location: Location, keywords: dict[str, Any]) -> Any:
    if (resolved := _of_a_family(location, keywords)) is None:
        return None
    for key in (*_HUB_KEYWORDS, *_INTERNAL_KEYWORDS, "trust_remote_code", "subfolder", "proxies"):
        keywords.pop(key, None)
    return _family_config(resolved, resolved.config, {**keywords, "name_or_path": str(location)})


def _config_from_dict(cls: type[PreTrainedConfig], keys: dict[str, Any], **keywords: Any) -> Any:
    if NAME_KEY in keys and (entry := dispatch.find_name(keys[NAME_KEY])):
        return entry.ask("model_class").config_class.from_dict(keys, **keywords)
    return _family_config(_resolve(keywords.get("name_or_path", ""), dict(keywords), weights=False), keys, keywords)


def _family_config(resolved: ResolvedModel, keys: dict[str, Any], keywords: dict[str, Any]) -> Any:
    """In the class of the folder's own plugin, since two families may share a model type."""
    if resolved.entry is None or (model_class := family_class(resolved)) is None:
        raise UsageError(f"No plugin knows the {keys.get('model_type')} model in {resolved.folder}.")
    return model_class.config_class.from_dict({**keys, NAME_KEY: resolved.entry.spec.name}, **keywords)


def _tokenizer_of_a_family(location: Location, keywords: dict[str, Any]) -> Any:
    if _of_a_family(_base_of_adapter(Path(location)) or location, keywords) is None:
        return None
    return _tokenizer_from_pretrained(TokenizersBackend, location, **keywords)


def _base_of_adapter(folder: Path) -> str | None:
    if (folder / "adapter_config.json").is_file() and not (folder / "config.json").is_file():
        return read_json(folder / "adapter_config.json").get("base_model_name_or_path")
    return None


def _model_from_pretrained(cls: type, location: Location, **keywords: Any) -> Any:
    resolved = _resolve(location, keywords, weights=True)
    config = keywords.get("config")
    dtype = keywords.pop("dtype", None) or keywords.pop("torch_dtype", None) or getattr(config, "dtype", None)
    return load_model(resolved, dtype, **{"device_map": None, **keywords})


def _tokenizer_from_pretrained(cls: type, location: Location, **keywords: Any) -> Any:
    base = _base_of_adapter(Path(location))
    resolved = _resolve(base or location, keywords, weights=False)
    if base:
        resolved = with_adapter(resolved, Path(location)).as_model(resolved)
    return _with_settings(load_tokenizer(resolved), keywords)


def _with_settings(tokenizer: Any, keywords: dict[str, Any]) -> Any:
    for key, value in keywords.items():
        if key in tokenizer.SPECIAL_TOKENS_ATTRIBUTES and value is not None:
            tokenizer.add_special_tokens({key: value})
        elif key in ("additional_special_tokens", "extra_special_tokens"):
            tokenizer.add_special_tokens({"extra_special_tokens": value}, replace_extra_special_tokens=False)
        elif hasattr(tokenizer, key):
            setattr(tokenizer, key, value)
    return tokenizer
