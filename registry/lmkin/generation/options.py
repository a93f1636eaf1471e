"""`generate` options, which are how checkpoints and callers say how to sample. They are merged here alone."""

from collections.abc import Mapping
from dataclasses import fields
from typing import Any

from lmkin.errors import UsageError
from lmkin.generation.model import TextModel
from lmkin.generation.sampling import Sampling

SAMPLING_OPTIONS = tuple(one.name for one in fields(Sampling))

_TRANSFORMERS_DEFAULTS = {"top_k": 50}
_ASK_FOR_SAMPLING = ("temperature", "top_k", "top_p", "min_p")
# Settings that change a reply and that only `generate` implements, each with the value at which it does nothing.
_ONLY_IN_GENERATE = {
    **dict.fromkeys(("num_beams", "guidance_scale", "encoder_repetition_penalty"), 1),
    **dict.fromkeys(("encoder_no_repeat_ngram_size", "penalty_alpha", "token_healing"), 0),
    **dict.fromkeys(("forced_bos_token_id", "forced_eos_token_id", "exponential_decay_length_penalty", "top_h")),
    **dict.fromkeys(("force_words_ids", "dola_layers", "watermarking_config", "max_time")),
}
KNOWN_OPTIONS = (*SAMPLING_OPTIONS, *_ONLY_IN_GENERATE, "do_sample", "eos_token_id")
_CHANGE_NO_REPLY = ("generation_config", "pad_token_id", "bos_token_id", "use_cache", "max_length")


def asked_options(**asked: Any) -> dict[str, Any]:
    """What a user gave, checked. Temperature 0 is the plain likeliest token, with no penalty."""
    given = {name: value for name, value in asked.items() if value is not None}
    if "do_sample" in given:
        return given
    Sampling(**{name: given[name] for name in SAMPLING_OPTIONS if name in given})
    if given.get("temperature") == 0:
        kept = {name: value for name, value in given.items() if name not in _ASK_FOR_SAMPLING}
        return {"do_sample": False, "repetition_penalty": 1.0} | kept
    return given if given.keys().isdisjoint(_ASK_FOR_SAMPLING) else {"do_sample": True} | given


def check_limit(max_new_tokens: int | None) -> None:
    if max_new_tokens is not None and max_new_tokens < 1:
        raise UsageError(f"max_new_tokens must be 1 or more, not {max_new_tokens}.")


def settings_for(model: TextModel, options: Mapping[str, Any]) -> dict[str, Any]:
    """Each of these lies over those before it. As in `generate`, an option that is `None` turns a setting off."""
    live = stated_in(getattr(model.module, "generation_config", None))  # A script may have changed it.
    return {
        **_TRANSFORMERS_DEFAULTS,
        **live,
        **model.settings,
        "eos_token_id": live.get("eos_token_id", model.stop_ids),
        **stated_in(options.get("generation_config")),
        **options,
        **asked_options(**options),
    }


def as_sampling(settings: Mapping[str, Any]) -> Sampling:
    given = {name: settings[name] for name in SAMPLING_OPTIONS if settings.get(name) is not None}
    if settings.get("do_sample"):
        given |= {"temperature": given.get("temperature", 1.0), "top_k": max(given.get("top_k", 0), 0)}
        return Sampling(**given)
    return Sampling(**{name: value for name, value in given.items() if name not in _ASK_FOR_SAMPLING})


def only_in_generate(settings: Mapping[str, Any], options: Mapping[str, Any] | None = None) -> str:
    """The names of what the sampler lacks: among `settings`, and any of a caller's `options` that it does not know."""
    lacking = [name for name, idle in _ONLY_IN_GENERATE.items() if settings.get(name) not in (None, idle, [])]
    given = (name for name, value in (options or {}).items() if value is not None)
    return ", ".join([*lacking, *(name for name in given if name not in (*KNOWN_OPTIONS, *_CHANGE_NO_REPLY))])


def with_seed_moved(options: Mapping[str, Any], places: int) -> Mapping[str, Any]:
    """For one of several replies to the same order."""
    return options if options.get("seed") is None else {**options, "seed": options["seed"] + places}


def stated_in(config: Any) -> dict[str, Any]:
    return {} if config is None else {name: value for name, value in vars(config).items() if value is not None}
