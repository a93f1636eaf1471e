"""Which of a repository's files to fetch: an allow-list, with no code and one format of weights."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path

from lmkin.checkpoints.layout import INDEX_SUFFIX, MODEL_FILES, PEFT_FILES, read_index
from lmkin.checkpoints.side_files import DOWNLOADED_FILES, SIDE_FOLDERS, matches
from lmkin.errors import CheckpointError


@dataclass(frozen=True)
class Kind:
    """What a repository is expected to hold."""

    noun: str
    configs: tuple[str, ...]
    weights: tuple[str, ...]
    """The names of unsharded weight files, the preferred format first."""


MODEL = Kind("model", ("config.json",), MODEL_FILES)
ADAPTER = Kind(
    "adapter",
    ("adapter_config.json", "lora_config.json"),
    (*PEFT_FILES, "peft_model.safetensors", "lora_model_state.pdparams"),
)


class Selection:
    def __init__(self, kind: Kind, names: Iterable[str], ignore_patterns: Sequence[str]) -> None:
        self.names = {name for name in names if not _matches(name, ignore_patterns)}
        self.has_config = not self.names.isdisjoint(kind.configs)
        candidates = (name for single in kind.weights for name in (single, single + INDEX_SUFFIX))
        self._weights_entry = next((name for name in candidates if name in self.names), None)

    def side_files(self) -> list[str]:
        return sorted(
            name
            for name in self.names
            if name.rpartition("/")[0] in ("", *SIDE_FOLDERS)
            and matches(name, DOWNLOADED_FILES)
            and not name.endswith(".py")
            and (not name.endswith(INDEX_SUFFIX) or name == self._weights_entry)
        )

    def code_files(self) -> list[str]:
        return sorted(name for name in self.names if name.endswith(".py") and "/" not in name)

    def weight_files(self, folder: Path) -> list[str]:
        """Empty if there are none. The side files, among which is the index, must be in `folder`."""
        if self._weights_entry is None or not self._weights_entry.endswith(INDEX_SUFFIX):
            return [self._weights_entry] if self._weights_entry else []
        index = folder / self._weights_entry
        shards = sorted(shard.relative_to(folder).as_posix() for shard in set(read_index(index).values()))
        if code := [shard for shard in shards if shard.endswith(".py")]:
            raise CheckpointError(f"{index} names {code[0]!r}, which is no shard of its own.")
        return shards


def _matches(name: str, patterns: Sequence[str]) -> bool:
    return any(fnmatchcase(name, pattern) for pattern in ([patterns] if isinstance(patterns, str) else patterns))
