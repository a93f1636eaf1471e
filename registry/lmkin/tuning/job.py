"""`lmkin.tune`. Its keywords are the command's flags too, so what is slow to import waits for the call."""

import dataclasses
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from lmkin.errors import UsageError
from lmkin.flags import Flag
from lmkin.host.resolve import SOURCE_OPTIONS, Location
from lmkin.tuning.settings import TuneSettings

if TYPE_CHECKING:
    from lmkin.tuning.training import TuneResult


def tune(
    model: Location,
    data: Location,
    out: Location,
    *,
    resume: Annotated[bool, Flag("Go on from the last checkpoint in OUT.")] = False,
    overwrite: Annotated[bool, Flag("Replace an earlier run in OUT.")] = False,
    model_dir: Location | None = None,
    hub: str | None = None,
    revision: str | None = None,
    trust_remote_code: bool = False,
    **settings: Any,
) -> "TuneResult":
    """Train a LoRA adapter for `model` on `data`, a file of examples or a data set, and save it in the folder `out`.

    `settings` are the flags of `lmkin tune` with underscores, such as `qlora=True` or `max_steps=100`. With `resume`,
    a run in `out` goes on from its last checkpoint; with `overwrite`, it is replaced.
    """
    from lmkin.text.template import clock_stopped_at
    from lmkin.tuning.inputs import Inputs, lacks_weights
    from lmkin.tuning.run_folder import RunFolder

    if not str(out).strip():
        raise UsageError("the output path is empty")
    chosen, folder = _settings(settings), RunFolder(Path(out).expanduser(), resume=resume, overwrite=overwrite)
    folder.check()
    source = {"model_dir": model_dir, "hub": hub, "revision": revision, "trust_remote_code": trust_remote_code}
    inputs = Inputs(model, data, chosen, settings.keys(), source)
    if inputs.start and folder.path.resolve() in (place := inputs.start.folder.resolve(), *place.parents):
        raise UsageError(
            f"--from-adapter {inputs.start.folder} lies in the output, where it would be lost; choose another"
        )

    # Imported late, so that a mistake in the file or the settings is reported at once.
    from lmkin.tuning.training import train

    with clock_stopped_at(folder.started):
        # The examples are checked before gigabytes are downloaded.
        light = inputs.resolve(weights=False)
        plan = inputs.plan(light, folder.version)
        resolved = inputs.resolve(weights=True) if lacks_weights(light) else light
        if resolved.folder != light.folder:
            plan = inputs.plan(resolved, folder.version)
    chosen, start = inputs.settings, inputs.start
    del inputs
    return train(resolved, plan, chosen, folder, start)


def dry_run(model: Location, data: Location, **options: Any) -> str:
    """What `tune` would train on with these options. No weights are downloaded or loaded."""
    from lmkin.tuning.inputs import Inputs

    source = {name: options[name] for name in SOURCE_OPTIONS if name in options}
    settings = {name: value for name, value in options.items() if name not in (*source, "resume", "overwrite")}
    inputs = Inputs(model, data, _settings(settings), settings.keys(), source)

    from lmkin.tuning.preview import describe

    return describe(inputs.plan(inputs.resolve(weights=False)))


def _settings(given: dict[str, Any]) -> TuneSettings:
    names = [field.name for field in dataclasses.fields(TuneSettings)]
    if unknown := sorted(given.keys() - set(names)):
        raise UsageError(f"tune() has no setting {', '.join(unknown)}. It has {', '.join(names)}.")
    return TuneSettings(**given)
