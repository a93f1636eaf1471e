"""From a name, a hub id or a folder's files to the one plugin that owns the model."""

import difflib
import functools
import logging
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from lmkin.architecture import NAME_KEY
from lmkin.checkpoints.jsonfile import read_optional_json
from lmkin.checkpoints.side_files import TOKENIZER_CONFIG, own_template
from lmkin.errors import LmkinError, PluginError, UsageError
from lmkin.hookspecs import ChatOrBase, ModelSource, ModelSpec
from lmkin.host.registry import Plugin, canonical, registry

logger = logging.getLogger(__name__)

HUBS = ("huggingface", "modelscope")
GUESS_KEY = "lmkin_chat_or_base"
GUESSED_TEMPLATE_KEY = "lmkin_may_be_base"  # In an export, which the names under GUESS_KEY no longer fit.
"""In config.json: the two names that a saved model may have, where its source did not tell them apart."""


@dataclass(frozen=True)
class Entry:
    """A registered model and its plugin."""

    spec: ModelSpec
    plugin: Plugin
    base_twin: str | None = field(default=None, compare=False)
    """The base model that the folder's files fit just as well, if this entry was recognised from them."""

    @property
    def name(self) -> str:
        """The shortest name that means this entry alone."""
        return self.spec.name if _claims(self.spec.name) == [self] else f"{self.plugin.name}:{self.spec.name}"

    def call(self, hook: str, **arguments: Any) -> Any:
        return registry().call(self.plugin.implementation, hook, model_type=self.spec.name, **arguments)

    def ask(self, hook: str, **arguments: Any) -> Any:
        """Like `call`, for hooks that only answer a question: whatever goes wrong in them is the plugin's fault."""
        try:
            return self.call(hook, **arguments)
        except LmkinError:
            raise
        except Exception as error:
            raise PluginError(
                f"The plugin {self.plugin.name!r} failed in {hook}() for {self.spec.name}: {error!r}"
            ) from error

    def implements(self, hook: str) -> bool:
        return hasattr(self.plugin.implementation, hook)

    def sources(self) -> dict[str, ModelSource]:
        answers = {hub: self.ask("resolve_model_id", hub=hub) for hub in HUBS}
        for answer in answers.values():
            if not isinstance(answer, ModelSource | None):
                raise PluginError(
                    f"The plugin {self.plugin.name!r} must give a ModelSource from resolve_model_id(), not {answer!r}."
                )
        return {hub: source for hub, source in answers.items() if source is not None}

    def lora_targets(self) -> list[str]:
        targets = self.ask("lora_targets") or []
        return [targets] if isinstance(targets, str) else list(targets)


def entries() -> list[Entry]:
    return [Entry(spec, plugin) for plugin in registry().plugins.values() for spec in plugin.specs]


def ask_all(hook: str) -> list[Any]:
    """Every working plugin's answer to a hook that concerns no one model."""
    return [answer for plugin in _working() for answer in registry().call(plugin.implementation, hook)]


def _working() -> list[Plugin]:
    return [plugin for plugin in registry().plugins.values() if plugin.problem is None]


def _claims(name: str) -> list[Entry]:
    plugin, _, model = canonical(name).rpartition(":")
    named = (entry for entry in entries() if canonical(entry.spec.name) == model)
    return _preferred([entry for entry in named if plugin in ("", canonical(entry.plugin.name))])


def _preferred(claims: list[Entry]) -> list[Entry]:
    """A built-in name for any folder yields to an outside plugin, which may be older than the built-in family."""
    if all(entry.plugin.is_built_in for entry in claims):
        return claims
    return [entry for entry in claims if not (entry.spec.generic and entry.plugin.is_built_in)]


def _only(claims: list[Entry], what: str) -> Entry | None:
    if len(claims) > 1:
        plugins = " and ".join(repr(entry.plugin.name) for entry in claims)
        choices = " or ".join(repr(entry.name) for entry in claims)
        raise PluginError(
            f"The plugins {plugins} both claim {what}. Ask for {choices}, or name the plugin that you do not want in "
            "LMKIN_DISABLED_PLUGINS."
        )
    return claims[0] if claims else None


def find_name(name: str) -> Entry | None:
    return _only(_claims(name), repr(name))


