"""What a run starts from: the examples, the base, and perhaps an adapter."""

from collections.abc import Set
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from lmkin.adapters.peft_adapter import LoraAdapter
from lmkin.adapters.record import resolve_base
from lmkin.checkpoints.layout import entry_file, is_complete, weight_files
from lmkin.data.examples import Example, read_examples
from lmkin.data.sources import UnknownFormat, data_path
from lmkin.errors import LmkinError, UsageError
from lmkin.host.resolve import Location, ResolvedModel
from lmkin.hubs import fetch_adapter
from lmkin.text.overlay import with_adapter
from lmkin.tuning.run_folder import FORMAT_VERSION
from lmkin.tuning.settings import TuneSettings

if TYPE_CHECKING:
    from lmkin.tuning.plan import RunPlan


def _read(path: Path, **options: Any) -> list[Example]:
    try:
        return read_examples(path, **options)
    except UnknownFormat as error:  # It may as well be a table with other names, so it is not taken for prose.
        raise UsageError(f'{error} For plain text, write each document as a line of JSON: {{"text": "..."}}') from None


class Inputs:
    """`given` names the settings that the user chose."""

    def __init__(
        self, model: Location, data: Location, settings: TuneSettings, given: Set[str], source: dict[str, Any]
    ) -> None:
        self.settings, self._model, self._source, self._path = settings, model, source, data_path(data)
        read = partial(_read, encoding=settings.encoding, skip_bad=settings.skip_bad, columns=settings.columns)
        self._examples, self._validation = read(self._path), []
        if settings.validation is not None:
            self._validation = read(data_path(settings.validation), splits=("validation", "test", "train"))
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

    def plan(self, resolved: ResolvedModel, run_version: int = FORMAT_VERSION) -> "RunPlan":
        from lmkin.tuning.plan import make_plan

        described = with_adapter(resolved, self.start.folder).as_model(resolved) if self.start else resolved
        return make_plan(described, self._examples, self._path, self.settings, self._validation, run_version)


def lacks_weights(resolved: ResolvedModel) -> bool:
    """Whether a hub still has to be asked for them. A folder's faults are reported when it is loaded."""
    try:
        return resolved.hub is not None and not weight_files(resolved.folder)
    except LmkinError:
        return True
