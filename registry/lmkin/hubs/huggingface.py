"""Hugging Face, through `huggingface_hub`."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from huggingface_hub import HfApi, RepoFile, errors, get_cached_repo_tree, hf_hub_download, snapshot_download
from huggingface_hub.utils import tqdm

from lmkin.compat.huggingface_hub import abandon_downloads
from lmkin.errors import HubError
from lmkin.hubs.client import Access, AccessDenied, Listing, causes, http_status, transfer_failed
from lmkin.hubs.transfer import fetch_each, stop_if_cancelled
from lmkin.progress import shows_bars

_LOG_IN = "log in with `hf auth login` or set HF_TOKEN"


class _Bar(tqdm):
    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **{**options, "leave": False, "disable": not shows_bars()})

    def update(self, n: float | None = 1) -> bool | None:
        stop_if_cancelled()
        return super().update(n)


class HuggingFaceRepository:
    hub = "huggingface"
    checks_arrivals = False

    def __init__(self, model_id: str, revision: str | None, access: Access) -> None:
        self.model_id = model_id
        self.revision = revision or "main"
        self.checksums: dict[str, str] = {}
        self._commit: str | None = None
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
            self._commit = api.model_info(self.model_id, revision=self.revision).sha
            tree = api.list_repo_tree(self.model_id, revision=self._commit, recursive=True)
            files = [item for item in tree if isinstance(item, RepoFile)]
        self.checksums = {file.path: file.lfs.sha256 for file in files if file.lfs}
        return {file.path: file.size for file in files}

    def open(self, config: str) -> Path:
        depth = config.count("/")
        with self._explained():
            # This also records the branch.
            folder = Path(self._fetch(config, self.revision, again=False)).parents[depth]
            if self._commit not in (None, folder.name):  # After a failure, the client falls back on an older copy.
                folder = Path(self._fetch(config, str(self._commit), again=False)).parents[depth]
        return folder

    def download(self, folder: Path, files: list[str], listing: Listing, *, again: bool) -> None:
        with self._explained():
            try:
                fetch_each(files, lambda name: self._fetch(name, folder.name, again=again))
            except KeyboardInterrupt:
                abandon_downloads()
                raise

    def exact_revision(self, folder: Path) -> str:
        return folder.name

    def _fetch(self, name: str, revision: str, *, again: bool) -> str:
        return hf_hub_download(
            self.model_id,
            name,
            revision=revision,
            force_download=again,
            cache_dir=self._cache_dir,
            endpoint=self._endpoint,
            token=self._token,
            tqdm_class=_Bar,
        )

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if any(isinstance(cause, errors.GatedRepoError) for cause in causes(error)):
                raise AccessDenied(
                    f"{self.model_id} is gated on Hugging Face: accept its licence on its page there, then {_LOG_IN}."
                ) from error
            if isinstance(error, errors.RevisionNotFoundError):
                raise HubError(f"{self.model_id} has no revision {self.revision!r} on Hugging Face.") from error
            if http_status(error) == 403:
                raise AccessDenied(
                    f"Hugging Face refused access to {self.model_id} (403 Forbidden). If it is gated or private, "
                    f"{_LOG_IN}, with a token that has permission to read it. A mirror or proxy may also refuse."
                ) from error
            if http_status(error) in (401, 404):
                raise HubError(
                    f"{self.model_id} was not found on Hugging Face: check the id, or if it is private, {_LOG_IN}."
                ) from error
            raise transfer_failed(self.model_id, self.hub, error) from error
