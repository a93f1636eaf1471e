"""From whatever the user called a model to a folder and its plugin. Imports neither torch nor transformers."""

import hashlib
import logging
import os
import re
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from lmkin import hubs
from lmkin.architecture import NAME_KEY, Architecture
from lmkin.architecture.configs import unknown_mixer
from lmkin.architecture.limits import check_config, stated_context
from lmkin.checkpoints.jsonfile import read_json, read_optional_json
from lmkin.checkpoints.layout import entry_file
from lmkin.checkpoints.reader import Checkpoint
from lmkin.checkpoints.tensor_info import dtype_name
from lmkin.errors import CheckpointError, HubError, LmkinError, PluginError, StorageError, UsageError
from lmkin.gguf import network
from lmkin.gguf.files import is_gguf_name
from lmkin.hookspecs import ChatFormat, ModelSource
from lmkin.host import dispatch
from lmkin.host.dispatch import GUESS_KEY, GUESSED_TEMPLATE_KEY, Entry
from lmkin.host.gguf_folder import folder_for, gguf_in, gguf_target
from lmkin.host.registry import canonical, registry

logger = logging.getLogger(__name__)

Location = str | os.PathLike[str]
SOURCE_OPTIONS = ("model_dir", "hub", "revision", "trust_remote_code")
CHECKED_KEY = "lmkin_checked"
_BESIDE_THE_NETWORK = re.compile(r"^(lmkin_|bigdl_|architectures$|auto_map$|use_cache$)|_token_id$")


