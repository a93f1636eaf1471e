"""Finding plugins, and keeping a broken one from harming the rest."""

import logging
import os
import threading
from collections.abc import Callable
from dataclasses import dataclass
from importlib.metadata import EntryPoint, entry_points
from typing import Any

import pluggy

from lmkin import hookspecs
from lmkin.errors import PluginError
from lmkin.hookspecs import ModelSpec, hookimpl

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Plugin:
    name: str
    origin: str
    """The distribution and its version, or that it was registered from code."""
    implementation: object = None
    specs: tuple[ModelSpec, ...] = ()
    problem: str | None = None

    @property
    def is_built_in(self) -> bool:
        return self.origin.partition(" ")[0] == "lmkin"


class _Defaults:
    """The host's own answers, for whatever a model's plugin leaves open and for models that have no plugin."""

    @hookimpl(trylast=True)
    def get_tokenizer(self, default: Callable[[], Any]) -> Any:
        return default()

    @hookimpl(trylast=True)
    def load_weights(self, default: Callable[[], Any]) -> Any:
        return default()


_DEFAULTS = _Defaults()


class Registry:
    def __init__(self) -> None:
        self.plugins: dict[str, Plugin] = {}
        self._manager = pluggy.PluginManager("lmkin")
        self._manager.add_hookspecs(hookspecs)
        self._manager.register(_DEFAULTS, name="lmkin.defaults")

    def discover(self) -> None:
        disabled = {name.strip().lower() for name in os.environ.get("LMKIN_DISABLED_PLUGINS", "").split(",")}
        # pluggy's own loader gives up at the first broken plugin.
        for entry in sorted(entry_points(group="lmkin"), key=_host_first):
            name = entry.name if entry.name not in self.plugins else f"{entry.name}@{_distribution(entry)}"
            if name.lower() in disabled:
                continue
            origin = f"{_distribution(entry)} {entry.dist.version if entry.dist else ''}".strip()
            try:
                self.add(entry.load(), name, origin)
            except (Exception, SystemExit) as error:
                problem = _describe(error)
                self.plugins[name] = Plugin(name, origin, problem=problem)
                logger.warning("The plugin %r (%s) is broken and was skipped: %s", name, origin, problem)

    def add(self, implementation: object, name: str, origin: str) -> None:
        if name in self.plugins or self._manager.is_registered(implementation):
            raise PluginError(f"it, or another plugin called {name!r}, is already registered")
        try:
            self._manager.register(implementation, name=name)
            self._manager.check_pending()
            if not self._manager.get_hookcallers(implementation):
                raise PluginError("it implements no hook; mark its functions with @lmkin.hookimpl")
            specs = tuple(spec for answer in self.call(implementation, "model_specs") for spec in answer)
            _check_specs(specs)
        except BaseException:
            if self._manager.is_registered(implementation):
                self._manager.unregister(implementation)
            raise
        self.plugins[name] = Plugin(name, origin, implementation, specs)

    def remove(self, name: str) -> None:
        implementation = self.plugins.pop(name).implementation
        if implementation is not None:
            self._manager.unregister(implementation)

    def call(self, owner: object, hook: str, /, **arguments: Any) -> Any:
        """Call `hook` on one plugin, then on the host's defaults."""
        others = [plugin for plugin in self._manager.get_plugins() if plugin is not owner and plugin is not _DEFAULTS]
        return self._manager.subset_hook_caller(hook, others)(**arguments)


def _distribution(entry: EntryPoint) -> str:
    return entry.dist.name if entry.dist else entry.module


def _host_first(entry: EntryPoint) -> tuple[bool, str, str]:
    """An order that does not depend on sys.path, so that a plugin keeps its name when another one reuses it."""
    return _distribution(entry) != "lmkin", entry.name, _distribution(entry)


def _describe(error: BaseException) -> str:
    message = " ".join(str(error).split())
    return message if isinstance(error, PluginError) else f"{type(error).__name__}: {message}"


def _check_specs(specs: tuple[Any, ...]) -> None:
    seen = set()
    for spec in specs:
        if not isinstance(spec, ModelSpec):
            raise PluginError(f"model_specs() must give ModelSpec objects, not {spec!r}")
        if not isinstance(spec.name, str) or not spec.name or set(spec.name) & set(":/"):
            raise PluginError(f"{spec.name!r} is no model name: a name is a string without ':' or '/'")
        if canonical(spec.name) in seen:
            raise PluginError(f"model_specs() names {spec.name!r} twice")
        seen.add(canonical(spec.name))


def canonical(name: str) -> str:
    return name.strip().lower().replace("_", "-")


_lock = threading.RLock()
_registry: Registry | None = None


def registry() -> Registry:
    """The process's registry, filled from the installed packages on first use."""
    global _registry
    with _lock:
        if _registry is None:
            _registry = Registry()
            _registry.discover()
        return _registry


def register_plugin(plugin: object, name: str | None = None) -> str:
    """Register a module or an object with `@hookimpl` functions, and return the name that it is registered under."""
    name = name or str(getattr(plugin, "__name__", type(plugin).__name__))
    try:
        registry().add(plugin() if isinstance(plugin, type) else plugin, name, "registered from code")
    except Exception as error:
        raise PluginError(f"The plugin {name!r} cannot be registered: {_describe(error)}") from error
    return name


def unregister_plugin(name: str) -> None:
    """Remove the plugin that `register_plugin` registered as `name`."""
    if name not in registry().plugins:
        raise PluginError(f"No plugin is called {name!r}. There are: {', '.join(registry().plugins)}.")
    registry().remove(name)
