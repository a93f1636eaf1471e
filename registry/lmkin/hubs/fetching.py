"""Choosing a hub, and making its copy of a repository complete."""

import logging
import os
import queue
import re
import sys
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path

from lmkin.errors import HubError, LmkinError, StorageError, UsageError
from lmkin.hookspecs import ModelSource
from lmkin.hubs.client import TITLES, Access, AccessDenied, Listing, Repository
from lmkin.hubs.copy import Cached, Copy, Snapshot
from lmkin.hubs.local_paths import is_meant_as_path
from lmkin.hubs.selection import ADAPTER, MODEL, Kind

logger = logging.getLogger(__name__)

_HEAD_START_SECONDS = 4.0
_PATIENCE_SECONDS = 30.0
_PATIENCE_WITH_A_CACHE_SECONDS = 3.0


def is_hub_id(text: str) -> bool:
    return re.fullmatch(r"(\w[\w.-]{0,95}/)?\w[\w.-]{0,95}", text) is not None and ".." not in text


def split_gguf_id(text: str) -> tuple[str, str]:
    """The repository and the choice of file in `owner/name/file.gguf` or `owner/name:Q4_K_M`. Else no choice."""
    match = re.fullmatch(r"([^/:]+/[^/:]+)(?:/(.{1,400}\.gguf)|:([\w.-]{1,400}))", text, re.IGNORECASE)
    return (match[1], match[2] or match[3]) if match and is_hub_id(match[1]) else (text, "")


def chosen_hub(hub: str | None) -> str | None:
    """The hub that the argument or LMKIN_HUB asks for, if any."""
    asked = hub or os.environ.get("LMKIN_HUB", "")
    name = asked.strip().lower()
    if name and name not in TITLES:
        where = "hub" if hub else "hub in LMKIN_HUB"
        raise UsageError(f"Unknown {where}: {asked!r}. Choose huggingface or modelscope.")
    return name or None


def _copies(
    sources: Mapping[str, ModelSource], kind: Kind, hub: str | None, revision: str | None, weights: bool, access: Access
) -> Iterator[Copy]:
    """Lazy, so that a hit in one hub's cache does not pay for importing the other's client."""
    for name, source in sources.items():
        if hub not in (None, name):
            continue
        repository: Callable[[str, str | None, Access], Repository]
        if name == "huggingface":
            from lmkin.hubs.huggingface import HuggingFaceRepository as repository
        else:
            from lmkin.hubs.modelscope import ModelScopeRepository as repository
        for model_id in (source.model_id, *source.former_ids):
            repository_id, gguf = split_gguf_id(model_id)
            found = repository(repository_id, revision or source.revision, access)
            wanted = replace(kind, gguf=gguf) if gguf else kind
            yield Copy(found, wanted, source.ignore_patterns, weights, former=model_id != source.model_id)


def _answers(copies: list[Copy], patience: float) -> Iterator[tuple[Copy, Listing | HubError]]:
    """Each hub's listing or refusal, as they come. Earlier hubs get a head start, so that the choice is repeatable."""
    arrivals: queue.SimpleQueue[tuple[Copy, Listing | HubError]] = queue.SimpleQueue()

    def ask(copy: Copy) -> None:
        try:
            arrivals.put((copy, copy.repository.list_files(copy.kind)))
        except LmkinError as error:
            arrivals.put((copy, error if isinstance(error, HubError) else HubError(error)))

    unasked, deadline = list(copies), 0.0
    silent: list[Copy] = []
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
        yield copy, HubError(f"{TITLES[copy.repository.hub]} did not answer for {copy.repository.model_id}.")


