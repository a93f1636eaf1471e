"""A peft adapter's tensors, sorted by what they are for, under every spelling that peft has used."""

import re
from dataclasses import dataclass, field
from pathlib import Path

from lmkin.adapters import swift
from lmkin.adapters.fields import Fields
from lmkin.adapters.lora_config import CONFIG_FILE, LoraSettings, read_start
from lmkin.adapters.merged import refuse_second_use
from lmkin.adapters.record import check_base, read_record
from lmkin.checkpoints.layout import PEFT_FILES, entry_file
from lmkin.checkpoints.reader import Checkpoint
from lmkin.errors import CheckpointError, UsageError
from lmkin.weights.tensor import LazyTensor, stored

_WRAPPERS = re.compile(r"(?<![^.])(_orig_mod|_fsdp_wrapped_module|_checkpoint_wrapped_module)\.")
_PREFIX = re.compile(r"^(module\.)?(base_model\.model\.)*")
# A raw state dict also has the adapter's name after the role.
_NAME = r"(?:\.(?P<name>(?!weight$|bias$)[^.]+))?"
_LORA = re.compile(
    rf"(?P<module>.+)\.lora_(?P<role>A|B|embedding_A|embedding_B|magnitude_vector){_NAME}(?:\.(?P<leaf>weight|bias))?"
)
_TOKENS = re.compile(rf"(?P<module>.+)\.token_adapter\.trainable_tokens_delta{_NAME}")
_TRAINING_STATE = re.compile(r"\.(lora_velora_\w+|lora_monteclora_sampler|trainable_tokens_original)(\.|$)")
_BASE_MARKERS = re.compile(r"\.(base_layer|original_module|token_adapter)(?=\.|$)")


@dataclass
class LoraModule:
    path: str
    depth: int
    """How many other LoRA wrappers enclose this one, as when several parameters of one module are adapted."""
    inside_attention: bool
    tensors: dict[str, LazyTensor] = field(default_factory=dict)
    """By role: `A`, `B`, `B.bias`, `embedding_A`, `embedding_B`, `magnitude_vector`."""

    @property
    def label(self) -> str:
        return next(iter(self.tensors.values())).label


class PeftAdapter:
    """An adapter of any kind that changes weights, for whoever runs or merges it. Opening reads no tensor."""

    def __init__(self, folder: Path) -> None:
        inner = swift.config_folder(folder)
        if not (inner / CONFIG_FILE).is_file():
            unfinished = " Its run is unfinished: finish it with --resume, or give one of its checkpoints."
            way_out = unfinished if (folder / "lmkin_run.json").is_file() else ""
            raise CheckpointError(f"{folder} has no {CONFIG_FILE}, so it is not an adapter.{way_out}")
        self.folder, self.settings, self.record = folder, Fields(inner / CONFIG_FILE), read_record(folder)
        swift.as_peft_fields(self.settings)
        self.start = read_start(self.settings)
        self.tensors = stored(Checkpoint(inner, PEFT_FILES))
        for extra in swift.extra_state_folders(folder):
            self.tensors |= stored(Checkpoint(extra, PEFT_FILES))
        if not self.tensors:
            raise CheckpointError(
                f"the adapter in {folder} is empty: it holds no tensors. DeepSpeed, FSDP and a patched state_dict can "
                "cause this; save it again from the gathered model"
            )

    def check_base(self, folder: Path) -> None:
        """Refuse a model that the adapter is known not to belong on. A plugin's own format tells nothing."""
        if entry_file(folder) is not None:
            refuse_second_use(self.folder, self.tensors, base := Checkpoint(folder))
            if self.record:
                check_base(self.record, base)


class LoraAdapter(PeftAdapter):
    """A LoRA that is a change of weights and nothing else, with its tensors sorted."""

    def __init__(self, folder: Path) -> None:
        super().__init__(folder)
        self.config = LoraSettings(self.settings)
        self.modules: dict[str, LoraModule] = {}
        self.tokens: dict[str, LazyTensor] = {}
        self.copies: dict[str, LazyTensor] = {}
        """Tensors of modules saved whole, which the live model uses in place of the base's."""
        self.overwrites: dict[str, LazyTensor] = {}
        """Tensors that are loaded into the base's own, and so reach everything tied to them."""
        names = {self._sort(key, source) for key, source in self.tensors.items()} - {None}
        if len(names) > 1:
            raise UsageError(f"{folder} holds several adapters ({', '.join(sorted(map(str, names)))}); save one alone")
        if not self.modules and not self.tokens:
            raise CheckpointError(f"the adapter in {folder} is empty: none of its tensors belongs to a LoRA layer")

    def _sort(self, key: str, source: LazyTensor) -> str | None:
        """File a tensor, and return the adapter name in its key."""
        key = bare_key(key)
        if 0 in source.shape:
            raise CheckpointError(f"{source.label} is empty: the adapter was saved without gathering its shards")
        if _TRAINING_STATE.search(key):
            return None
        if match := _LORA.fullmatch(key):
            if not source.is_float:
                raise CheckpointError(f"{source.label} has dtype {source.dtype}, not a floating-point one")
            raw = match["module"]
            depth = len(re.findall(r"\.base_layer(?=(?:\.base_layer)*$)", raw))
            module = LoraModule(_BASE_MARKERS.sub("", raw), depth, raw.endswith(".base_layer.out_proj"))
            role = match["role"] + (".bias" if match["leaf"] == "bias" else "")
            _put(self.modules.setdefault(raw, module).tensors, role, source)
            return match["name"]
        if match := _TOKENS.fullmatch(key):
            _put(self.tokens, match["module"], source)
            return match["name"]
        if ".lora_" in key:
            raise UsageError(f"{source.label} belongs to a kind of LoRA that cannot be merged")
        name = _BASE_MARKERS.sub("", key)
        if ".modules_to_save." in name:
            # peft saves an embedding that is trained whole under both spellings.
            self.copies.setdefault(re.sub(r"\.modules_to_save(\.default)?\.", ".", name), source)
        elif name == key and self.config.saves_whole(key.rpartition(".")[0]):
            self.copies[name] = source
        else:
            self.overwrites[name] = source
        return None


def bare_key(key: str) -> str:
    """`key` without what peft and training wrappers put around the model's own names."""
    return _PREFIX.sub("", _WRAPPERS.sub("", key), count=1)


def _put(table: dict[str, LazyTensor], key: str, source: LazyTensor) -> None:
    if key in table:
        raise UsageError(f"{source.label} and {table[key].label} are for the same place; save one adapter alone")
    table[key] = source
