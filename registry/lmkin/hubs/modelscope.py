"""ModelScope, through the hub client that the `modelscope` package is built on, which imports no torch."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path, PureWindowsPath

from modelscope_hub import ProgressCallback, errors
from modelscope_hub.api import HubApi
from modelscope_hub.config import HubConfig

from lmkin.compat.modelscope import bars_only_on_a_terminal, legacy_folders, legacy_revision, snapshot_folder
from lmkin.errors import HubError, UsageError
from lmkin.hubs.client import Access, AccessDenied, Listing, http_status, transfer_failed
from lmkin.hubs.ledger import Ledger
from lmkin.hubs.selection import Kind
from lmkin.hubs.transfer import fetch_each, is_downloading, stop_if_cancelled


class _Watch(ProgressCallback):
    def update(self, size: int) -> None:
        stop_if_cancelled()


class ModelScopeRepository:
    hub = "modelscope"
    checks_arrivals = True

    def __init__(self, model_id: str, revision: str | None, access: Access) -> None:
        self.model_id = model_id
        self.revision = revision or "master"
        self.checksums: dict[str, str] = {}
        if PureWindowsPath(self.revision).anchor or ".." in PureWindowsPath(self.revision).parts:
            raise UsageError(f"{self.revision!r} is no branch, tag or commit.")
        self._cache = Path(access.cache_dir or HubConfig().cache_dir).expanduser().absolute()

    def cached(self) -> tuple[Path | None, Listing | None]:
        folder = self._folder()
        return folder if folder.is_dir() else None, None

    def list_files(self, kind: Kind) -> Listing:
        with self._explained():
            listed = self._api.list_repo_files(self.model_id, "model", revision=self.revision)
        files = [file for file in listed if file.type != "tree"]
        self.checksums = {file.path: file.sha256 for file in files if file.sha256}
        return {file.path: file.size for file in files}

    def open(self, config: str) -> Path:
        folder = self._folder()
        with self._explained():
            folder.mkdir(parents=True, exist_ok=True)
        return folder

    def download(self, folder: Path, files: list[str], listing: Listing, *, again: bool) -> None:
        def fetch(name: str) -> None:
            self._api.downloader.download_file(
                self.model_id,
                "model",
                name,
                revision=self.revision,
                cache_dir=self._cache,
                local_dir=folder,
                force=again,
                expected_sha256=self.checksums.get(name),
                file_size=listing[name] or None,
                progress_callbacks=[_Watch],
            )

        with self._explained(), bars_only_on_a_terminal(is_downloading):
            fetch_each(files, fetch)

    def exact_revision(self, folder: Path) -> str:
        return self.revision

    def _folder(self) -> Path:
        """An old SDK's folder serves only the revision that it holds."""
        for folder in legacy_folders(self._cache, self.model_id):
            if (
                folder.is_dir()
                and any(folder.iterdir())
                and self.revision == legacy_revision(folder)
                and Ledger(folder).revision in (None, self.revision)
            ):
                return folder
        return snapshot_folder(self._cache, self.model_id, self.revision)

    @cached_property
    def _api(self) -> HubApi:
        endpoint = HubApi(HubConfig()).resolve_endpoint_for_read(self.model_id)
        return HubApi(HubConfig(), endpoint=endpoint)

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            is_refusal = isinstance(error, errors.AuthenticationError | errors.PermissionDeniedError)
            if is_refusal or http_status(error) in (401, 403):
                raise AccessDenied(
                    f"{self.model_id} is gated or private on ModelScope: ask for access on its page there, then log "
                    "in with `modelscope login` or set MODELSCOPE_API_TOKEN."
                ) from error
            if isinstance(error, errors.NotExistError):
                raise HubError(
                    f"{self.model_id} was not found on ModelScope at revision {self.revision!r}: check both."
                ) from error
            if isinstance(error, errors.FileIntegrityError):
                raise HubError(
                    f"A file of {self.model_id} on ModelScope arrived damaged ({error}). Please try again, without "
                    "any mirror or proxy if you use one."
                ) from error
            raise transfer_failed(self.model_id, self.hub, error) from error
