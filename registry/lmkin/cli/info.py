"""The info command."""

from __future__ import annotations

from collections import Counter, defaultdict
from math import prod
from pathlib import Path
from typing import TYPE_CHECKING

from lmkin.cli.console import HubOption, ModelArgument, ModelDirOption, RevisionOption
from lmkin.cli.models import print_table
from lmkin.errors import LmkinError
from lmkin.host import dispatch

if TYPE_CHECKING:
    from lmkin.host.resolve import ResolvedModel

Rows = list[tuple[str, str]]


def info(
    model: ModelArgument, hub: HubOption = None, revision: RevisionOption = None, model_dir: ModelDirOption = None
) -> None:
    """Show what a model is, which jobs work for it, how its weights are stored, and whether it is cached."""
    from lmkin import hubs
    from lmkin.checkpoints.layout import entry_file, weight_files
    from lmkin.host.resolve import ResolvedModel, locate, read_config, resolve

    entry, target = locate(model, ownerless_ids=False, hub=hubs.chosen_hub(hub))
    resolved, weight_bytes, sources = None, None, []
    if is_local := model_dir is not None or isinstance(target, Path):
        resolved = resolve(model, model_dir=model_dir, hub=hub)
        cached = f"yes, a local file: {resolved.gguf}" if resolved.gguf else f"yes, a local folder: {resolved.folder}"
    else:
        if entry is None:  # Only its files can say what an unlisted id is.
            resolved = resolve(model, hub=hub, revision=revision, weights=False)
            entry, weight_bytes, hub = resolved.entry, resolved.weight_bytes, resolved.hub
            sources.append((str(resolved.hub), f"{resolved.model_id} ({resolved.revision})"))
        snapshot = hubs.cached_model(target, hub=hubs.chosen_hub(hub), revision=revision)
        if snapshot:
            resolved = ResolvedModel(folder=snapshot.folder, config=read_config(snapshot.folder), entry=entry)
        cached = f"yes, from {snapshot.hub}: {snapshot.folder}" if snapshot else "no"
    entry, stored = resolved.entry if resolved else entry, []
    if resolved and entry_file(resolved.folder):
        files = weight_files(resolved.folder)
        weight_bytes, stored = sum(file.stat().st_size for file in files), [("stored as", _storage(resolved))]

    size = f"{weight_bytes / 1e9:.3g} GB of weights" if weight_bytes else "unknown"
    if entry and entry.spec.parameters and not weight_bytes:
        size = f"about {entry.spec.parameters / 1e9:.3g} billion parameters"
    identity = _identity(model, entry, sources)
    jobs = _jobs(entry, resolved, is_here=bool(stored) or is_local)
    print_table([*identity, ("size", size), *stored, *jobs, ("cached", cached)])


def _identity(model: str, entry: dispatch.Entry | None, sources: Rows) -> Rows:
    if entry is None:
        return [
            ("name", model),
            ("plugin", "none: transformers' own classes"),
            *sources,
            ("LoRA targets", "all linear"),
        ]
    return [
        ("name", entry.name),
        ("description", entry.spec.description or "-"),
        ("family", entry.spec.family or entry.plugin.name),
        ("plugin", f"{entry.plugin.name} ({entry.plugin.origin})"),
        *(sources or [(hub, f"{s.model_id} ({s.revision or 'default branch'})") for hub, s in entry.sources().items()]),
        ("dtype", entry.spec.dtype or "the checkpoint's own"),
        ("LoRA targets", ", ".join(entry.lora_targets()) or "all linear"),
    ]


def _storage(resolved: ResolvedModel) -> str:
    from lmkin.weights.folder import open_weights

    try:
        weights = open_weights(resolved)
    except LmkinError as error:
        return f"unreadable: {error}"
    dtypes: Counter[str] = Counter()
    for tensor in weights.tensors.values():
        dtypes[tensor.dtype] += prod(tensor.shape)
    container = "GGUF" if resolved.gguf else next(iter(weights.checkpoint.tensors.values())).file.suffix.lstrip(".")
    return f"{weights.stored_quant or dtypes.most_common(1)[0][0]} ({container})"


def _jobs(entry: dispatch.Entry | None, resolved: ResolvedModel | None, *, is_here: bool) -> Rows:
    from lmkin.kit import jobs

    general = dict.fromkeys(jobs.EVERY_MODEL, jobs.Verdict(True))
    found: jobs.Jobs | None
    if resolved:
        from lmkin.kit.outlook import jobs_for_folder

        general, found = jobs_for_folder(resolved, has_weights=is_here)
    else:
        found = jobs.jobs_for_name(entry) if entry else None
    by_cause = defaultdict(list)
    for name in jobs.EVERY_MODEL:
        by_cause[general[name].detail].append(name)
    rows = [("jobs", ", ".join(by_cause.pop("", ["none"])))]
    rows += [("refused", f"{', '.join(names)}: {cause}") for cause, names in by_cause.items()]
    if found is None:
        return [*rows, ("fast path, export", "that depends on its config.json, which is not downloaded yet")]
    reason = found.fast_path.detail
    return [
        *rows,
        ("fast path", f"no, the ordinary path: {reason}" if reason else "yes, on a CPU"),
        ("export to gguf", str(found.gguf)),
        ("export to transformers", str(found.transformers)),
    ]
