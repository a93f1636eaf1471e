"""Which of a repository's files to fetch: an allow-list, with no code and one format of weights."""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path

from lmkin.checkpoints.layout import (
    GPTQ_SETTINGS,
    INDEX_SUFFIX,
    MODEL_FILES,
    PEFT_FILES,
    gptq_names,
    is_complete,
    read_index,
)
from lmkin.checkpoints.side_files import DOWNLOADED_FILES, SIDE_FOLDERS, matches
from lmkin.errors import CheckpointError
from lmkin.gguf.files import models_among, part_names


@dataclass(frozen=True)
class Kind:
    """What a repository is expected to hold."""

    noun: str
    configs: tuple[str, ...]
    weights: tuple[str, ...]
    """The names of unsharded weight files, the preferred format first."""
    gguf: str = ""
    """Which GGUF file is wanted: its path, or a part of its name such as `Q4_K_M`."""


MODEL = Kind("model", ("config.json",), MODEL_FILES)
ADAPTER = Kind(
    "adapter",
    ("adapter_config.json", "lora_config.json"),
    (*PEFT_FILES, "peft_model.safetensors", "lora_model_state.pdparams"),
)


class Selection:
    """`folder` is the cached copy. A format whose weights are all there is taken before one that must be fetched."""

    def __init__(self, kind: Kind, names: Iterable[str], ignore_patterns: Sequence[str], folder: Path | None) -> None:
        self.names = {name for name in names if not _matches(name, ignore_patterns)}
        self.has_config = not self.names.isdisjoint(kind.configs)
        self._folder = folder
        singles = list(kind.weights)
        if folder and kind is MODEL:
            with suppress(CheckpointError):
                singles += gptq_names(folder)
        offered = [name for single in singles for name in (single, single + INDEX_SUFFIX) if name in self.names]
        cached = [name for name in offered if folder and is_complete(folder / name)]
        self.entry = next(iter(cached or offered), None)
        has_no_other = kind is MODEL and not offered and GPTQ_SETTINGS not in self.names
        self.gguf_files = models_among(self.names, kind.gguf) if kind.gguf or has_no_other else []
        """The first part of each file that may be the one meant."""
        if kind.gguf or self.gguf_files:  # Such a file is the whole model.
            self.entry = self.gguf_files[0] if len(self.gguf_files) == 1 else None
            self.names &= set(part_names(self.entry) if self.entry else ())
            self.has_config = self.entry is not None
        self.index = self.entry if self.entry and self.entry.endswith(INDEX_SUFFIX) else None

    def side_files(self) -> list[str]:
        return sorted(
            name
            for name in self.names
            if name.rpartition("/")[0] in ("", *SIDE_FOLDERS)
            and matches(name, DOWNLOADED_FILES)
            and not name.endswith(".py")
            and (not name.endswith(INDEX_SUFFIX) or name == self.index)
        )

    def code_files(self) -> list[str]:
        return sorted(name for name in self.names if name.endswith(".py") and "/" not in name)

    def weight_files(self) -> list[str]:
        """Empty if there are none. The side files, among which is the index, must be in the folder."""
        if self.index is None or (folder := self._folder) is None:
            return [] if self.entry is None else part_names(self.entry) if self.gguf_files else [self.entry]
        index = folder / self.index
        shards = sorted(shard.relative_to(folder).as_posix() for shard in set(read_index(index).values()))
        if code := [shard for shard in shards if shard.endswith(".py")]:
            raise CheckpointError(f"{index} names {code[0]!r}, which is no shard of its own.")
        return shards


def _matches(name: str, patterns: Sequence[str]) -> bool:
    return any(fnmatchcase(name, pattern) for pattern in ([patterns] if isinstance(patterns, str) else patterns))
