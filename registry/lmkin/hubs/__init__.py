"""From an id on Hugging Face or ModelScope to a complete local folder."""

from lmkin.hubs.client import Access
from lmkin.hubs.copy import Snapshot
from lmkin.hubs.fetching import (
    cached_model,
    chosen_hub,
    fetch_adapter,
    fetch_model,
    fetch_unlisted,
    is_hub_id,
    split_gguf_id,
)

__all__ = [
    "Access",
    "Snapshot",
    "cached_model",
    "chosen_hub",
    "fetch_adapter",
    "fetch_model",
    "fetch_unlisted",
    "is_hub_id",
    "split_gguf_id",
]
