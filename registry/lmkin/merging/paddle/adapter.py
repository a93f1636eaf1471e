"""A PaddleNLP LoRA adapter, and the update that each of its layers adds. All matrices here are `[in, out]`."""

import functools
import math
from pathlib import Path
from typing import Any

import torch

from lmkin.adapters.fields import Fields, is_count, is_list_of, is_number
from lmkin.checkpoints.reader import Checkpoint
from lmkin.errors import CheckpointError, UsageError
from lmkin.merging.recipe import Delta, Update
from lmkin.weights.tensor import LazyTensor, stored

CONFIG_FILE = "lora_config.json"
WEIGHT_FILES = ("peft_model.safetensors", "lora_model_state.pdparams")
KNOWN = (
    *("r", "lora_alpha", "rslora", "pissa", "use_mora", "lora_use_mixer", "mixer_num", "enable_lora_list", "head_dim"),
    *("loraga", "target_modules", "tensor_parallel_degree", "scaling", "trainable_modules", "trainable_bias", "dtype"),
    *("lora_dropout", "lora_plus_scale", "use_quick_lora", "merge_weights", "base_model_name_or_path"),
)
REFUSED = {"do_qat": "quantisation-aware training also quantises the activations"}
MORA_BASE = 10000


class PaddleAdapter:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.settings = settings = Fields(folder / CONFIG_FILE)
        settings.refuse(REFUSED, KNOWN)
        degree = settings.get("tensor_parallel_degree", lambda value: type(value) is int, "an integer", 1)
        if degree > 1 or (any(folder.glob("lora_model_state.tp*")) and not (folder / WEIGHT_FILES[1]).exists()):
            raise UsageError(
                f"{folder} holds the pieces of a tensor-parallel run (tensor_parallel_degree {degree}), not a whole "
                "adapter; save it with merge_tensor_parallel=True"
            )
        self.rank = settings.get("r", is_count, "a positive integer", 8)
        self.alpha = settings.get("lora_alpha", is_number, "a number", 8)
        self.pissa, self.mora, self.mixer = (settings.flag(key) for key in ("pissa", "use_mora", "lora_use_mixer"))
        if self.mora and (self.pissa or self.mixer):
            raise UsageError(f"{settings.path} sets use_mora beside pissa or lora_use_mixer, which has no meaning")
        targets = settings.patterns("target_modules")
        single = isinstance(targets, str)
        self.targets = [
            settings.compile("target_modules", target) for target in ([targets] if single else targets or ())
        ]
        self._enabled = self._enabled_parts(single)

        self.tensors = stored(Checkpoint(folder, WEIGHT_FILES))
        self.modules: dict[str, dict[str, LazyTensor]] = {}
        self.replacements: dict[str, LazyTensor] = {}
        for name, source in self.tensors.items():
            module, _, leaf = name.rpartition(".")
            if leaf.startswith("lora_"):
                self.modules.setdefault(module, {})[leaf] = source
            else:
                self.replacements[name] = source
        if not self.modules:
            raise CheckpointError(f"the adapter in {folder} is empty: it holds no LoRA tensors")

    def _enabled_parts(self, single: bool) -> list[Any]:
        def valid(value: Any) -> bool:
            entries = [value] if single else value
            fits = isinstance(entries, list) and len(entries) == len(self.targets)
            return fits and all(flags is None or (is_list_of(flags, bool) and any(flags)) for flags in entries)

        found = self.settings.get("enable_lora_list", valid, "null or a list of flags for each of target_modules")
        return [None] * len(self.targets) if found is None else [found] if single else found

    def is_target(self, module: str) -> bool:
        return any(target.fullmatch(module) for target in self.targets)

    def update(self, module: str, inputs: int, outputs: int, quantized: bool) -> Update:
        """What the layer adds to its weight, without PiSSA's subtraction. Checks the layer's tensors first."""
        tensors, rank = self.modules[module], self.rank
        if self.targets and not self.is_target(module):
            raise UsageError(f"{self.settings.path} does not target {module}, so PaddleNLP would ignore its tensors")
        if self.mora:
            size = int(math.sqrt((inputs + outputs) * rank) + 0.5) // 2 * 2
            self._check(module, {"lora_A": (size, size)})
            return lambda device: Delta(_mora(tensors["lora_A"].floats(device), inputs, outputs))

        flags = next((f for t, f in zip(self.targets, self._enabled, strict=True) if f and t.fullmatch(module)), None)
        # PaddleNLP 3 keeps the key and ignores it, which shows in the shapes.
        if flags and {name: source.shape for name, source in tensors.items()} != _plain_shapes(inputs, rank, outputs):
            return self._partial_update(module, flags, inputs, outputs)

        stabilized = self.settings.flag("rslora") and not quantized
        scale = 1.0 if self.pissa else self.alpha / (math.sqrt(rank) if stabilized else rank)
        rank *= 2 if self.settings.flag("loraga") else 1
        mixers = ["lora_AB"] if self.mixer else []
        if self.mixer and "lora_AB" not in tensors:
            count = self.settings.get("mixer_num", lambda value: is_count(value) and value < 1000, "1 to 999", 1)
            mixers = [f"lora_mixer_{index}" for index in range(count)]
        self._check(module, _plain_shapes(inputs, rank, outputs) | dict.fromkeys(mixers, (rank, rank)))

        def update(device: torch.device) -> Delta:
            left = functools.reduce(torch.mm, (tensors[name].floats(device) for name in ("lora_A", *mixers)))
            return Delta(left * scale, tensors["lora_B"].floats(device))

        return update

    def _partial_update(self, module: str, flags: list[bool], inputs: int, outputs: int) -> Update:
        tensors, rank, parts, enabled = self.modules[module], self.rank, len(flags), sum(flags)
        head = self.settings.get("head_dim", is_count, "a positive integer")
        if head is None or outputs % (parts * head):
            raise UsageError(f"enable_lora_list needs a head_dim that divides each of {parts} parts of {module}")
        self._check(module, {"lora_A": (inputs, enabled * rank), "lora_B": (rank, enabled * outputs // parts)})

        def update(device: torch.device) -> Delta:
            packed = tensors["lora_B"].floats(device).view(rank, -1, enabled, head)
            right = packed.new_zeros(enabled, rank, packed.shape[1], parts, head)
            for index, position in enumerate(position for position, flag in enumerate(flags) if flag):
                right[index, :, :, position] = packed[:, :, index]
            return Delta(tensors["lora_A"].floats(device) * (self.alpha / rank), right.view(enabled * rank, outputs))

        return update

    def _check(self, module: str, shapes: dict[str, tuple[int, int]]) -> None:
        tensors = self.modules[module]
        for name in sorted(tensors.keys() - shapes.keys()):
            raise UsageError(f"{tensors[name].label} does not belong to the layer that {CONFIG_FILE} describes")
        for name, shape in shapes.items():
            if name not in tensors:
                raise CheckpointError(f"the adapter lacks {module}.{name}, which {self.settings.path} calls for")
            if tensors[name].shape != shape or not tensors[name].is_float:
                raise UsageError(
                    f"wrong base: {tensors[name].label} is {tensors[name].dtype} {list(tensors[name].shape)}, and the "
                    f"base with r {self.rank} calls for floats {list(shape)}"
                )


def _plain_shapes(inputs: int, rank: int, outputs: int) -> dict[str, tuple[int, int]]:
    return {"lora_A": (inputs, rank), "lora_B": (rank, outputs)}


def _mora(square: torch.Tensor, inputs: int, outputs: int) -> torch.Tensor:
    """The matrix of MoRA's layer, which cuts its input into chunks, rotates each and multiplies it by `square`."""
    size, device = len(square), square.device
    chunks = math.ceil(inputs / size)
    frequencies = MORA_BASE ** (-torch.arange(0, size, 2, device=device) / size)
    upper, lower = square.chunk(2)
    matrix = square.new_zeros(inputs, chunks * size)
    for chunk in range(chunks):
        cos, sin = (chunk * frequencies).cos()[:, None], (chunk * frequencies).sin()[:, None]
        rotated = torch.cat([cos * upper + sin * lower, cos * lower - sin * upper])
        # The last chunk is filled up with the first inputs.
        rows = torch.arange(chunk * size, (chunk + 1) * size, device=device) % inputs
        matrix[:, chunk * size : (chunk + 1) * size].index_add_(0, rows, rotated)
    return matrix[:, torch.arange(outputs, device=device) % (chunks * size)]