def _fetch(candidates: Iterator[Copy], access: Access, wants_code: Callable[[Snapshot], bool]) -> Snapshot:
    copies, faults, fallback = [], [], Cached()
    for copy in candidates:
        cached = copy.cached()
        if cached.snapshot is None:
            copies += [] if copy.former else [copy]
            faults += [f" The copy of {copy} {cached.fault}."] if cached.fault else []
            continue
        if access.offline or (cached.whole and not access.refresh and not wants_code(cached.snapshot)):
            return _used(cached)
        # Check this copy with its own hub, rather than fetch a second one from the other.
        copies, fallback = [copy], cached
        break
    if access.offline:
        raise HubError(
            f"The cache has no complete copy of {' or '.join(map(str, copies))}, and offline mode is on "
            f"(HF_HUB_OFFLINE or local_files_only).{''.join(faults)} Fetch it once with `lmkin download`, or give a "
            "folder."
        )
    failures = []
    for copy, answer in _answers(copies, _PATIENCE_WITH_A_CACHE_SECONDS if fallback.snapshot else _PATIENCE_SECONDS):
        if isinstance(answer, HubError):
            failures.append(answer)
            continue
        try:
            snapshot = copy.download(answer, wants_code, recheck=access.refresh)
        except AccessDenied as error:  # After any other failure, changing hubs would waste what has arrived.
            failures.append(error)
            continue
        for failure in failures:
            logger.warning("%s", failure)
        return snapshot
    if fallback.snapshot is not None:
        logger.warning("%s Using the cached copy.", failures[0])
        return _used(fallback)
    raise HubError(" ".join(map(str, failures)) + "".join(faults)) from failures[0]


def _used(cached: Cached) -> Snapshot:
    assert cached.snapshot is not None
    if cached.fault:
        logger.warning(
            "The cached copy of %s %s; `lmkin download` completes it.", cached.snapshot.model_id, cached.fault
        )
    return cached.snapshot


def _announced(snapshot: Snapshot) -> Snapshot:
    """Weights under one id can differ by hub and revision, so say which these are."""
    print(f"Using {snapshot.model_id} from {TITLES[snapshot.hub]}, revision {snapshot.revision}", file=sys.stderr)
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
        other, source = next(iter(sources.items()))
        raise HubError(
            f"This model is not on {TITLES[hub]} as far as its plugin knows, only on {TITLES[other]}. To try anyway, "
            f"give an id in place of the name, such as {source.model_id}."
        )
    access = access or Access()
    return _announced(_fetch(_copies(sources, MODEL, hub, revision, weights, access), access, wants_code))


def cached_model(
    sources: Mapping[str, ModelSource], *, hub: str | None = None, revision: str | None = None
) -> Snapshot | None:
    """A cached copy with all its weights, if there is one. No network."""
    snapshots = (copy.cached().snapshot for copy in _copies(sources, MODEL, hub, revision, True, Access()))
    return next(filter(None, snapshots), None)


def fetch_unlisted(
    text: str, hub: str | None, access: Access | None, fetch: Callable[[str, Access], Snapshot]
) -> Snapshot:
    """For an id that no plugin pairs. On another hub it may be a stranger's, so only one hub hears of it.

    What looks like a mistyped path comes from the cache or not at all, unless the argument `hub` names a hub.
    """
    chosen, access = chosen_hub(hub), access or Access()
    is_path = hub is None and "/" in text and is_meant_as_path(text)
    try:
        return fetch(chosen or "huggingface", replace(access, local_files_only=True) if is_path else access)
    except HubError as error:
        if is_path:
            raise StorageError(f"{text} is not there. If it is an id on a hub, name that hub with --hub.") from None
        if chosen or "/" not in text:
            raise
        raise HubError(f"{error} For a model on ModelScope, pass --hub modelscope.") from error


def fetch_adapter(adapter: str | os.PathLike[str], *, hub: str | None = None) -> Path:
    """The folder of an adapter that is given as a folder or as a hub id."""
    path = Path(adapter).expanduser()
    if path.is_dir():
        return path.absolute()
    if path.exists() or not isinstance(adapter, str) or "/" not in adapter or not is_hub_id(adapter):
        raise StorageError(f"The adapter {path} is {'a file: give its folder' if path.exists() else 'not there'}.")

    def fetch(chosen: str, access: Access) -> Snapshot:
        copies = _copies({chosen: ModelSource(model_id=adapter)}, ADAPTER, chosen, None, True, access)
        return _announced(_fetch(copies, access, lambda snapshot: False))

    try:
        return fetch_unlisted(adapter, hub, None, fetch).folder
    except HubError as error:
        raise HubError(f"There is no adapter folder {adapter}, and as a hub id: {error}") from error
