"""ModelScope, through the hub client that the `modelscope` package is built on, which imports no torch."""

import glob
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from pathlib import Path

from modelscope_hub import errors
from modelscope_hub.api import HubApi
from modelscope_hub.config import HubConfig

from lmkin.checkpoints.jsonfile import read_json, write_json
from lmkin.errors import HubError, LmkinError
from lmkin.hubs.client import Access, AccessDenied, Listing, transfer_failed

# The client keeps no record of what a repository holds, and returns a partial cache as if it were whole.
_LISTING_FILE = ".lmkin-listing"


class ModelScopeRepository:
    hub = "modelscope"

    def __init__(self, model_id: str, revision: str | None, access: Access) -> None:
        self.model_id = model_id
        self.revision = revision or "master"
        self._cache_dir = access.cache_dir

    def cached(self) -> tuple[Path | None, Listing | None]:
        try:
            folder = HubApi(HubConfig()).download_repo(
                self.model_id, "model", revision=self.revision, cache_dir=self._cache_dir, local_files_only=True
            )
        except errors.HubError:
            return None, None
        try:
            record = read_json(folder / _LISTING_FILE)
        except (LmkinError, OSError):
            return folder, None
        # An older client's cache has one folder for all revisions.
        return (folder, record.get("files")) if record.get("revision") == self.revision else (None, None)

    def list_files(self) -> Listing:
        with self._explained():
            files = self._api.list_repo_files(self.model_id, "model", revision=self.revision)
        return {file.path: file.size for file in files if file.type != "tree"}

    def download(self, files: list[str], listing: Listing) -> Path:
        with self._explained():
            folder: Path = self._api.download_repo(
                self.model_id,
                "model",
                revision=self.revision,
                cache_dir=self._cache_dir,
                allow_patterns=[glob.escape(name) for name in files],
            )
        with suppress(OSError):  # Without the record, the hub is asked again next time.
            write_json(folder / _LISTING_FILE, {"revision": self.revision, "files": listing})
        return folder

    def exact_revision(self, folder: Path) -> str:
        return self.revision

    @cached_property
    def _api(self) -> HubApi:
        endpoint = HubApi(HubConfig()).resolve_endpoint_for_read(self.model_id)
        return HubApi(HubConfig(), endpoint=endpoint)

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            causes = getattr(error, "failed_files", None) or {"": error}
            cause = next(iter(causes.values()))
            if isinstance(cause, errors.AuthenticationError | errors.PermissionDeniedError):
                raise AccessDenied(
                    f"{self.model_id} is gated or private on ModelScope: ask for access on its page there, then log "
                    "in with `modelscope login` or set MODELSCOPE_API_TOKEN."
                ) from error
            if isinstance(cause, errors.NotExistError):
                raise HubError(
                    f"{self.model_id} was not found on ModelScope at revision {self.revision!r}: check both."
                ) from error
            raise transfer_failed(self.model_id, "ModelScope", cause) from error
