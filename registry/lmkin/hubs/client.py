"""What lmkin needs from a hub."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol, Self

from lmkin.errors import HubError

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

    def cached(self) -> tuple[Path | None, Listing | None]:
        """The folder in the cache, complete or not, and the hub's listing if the cache has that. No network."""

    def list_files(self) -> Listing: ...

    def download(self, files: list[str], listing: Listing) -> Path: ...

    def exact_revision(self, folder: Path) -> str: ...


def transfer_failed(model_id: str, hub_title: str, cause: BaseException) -> HubError:
    detail = " ".join(str(cause).split())[:300]
    return HubError(
        f"{model_id} could not be fetched from {hub_title} ({type(cause).__name__}: {detail}). Check the connection "
        "and the disk, and try again: finished files are kept."
    )
