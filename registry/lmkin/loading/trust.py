"""Whether the engine may go by a model's description. Only an answer that takes a comparison imports torch."""

from typing import Any

from lmkin.architecture import Architecture
from lmkin.host.resolve import ResolvedModel


def is_trusted(resolved: ResolvedModel) -> bool:
    """Whether the description holds without building a class to compare it with. A GGUF file has none of its own."""
    return bool(resolved.gguf) or resolved.description_is_checked


def _is_tested(resolved: ResolvedModel) -> bool:
    """lmkin's tests compare its own plugins with their classes, also on the keys that only some classes follow."""
    return resolved.entry is not None and resolved.entry.plugin.is_built_in


def trusted_network(resolved: ResolvedModel, built: Any = None) -> Architecture | str:
    """The description, or why the engine may not go by it. `built` is the transformers model, if there is one yet."""
    if isinstance(described := resolved.description, str) or (
        built is None and (_is_tested(resolved) or is_trusted(resolved))
    ):
        return described
    from lmkin.modeling.build import Build
    from lmkin.modeling.description_check import why_untrusted
    from lmkin.modeling.lowbit.examination import why_foreign

    doubt = None if is_trusted(resolved) else why_untrusted(resolved)
    return doubt or why_foreign(Build(resolved).skeleton if built is None else built, described) or described
