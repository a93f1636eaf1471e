"""OUT: what a run leaves there, and picking up from it after a kill."""

import logging
import re
import shutil
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from datetime import datetime
from pathlib import Path
from typing import Any

from lmkin.adapters.lora_config import CONFIG_FILE
from lmkin.checkpoints.atomic import atomic_file, publish_model
from lmkin.checkpoints.claim import Claim, claim, contents, explained
from lmkin.checkpoints.jsonfile import read_json, write_json
from lmkin.checkpoints.model_files import adapter_entries
from lmkin.errors import CheckpointError, LmkinError, UsageError
from lmkin.tuning import seal as sealing

logger = logging.getLogger(__name__)

RUN_FILE = "lmkin_run.json"
FORMAT_VERSION = 2
"""Version 1 cut every long example, and let copies of an example be both trained on and measured."""


class RunFolder:
    _claim: Claim

    def __init__(self, path: Path, *, resume: bool = False, overwrite: bool = False) -> None:
        self.path, self.resume, self._overwrite = path, resume, overwrite
        self.started = datetime.now()
        """When the run began, which is the date that its chat template sees."""
        self.version = FORMAT_VERSION
        if resume:
            with suppress(LmkinError, KeyError, TypeError, ValueError):
                run = read_json(path / RUN_FILE)
                self.version = 1 if run["format_version"] == 1 and self._holds_results() else FORMAT_VERSION
                self.started = datetime.fromisoformat(run["started"])

    def check(self) -> None:
        """Refuse a folder that holds anything but a run of ours, or a run that would be lost."""
        resume, overwrite = self.resume, self._overwrite
        if resume and overwrite:
            raise UsageError("--resume continues a run and --overwrite discards it; give one of them")
        is_run = (self.path / RUN_FILE).is_file()
        if not is_run and not all(map(_is_hidden_leftover, contents(self.path))):
            raise UsageError(f"{self.path} is not empty, and holds no run of `lmkin tune`; choose another folder")
        if self.path.exists() and not self.path.is_dir():
            raise UsageError(f"the output {self.path} exists and is not a folder")
        if not (resume or overwrite) and self._holds_results():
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
        """Those that were written to their end, oldest first."""
        return [folder for folder in self._checkpoint_folders() if sealing.is_sealed(folder)]

    def checkpoints_to_keep(self, identity: dict[str, Any], steps: int) -> list[Path]:
        """With `resume`, the undamaged ones, provided that they belong to the run that `identity` describes.

        Call it under the lock: another run may have come and gone since this one first looked.
        """
        self.check()
        if not self.resume:
            return []
        if self._holds_results():
            self._check_is_same_run(identity, steps)
        if not self.checkpoints():
            logger.warning("%s has no checkpoint to resume from, so the run starts at its beginning", self.path)
            return []
        faults = {folder: sealing.damage(folder) for folder in self._checkpoint_folders()}
        whole = [folder for folder, fault in faults.items() if fault is None]
        unusable = "; ".join(f"{folder.name} cannot be used: {fault}" for folder, fault in faults.items() if fault)
        if not whole:
            raise CheckpointError(
                f"cannot resume {self.path}: {unusable}, and there is no older one. Begin again with --overwrite, or "
                "in another folder with --from-adapter, which keeps the weights."
            )
        if steps < _step(whole[-1]):
            raise UsageError(f"cannot resume {self.path}: it has made {_step(whole[-1])} steps, more than {steps}")
        if unusable:
            logger.warning("%s. Going on from %s.", unusable, whole[-1].name)
        return whole

    def begin(self, identity: dict[str, Any], steps: int, keep: list[Path]) -> None:
        """Claim the folder. An earlier adapter stays until the new one is ready."""
        self._remove(folder for folder in self._checkpoint_folders() if folder not in keep)
        run = {"format_version": self.version, "steps": steps, "started": self.started.isoformat(timespec="seconds")}
        with atomic_file(self.path / RUN_FILE, overwrite=True) as file:
            write_json(file, {**run, "identity": identity})

    def seal(self, step: int, complete: Callable[[Path], None]) -> None:
        checkpoint = self.path / f"checkpoint-{step}"
        complete(checkpoint)
        sealing.seal(checkpoint)

    def best(self, losses: Mapping[int, float]) -> tuple[int, Path] | None:
        """The checkpoint with the lowest of these losses, beside its step."""
        measured = [(_step(folder), folder) for folder in self.checkpoints() if _step(folder) in losses]
        return min(measured, key=lambda found: losses[found[0]], default=None)

    def prune(self, latest: int, losses: Mapping[int, float]) -> None:
        """Keep that many of the latest checkpoints, and the best by `losses`. One cut short gives its room back."""
        keep = [*self.checkpoints()[-latest:], *(self.best(losses) or ())]
        self._remove(folder for folder in self._checkpoint_folders() if folder not in keep)

    def finish(self, write_adapter: Callable[[Path], None]) -> None:
        """Put the adapter in place."""
        write_adapter(self._claim.staging)
        publish_model(self._claim, adapter_entries(self.path, self._claim.staging))

    def _holds_results(self) -> bool:
        return bool(self.checkpoints()) or (self.path / CONFIG_FILE).exists()

    def _check_is_same_run(self, identity: dict[str, Any], steps: int) -> None:
        run = read_json(self.path / RUN_FILE)
        if run.get("format_version") != self.version or not isinstance(run.get("identity"), dict):
            raise CheckpointError(f"{self.path / RUN_FILE} is damaged, or was written by a newer lmkin: upgrade lmkin")
        changes = [
            f"{name} was {run['identity'].get(name)} and is now {value}" if name.startswith("--") else f"{name} changed"
            for name, value in identity.items()
            if run["identity"].get(name) != value
        ]
        if changes:
            raise UsageError(f"cannot resume {self.path}: {'; '.join(changes)}. Repeat the command that began the run.")
        if steps != run.get("steps"):
            logger.warning(
                "the run had %s steps and now has %d; the learning rate follows suit", run.get("steps"), steps
            )

    def _checkpoint_folders(self) -> list[Path]:
        folders = (path for path in self.path.glob("checkpoint-*") if re.fullmatch(r"checkpoint-\d+", path.name))
        return sorted(folders, key=_step)

    @staticmethod
    def _remove(folders: Iterable[Path]) -> None:
        for folder in list(folders):
            (folder / sealing.SEAL).unlink(missing_ok=True)
            shutil.rmtree(folder, ignore_errors=True)


def _is_hidden_leftover(path: Path) -> bool:
    """What a run leaves if it is killed before its first step."""
    return path.name.startswith(f".{RUN_FILE}")


def _step(checkpoint: Path) -> int:
    return int(checkpoint.name.removeprefix("checkpoint-"))
