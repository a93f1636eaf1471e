"""Choosing, among the plugins' export targets, one that computes what a model does."""

from collections.abc import Mapping
from typing import Any

from lmkin.architecture import NAME_KEY, Architecture
from lmkin.architecture.decoder import TRAINING_ONLY
from lmkin.errors import PluginError, UsageError
from lmkin.gguf.blocks import far_positions, irregularities, window_refusal
from lmkin.gguf.rotary import rotary_refusal
from lmkin.hookspecs import ExportMapping, ExportTarget
from lmkin.host import dispatch

# Export takes care of these for every target: in the weights, in the context length, or since they concern training.
_ALWAYS = (
    *("tied_head", "normalized_head", "packed_bits", "interleaved", "offset_norms", "grouped_qkv"),
    *("ntk_length", "logn_length", "dynamic", "windows"),
    *TRAINING_ONLY,
)
_NOT_KEPT = ("dtype", "auto_map", "tokenizer_class", NAME_KEY)
_TITLES = {"transformers": "stock transformers", "gguf": "llama.cpp"}


def choose_target(architecture: Architecture, mapping: ExportMapping, to: str, name: str) -> ExportTarget:
    """The one that the family names, else the general one that is made for the most of its features."""
    named = mapping.gguf_type if to == "gguf" else mapping.stock_type
    targets = [target for answer in dispatch.ask_all("export_targets") for target in answer if target.to == to]
    targets = [target for target in targets if target.general or target.name == named]
    targets.sort(
        key=lambda target: (target.name != named, -len(target.needs), bool(target.names), len(target.features))
    )
    able = [target for target in targets if _has_features(target, architecture)]
    possible = [target for target in able if _refusal(target, architecture) is None]
    if possible and named in (None, possible[0].name):
        return possible[0]
    if possible:
        raise PluginError(
            f"The plugin of {name} maps it to {named!r}, which cannot compute it. These can: "
            f"{', '.join(target.name for target in possible)}."
        )
    if able:
        raise UsageError(f"{name} cannot be exported: {_refusal(able[0], architecture)}")
    features = architecture.unimplemented(_ALWAYS).replace("alibi", "ALiBi") or "a plain decoder"
    raise UsageError(
        f"No architecture of {_TITLES[to]} that a plugin offers computes what {name} has ({features}), so an export "
        f"would be another model.{_nearest(targets, architecture)} Run it with lmkin, or try the other format."
    )


def _nearest(targets: list[ExportTarget], architecture: Architecture) -> str:
    """A sentence on what stands in the way, since most of a model's features usually do not."""
    has = _features(architecture)
    gaps = [
        (target.name, has - {*_ALWAYS, *target.features, *target.needs}, {*target.needs} - has) for target in targets
    ]
    if not gaps:
        return ""
    name, lacks, needs = min(gaps, key=lambda gap: len(gap[1]) + len(gap[2]))
    parts = [f"{verb} {', '.join(sorted(names))}" for verb, names in (("lacks", lacks), ("needs", needs)) if names]
    return f" The nearest, {name}, {' and '.join(parts)}."


def is_stock(entry: dispatch.Entry) -> bool:
    """Whether the family runs on transformers' own class, and so is exported to transformers as itself."""
    mapping = entry.ask("export_mapping") or ExportMapping()
    return not entry.implements("model_class") and mapping.stock_type is None


def own_target(architecture: Architecture, config: Mapping[str, Any]) -> ExportTarget:
    """A model's own architecture in transformers, whose settings are its whole config."""
    settings = {key: value for key, value in config.items() if key not in _NOT_KEPT}
    rope = dict(settings.pop("rope_parameters", None) or {})
    if "full_attention" in rope:  # The rest is for version 4, which would silently lose rope_parameters.
        settings["rope_parameters"] = rope
        settings["rope_local_base_freq"] = (rope.get("sliding_attention") or {}).get("rope_theta", 10000.0)
        rope = dict(rope["full_attention"])
    settings |= {key: rope.pop(key) for key in ("rope_theta", "partial_rotary_factor") if key in rope}
    if rope.get("rope_type", rope.get("type", "default")) != "default":
        settings["rope_scaling"] = settings.get("rope_scaling") or rope
    return ExportTarget(
        to="transformers", name=config["model_type"], features=architecture.features(), settings=lambda _: settings
    )


def _features(architecture: Architecture) -> set[str]:
    return architecture.features() | irregularities(architecture)


def _has_features(target: ExportTarget, architecture: Architecture) -> bool:
    return {*target.needs} <= _features(architecture) <= {*_ALWAYS, *target.features, *target.needs}


def _refusal(target: ExportTarget, architecture: Architecture) -> str | None:
    unwritable = rotary_refusal(far_positions(architecture)) if target.to == "gguf" else None
    return unwritable or window_refusal(architecture, target) or target.refusal(architecture)