def find_hub_id(model_id: str) -> Entry | None:
    """The entry that lists this id on some hub. The owner may be left out."""
    wanted = canonical(model_id)
    claims = []
    for entry in entries():
        try:
            ids = [canonical(str(source.model_id)) for source in entry.sources().values()]
        except LmkinError as error:
            logger.warning("%s", error)
            continue
        if any(wanted in (listed, listed.rpartition("/")[2]) for listed in ids):
            claims.append(entry)
    # Two names for one id leave the choice to the files.
    return claims[0] if len(claims) == 1 else None


def identify(config: Mapping[str, Any], folder: Path) -> Entry | None:
    """The entry whose plugin recognises the folder, or `None` if no plugin does."""
    entry = _recognize(config, folder)
    if entry is None or entry.base_twin is None:
        return entry
    # Base or chat decides only the template, so a folder that has its own leaves nothing in doubt.
    if own_template(folder):
        return replace(entry, base_twin=None)
    origin = find_hub_id(name) if "/" in (name := str(config.get("_name_or_path", ""))) else None
    return origin if origin and origin.spec.name in (entry.spec.name, entry.base_twin) else entry


def _recognize(config: Mapping[str, Any], folder: Path) -> Entry | None:
    guess = config.get(GUESS_KEY)
    recorded, twin = guess if isinstance(guess, list) and len(guess) == 2 else (config.get(NAME_KEY), None)
    if isinstance(recorded, str):
        claims = [e for e in _claims(recorded) if e.spec.config_type in (None, config.get("model_type"))]
        if claims:
            return _only([replace(claim, base_twin=twin and str(twin)) for claim in claims], str(folder))
    claims, doubts = [], []
    for plugin in _working():
        try:
            claims += _named_by(plugin, "identify_model", config=dict(config), model_dir=folder)
        except LmkinError as error:
            doubts.append(error)
        except Exception as error:
            logger.warning("The plugin %r failed in identify_model() and was skipped: %r", plugin.name, error)
    specific = [entry for entry in claims if not entry.spec.generic]
    if doubts and not specific:
        raise doubts[0]
    return _only(specific or _preferred(claims), str(folder))


def _named_by(plugin: Plugin, hook: str, **question: Any) -> list[Entry]:
    named = []
    for answer in registry().call(plugin.implementation, hook, **question):
        name, twin = (answer.chat, answer.base) if isinstance(answer, ChatOrBase) else (answer, None)
        matching = [Entry(spec, plugin, twin) for spec in plugin.specs if canonical(spec.name) == canonical(name)]
        if not matching:
            raise LookupError(f"{name!r} is not among its model_specs()")
        named += matching
    return named


def say_what_was_assumed(entry: Entry | None, folder: Path) -> None:
    if entry and entry.base_twin:
        _say_once(folder, entry.name, entry.base_twin)


@functools.cache  # The Auto classes open one folder several times, for its config, its tokenizer and its weights.
def _say_once(folder: Path, chat: str, base: str) -> None:
    logger.warning(
        "The files in %s do not say whether it is a base or a chat model, so it is taken as %s. If it is the base "
        "model, give the name %s, and the folder as model_dir= (--model-dir).",
        *(folder, chat, base),
    )


def identify_tokenizer(folder: Path) -> Entry | None:
    """The entry whose tokenizer the folder has, if only its vendor's code could load that otherwise."""
    settings = read_optional_json(folder / TOKENIZER_CONFIG)
    if not isinstance(named := settings.get("tokenizer_class"), str):
        return None
    question = {"tokenizer_class": named.removesuffix("Fast"), "model_dir": folder}
    claims = [entry for plugin in _working() for entry in _named_by(plugin, "identify_tokenizer", **question)]
    return _only(claims, f"the tokenizer in {folder}")


def unknown_name(name: str, detail: str = "") -> UsageError:
    names = {canonical(entry.spec.name): entry.name for entry in entries()}
    closest = [names[match] for match in difflib.get_close_matches(canonical(name), names, n=3, cutoff=0.4)]
    broken = [plugin.name for plugin in registry().plugins.values() if plugin.problem]
    parts = [
        f"Unknown model {name!r}.",
        f"Closest names: {', '.join(closest)}." if closest else "",
        "Give a name from `lmkin list`, a hub id (owner/name) or a folder.",
        f"These plugins are broken (see `lmkin plugins`): {', '.join(broken)}." if broken else "",
        detail,
    ]
    return UsageError(" ".join(filter(None, parts)))


def list_models() -> list[ModelSpec]:
    """Every model that a plugin offers."""
    return [entry.spec for entry in entries()]
