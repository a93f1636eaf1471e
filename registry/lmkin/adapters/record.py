"""`lmkin_adapter.json`: which base an adapter was trained on, and how that base was quantised."""

import dataclasses
import logging
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from lmkin.checkpoints.fingerprint import fingerprint
from lmkin.checkpoints.jsonfile import read_json, write_json
from lmkin.checkpoints.provenance import Provenance, is_converted
from lmkin.checkpoints.reader import Checkpoint
from lmkin.checkpoints.tensor_info import FLOAT_DTYPES
from lmkin.errors import CheckpointError, UsageError, from_a_newer_lmkin
from lmkin.gguf.files import is_gguf_name
from lmkin.host import dispatch
from lmkin.host.registry import canonical
from lmkin.host.resolve import Location, ResolvedModel, locate, read_config, resolve

RECORD_FILE = "lmkin_adapter.json"
FORMAT_VERSION = 1
QUANT_METHODS = ("none", "nf4", "fp4", "int8")

logger = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class BaseQuantization:
    """What bitsandbytes did to the base as it was loaded for training."""

    method: str = "none"
    double_quant: bool = True
    block_size: int = 64
    dtype: str | None = None
    """The dtype that the base was loaded in, before any quantising."""
    float_modules: tuple[str, ...] | None = None
    """Full paths, in the base model, of all linear layers that stayed float. `None`: those that transformers spares."""


@dataclass(frozen=True, kw_only=True)
class AdapterRecord:
    model_type: str | None = None
    hub: str | None = None
    model_id: str | None = None
    revision: str | None = None
    fingerprint: str | None = None
    quantization: BaseQuantization = field(default_factory=BaseQuantization)


def write_record(folder: str | Path, record: AdapterRecord) -> None:
    base = dataclasses.asdict(record)
    quantization = base.pop("quantization")
    write_json(
        Path(folder, RECORD_FILE), {"format_version": FORMAT_VERSION, "base": base, "quantization": quantization}
    )


def read_record(folder: str | Path) -> AdapterRecord | None:
    """The record in an adapter's folder, or `None` if it has none."""
    path = Path(folder, RECORD_FILE)
    if not path.exists():
        return None
    data = read_json(path)
    if (version := data.get("format_version")) != FORMAT_VERSION:
        if type(version) is int and version > FORMAT_VERSION:
            raise from_a_newer_lmkin(path, f"format_version {version}")
        raise CheckpointError(f"{path} has no valid format_version")
    base, quantization = (data.get(key, {}) for key in ("base", "quantization"))

    known = {one.name for one in dataclasses.fields(BaseQuantization)}
    if isinstance(quantization, dict) and (unknown := quantization.keys() - known):
        raise from_a_newer_lmkin(path, f"the quantization setting {min(unknown)!r:.40}")

    def checked(section: object, key: str, valid: Any) -> dict[str, Any]:
        if not isinstance(section, dict):
            raise CheckpointError(f"{path}: base and quantization must be objects")
        if section.get(key) is None:
            return {}
        if not valid(section[key]):
            if key in ("method", "dtype") and isinstance(section[key], str):
                raise from_a_newer_lmkin(path, f"the {key} {section[key]!r:.40}")
            raise CheckpointError(f"{path}: {key} cannot be {section[key]!r}")
        return {key: tuple(section[key]) if isinstance(section[key], list) else section[key]}

    described: dict[str, Any] = {}
    for key in ("model_type", "hub", "model_id", "revision", "fingerprint"):
        described |= checked(base, key, lambda value: isinstance(value, str))
    return AdapterRecord(
        **described,
        quantization=BaseQuantization(
            **checked(quantization, "method", lambda value: value in QUANT_METHODS),
            **checked(quantization, "double_quant", lambda value: isinstance(value, bool)),
            **checked(quantization, "block_size", lambda value: value in (32, 64, 128, 256, 512, 1024, 2048, 4096)),
            **checked(quantization, "dtype", lambda value: value in tuple(FLOAT_DTYPES)),
            **checked(
                quantization, "float_modules", lambda v: isinstance(v, list) and all(isinstance(n, str) for n in v)
            ),
        ),
    )


def record_of(base: ResolvedModel, its_fingerprint: str | None, quantization: BaseQuantization) -> AdapterRecord:
    return AdapterRecord(
        model_type=None if base.entry and base.entry.base_twin else base.model_type,
        hub=base.hub,
        model_id=base.model_id or str(base.folder),
        revision=base.revision,
        fingerprint=its_fingerprint,
        quantization=quantization,
    )


def check_base(record: AdapterRecord, base: Checkpoint) -> None:
    """Refuse a base whose weights are neither those that the adapter was trained on nor a copy of them."""
    sources = Provenance.of(base).made_from
    if record.fingerprint in (None, *sources) or record.fingerprint == fingerprint(base):
        return
    trained_on = record.model_id or record.model_type or "another model"
    if record.hub:
        trained_on += f" ({record.hub}, revision {record.revision or 'unknown'})"
    name = base.files[0].resolve() if is_gguf_name(base.files[0]) else base.folder
    if is_converted(base) and not sources:
        logger.warning("%s does not say what it was made from, so it cannot be checked against %s", name, trained_on)
        return
    raise UsageError(
        f"wrong base: the adapter was trained on {trained_on}, and the weights in {name} "
        f"{'were made from others' if sources else 'differ from those'}. To use it with this base anyway, remove "
        f'"fingerprint" from the adapter\'s {RECORD_FILE}'
    )


def resolve_base(model: Location, record: AdapterRecord | None, **options: Any) -> ResolvedModel:
    """`resolve` for an adapter's base, where what the user leaves open is as the adapter's record has it.

    One name can mean other weights on another hub or at another time, and a folder may not tell its own name.
    """
    if record is None or options.get("model_dir") is not None:
        return resolve(model, **options)
    entry, target = locate(model, ownerless_ids=options.get("ownerless_ids", True))
    if isinstance(target, Path):
        recorded = dispatch.find_name(record.model_type) if entry is None and record.model_type else None
        if (
            recorded
            and not recorded.spec.generic
            and recorded.spec.config_type == read_config(target).get("model_type")
        ):
            return resolve(recorded.name, **{**options, "model_dir": target})
    elif options.get("hub") in (None, record.hub):
        source = target.get(record.hub or "")
        if source and canonical(source.model_id) == canonical(record.model_id or ""):
            options |= {"hub": record.hub, "revision": options.get("revision") or record.revision}
    return resolve(model, **options)
