"""Hugging Face, through `huggingface_hub`."""

import glob
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from huggingface_hub import HfApi, errors, get_cached_repo_tree, snapshot_download

from lmkin.errors import HubError
from lmkin.hubs.client import Access, AccessDenied, Listing, transfer_failed


class HuggingFaceRepository:
    hub = "huggingface"

    def __init__(self, model_id: str, revision: str | None, access: Access) -> None:
        self.model_id = model_id
        self.revision = revision or "main"
        self._token = access.token
        # The client reads these two when it is imported, which is too early for a notebook that sets them.
        self._endpoint = os.environ.get("HF_ENDPOINT", "").rstrip("/") or None
        cache_dir = access.cache_dir or os.environ.get("HF_HUB_CACHE")
        self._cache_dir = Path(cache_dir) if cache_dir else None

    def cached(self) -> tuple[Path | None, Listing | None]:
        try:
            folder = snapshot_download(
                self.model_id,
                revision=self.revision,
                cache_dir=self._cache_dir,
                local_files_only=True,
                ignore_patterns="*",  # Completeness is judged by the caller, who knows which files matter.
            )
        except (errors.LocalEntryNotFoundError, errors.HFValidationError):
            return None, None
        try:
            tree = get_cached_repo_tree(self.model_id, revision=self.revision, cache_dir=self._cache_dir)
        except errors.CachedRepoTreeNotFoundError:
            return Path(folder), None
        return Path(folder), {file.path: file.size for file in tree}

    def list_files(self) -> Listing:
        with self._explained():
            api = HfApi(endpoint=self._endpoint, token=self._token)
            tree = api.list_repo_tree(self.model_id, revision=self.revision, recursive=True)
            return {item.path: item.size for item in tree if hasattr(item, "size")}

    def download(self, files: list[str], listing: Listing) -> Path:
        folder = self._snapshot(files, force=False)
        # The client takes any file that is present for whole.
        damaged = [
            name for name in files if (folder / name).is_file() and (folder / name).stat().st_size != listing[name]
        ]
        return self._snapshot(damaged, force=True) if damaged else folder

    def exact_revision(self, folder: Path) -> str:
        return folder.name

    def _snapshot(self, files: list[str], *, force: bool) -> Path:
        with self._explained():
            return Path(
                snapshot_download(
                    self.model_id,
                    revision=self.revision,
                    allow_patterns=[glob.escape(name) for name in files],
                    force_download=force,
                    cache_dir=self._cache_dir,
                    endpoint=self._endpoint,
                    token=self._token,
                )
            )

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except errors.GatedRepoError as error:
            raise AccessDenied(
                f"{self.model_id} is gated on Hugging Face: accept its licence on its page there, then log in with "
                "`hf auth login` or set HF_TOKEN."
            ) from error
        except errors.RevisionNotFoundError as error:
            raise HubError(f"{self.model_id} has no revision {self.revision!r} on Hugging Face.") from error
        except Exception as error:
            if getattr(getattr(error, "response", None), "status_code", None) in (401, 403, 404):
                raise HubError(
                    f"{self.model_id} was not found on Hugging Face: check the id, or if it is private, log in with "
                    "`hf auth login` or set HF_TOKEN."
                ) from error
            raise transfer_failed(self.model_id, "Hugging Face", error) from error
