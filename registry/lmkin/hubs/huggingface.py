"""Hugging Face, through `huggingface_hub`."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from huggingface_hub import (
    HfApi,
    RepoFile,
    errors,
    get_cached_repo_tree,
    get_hf_file_metadata,
    hf_hub_download,
    hf_hub_url,
    snapshot_download,
)
from huggingface_hub.utils import tqdm

from lmkin.compat.huggingface_hub import abandon_downloads
from lmkin.errors import HubError, LmkinError
from lmkin.hubs.client import Access, AccessDenied, Listing, causes, http_status, transfer_failed
from lmkin.hubs.probing import probed_listing
from lmkin.hubs.selection import Kind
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

    def list_files(self, kind: Kind) -> Listing:
        """A mirror may serve the files and not their list."""
        api = HfApi(endpoint=self._endpoint, token=self._token)
        with self._explained():
            try:
                self._commit = api.model_info(self.model_id, revision=self.revision).sha
                tree = api.list_repo_tree(self.model_id, revision=self._commit, recursive=True)
                return self._listing({one.path: one for one in tree if isinstance(one, RepoFile)})
            except errors.HfHubHTTPError as error:
                if isinstance(error, errors.GatedRepoError) or (status := http_status(error)) == 429:
                    raise
                if listing := self._siblings(api) or probed_listing(kind, self._size_of, self._index):
                    return listing
                if self._commit is None:
                    raise
                raise HubError(
                    f"{self._endpoint or 'Hugging Face'} has {self.model_id}, but answers HTTP {status} when asked "
                    f"for the list of its files, and has no {kind.gguf or kind.configs[0]}. Give a GGUF file's whole "
                    "name, or use another mirror (HF_ENDPOINT)."
                ) from error

    def _listing(self, files: dict[str, Any]) -> Listing:
        self.checksums = {name: file.lfs.sha256 for name, file in files.items() if file.lfs}
        return {name: file.size or 0 for name, file in files.items()}

    def _siblings(self, api: HfApi) -> Listing:
        """The files that the model's own record names."""
        with suppress(errors.HfHubHTTPError):
            if self._commit:
                record = api.model_info(self.model_id, revision=self.revision, files_metadata=True)
                return self._listing({one.rfilename: one for one in record.siblings or ()})
        return {}

    def _size_of(self, name: str) -> int | None:
        url = hf_hub_url(self.model_id, name, revision=self.revision, endpoint=self._endpoint)
        try:
            found = get_hf_file_metadata(url, token=self._token, endpoint=self._endpoint)
        except errors.HfHubHTTPError as error:
            if http_status(error) == 404:
                return None
            raise
        if re.fullmatch(r"[0-9a-f]{64}", found.etag or "") and name.endswith((".safetensors", ".bin", ".gguf")):
            self.checksums[name] = str(found.etag)
        return found.size or 0

    def _index(self, name: str) -> Path:
        return Path(self._fetch(name, self.revision, again=False))

    def open(self, config: str) -> Path:
        depth = config.count("/")
        with self._explained(config):
            # This also records the branch.
            folder = Path(self._fetch(config, self.revision, again=False)).parents[depth]
            if self._commit not in (None, folder.name):  # After a failure, the client falls back on an older copy.
                folder = Path(self._fetch(config, str(self._commit), again=False)).parents[depth]
        return folder

    def download(self, folder: Path, files: list[str], listing: Listing, *, again: bool) -> None:
        def fetch(name: str) -> None:
            with self._explained(name):
                self._fetch(name, folder.name, again=again)

        try:
            fetch_each(files, fetch)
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
    def _explained(self, file: str | None = None) -> Iterator[None]:
        try:
            yield
        except LmkinError:
            raise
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
            if file and http_status(error) == 404:
                raise HubError(
                    f"{self._endpoint or 'Hugging Face'} lists {file} of {self.model_id}, but answers HTTP 404 when "
                    "asked for it. Try again, or use another mirror (HF_ENDPOINT)."
                ) from error
            if http_status(error) in (401, 404):
                raise HubError(
                    f"{self.model_id} was not found on Hugging Face: check the id, or if it is private, {_LOG_IN}."
                ) from error
            raise transfer_failed(self.model_id, self.hub, error) from error
