"""The right to write an output: a lock, a place to work, and an exchange of files that survives a kill.

A run works in one hidden folder, which lies inside the output if that is a folder already, and beside it otherwise:

    lock        held while the run lasts. The system lets go of it if the run is killed
    new/        the result, while it is being written
    kept/       finished steps of a long job, which outlive a kill
    old/        the files that the result replaces
    plan.json   there only while files are being exchanged. Whoever finds it undoes the exchange
"""

import errno
import hashlib
import os
import shutil
from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from filelock import BaseFileLock, FileLock, SoftFileLock, Timeout

from lmkin.checkpoints.jsonfile import read_json, write_json
from lmkin.errors import LmkinError, StorageError, UsageError

WORK_FOLDER = ".lmkin.partial"
# These make a folder look whole, so they leave first and arrive last.
_MARKERS = ("config.json", "adapter_config.json")


class Claim:
    """An output that no other run is writing. `staging` is an empty folder on the same disk."""

    def __init__(self, target: Path, work: Path) -> None:
        self.target, self.staging, self.kept = target, work / "new", work / "kept"
        self._old, self._plan = work / "old", work / "plan.json"

    def contents(self) -> list[Path]:
        """What the output folder holds now."""
        return contents(self.target)

    def publish(self, replaced: Collection[str] = (), *, sync: bool = True) -> None:
        """Move what is staged into the output folder, and take out the entries named in `replaced`.

        Everything else stays, and a staged entry never takes the place of one that is not named.
        Without `sync`, the result is safe from a kill or a full disk, but not from a power cut just after it.
        """
        for file in self.staging.rglob("*") if sync or replaced else ():
            flush(file)
        if not self.target.exists():
            self.staging.rename(self.target)
        else:
            self._exchange(replaced)
        self.staging.mkdir(exist_ok=True)

    def _exchange(self, replaced: Collection[str]) -> None:
        arriving = sorted(self.staging.iterdir(), key=lambda path: path.name in _MARKERS)
        present = {path.name: path for path in self.contents()}
        if taken := [path.name for path in arriving if path.name in present and path.name not in replaced]:
            raise UsageError(f"{self.target / taken[0]} is in the way; move it, or choose another output")
        draft = self._plan.with_suffix(".draft")
        write_json(draft, {path.name: stamp(path) for path in arriving})
        flush(draft)
        self._old.mkdir(exist_ok=True)
        draft.replace(self._plan)
        for name in sorted(present.keys() & set(replaced), key=lambda name: name not in _MARKERS):
            present[name].rename(self._old / name)
        for path in arriving:
            path.rename(self.target / path.name)
        self._plan.unlink()
        remove(self._old)

    def clear(self) -> None:
        """Undo an exchange that was cut short, and remove what is left. This may itself be cut short, and repeated."""
        if self._plan.exists():
            for name, written in sorted(read_json(self._plan).items(), key=lambda item: item[0] not in _MARKERS):
                path = self.target / Path(name).name
                if path.exists() and not (self.staging / path.name).exists() and stamp(path) == written:
                    path.rename(self.staging / path.name)
            leavers = sorted(self._old.iterdir(), key=lambda path: path.name in _MARKERS)
            # Another model may have been put here since the kill, and must not gain the files of this one.
            if not any(os.path.lexists(self.target / path.name) for path in leavers):
                for path in leavers:
                    path.rename(self.target / path.name)
            self._plan.unlink()
        for path in (self.staging, self._old, self._plan.with_suffix(".draft")):
            remove(path)


@contextmanager
def claim(target: str | Path) -> Iterator[Claim]:
    """Keep other runs away from `target`, a file or a folder, until the block ends. Refuses if one is there already.

    What a killed run left is cleared first. An `OSError` within the block becomes a `StorageError`.
    """
    real = real_path(target)
    with explained(target):
        recover(target)
        with _locked(real, real / WORK_FOLDER if real.is_dir() else _beside(real), target) as held:
            held.staging.mkdir()
            yield held


def recover(target: str | Path, *, held: Claim | None = None) -> None:
    """Clear up after a killed run, and refuse if a live one, other than `held`, is writing `target`."""
    real = real_path(target)
    for work in (_beside(real), real / WORK_FOLDER) if real.name else ():
        if work.is_dir() and not (held and held.staging.parent == work):
            with explained(target), _locked(real, work, target):
                pass


@contextmanager
def explained(target: str | Path) -> Iterator[None]:
    try:
        yield
    except LmkinError:
        raise
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT):
            raise StorageError(f"the disk filled up while writing {target}; make room and try again") from error
        raise StorageError(f"cannot write {target}: {error}") from error


def real_path(target: str | Path) -> Path:
    if not str(target).strip():
        raise UsageError("the output path is empty")
    return Path(os.path.realpath(Path(target).expanduser()))


def contents(folder: Path) -> list[Path]:
    """Apart from a run's own work, and from what a fresh disk comes with."""
    entries = folder.iterdir() if folder.is_dir() else ()
    return sorted(path for path in entries if path.name not in (WORK_FOLDER, "lost+found"))


def stamp(path: Path) -> list[int]:
    """Changes when a file is written again, but not when it is moved."""
    status = path.lstat()
    return [status.st_size, status.st_mtime_ns]


def remove(path: Path) -> None:
    with suppress(OSError):
        if path.is_dir() and not path.is_symlink():
            shutil.rmtree(path, ignore_errors=True)
        else:
            path.unlink()


def flush(path: Path) -> None:
    """Without this, a power cut could keep the rename and lose the data."""
    if os.name != "posix":
        return
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):
            raise
    finally:
        os.close(descriptor)


def _beside(real: Path) -> Path:
    name = real.name
    if len(name) > 40:
        name = f"{name[:40]}-{hashlib.sha256(os.fsencode(name)).hexdigest()[:8]}"
    return real.with_name(f".{name}.partial")


@contextmanager
def _locked(real: Path, work: Path, shown: str | Path) -> Iterator[Claim]:
    if work.is_symlink():
        raise StorageError(f"{work} is a link, where lmkin needs a folder of its own to write {shown}; remove it")
    work.mkdir(parents=True, exist_ok=True)
    try:
        lock = _acquire(work / "lock")
    except (Timeout, FileNotFoundError):  # The folder vanishes just as the other run ends.
        raise UsageError(f"another run is still writing to {shown}; wait for it, or choose another output") from None
    with ExitStack() as afterwards:
        afterwards.callback(_release, lock)
        held = Claim(real, work)
        held.clear()
        afterwards.callback(held.clear)
        yield held


def _acquire(path: Path) -> BaseFileLock:
    lock: BaseFileLock = FileLock(path, blocking=False, thread_local=False)
    try:
        lock.acquire()
    except OSError as error:
        if error.errno not in (errno.ENOLCK, errno.ENOTSUP):  # Some network disks have no locks.
            raise
        remove(path)
        lock = SoftFileLock(path.with_name("soft-lock"), blocking=False, thread_local=False)
        lock.acquire()
    return lock


def _release(lock: BaseFileLock) -> None:
    path = Path(lock.lock_file)
    # Removed after its release, the file might be another run's by then. Windows removes it itself.
    if os.name == "posix" and not isinstance(lock, SoftFileLock):
        remove(path)
    lock.release()
    with suppress(OSError):
        path.parent.rmdir()
