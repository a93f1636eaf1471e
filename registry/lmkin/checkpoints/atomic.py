"""Outputs that appear whole or not at all, and replace only what the user agreed to lose."""

import filecmp
import logging
import os
import shutil
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from lmkin.checkpoints.claim import Claim, claim, contents, flush, real_path, recover, remove
from lmkin.checkpoints.layout import GGUF_LINK
from lmkin.checkpoints.model_files import holds_model, model_entries
from lmkin.checkpoints.side_files import utf8_path
from lmkin.errors import StorageError, UsageError

logger = logging.getLogger(__name__)


def check_target(
    target: str | Path,
    *,
    overwrite: bool = False,
    inputs: Iterable[str | Path] = (),
    folder: bool = True,
    adding: bool = False,
) -> Path:
    """The real path of `target`, if it may be written. Call it before slow work; the context managers do so again.

    With `adding`, the caller decides which of the folder's files stay.
    """
    real = real_path(target)
    _refuse_inputs(real, target, inputs, folder)
    if folder and real.suffix.lower() == ".gguf" and not real.is_dir():
        raise UsageError(
            f"the output {target} is named like a GGUF file, but would be a folder. Choose another name, or write a "
            "GGUF file with `lmkin export MODEL OUT.gguf --to gguf`, which also takes --low-bit and --size"
        )
    recover(target)
    _refuse_loss(real, target, overwrite or adding, folder)
    if folder and not adding:
        _refuse_other_work(real, target, model_entries(real))
    return real


def check_room(target: str | Path, needed: int) -> None:
    """Refuse now if the disk that will hold `target` has fewer than `needed` bytes free."""
    real = real_path(target)
    free = shutil.disk_usage(next(place for place in (real, *real.parents) if place.exists())).free
    if free < needed:
        raise StorageError(
            f"not enough disk space for {target}: it needs {needed / 1e6:,.1f} MB, and {free / 1e6:,.1f} MB are free"
        )


@contextmanager
def atomic_folder(
    target: str | Path, *, overwrite: bool = False, inputs: Iterable[str | Path] = (), sync: bool = True
) -> Iterator[Path]:
    """Yield a hidden, empty folder, whose files appear in `target` if the block succeeds.

    `target` must be absent or empty, both now and then, and may never be or contain one of `inputs`. With
    `overwrite`, the files of an earlier model are replaced, and the rest stays.
    """
    real = check_target(target, overwrite=overwrite, inputs=inputs)
    with claim(target) as held:
        yield utf8_path(held.staging)
        _refuse_loss(real, target, overwrite, folder=True)
        _refuse_other_work(real, target, replaced := model_entries(real, held.staging))
        publish_model(held, replaced, sync=sync)


def publish_model(held: Claim, replaced: Collection[str], *, sync: bool = True) -> None:
    """Like `Claim.publish`, but where the folder has its own README, licence or the like, that one stays."""
    recover(held.target, held=held)  # The folder may have been made, and claimed, since this run began.
    for own in held.contents():
        staged = held.staging / own.name
        if own.name not in replaced and own.is_file() and staged.is_file():
            if not filecmp.cmp(own, staged, shallow=False):
                logger.warning("%s was left as it is, though the model comes with another file of that name.", own)
            remove(staged)
    held.publish(replaced, sync=sync)


@contextmanager
def atomic_file(target: str | Path, *, overwrite: bool = False, inputs: Iterable[str | Path] = ()) -> Iterator[Path]:
    """Yield a hidden path; the file written there becomes `target` if the block succeeds."""
    real = check_target(target, overwrite=overwrite, inputs=inputs, folder=False)
    with claim(target) as held:
        staged = held.staging / real.name
        yield staged
        flush(staged)
        _refuse_loss(real, target, overwrite, folder=False)
        staged.replace(real)


def not_empty(target: str | Path, reason: str = "is not empty") -> UsageError:
    return UsageError(f"the output {target} {reason}; choose another, or pass --overwrite (overwrite=True)")


def _refuse_inputs(real: Path, target: str | Path, inputs: Iterable[str | Path], folder: bool) -> None:
    for given in inputs:
        source = Path(os.path.realpath(given))
        if real == source or (real.exists() and source.exists() and real.samefile(source)):
            raise UsageError(f"the output {target} is the input {given}; choose another place")
        # A folder of links, such as a hub's cache, depends on the folder that they point into.
        linked = [Path(os.path.realpath(file)) for file in source.iterdir()] if source.is_dir() else []
        if real in source.parents or any(real in file.parents for file in linked):
            raise UsageError(f"the output {target} contains the input {given}; choose another place")
        # A GGUF file beside a checkpoint is an earlier output, not something that the checkpoint needs.
        is_needed = real.suffix != ".gguf" or (source / GGUF_LINK).is_symlink()
        if real.is_file() and real in linked and not folder and is_needed:
            raise UsageError(f"the output {target} is a file of the input {given}; choose another place")


def _refuse_loss(real: Path, target: str | Path, overwrite: bool, folder: bool) -> None:
    if not real.exists():
        return
    if real.is_dir() != folder:
        raise UsageError(f"the output {target} exists and is {'not ' if folder else ''}a folder")
    if not folder and not real.is_file():
        raise UsageError(f"the output {target} exists and is not a regular file")
    if not overwrite and (not folder or contents(real)):
        raise not_empty(target) if folder else not_empty(target, "exists")


def _refuse_other_work(real: Path, target: str | Path, replaced: Collection[str]) -> None:
    """An adapter, a tokenizer or a project's own config.json is no earlier result, whatever its files are called."""
    if replaced and not holds_model(real):
        raise UsageError(
            f"the output {target} holds no model, so --overwrite does not replace its "
            f"{', '.join(sorted(replaced)[:5])}; choose another place, or move them away"
        )
