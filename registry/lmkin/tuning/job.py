"""From a file of examples to an adapter."""

import dataclasses
from collections.abc import Set
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from lmkin.adapters.peft_adapter import LoraAdapter
from lmkin.adapters.record import resolve_base
from lmkin.checkpoints.layout import entry_file, is_complete, weight_files
from lmkin.data.examples import read_examples
from lmkin.errors import LmkinError, UsageError
from lmkin.host.resolve import Location, ResolvedModel
from lmkin.hubs import fetch_adapter
from lmkin.text.overlay import with_adapter
from lmkin.text.template import clock_stopped_at
from lmkin.tuning.run_folder import RunFolder
from lmkin.tuning.settings import TuneSettings

if TYPE_CHECKING:
    from lmkin.tuning.plan import RunPlan
    from lmkin.tuning.training import TuneResult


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
) -> "TuneResult":
    """Train a LoRA adapter for `model` on `data`, a file of examples or a data set, and save it in the folder `out`.

    `settings` are the flags of `lmkin tune` with underscores, such as `qlora=True` or `max_steps=100`. With `resume`,
    a run in `out` goes on from its last checkpoint; with `overwrite`, it is replaced.
    """
    if not str(out).strip():
        raise UsageError("the output path is empty")
    chosen, folder = _settings(settings), RunFolder(Path(out).expanduser(), resume=resume, overwrite=overwrite)
    folder.check()
    source = {"model_dir": model_dir, "hub": hub, "revision": revision, "trust_remote_code": trust_remote_code}
    inputs = _Inputs(model, data, chosen, settings.keys(), source)
    if inputs.start and folder.path.resolve() in (place := inputs.start.folder.resolve(), *place.parents):
        raise UsageError(
            f"--from-adapter {inputs.start.folder} lies in the output, where it would be lost; choose another"
        )

    # Imported late, so that a mistake in the file or the settings is reported at once.
    from lmkin.tuning.training import train

    with clock_stopped_at(folder.started):
        # The examples are checked before gigabytes are downloaded.
        light = inputs.resolve(weights=False)
        plan = inputs.plan(light)
        resolved = inputs.resolve(weights=True) if _lacks_weights(light) else light
        if resolved.folder != light.folder:
            plan = inputs.plan(resolved)
    chosen, start = inputs.settings, inputs.start
    del inputs
    return train(resolved, plan, chosen, folder, start)


def dry_run(model: Location, data: Location, settings: dict[str, Any], **source: Any) -> str:
    """What `tune` would train on. No weights are downloaded or loaded."""
    inputs = _Inputs(model, data, _settings(settings), settings.keys(), source)

    from lmkin.tuning.preview import describe

    return describe(inputs.plan(inputs.resolve(weights=False)))


class _Inputs:
    """The examples, and the adapter to start from. `given` names the settings that the user chose."""

    def __init__(
        self, model: Location, data: Location, settings: TuneSettings, given: Set[str], source: dict[str, Any]
    ) -> None:
        self.settings, self._model, self._source, self._path = settings, model, source, Path(data).expanduser()
        read = partial(read_examples, encoding=settings.encoding, skip_bad=settings.skip_bad, columns=settings.columns)
        self._examples, self._validation = read(self._path), []
        if settings.validation is not None:
            self._validation = read(Path(settings.validation).expanduser(), splits=("validation", "test", "train"))
        self.start: LoraAdapter | None = None
        if settings.from_adapter is not None:
            from lmkin.tuning.continuing import settings_for

            self.start = LoraAdapter(fetch_adapter(settings.from_adapter, hub=source.get("hub")))
            self.settings = settings_for(self.start, settings, given)

    def resolve(self, *, weights: bool) -> ResolvedModel:
        record = self.start.record if self.start else None
        resolved = resolve_base(self._model, record, weights=weights, ownerless_ids=False, **self._source)
        if self.start and (entry := entry_file(resolved.folder)) and is_complete(entry):
            self.start.check_base(resolved.folder)
        return resolved

    def plan(self, resolved: ResolvedModel) -> "RunPlan":
        from lmkin.tuning.plan import make_plan

        described = with_adapter(resolved, self.start.folder).as_model(resolved) if self.start else resolved
        return make_plan(described, self._examples, self._path, self.settings, self._validation)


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
