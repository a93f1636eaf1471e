"""Choosing a hub, and making its copy of a repository complete."""

import logging
import os
import queue
import re
import sys
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from lmkin.errors import CheckpointError, HubError, StorageError, UsageError
from lmkin.hookspecs import ModelSource
from lmkin.hubs.client import Access, AccessDenied, Listing, Repository
from lmkin.hubs.selection import ADAPTER, MODEL, Kind, Selection

logger = logging.getLogger(__name__)

_TITLES = {"huggingface": "Hugging Face", "modelscope": "ModelScope"}
_HEAD_START_SECONDS = 4.0
_PATIENCE_SECONDS = 30.0
_PATIENCE_WITH_A_CACHE_SECONDS = 3.0


@dataclass(frozen=True)
class Snapshot:
    folder: Path
    hub: str
    model_id: str
    revision: str
    weight_bytes: int | None = None


@dataclass(frozen=True)
class _Copy:
    """A repository, and which of its files are wanted."""

    repository: Repository
    kind: Kind
    ignore_patterns: Sequence[str]
    weights: bool

    def snapshot(self, folder: Path, listing: Listing) -> Snapshot:
        repository = self.repository
        size = sum(listing.get(name, 0) for name in self._select(listing).weight_files(folder))
        return Snapshot(folder, repository.hub, repository.model_id, repository.exact_revision(folder), size or None)

    def cached(self) -> tuple[Snapshot | None, bool]:
        """The cached copy if it lacks nothing that is known of, and whether the hub's own listing vouches for that."""
        folder, listing = self.repository.cached()
        if folder is None:
            return None, False
        known = listing or {path.name: path.stat().st_size for path in folder.iterdir() if path.is_file()}
        selection = self._select(known)
        if not selection.has_config or _lacking(folder, selection.side_files(), known):
            return None, False
        try:
            weights = selection.weight_files(folder)
        except CheckpointError:
            return None, False
        if self.weights and (not weights or _lacking(folder, weights, known)):
            return None, False
        return self.snapshot(folder, known), listing is not None

    def download(self, listing: Listing, wants_code: Callable[[Snapshot], bool]) -> Snapshot:
        selection, where = self._select(listing), f"{self.repository.model_id} on {_TITLES[self.repository.hub]}"
        if not selection.has_config:
            raise HubError(f"{where} has no {self.kind.configs[0]}, so it is no {self.kind.noun}.")
        # Small files first: a model that will be refused is refused before gigabytes are fetched.
        folder = self._download(selection.side_files(), listing)
        files = selection.code_files() if wants_code(self.snapshot(folder, listing)) else []
        if self.weights:
            weights = selection.weight_files(folder)
            if not weights:
                raise HubError(f"{where} has no weights that lmkin reads ({', '.join(self.kind.weights)} or shards).")
            if absent := [name for name in weights if name not in selection.names]:
                raise HubError(f"{where} lacks {absent[0]}, which its index names.")
            files += weights
        return self.snapshot(self._download(files, listing) if files else folder, listing)

    def _download(self, files: list[str], listing: Listing) -> Path:
        folder = self.repository.download(files, listing)
        if lacking := _lacking(folder, files, listing):
            raise HubError(f"The download of {self.repository.model_id} left {lacking[0]} incomplete. Try again.")
        return folder

    def _select(self, listing: Listing) -> Selection:
        return Selection(self.kind, listing, self.ignore_patterns)


def _lacking(folder: Path, files: list[str], listing: Listing) -> list[str]:
    """The files that are absent or have another size than listed. A listed size of 0 means that the hub gave none."""
    return [
        name
        for name in files
        if not (folder / name).is_file() or listing.get(name, 0) not in (0, (folder / name).stat().st_size)
    ]


def is_hub_id(text: str) -> bool:
    return re.fullmatch(r"(\w[\w.-]{0,95}/)?\w[\w.-]{0,95}", text) is not None and ".." not in text


def chosen_hub(hub: str | None) -> str | None:
    """The hub that the argument or LMKIN_HUB asks for, if any."""
    asked = hub or os.environ.get("LMKIN_HUB", "")
    name = asked.strip().lower()
    if name and name not in _TITLES:
        where = "hub" if hub else "hub in LMKIN_HUB"
        raise UsageError(f"Unknown {where}: {asked!r}. Choose huggingface or modelscope.")
    return name or None


def _copies(
    sources: Mapping[str, ModelSource], kind: Kind, hub: str | None, revision: str | None, weights: bool, access: Access
) -> Iterator[_Copy]:
    """Lazy, so that a hit in one hub's cache does not pay for importing the other's client."""
    for name, source in sources.items():
        if hub not in (None, name):
            continue
        repository: Repository
        if name == "huggingface":
            from lmkin.hubs.huggingface import HuggingFaceRepository

            repository = HuggingFaceRepository(source.model_id, revision or source.revision, access)
        else:
            from lmkin.hubs.modelscope import ModelScopeRepository

            repository = ModelScopeRepository(source.model_id, revision or source.revision, access)
        yield _Copy(repository, kind, source.ignore_patterns, weights)


