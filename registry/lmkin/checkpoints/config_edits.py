"""The few keys of config.json that a merge may have to change. No function changes the config that it is given."""

from collections.abc import Callable
from typing import Any

from lmkin.checkpoints.tensor_info import BY_PRECISION, dtype_name

Config = dict[str, Any]
LEAST_DTYPE_KEY = "lmkin_least_dtype"
_TEXT_SECTIONS = ("text_config", "llm_config", "language_config", "decoder")


def with_vocabulary(config: Config, old: int, new: int) -> Config:
    edited = _edit(config, lambda key, value: key.endswith("vocab_size") and value == old, new, _TEXT_SECTIONS)
    if edited != config or old == new:
        return edited
    section = next((name for name in _TEXT_SECTIONS if isinstance(config.get(name), dict)), None)
    return {**config, section: {**config[section], "vocab_size": new}} if section else {**config, "vocab_size": new}


def untied(config: Config) -> Config:
    edited = _edit(config, lambda key, _: key == "tie_word_embeddings", False, _TEXT_SECTIONS)
    return {**edited, "tie_word_embeddings": False}


def with_dtype(config: Config, dtype: str, key: str) -> Config:
    """`key` is used where the config has no dtype yet."""
    edited = _edit(config, lambda name, value: name in ("dtype", "torch_dtype") and value, dtype, tuple(config))
    return edited if edited.get("dtype") or edited.get("torch_dtype") else {**edited, key: dtype}


def with_floats(value: Any) -> Any:
    """A deep copy, with the infinities that transformers spells as objects in JSON turned back into floats."""
    if isinstance(value, dict):
        return (
            float(value["__float__"]) if set(value) == {"__float__"} else {k: with_floats(v) for k, v in value.items()}
        )
    return [with_floats(item) for item in value] if isinstance(value, list) else value


def least_dtype(config: Config) -> str | None:
    """The narrowest dtype that keeps what was merged into the model, if bfloat16 does not. None once it is lost."""
    least, own = config.get(LEAST_DTYPE_KEY), dtype_name(config.get("dtype") or config.get("torch_dtype") or "")
    if least not in BY_PRECISION[1:] or own not in BY_PRECISION[1:]:
        return None
    return str(min(least, own, key=BY_PRECISION.index))


def unquantized(config: Config) -> Config:
    """Without its `quantization_config`, and with any number of quantisation bits set to none."""
    kept = {
        key: value for key, value in config.items() if key not in ("quantization_config", "_pre_quantization_dtype")
    }
    return _edit(kept, lambda key, value: key.startswith("quantization") and isinstance(value, int), 0, ())


def _edit(config: Config, chosen: Callable[[str, Any], object], new: object, sections: tuple[str, ...]) -> Config:
    def edited(key: str, value: Any) -> Any:
        if key in sections and isinstance(value, dict):
            return _edit(value, chosen, new, sections)
        return new if chosen(key, value) else value

    return {key: edited(key, value) for key, value in config.items()}
