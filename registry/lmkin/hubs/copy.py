"""One hub's copy of a repository in the cache: whether it is whole, and making it so."""

import logging
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from lmkin.checkpoints.side_files import TOKENIZER_FILES, VOCABULARY_FILES, matches
from lmkin.errors import CheckpointError, HubError
from lmkin.gguf.files import first_parts
from lmkin.hubs.client import TITLES, Listing, Repository
from lmkin.hubs.ledger import Ledger
from lmkin.hubs.selection import Kind, Selection

logger = logging.getLogger(__name__)

# Without one of these a model would still load, and behave differently. transformers fetches them all.
_SETTINGS = ("tokenizer_config.json", "chat_template.jinja")
_SETTINGS_OF_WEIGHTS = ("generation_config.json", "quantize_config.json", "quant_config.json", "lmkin_adapter.json")


@dataclass(frozen=True)
class Snapshot:
    folder: Path
    hub: str
    model_id: str
    revision: str
    weight_bytes: int | None = None
    gguf: Path | None = None
    """The file, if the model is one."""


@dataclass(frozen=True)
class Cached:
    snapshot: Snapshot | None = None
    """`None` unless the copy can be used as it is."""
    whole: bool = False
    """The hub's own listing shows that there is nothing more to fetch."""
    fault: str = ""
    """What is wrong with it, as in "lacks config.json"."""


