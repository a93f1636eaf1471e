"""Which jobs work for a model, and why not the others, going by its config. For a name, nothing imports torch."""

from collections import defaultdict
from dataclasses import dataclass

from lmkin.architecture import Architecture
from lmkin.engine.coverage import why_not_covered
from lmkin.errors import LmkinError, PluginError
from lmkin.export.targets import choose_target, is_stock
from lmkin.hookspecs import ExportMapping
from lmkin.host import dispatch
from lmkin.host.resolve import ResolvedModel
from lmkin.loading.trust import trusted_network

EVERY_MODEL = ("chat", "batch", "serve", "tune", "merge", "quantize", "eval")
"""These need no description of the network."""

_SAMPLE = {
    "vocab_size": 256,
    "hidden_size": 256,
    "intermediate_size": 256,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "max_position_embeddings": 4096,
}


@dataclass(frozen=True)
class Verdict:
    works: bool
    detail: str = ""
    """What the model is exported as, or why the job does not work."""

    def __str__(self) -> str:
        return f"no: {self.detail}" if not self.works else f"yes, as {self.detail}" if self.detail else "yes"


@dataclass(frozen=True)
class Jobs:
    """Those that depend on the network."""

    fast_path: Verdict
    gguf: Verdict
    transformers: Verdict


def jobs_for_name(entry: dispatch.Entry) -> Jobs | None:
    """Going by the family's usual config. `None` if only the model's own can tell."""
    sample = {**_SAMPLE, **(entry.ask("sample_config") or {})}
    config = {"model_type": entry.spec.config_type, "text_config": sample, **sample}  # For a wrapper too.
    try:
        described = entry.ask("describe_decoder", config=config)
    except LmkinError:
        return None
    return _jobs(entry, described, config) if described else _none(entry, "its plugin describes no plain decoder")


def jobs_for_config(resolved: ResolvedModel) -> Jobs:
    """For a model whose weights are not here."""
    network = trusted_network(resolved)
    if resolved.entry is None or isinstance(network, str):
        return _none(resolved.entry, str(network))
    return _jobs(resolved.entry, network, resolved.config)


def _mapping(entry: dispatch.Entry | None) -> ExportMapping:
    return (entry and entry.ask("export_mapping")) or ExportMapping()


def _none(entry: dispatch.Entry | None, reason: str) -> Jobs:
    export = Verdict(False, _mapping(entry).refusal or reason)
    return Jobs(Verdict(False, reason), export, export)


def _jobs(entry: dispatch.Entry, architecture: Architecture, config: dict[str, object]) -> Jobs:
    mapping = _mapping(entry)

    def export(to: str) -> Verdict:
        if mapping.refusal:
            return Verdict(False, mapping.refusal)
        if to == "transformers" and is_stock(entry):
            return Verdict(True, str(config.get("model_type")))
        try:
            target = choose_target(architecture, mapping, to, entry.name)
        except LmkinError as error:
            return Verdict(False, str(error))
        if to == "gguf" and mapping.normalizes:
            return Verdict(False, "llama.cpp cannot normalise text as it does. To accept that, pass --allow-other-ids.")
        return Verdict(True, target.name)

    lacking = why_not_covered(architecture)
    return Jobs(Verdict(not lacking, lacking), export("gguf"), export("transformers"))


def jobs_by_family() -> dict[str, dict[str, Jobs]]:
    """For each family, the jobs of each of its names."""
    families: dict[str, dict[str, Jobs]] = defaultdict(dict)
    for entry in dispatch.entries():
        if (jobs := jobs_for_name(entry)) is None:
            raise PluginError(f"{entry.name} needs a sample_config() that its describe_decoder() can read.")
        families[entry.spec.family or entry.plugin.name][entry.spec.name] = jobs
    return families
