"""A model that is ready to write: what runs it, and how it converses."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from lmkin.generation.scheduler import Backend


@dataclass(frozen=True, kw_only=True, eq=False)
class TextModel:
    """A base, or one adapter on it. Those of one base share their `backend`."""

    backend: Backend
    adapter: object | None = None
    """What the backend takes in a `Feed`."""
    module: Any = None
    """The transformers model, unless the engine runs it."""
    runs_on: str = ""
    files: Sequence[Path] = ()
    """Those that its weights and its adapter's may have come from."""
    tokenizer: Any
    settings: Mapping[str, Any] = field(default_factory=dict)
    """Its own `generate` options."""
    stop_ids: Sequence[int]
    context_length: int
    vocabulary: int
    """How many rows its embedding has."""
    cache_dtype: str = "float16"
