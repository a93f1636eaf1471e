"""OUT: what a run leaves there, and picking up from it after a kill."""

import logging
import re
import shutil
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from lmkin.checkpoints.atomic import atomic_file, publish_model
from lmkin.checkpoints.claim import Claim, claim, contents, explained
from lmkin.checkpoints.jsonfile import read_json, write_json
from lmkin.checkpoints.model_files import model_entries
from lmkin.errors import CheckpointError, UsageError

logger = logging.getLogger(__name__)

RUN_FILE = "lmkin_run.json"
FORMAT_VERSION = 1
# Written last, so a checkpoint that a kill cut short never has it.
_WHOLE = ".complete"
_ADAPTER_CONFIG = "adapter_config.json"


class RunFolder:
    _claim: Claim

    def __init__(self, path: Path) -> None:
        self.path = path

    def check(self, *, resume: bool, overwrite: bool) -> None:
        """Refuse a folder that holds anything but a run of ours, or a run that would be lost."""
        if resume and overwrite:
            raise UsageError("--resume continues a run and --overwrite discards it; give one of them")
        is_run = (self.path / RUN_FILE).is_file()
        if not is_run and not all(map(_is_hidden_leftover, contents(self.path))):
            raise UsageError(f"{self.path} is not empty, and holds no run of `lmkin tune`; choose another folder")
        if self.path.exists() and not self.path.is_dir():
            raise UsageError(f"the output {self.path} exists and is not a folder")
        if not (resume or overwrite) and (self.checkpoints() or (self.path / _ADAPTER_CONFIG).exists()):
            raise UsageError(
                f"{self.path} holds an earlier run. Continue it with --resume, replace it with --overwrite, "
                "or choose another folder."
            )

    @contextmanager
    def lock(self) -> Iterator[None]:
        """Make the folder, and keep other runs out of it. The system lets go of the lock of a killed run."""
        is_new = not self.path.exists()
        with explained(self.path):
            self.path.mkdir(parents=True, exist_ok=True)
        try:
            with claim(self.path) as self._claim:
                yield
        finally:
            if is_new:
                with suppress(OSError):
                    self.path.rmdir()  # Only if the run ended before it wrote anything.

    def checkpoints(self) -> list[Path]:
        """The whole ones, oldest first."""
        return [folder for folder in self._checkpoint_folders() if (folder / _WHOLE).exists()]

    def checkpoint_to_resume(self, identity: dict[str, Any], steps: int) -> Path | None:
        """The last whole checkpoint, provided that it belongs to the run that `identity` describes."""
        if not (checkpoints := self.checkpoints()):
            logger.warning("%s has no checkpoint to resume from, so the run starts at its beginning", self.path)
            return None
        run = read_json(self.path / RUN_FILE)
        if run.get("format_version") != FORMAT_VERSION or not isinstance(run.get("identity"), dict):
            raise CheckpointError(f"{self.path / RUN_FILE} is damaged, or was written by a newer lmkin")
        changes = [
            f"{name} was {run['identity'].get(name)} and is now {value}" if name.startswith("--") else f"{name} changed"
            for name, value in identity.items()
            if run["identity"].get(name) != value
        ]
        if changes:
            raise UsageError(f"cannot resume {self.path}: {'; '.join(changes)}. Repeat the command that began the run.")
        if steps < _step(checkpoints[-1]):
            raise UsageError(
                f"cannot resume {self.path}: it has made {_step(checkpoints[-1])} steps, more than {steps}"
            )
        if steps != run.get("steps"):
            logger.warning(
                "the run had %s steps and now has %d; the learning rate follows suit", run.get("steps"), steps
            )
        return checkpoints[-1]

    def begin(self, identity: dict[str, Any], steps: int, resumed_from: Path | None) -> None:
        """Claim the folder. An earlier adapter stays until the new one is ready."""
        keep = self.checkpoints() if resumed_from else []
        self._remove(folder for folder in self._checkpoint_folders() if folder not in keep)
        with atomic_file(self.path / RUN_FILE, overwrite=True) as file:
            write_json(file, {"format_version": FORMAT_VERSION, "steps": steps, "identity": identity})

    def seal(self, step: int, complete: Callable[[Path], None]) -> None:
        """Declare a checkpoint whole, and keep one before it in case the disk lost part of it."""
        checkpoint = self.path / f"checkpoint-{step}"
        complete(checkpoint)
        (checkpoint / _WHOLE).touch()
        self._remove(self.checkpoints()[:-2])

    def finish(self, write_adapter: Callable[[Path], None]) -> None:
        """Put the adapter in place. The last checkpoint stays, so that the run can be made longer."""
        write_adapter(self._claim.staging)
        publish_model(self._claim, model_entries(self.path, self._claim.staging))
        self._remove(self.checkpoints()[:-1])

    def _checkpoint_folders(self) -> list[Path]:
        folders = (path for path in self.path.glob("checkpoint-*") if re.fullmatch(r"checkpoint-\d+", path.name))
        return sorted(folders, key=_step)

    @staticmethod
    def _remove(folders: Iterable[Path]) -> None:
        for folder in list(folders):
            (folder / _WHOLE).unlink(missing_ok=True)
            shutil.rmtree(folder, ignore_errors=True)


def _is_hidden_leftover(path: Path) -> bool:
    """What a run leaves if it is killed before its first step."""
    return path.name.startswith(f".{RUN_FILE}")


def _step(checkpoint: Path) -> int:
    return int(checkpoint.name.removeprefix("checkpoint-"))
