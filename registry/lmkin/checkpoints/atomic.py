"""Outputs that appear whole or not at all."""

import errno
import os
import re
import secrets
import shutil
import socket
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from lmkin.errors import LmkinError, StorageError, UsageError


def check_target(
    target: str | Path, *, overwrite: bool = False, inputs: Iterable[str | Path] = (), folder: bool = True
) -> Path:
    """The real path of `target`, if it may be written. Call it before slow work; the context managers do so again."""
    if not str(target).strip():
        raise UsageError("the output path is empty")
    real = Path(os.path.realpath(Path(target).expanduser()))
    for given in inputs:
        source = Path(os.path.realpath(given))
        if real == source or (real.exists() and source.exists() and real.samefile(source)):
            raise UsageError(f"the output {target} is the input {given}; choose another place")
        # A folder of links, such as a hub's cache, depends on the folder that they point into.
        linked = [Path(os.path.realpath(file)) for file in source.iterdir()] if source.is_dir() else []
        if real in source.parents or any(real in file.parents for file in linked):
            raise UsageError(f"the output {target} contains the input {given}; choose another place")
        if real.is_file() and real in linked and not folder and _is_model_file(real):
            raise UsageError(f"the output {target} is a file of the input {given}; choose another place")
    if not real.exists():
        return real
    if real.is_dir() != folder:
        raise UsageError(f"the output {target} exists and is {'not ' if folder else ''}a folder")
    if not folder and not real.is_file():
        raise UsageError(f"the output {target} exists and is not a regular file")
    if folder and all(path.name.startswith(f".{real.name[:40]}.partial-") for path in real.iterdir()):
        return real
    if not overwrite:
        state = "is not empty" if folder else "exists"
        raise UsageError(f"the output {target} {state}; choose another, or pass --overwrite (overwrite=True)")
    if any(real == kept or real in kept.parents for kept in (Path.cwd(), Path.home())):
        raise UsageError(f"the output {target} holds your working or home folder, which is never overwritten")
    return real


def check_room(target: str | Path, needed: int) -> None:
    """Refuse now if the disk that will hold `target` has fewer than `needed` bytes free."""
    real = Path(os.path.realpath(Path(target).expanduser()))
    free = shutil.disk_usage(next(place for place in (real, *real.parents) if place.exists())).free
    if free < needed:
        raise StorageError(
            f"not enough disk space for {target}: it needs {needed / 1e6:,.1f} MB, and {free / 1e6:,.1f} MB are free"
        )


@contextmanager
def atomic_folder(
    target: str | Path, *, overwrite: bool = False, inputs: Iterable[str | Path] = (), sync: bool = True
) -> Iterator[Path]:
    """Yield a hidden, empty folder beside `target`, which becomes `target` if the block succeeds.

    `target` must be absent or empty unless `overwrite` is set, and may never be or contain one of `inputs`.
    Without `sync`, the result is safe from a kill or a full disk, but not from a power cut just after it.
    """
    inputs = tuple(inputs)
    real = check_target(target, overwrite=overwrite, inputs=inputs)
    # A mount point cannot be renamed, and renaming the working folder would strand the shell that is in it.
    in_place = os.path.ismount(real) or real == Path.cwd() or (real.is_dir() and not os.access(real.parent, os.W_OK))
    with _staged(real / real.name if in_place else real, target) as staging:
        staging.mkdir()
        yield staging
        for file in staging.rglob("*") if sync else ():
            _sync(file)
        if in_place:
            move_into(staging, real, lambda path: path != staging, "config.json")
        else:
            # Another process may have taken the name meanwhile.
            check_target(target, overwrite=overwrite, inputs=inputs)
            _swap(staging, real)


@contextmanager
def atomic_file(target: str | Path, *, overwrite: bool = False, inputs: Iterable[str | Path] = ()) -> Iterator[Path]:
    """Yield a hidden path beside `target`; the file written there becomes `target` if the block succeeds."""
    inputs = tuple(inputs)
    real = check_target(target, overwrite=overwrite, inputs=inputs, folder=False)
    with _staged(real, target) as staging:
        yield staging
        _sync(staging)
        check_target(target, overwrite=overwrite, inputs=inputs, folder=False)
        staging.replace(real)


@contextmanager
def _staged(real: Path, shown: str | Path) -> Iterator[Path]:
    prefix = f".{real.name[:40]}.partial-{socket.gethostname()[:40]}-"
    staging = real.with_name(f"{prefix}{os.getpid()}-{secrets.token_hex(4)}")
    try:
        real.parent.mkdir(parents=True, exist_ok=True)
        _remove_abandoned(real.parent, prefix)
        yield staging
    except LmkinError:
        raise
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT):
            raise StorageError(f"the disk filled up while writing {shown}; nothing was kept") from error
        raise StorageError(f"cannot write {shown}: {error}") from error
    finally:
        _remove(staging)


def _remove_abandoned(parent: Path, prefix: str) -> None:
    """Clear what killed runs on this machine left for the same target."""
    for path in parent.iterdir():
        match = re.fullmatch(rf"{re.escape(prefix)}(\d{{1,9}})-[0-9a-f]{{8}}", path.name)
        if match and not psutil.pid_exists(int(match[1])):
            _remove(path)


def _swap(staging: Path, real: Path) -> None:
    if not real.exists():
        staging.rename(real)
        return
    old = staging.with_name(staging.name + "-replaced")
    real.rename(old)
    try:
        staging.rename(real)
    except BaseException:
        old.rename(real)
        raise
    _remove(old)


def move_into(staging: Path, folder: Path, is_stale: Callable[[Path], bool], marker: str) -> None:
    """Publish file by file. `marker` is what makes the folder look whole, so it leaves first and arrives last."""
    for old in sorted(filter(is_stale, folder.iterdir()), key=lambda path: path.name != marker):
        _remove(old)
    for new in sorted(staging.iterdir(), key=lambda path: path.name == marker):
        new.replace(folder / new.name)


def _remove(path: Path) -> None:
    with suppress(OSError):
        if path.is_dir() and not path.is_symlink():
            shutil.rmtree(path, ignore_errors=True)
        else:
            path.unlink()


def _sync(path: Path) -> None:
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


def _is_model_file(path: Path) -> bool:
    # A GGUF file beside a checkpoint is an earlier output, not something that the checkpoint needs.
    return path.suffix != ".gguf"