@dataclass(frozen=True, kw_only=True)
class ResolvedModel:
    folder: Path
    config: dict[str, Any] = field(repr=False)
    entry: Entry | None = field(default=None, repr=False)
    hub: str | None = None
    model_id: str | None = None
    revision: str | None = None
    weight_bytes: int | None = None
    trust_remote_code: bool = False
    gguf: Path | None = None
    """The file, if the model is one. `folder` is then a temporary one, with the config and tokenizer that it holds."""

    @property
    def model_type(self) -> str | None:
        return self.entry.name if self.entry else None

    def stated(self, key: str) -> Any:
        """A value of the config, which a vision or audio wrapper may leave to its text model's section."""
        text = self.config.get("text_config")
        return text.get(key) if self.config.get(key) is None and isinstance(text, dict) else self.config.get(key)

    @cached_property
    def dtype(self) -> str | None:
        """The table's, else the checkpoint's own. What lmkin saved comes back in the dtype that it was saved in."""
        listed = self.entry.spec.dtype if self.entry else None
        own = dtype_name(self.config.get("dtype") or self.stated("torch_dtype") or self.stated("dtype") or "") or None
        if (
            self.gguf and own == "float16" and self.entry
        ):  # Unlike transformers, llama.cpp keeps float32 between layers.
            own = self.unpacked_dtype
        is_ours = not self.config.keys().isdisjoint((NAME_KEY, GUESS_KEY))
        if listed and own not in (None, listed) and is_ours and entry_file(self.folder):
            # A vendor's config can name another dtype than its weights have, and merging keeps both.
            checkpoint = Checkpoint(self.folder)
            if own in {info.dtype for name, info in checkpoint.tensors.items() if not name.endswith("inv_freq")}:
                return own
        return listed or own

    @property
    def may_overflow_float16(self) -> bool:
        """As its plugin says. Without one, only a config that names float16 shows that the model runs in it."""
        return self.entry.spec.overflows_float16 if self.entry else self.dtype != "float16"

    @property
    def unpacked_dtype(self) -> str:
        """For quantised weights and GGUF files, which do not say what the model runs in."""
        return "float32" if self.may_overflow_float16 else "float16"

    @property
    def may_be_base(self) -> bool:
        """Whether its chat template is a guess, which an export hands on."""
        return bool(self.entry and self.entry.base_twin) or self.config.get(GUESSED_TEMPLATE_KEY) is True

    @cached_property
    def description(self) -> Architecture | str:
        """The network as its plugin describes it, or why there is no description."""
        described, reason = None, "no plugin describes this model as a plain decoder"
        try:
            described = self.entry.ask("describe_decoder", config=self.config) if self.entry else None
        except CheckpointError as error:
            if self.entry and self.entry.implements("model_class"):
                raise
            reason = str(error).removesuffix(".")  # transformers' class decides whether it can follow this config.
        if described is None and (mixer := unknown_mixer(self.config)):
            return f"it has {mixer}, which lmkin does not compute itself"
        return described or reason

    @property
    def architecture(self) -> Architecture | None:
        return None if isinstance(self.description, str) else self.description

    @property
    def description_digest(self) -> str:
        """Stands for the description together with all of the config that bears on the network."""
        keys = sorted((key, value) for key, value in self.config.items() if not _BESIDE_THE_NETWORK.search(key))
        blocks = self.architecture.own_blocks if self.architecture else ()
        return hashlib.sha256(repr((self.description, keys, *blocks)).encode(errors="replace")).hexdigest()

    @cached_property
    def description_is_checked(self) -> bool:
        """Whether the weight files record that this description computes what the family's own class does."""
        if self.architecture is None or not any(self.folder.glob("*.safetensors")):
            return False
        return Checkpoint(self.folder).metadata.get(CHECKED_KEY) == self.description_digest

    @property
    def context_length(self) -> int | None:
        """The most positions that the model takes, if it says."""
        return self.architecture.max_positions if self.architecture else stated_context(self.config)

    @cached_property
    def chat_format(self) -> ChatFormat | None:
        return self.entry.ask("chat_format", model_dir=self.folder) if self.entry else None

    @property
    def config_updates(self) -> dict[str, Any]:
        """What a written copy's config.json must gain to be the same model under any folder name."""
        if self.entry is None or self.entry.spec.generic:
            return {}
        name, twin = self.entry.spec.name, self.entry.base_twin
        updates: dict[str, Any] = {GUESS_KEY: [name, twin]} if twin else {NAME_KEY: name}
        if GUESS_KEY in self.config and not twin:
            updates[GUESS_KEY] = None
        if not self.config.get("model_type") and (model_class := self.entry.ask("model_class")):
            updates["model_type"] = model_class.config_class.model_type  # The Auto classes go by nothing else.
        return updates

    def lora_targets(self) -> list[str]:
        return self.entry.lora_targets() if self.entry else []

    def call(self, hook: str, **arguments: Any) -> Any:
        """Call a hook on the model's plugin, if it has one, then on the host's defaults."""
        if self.entry:
            return self.entry.call(hook, model_dir=self.folder, **arguments)
        return registry().call(None, hook, model_type=self.config.get("model_type"), model_dir=self.folder, **arguments)

    def require_known_type(self) -> None:
        """Refuse a model type that transformers lacks. For a model whose plugin gives no class."""
        from transformers import CONFIG_MAPPING

        config_type = self.config.get("model_type")
        if isinstance(config_type, str) and config_type in CONFIG_MAPPING:
            return
        if self.entry is not None:
            raise PluginError(
                f"transformers does not know the model type {config_type!r}, and the plugin "
                f"{self.entry.plugin.name!r} gives no class for it. It needs a model_class() with @hookimpl."
            )
        raise UsageError(
            f"{self.folder} holds a model of type {config_type!r}, which neither a plugin nor transformers knows. "
            "Upgrade lmkin, or install or write a plugin for it (`lmkin new-plugin`)."
        )

    def needs_remote_code(self) -> bool:
        """Whether only the checkpoint's own code can load it. Raises unless the user allowed that."""
        if self.entry is not None or not self.config.get("auto_map"):
            return False
        from transformers import CONFIG_MAPPING

        if self.config.get("model_type") in CONFIG_MAPPING:
            return False
        if not self.trust_remote_code:
            raise UsageError(
                f"{self.model_id or self.folder} is a {self.config.get('model_type')!r} model, which neither a plugin "
                "nor transformers knows, and it brings its own code. Install or write a plugin for it (`lmkin "
                "new-plugin`), or, if you trust that code, pass trust_remote_code=True (--trust-remote-code)."
            )
        return True


