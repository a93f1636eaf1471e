"""From a file of examples to an adapter."""

import dataclasses
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lmkin.checkpoints.layout import weight_files
from lmkin.data.examples import read_examples
from lmkin.errors import LmkinError, UsageError
from lmkin.resolve import Location, ResolvedModel, resolve
from lmkin.tuning.run_folder import RunFolder
from lmkin.tuning.settings import TuneSettings


@dataclass(frozen=True, kw_only=True)
class TuneResult:
    folder: Path
    losses: list[float]
    """One for each step, those before a resume included."""
    held_out_loss: float | None


def tune(
    model: Location,
    data: Location,
    out: Location,
    *,
    resume: bool = False,
    overwrite: bool = False,
    model_dir: Location | None = None,
    hub: str | None = None,
    revision: str | None = None,
    trust_remote_code: bool = False,
    **settings: Any,
) -> TuneResult:
    """Train a LoRA adapter for `model` on the examples in the file `data`, and save it in the folder `out`.

    `settings` are the flags of `lmkin tune` with underscores, such as `qlora=True` or `max_steps=100`. With `resume`,
    a run in `out` goes on from its last checkpoint; with `overwrite`, it is replaced.
    """
    chosen, path = _settings(settings), Path(data).expanduser()
    if not str(out).strip():
        raise UsageError("the output path is empty")
    folder = RunFolder(Path(out).expanduser())
    folder.check(resume=resume, overwrite=overwrite)
    examples = read_examples(path, encoding=chosen.encoding, skip_bad=chosen.skip_bad)

    # Imported late, so that a mistake in the file or the settings is reported at once.
    from lmkin.tuning.plan import make_plan
    from lmkin.tuning.training import train

    source: dict[str, Any] = {"model_dir": model_dir, "trust_remote_code": trust_remote_code, "ownerless_ids": False}
    # The examples are checked before gigabytes are downloaded.
    light = resolve(model, hub=hub, revision=revision, weights=False, **source)
    plan = make_plan(light, examples, path, chosen)
    resolved = resolve(model, hub=hub, revision=revision, **source) if _lacks_weights(light) else light
    if resolved.folder != light.folder:
        plan = make_plan(resolved, examples, path, chosen)
    del examples
    history = train(resolved, plan, chosen, folder, resume=resume)
    held_out = [entry["eval_loss"] for entry in history if "eval_loss" in entry]
    return TuneResult(
        folder=folder.path,
        losses=[entry["loss"] for entry in history if "loss" in entry],
        held_out_loss=held_out[-1] if held_out else None,
    )


def dry_run(model: Location, data: Location, settings: dict[str, Any], **source: Any) -> str:
    """What `tune` would train on. No weights are downloaded or loaded."""
    chosen, path = _settings(settings), Path(data).expanduser()
    examples = read_examples(path, encoding=chosen.encoding, skip_bad=chosen.skip_bad)

    from lmkin.tuning.plan import make_plan
    from lmkin.tuning.preview import describe

    return describe(make_plan(resolve(model, weights=False, ownerless_ids=False, **source), examples, path, chosen))


def _lacks_weights(resolved: ResolvedModel) -> bool:
    """Whether a hub still has to be asked for them. A folder's faults are reported when it is loaded."""
    try:
        return resolved.hub is not None and not weight_files(resolved.folder)
    except LmkinError:
        return True


def _settings(given: dict[str, Any]) -> TuneSettings:
    names = [field.name for field in dataclasses.fields(TuneSettings)]
    if unknown := sorted(given.keys() - set(names)):
        raise UsageError(f"tune() has no setting {', '.join(unknown)}. It has {', '.join(names)}.")
    return TuneSettings(**given)
