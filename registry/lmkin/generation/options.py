"""`generate` options, which are how checkpoints and callers say how to sample."""

from collections.abc import Mapping
from dataclasses import fields
from typing import Any

from lmkin.generation.sampling import Sampling

TRANSFORMERS_DEFAULTS = {"top_k": 50}
"""What `generate` assumes where a checkpoint is silent, and `Sampling` does not."""
SAMPLING_OPTIONS = ("do_sample", *(one.name for one in fields(Sampling)))

_ASK_FOR_SAMPLING = ("temperature", "top_k", "top_p", "min_p")
# Options that change a reply and that only `generate` implements, each with the value at which it does nothing.
_ONLY_IN_GENERATE = {
    **dict.fromkeys(("num_beams", "typical_p", "guidance_scale", "encoder_repetition_penalty"), 1),
    **dict.fromkeys(("min_length", "min_new_tokens", "no_repeat_ngram_size", "epsilon_cutoff", "eta_cutoff"), 0),
    **dict.fromkeys(("bad_words_ids", "suppress_tokens", "begin_suppress_tokens", "sequence_bias", "top_h")),
    **dict.fromkeys(("forced_bos_token_id", "forced_eos_token_id", "exponential_decay_length_penalty")),
}


def asked_options(**asked: Any) -> dict[str, Any]:
    """What a user gave, to lay over the model's own. Temperature 0 is the plain likeliest token, with no penalty."""
    given = {name: value for name, value in asked.items() if value is not None}
    Sampling(**given)
    if given.get("temperature") == 0:
        kept = {name: value for name, value in given.items() if name not in _ASK_FOR_SAMPLING}
        return {"do_sample": False, "repetition_penalty": 1.0} | kept
    return given if given.keys().isdisjoint(_ASK_FOR_SAMPLING) else {"do_sample": True} | given


def as_sampling(options: Mapping[str, Any]) -> Sampling:
    given = {name: options[name] for name in SAMPLING_OPTIONS if options.get(name) is not None}
    if given.pop("do_sample", False):
        given |= {"temperature": given.get("temperature", 1.0), "top_k": max(given.get("top_k", 0), 0)}
        return Sampling(**given)
    return Sampling(**{name: value for name, value in given.items() if name not in _ASK_FOR_SAMPLING})


def only_in_generate(settings: Mapping[str, Any]) -> str:
    return ", ".join(name for name, idle in _ONLY_IN_GENERATE.items() if settings.get(name) not in (None, idle, []))