def resolve(
    model: Location,
    *,
    model_dir: Location | None = None,
    hub: str | None = None,
    revision: str | None = None,
    weights: bool = True,
    trust_remote_code: bool = False,
    ownerless_ids: bool = True,
    access: hubs.Access | None = None,
) -> ResolvedModel:
    """Find the model's files, downloading what is missing, and the plugin that owns it."""
    entry, target = locate(model, ownerless_ids=ownerless_ids, hub=hubs.chosen_hub(hub))
    if model_dir is not None:
        if entry is None:
            raise dispatch.unknown_name(str(model), "With a model folder given, the model must be a registered name.")
        target = Path(model_dir).expanduser()
    elif entry and hub is None and not isinstance(target, Path) and _has_config(model):
        raise UsageError(
            f"{model} is both a registered name and a model folder here. Write ./{model} for the folder, or "
            f"{entry.plugin.name}:{entry.spec.name} for the published model."
        )
    if isinstance(target, Path) and (file := gguf_in(target.absolute())):
        return _from_gguf(file, entry, model_id=str(file))
    if isinstance(target, Path):
        folder = target.absolute()
        has_own_format = entry and entry.implements("load_weights") and folder.is_dir() and not entry.spec.config_type
        config = read_optional_json(folder / "config.json") if has_own_format else read_config(folder)
        entry = _owner(entry, config, folder, warn=True)
        return ResolvedModel(folder=folder, config=config, entry=entry, trust_remote_code=trust_remote_code)

    def examine(snapshot: hubs.Snapshot) -> ResolvedModel:
        if snapshot.gguf:
            model_id = f"{snapshot.model_id}/{snapshot.gguf.relative_to(snapshot.folder).as_posix()}"
            source = {"hub": snapshot.hub, "revision": snapshot.revision, "weight_bytes": snapshot.weight_bytes}
            return _from_gguf(snapshot.gguf, entry, model_id=model_id, **source)
        config = read_config(snapshot.folder)
        return ResolvedModel(
            folder=snapshot.folder,
            config=config,
            entry=_owner(entry, config, snapshot.folder, warn=False),
            hub=snapshot.hub,
            model_id=snapshot.model_id,
            revision=snapshot.revision,
            weight_bytes=snapshot.weight_bytes,
            trust_remote_code=trust_remote_code,
        )

    def fetch(chosen: str | None, access: hubs.Access | None) -> hubs.Snapshot:
        return hubs.fetch_model(
            target,
            hub=chosen,
            revision=revision,
            weights=weights,
            access=access,
            wants_code=lambda found: (weights or trust_remote_code) and examine(found).needs_remote_code(),
        )

    try:
        snapshot = fetch(hubs.chosen_hub(hub), access) if entry else hubs.fetch_unlisted(str(model), hub, access, fetch)
    except HubError as error:
        if entry is None and "/" not in str(model):
            raise dispatch.unknown_name(str(model), f"As a hub id: {error}") from error
        raise
    return examine(snapshot)


def _from_gguf(file: Path, named: Entry | None, **source: Any) -> ResolvedModel:
    folder, config = folder_for(file)
    return ResolvedModel(
        folder=folder, config=config, entry=_owner(named, config, folder, warn=True), gguf=file, **source
    )


def resolve_keywords(model: Location, keywords: dict[str, Any], **options: Any) -> ResolvedModel:
    """`resolve`, taking those that say where the model comes from out of the keywords of a loading call."""
    source = {key: keywords.pop(key) for key in SOURCE_OPTIONS if key in keywords}
    if file := keywords.pop("gguf_file", None):  # transformers' way to name one.
        model = f"{os.fspath(model).rstrip('/')}/{file}"
    return resolve(model, **source | options, access=hubs.Access.take_from(keywords))


