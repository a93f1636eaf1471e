"""How a model converses: where its replies stop, and how they are sampled.

The template is the tokenizer's. `overlay` decides between a base's files and an adapter's, and the plugin's format
fills in what those leave open.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from lmkin.checkpoints.jsonfile import read_optional_json
from lmkin.checkpoints.side_files import GENERATION_CONFIG
from lmkin.hookspecs import ChatFormat
from lmkin.host.resolve import ResolvedModel


@dataclass(frozen=True)
class ChatProfile:
    settings: dict[str, Any]
    """generation_config.json, with the family's sampling if it has none."""
    stored_stop_ids: list[int]
    """Those that the folder's files list."""
    closing_ids: list[int]
    """Those that end a reply in the family's format, then the end token. Tuning teaches the first."""
    stop_ids: list[int]
    """All at which generation stops, the usual one first."""
    pad_id: int | None

    def apply_to(self, generation: Any) -> None:
        """Make a `GenerationConfig` stop where the vendor's `chat()` does, as well as where it does already."""
        stops = as_ids(generation.eos_token_id, self.stop_ids)
        if stops != as_ids(generation.eos_token_id):
            generation.eos_token_id = stops[0] if len(stops) == 1 else stops
        if generation.pad_token_id is None:
            generation.pad_token_id = self.pad_id


def chat_profile(resolved: ResolvedModel, tokenizer: Any) -> ChatProfile:
    settings = generation_settings(resolved)
    stored = as_ids(settings.get("eos_token_id", resolved.stated("eos_token_id")))
    ids = map(tokenizer.convert_tokens_to_ids, resolved.chat_format.stop_tokens if resolved.chat_format else ())
    closing = as_ids([index for index in ids if index != tokenizer.unk_token_id], tokenizer.eos_token_id)
    stops = as_ids(closing, stored) if tokenizer.chat_template else stored or as_ids(tokenizer.eos_token_id)
    return ChatProfile(settings, stored, closing, stops, tokenizer.pad_token_id)


def generation_settings(resolved: ResolvedModel) -> dict[str, Any]:
    """Saving a model writes a file that names only its tokens, which must not cost it the family's sampling."""
    stored = stored_settings(resolved)
    return {**family_sampling(resolved.chat_format, stored), **stored}


def family_sampling(family: ChatFormat | None, stated: Mapping[str, Any]) -> Mapping[str, Any]:
    """It holds only where nothing is `stated` of sampling."""
    return family.sampling if family and stated.keys().isdisjoint(("do_sample", *family.sampling)) else {}


def stored_settings(resolved: ResolvedModel) -> dict[str, Any]:
    return read_optional_json(resolved.folder / GENERATION_CONFIG)


def with_stop_ids(settings: dict[str, Any], stop_ids: list[int]) -> dict[str, Any]:
    """A generation config to save. Under its mark, transformers would make it anew from config.json."""
    return {key: value for key, value in settings.items() if key != "_from_model_config"} | {"eos_token_id": stop_ids}


def as_ids(*values: Any) -> list[int]:
    """Each id once. As in a config's `eos_token_id`, each value may be one id, several or none."""
    listed = (token for value in values for token in (value if isinstance(value, list | tuple) else [value]))
    return list(dict.fromkeys(token for token in listed if isinstance(token, int)))


def as_strings(value: str | Sequence[str] | None) -> list[str]:
    """As in a config's `stop_strings`, there may be one, several or none."""
    return [value] if isinstance(value, str) else list(value or ())
