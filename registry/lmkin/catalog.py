"""`Catalog`: a table of models that answers the three hooks about names."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from lmkin.hookspecs import ModelSource, ModelSpec, hookimpl


@dataclass(frozen=True, kw_only=True)
class Catalog:
    """For a family whose `model_type` tells all. A model's name is its id without the owner, in lower case."""

    family: str
    generic: Mapping[str, str]
    """For each `model_type`, the name that stands for any folder of it."""
    models: Mapping[str, tuple[str, float]]
    """For each id on Hugging Face, its `model_type` and its billions of parameters."""
    on_modelscope: Callable[[str], str | None] = str
    """The id there, given that on Hugging Face, or `None` if none is known."""
    overflows_float16: bool = False

    @property
    def hooks(self) -> tuple[Callable[..., Any], ...]:
        """To assign to `model_specs, resolve_model_id, identify_model`."""
        return self.model_specs, self.resolve_model_id, self.identify_model

    @hookimpl
    def model_specs(self) -> list[ModelSpec]:
        def spec(name: str, kind: str, description: str, **more: Any) -> ModelSpec:
            more["overflows_float16"] = self.overflows_float16
            return ModelSpec(name=name, description=description, family=self.family, config_type=kind, **more)

        listed = ((name, model_id, *self.models[model_id]) for name, model_id in self._ids.items())
        return [
            *(spec(name, kind, model_id, parameters=billions * 1e9) for name, model_id, kind, billions in listed),
            *(spec(name, kind, f"Any other {kind} model", generic=True) for kind, name in self.generic.items()),
        ]

    @hookimpl
    def resolve_model_id(self, model_type: str, hub: str) -> ModelSource | None:
        if (model_id := self._ids.get(model_type)) and hub == "modelscope":
            model_id = self.on_modelscope(model_id)
        return ModelSource(model_id=model_id) if model_id else None

    @hookimpl
    def identify_model(self, config: Mapping[str, Any]) -> str | None:
        return self.generic.get(str(config.get("model_type")))

    @cached_property
    def _ids(self) -> dict[str, str]:
        return {model_id.rpartition("/")[2].lower(): model_id for model_id in self.models}
