"""What lmkin needs from a hub."""

import errno
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol, Self

from lmkin.errors import HubError
from lmkin.hubs.selection import Kind

TITLES = {"huggingface": "Hugging Face", "modelscope": "ModelScope"}

Listing = dict[str, int]
"""A repository's files, with their sizes in bytes."""


class AccessDenied(HubError):
    """The hub has the model, but not for this user."""


@dataclass(frozen=True, kw_only=True)
class Access:
    """How the hubs may be used. The first three are `from_pretrained`'s keywords of the same names."""

    token: str | bool | None = None
    cache_dir: str | os.PathLike[str] | None = None
    local_files_only: bool = False
    refresh: bool = False
    """Ask the hub for changes even when the cache is complete."""

    @classmethod
    def take_from(cls, keywords: dict[str, Any]) -> Self:
        """Removes the hub's own from the keywords of a `from_pretrained` call."""
        return cls(**{key: keywords.pop(key) for key in ("token", "cache_dir", "local_files_only") if key in keywords})

    @property
    def offline(self) -> bool:
        switches = (os.environ.get(name, "") for name in ("HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE"))
        return self.local_files_only or any(value.lower() in ("1", "true", "yes", "on") for value in switches)


class Repository(Protocol):
    """One revision of one model on one hub. Failures are `HubError`s."""

    hub: str
    model_id: str
    revision: str
    checksums: dict[str, str]
    """The SHA-256 of each file that has one, once `list_files` has been called."""
    checks_arrivals: bool
    """Whether the client itself compares what it downloads with them."""

    def cached(self) -> tuple[Path | None, Listing | None]:
        """The folder in the cache, complete or not, and the hub's listing if the cache has that. No network."""

    def list_files(self, kind: Kind) -> Listing:
        """`kind` says which names to ask for where a hub gives no list."""

    def open(self, config: str) -> Path:
        """The folder in the cache for what the revision now stands for. `config` is a small file that it has."""

    def download(self, folder: Path, files: list[str], listing: Listing, *, again: bool) -> None:
        """With `again`, files that are there already are replaced."""

    def exact_revision(self, folder: Path) -> str: ...


def causes(error: BaseException | None) -> Iterator[BaseException]:
    """The clients wrap what went wrong, often in advice about the connection."""
    while error is not None:
        yield error
        error = error.__cause__


def http_status(error: BaseException) -> int | None:
    holders = (holder for cause in causes(error) for holder in (cause, getattr(cause, "response", None)))
    return next(filter(None, (getattr(holder, "status_code", None) for holder in holders)), None)


def transfer_failed(model_id: str, hub: str, error: BaseException) -> HubError:
    status, said = http_status(error) or 0, " ".join(str(error).split())[:300]
    # A server's own words may be in any language.
    detail = (
        f"{type(error).__name__}: {said}" if said.isascii() else f"HTTP {status}" if status else type(error).__name__
    )
    numbers = {getattr(cause, "errno", None) for cause in causes(error)}
    if numbers & {errno.ENOSPC, errno.EDQUOT}:
        advice = "The cache's disk is full. Make room, or move the cache (HF_HOME, MODELSCOPE_CACHE)"
    elif numbers & {errno.EACCES, errno.EROFS}:
        advice = "The cache cannot be written. Mend its permissions, or move it (HF_HOME, MODELSCOPE_CACHE)"
    elif status == 429:
        detail, advice = "HTTP 429", "The hub has had too many requests from here. Wait, or log in"
    elif status >= 500:
        detail, advice = f"HTTP {status}", "The hub's server failed. Wait"
    else:
        advice = "Check the connection"
    return HubError(
        f"{model_id} could not be fetched from {TITLES[hub]} ({detail}). {advice}, and try again: finished files "
        "are kept."
    )
