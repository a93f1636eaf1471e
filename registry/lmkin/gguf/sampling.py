"""The sampling settings that a file recommends."""

from pathlib import Path
from typing import Any

from lmkin.gguf.metadata import Metadata

_SAMPLING = {"temp": "temperature", "top_p": "top_p", "min_p": "min_p", "penalty_repeat": "repetition_penalty"}


def read_sampling(file: Path) -> dict[str, Any]:
    """Under the names of a generation config."""
    stored = Metadata(file, "general.sampling.")
    settings: dict[str, Any] = {name: stored.number(key) for key, name in _SAMPLING.items() if key in stored}
    if type(stored.get("top_k")) is int and stored["top_k"] > 0:
        settings["top_k"] = stored["top_k"]
    if settings.get("temperature") == 0:
        return {}
    return {"do_sample": True, **settings} if settings.keys() - {"repetition_penalty"} else settings