@dataclass(frozen=True)
class Copy:
    """A repository, and which of its files are wanted."""

    repository: Repository
    kind: Kind
    ignore_patterns: Sequence[str]
    weights: bool
    former: bool = False
    """It goes by an id that the model once had, so it counts only if it is in the cache."""

    def __str__(self) -> str:
        return f"{self.repository.model_id} on {TITLES[self.repository.hub]}"

    def cached(self) -> Cached:
        folder, listing = self.repository.cached()
        if folder is None:
            return Cached()
        ledger = Ledger(folder)
        listing = ledger.listing or listing
        known = listing or {path.name: path.stat().st_size for path in folder.iterdir() if path.is_file()}
        selection = self._select(known, folder)
        if not selection.has_config:
            return Cached(fault=f"lacks {self.kind.configs[0]}")
        side = selection.side_files()
        absent = [name for name in side if not (folder / name).is_file()]
        has_tokenizer = any(matches(name, TOKENIZER_FILES) for name in side if name not in absent)
        if needed := self._needed(absent, side, selection, has_tokenizer):
            return Cached(fault=f"lacks {needed[0]}")
        try:
            weights = selection.weight_files() if self.weights or selection.gguf_files else []
        except CheckpointError as error:
            return Cached(fault=f"has a broken index ({error})")
        if self.weights and not weights:
            return Cached(fault="has no weights")
        if missing := [name for name in weights if not (folder / name).is_file()]:
            return Cached(fault=f"lacks {missing[0]}")
        if damaged := _damaged(folder, [*side, *weights], known, ledger):
            return Cached(fault=f"has a damaged {damaged[0]}")
        fault = "" if has_tokenizer or not any(matches(name, TOKENIZER_FILES) for name in side) else "has no tokenizer"
        return Cached(self._snapshot(folder, known), whole=listing is not None and not absent, fault=fault)

    def _select(self, listing: Listing, folder: Path | None) -> Selection:
        return Selection(self.kind, listing, self.ignore_patterns, folder)

    def _needed(self, absent: list[str], side: list[str], selection: Selection, has_tokenizer: bool) -> list[str]:
        """The absent files that matter. Other tools fetch no licence, and only one form of a vocabulary."""
        matters = [*self.kind.configs]
        if self.weights:
            matters += [*_SETTINGS_OF_WEIGHTS, selection.entry or ""]
        if has_tokenizer:
            has_vocabulary = any(matches(name, VOCABULARY_FILES) for name in side if name not in absent)
            matters += [*_SETTINGS, *([] if has_vocabulary else VOCABULARY_FILES)]
        return [name for name in absent if matches(name, matters)]

    def download(self, listing: Listing, wants_code: Callable[[Snapshot], bool], *, recheck: bool) -> Snapshot:
        """With `recheck`, files that were there already are compared with their checksums too."""
        selection = self._select(listing, None)
        if not selection.has_config and (self.kind.gguf or selection.gguf_files):
            raise HubError(self._which_gguf(listing, len(selection.gguf_files)))
        if not selection.has_config:
            raise HubError(f"{self} has no {self.kind.configs[0]}, so it is no {self.kind.noun}.")
        # Opening fetches one file, so where there is no config, the smallest serves.
        smallest = min((name for name in listing if not name.endswith(".py")), key=lambda n: ("/" in n, listing[n]))
        first = min(selection.names.intersection(self.kind.configs), default=smallest)
        folder = self.repository.open(first)
        ledger = Ledger(folder)
        ledger.record(self.repository.revision, listing)
        # Small files first: a model that will be refused is refused before gigabytes are fetched.
        side = self._select(listing, folder).side_files()
        self._download(folder, side, listing, ledger, recheck)
        selection = self._select(listing, folder)
        with_code = not selection.gguf_files and wants_code(self._snapshot(folder, listing))
        files = selection.code_files() if with_code else []
        if self.weights or selection.gguf_files:
            weights = selection.weight_files()
            if not weights:
                raise HubError(f"{self} has no weights that lmkin reads ({', '.join(self.kind.weights)} or shards).")
            if absent := [name for name in weights if name not in selection.names]:
                raise HubError(f"{self} lacks {absent[0]}, which its index names.")
            files += weights
        self._download(folder, files, listing, ledger, recheck)
        return self._snapshot(folder, listing)

    def _which_gguf(self, listing: Listing, matches: int) -> str:
        files = first_parts(listing)
        if not files:
            return f"{self} has no GGUF file."
        problem = "several GGUF files" if matches else f"no GGUF file {self.kind.gguf}"
        return f"{self} has {problem}. Name one, as in {self.repository.model_id}/{files[0]}: {', '.join(files[:40])}."

    def _download(self, folder: Path, files: list[str], listing: Listing, ledger: Ledger, recheck: bool) -> None:
        repository = self.repository
        checksums = {name: repository.checksums[name] for name in files if name in repository.checksums}
        absent = [name for name in files if not (folder / name).is_file()]
        # In a cache that cannot be written, what another tool fetched would be read again at every load.
        unknown = [name for name, checksum in checksums.items() if not ledger.knows(name, checksum)]
        due = files if recheck else absent + (unknown if os.access(folder, os.W_OK) else [])
        ledger.expect({name: checksums[name] for name in due if name in checksums})

        def fetch(names: list[str], *, again: bool) -> list[str]:
            repository.download(folder, names, listing, again=again)
            if repository.checks_arrivals:
                ledger.accept(names)
            return _damaged(folder, files, listing, ledger)

        if damaged := fetch(absent, again=False):
            logger.warning("Fetching %s again, since it is not what %s lists.", ", ".join(damaged), self)
            damaged = fetch(damaged, again=True)
        for name in damaged:  # Other tools would take it for whole.
            (folder / name).resolve().unlink(missing_ok=True)
            (folder / name).unlink(missing_ok=True)
        if damaged:
            raise HubError(
                f"{damaged[0]} of {self} arrived damaged: its size or SHA-256 is not the listed one. Try again, "
                "without any mirror or proxy if you use one."
            )

    def _snapshot(self, folder: Path, listing: Listing) -> Snapshot:
        selection, repository = self._select(listing, folder), self.repository
        has_entry = selection.entry and (self.weights or (folder / selection.entry).is_file() or not selection.index)
        size = sum(listing.get(name, 0) for name in selection.weight_files()) if has_entry else 0
        gguf = folder / selection.entry if selection.entry and selection.gguf_files else None
        revision = repository.exact_revision(folder)
        return Snapshot(folder, repository.hub, repository.model_id, revision, size or None, gguf)


def _damaged(folder: Path, files: list[str], listing: Listing, ledger: Ledger) -> list[str]:
    """Those that are there, with another size or checksum than listed. A size of 0 means that the hub gave none."""
    present = [name for name in files if (folder / name).is_file()]
    resized = [name for name in present if listing.get(name, 0) not in (0, (folder / name).stat().st_size)]
    return resized + ledger.damaged(name for name in present if name not in resized)