def locate(
    model: Location, *, ownerless_ids: bool, hub: str | None = None
) -> tuple[Entry | None, Path | dict[str, ModelSource]]:
    """What the user named, without the network: its entry if it is listed, and a folder or its source on each hub."""
    if not isinstance(model, str | os.PathLike):
        raise UsageError(f"The model must be a name, a hub id or a folder, not a {type(model).__name__}.")
    text, path = os.fspath(model), Path(model).expanduser()
    if not isinstance(model, str):
        return None, path
    if entry := dispatch.find_name(text):
        sources = entry.sources()
        if not sources and _has_config(path):
            return None, path
        return entry, _local_source(sources, hub) or sources
    if text and os.path.exists(path):  # noqa: PTH110
        return None, path
    if hubs.split_gguf_id(text)[1] and not os.path.isdir(path.parts[0]):  # noqa: PTH112
        return None, {name: ModelSource(model_id=text) for name in dispatch.HUBS}
    if is_gguf_name(text):
        return None, path
    if not hubs.is_hub_id(text):
        if text.startswith((".", "~")) or os.sep in text:
            return None, path
        raise dispatch.unknown_name(text)
    if entry := dispatch.find_hub_id(text):
        # A name stands for the revision that its plugin pins. An id means the same here as in any other tool.
        sources = {name: replace(source, revision=None) for name, source in entry.sources().items()}
        exact = {name: source for name, source in sources.items() if canonical(source.model_id) == canonical(text)}
        if hub and hub not in sources and exact:  # The user may know of a copy that the plugin does not.
            sources[hub] = ModelSource(model_id=text)
        return entry, _local_source(sources, hub) or (sources if hub or not exact else exact)
    if "/" in text:
        return None, {name: ModelSource(model_id=text) for name in dispatch.HUBS}
    if ownerless_ids:
        return None, {"huggingface": ModelSource(model_id=text)}
    raise dispatch.unknown_name(text)


def _has_config(folder: Location) -> bool:
    return os.path.isfile(Path(folder, "config.json"))  # noqa: PTH113 (Path.is_file raises on over-long names)


def _local_source(sources: dict[str, ModelSource], hub: str | None) -> Path | None:
    for source in [sources[hub]] if hub in sources else sources.values():
        path = Path(source.model_id).expanduser()
        if path.is_dir() or path.is_absolute():
            return path
    return None


def read_config(folder: Path) -> dict[str, Any]:
    if file := gguf_in(folder):
        return network.read_config(file, gguf_target(file))
    if not folder.is_dir():
        raise StorageError(f"{folder} is {'a file, not a model folder' if folder.exists() else 'not there'}.")
    if not (folder / "config.json").is_file():
        if (folder / "adapter_config.json").is_file():
            raise CheckpointError(
                f"{folder} holds an adapter, not a model. Run it with `lmkin chat BASE --adapter {folder}`, or make a "
                f"model of it with `lmkin merge BASE {folder} OUT`."
            )
        raise CheckpointError(f"{folder} has no config.json, so it is not a model folder.")
    check_config(config := read_json(folder / "config.json"), folder / "config.json")
    return config


def _owner(named: Entry | None, config: dict[str, Any], folder: Path, *, warn: bool) -> Entry | None:
    if named is None:
        dispatch.say_what_was_assumed(found_entry := dispatch.identify(config, folder), folder)
        return found_entry
    expected, found = named.spec.config_type, config.get("model_type")
    if expected not in (None, found):
        raise CheckpointError(
            f"{folder} holds a {found!r} model, but {named.name} is a {expected!r} model. Leave the name out to have "
            "the folder recognised from its files."
        )
    if warn:
        _warn_of_another_network(named, config, folder)
    return named


def _warn_of_another_network(named: Entry, config: dict[str, Any], folder: Path) -> None:
    try:
        seen = dispatch.identify(config, folder)
        if seen is None or seen.spec.generic or seen.plugin is not named.plugin:
            return
        answers = [
            (e.ask("describe_decoder", config=config), e.ask("chat_format", model_dir=folder)) for e in (seen, named)
        ]
    except LmkinError:
        return  # The files cannot tell, which is what the name is for.
    if answers[0] != answers[1]:
        logger.warning("%s looks like %s, which works differently. Loading it as %s.", folder, seen.name, named.name)


def lora_targets(model_type: Location) -> list[str]:
    """The modules that LoRA adapts by default. Empty, for all linear layers, if no plugin says."""
    entry, _ = locate(model_type, ownerless_ids=False)
    return entry.lora_targets() if entry else resolve(model_type, weights=False).lora_targets()