def _answers(copies: list[_Copy], patience: float) -> Iterator[tuple[_Copy, Listing | HubError]]:
    """Each hub's listing or refusal, as they come. Earlier hubs get a head start, so that the choice is repeatable."""
    arrivals: queue.SimpleQueue[tuple[_Copy, Listing | HubError]] = queue.SimpleQueue()

    def ask(copy: _Copy) -> None:
        try:
            arrivals.put((copy, copy.repository.list_files()))
        except HubError as error:
            arrivals.put((copy, error))

    unasked, deadline = list(copies), 0.0
    silent: list[_Copy] = []
    while unasked or silent:
        if unasked:
            silent.append(unasked.pop(0))
            # A daemon, because the clients' own timeouts and retries can take minutes.
            threading.Thread(target=ask, args=(silent[-1],), name="lmkin-hub-listing", daemon=True).start()
            deadline = time.monotonic() + (min(_HEAD_START_SECONDS, patience) if unasked else patience)
        try:
            copy, answer = arrivals.get(timeout=max(0.0, deadline - time.monotonic()))
        except queue.Empty:
            if unasked:
                continue
            break
        silent.remove(copy)
        yield copy, answer
    for copy in silent:
        yield copy, HubError(f"{_TITLES[copy.repository.hub]} did not answer for {copy.repository.model_id}.")


def _fetch(candidates: Iterator[_Copy], access: Access, wants_code: Callable[[Snapshot], bool]) -> Snapshot:
    copies, fallback = [], None
    for copy in candidates:
        snapshot, vouched = copy.cached()
        if snapshot is None:
            copies.append(copy)
            continue
        if access.offline or (vouched and not access.refresh and not wants_code(snapshot)):
            return snapshot
        # Check this copy with its own hub, rather than fetch a second one from the other.
        copies, fallback = [copy], snapshot
        break
    if access.offline:
        ids = " or ".join(f"{c.repository.model_id} ({_TITLES[c.repository.hub]})" for c in copies)
        raise HubError(
            f"The cache has no complete copy of {ids}, and offline mode is on (HF_HUB_OFFLINE or local_files_only). "
            "Fetch it once with `lmkin download`, or give a folder."
        )
    failures = []
    for copy, answer in _answers(copies, _PATIENCE_WITH_A_CACHE_SECONDS if fallback else _PATIENCE_SECONDS):
        if isinstance(answer, HubError):
            failures.append(answer)
            continue
        try:
            snapshot = copy.download(answer, wants_code)
        except AccessDenied as error:  # After any other failure, changing hubs would waste what has arrived.
            failures.append(error)
            continue
        for failure in failures:
            logger.warning("%s", failure)
        return snapshot
    if fallback is not None:
        logger.warning("%s Using the cached copy.", failures[0])
        return fallback
    raise HubError(" ".join(map(str, failures))) from failures[0]


def _announced(snapshot: Snapshot) -> Snapshot:
    """Weights under one id can differ by hub and revision, so say which these are."""
    print(f"Using {snapshot.model_id} from {_TITLES[snapshot.hub]}, revision {snapshot.revision}", file=sys.stderr)
    return snapshot


def fetch_model(
    sources: Mapping[str, ModelSource],
    *,
    hub: str | None = None,
    revision: str | None = None,
    weights: bool = True,
    access: Access | None = None,
    wants_code: Callable[[Snapshot], bool] = lambda snapshot: False,
) -> Snapshot:
    """A complete cached copy from one of `sources`, else a download from the first hub that answers.

    `wants_code` sees the folder before the weights are fetched. Only if it says so are Python files downloaded.
    """
    if not sources:
        raise UsageError("This model is on no hub. Give its folder with model_dir= (--model-dir).")
    if hub is not None and hub not in sources:
        raise HubError(f"This model is not on {_TITLES[hub]}, only on {_TITLES[next(iter(sources))]}.")
    access = access or Access()
    return _announced(_fetch(_copies(sources, MODEL, hub, revision, weights, access), access, wants_code))


def cached_model(
    sources: Mapping[str, ModelSource], *, hub: str | None = None, revision: str | None = None
) -> Snapshot | None:
    """A cached copy with all its weights, if there is one. No network."""
    snapshots = (copy.cached()[0] for copy in _copies(sources, MODEL, hub, revision, True, Access()))
    return next(filter(None, snapshots), None)


def fetch_adapter(adapter: str | os.PathLike[str], *, hub: str | None = None, revision: str | None = None) -> Path:
    """The folder of an adapter that is given as a folder or as a hub id."""
    path = Path(adapter).expanduser()
    if path.is_dir():
        return path.absolute()
    if path.exists() or not isinstance(adapter, str) or "/" not in adapter or not is_hub_id(adapter):
        raise StorageError(f"The adapter {path} is {'a file: give its folder' if path.exists() else 'not there'}.")
    sources = {name: ModelSource(model_id=adapter) for name in _TITLES}
    copies = _copies(sources, ADAPTER, chosen_hub(hub), revision, True, Access())
    try:
        return _announced(_fetch(copies, Access(), lambda snapshot: False)).folder
    except HubError as error:
        raise HubError(f"There is no adapter folder {adapter}, and as a hub id: {error}") from error
