"""From a peft adapter and the skeleton of its model to a plan.

The planner retraces what happens to the live model: the base is loaded, perhaps quantised, and tied; the adapter's
whole tensors are loaded; LoRA layers and trainable tokens go on top. `output` then gives each its stored name.
"""

import functools
import logging
import re
from dataclasses import replace

from lmkin.adapters.lora_config import REBUILT_STARTS
from lmkin.adapters.peft_adapter import LoraAdapter, LoraModule
from lmkin.adapters.record import BaseQuantization
from lmkin.errors import CheckpointError, UsageError
from lmkin.merging.completeness import refuse_missing
from lmkin.merging.misfits import Misfit, no_place, skipped_target, wrong_shape
from lmkin.merging.peft.output import LiveTensors
from lmkin.merging.peft.rounding import round_trip
from lmkin.merging.peft.skeleton import Skeleton, out_of_wrapper
from lmkin.merging.peft.updates import bias_update, expert_rows, expert_update, in_window, lora_update, residual
from lmkin.merging.recipe import MergePlan, Recipe, main_dtype, same_values
from lmkin.weights.encoding import Weights
from lmkin.weights.tensor import LazyTensor, resized, transposed, zeros

logger = logging.getLogger(__name__)


class PeftPlanner:
    def __init__(self, base: Weights, skeleton: Skeleton, adapter: LoraAdapter, quantization: BaseQuantization) -> None:
        self.base, self.skeleton, self.adapter, self.quantization = base, skeleton, adapter, quantization
        self.config = adapter.config
        self.slots = {**skeleton.legacy, **skeleton.slots}
        self.recipes = {name: Recipe.of(base.tensors[slot.stored]) for name, slot in self.slots.items() if slot.stored}
        """By live name. A stack of experts has none; its parts are among the legacy slots."""
        self.dtype = main_dtype(self.recipes.values())
        self.shared: dict[str, list[str]] = {}
        """The names that really are one tensor in the live model."""
        self.adapted: set[str] = set()
        # Each expert of a stack asks for the same factors, and the experts of a layer are written one after another.
        self._recent = functools.lru_cache(maxsize=4)(lambda update, device: update(device))

    def plan(self) -> MergePlan:
        places = [(module, self._place(module)) for module in self.adapter.modules.values()]
        overwrites, copies = self._locate(self.adapter.overwrites), self._locate(self.adapter.copies)
        tokens = self._token_rows()
        self._dequantize([name for _, name in places])
        self._tie({*overwrites, *copies, *tokens, *(name for _, name in places)})
        for module, name in places:
            if self.config.start in REBUILT_STARTS and not overwrites.keys() & {*self.shared.get(name, [name])}:
                self._rebuild_start(module, name)
        for name, source in overwrites.items():
            for member in self.shared.get(name, [name]):
                self._replace(member, source)
        for name, source in copies.items():
            self._replace(name, source)
            if name in self.recipes:
                self.recipes[name].is_copy = True
        for module, name in places:
            self._add_lora(module, name)
        for name, (ids, source) in tokens.items():
            self._add_tokens(name, ids, source, taken=name in copies or name in self.adapted)
        self._check_base_is_whole()
        self._check_targets()
        self._check_shapes()
        method = "none" if self.base.stored_quant else self.quantization.method
        return LiveTensors(self.base, self.skeleton, self.slots, self.recipes, self.shared).as_plan(method)

    def _no_place(self, label: str) -> Misfit:
        return no_place(label, self.base, self.config.base_name)

    def _find(self, name: str) -> str | None:
        return self.skeleton.locate(name) or (name if name in self.skeleton.legacy else None)

    def _locate(self, tensors: dict[str, LazyTensor]) -> dict[str, LazyTensor]:
        located = {}
        for name, source in tensors.items():
            if (live := self._find(name)) is None:
                raise self._no_place(source.label)
            located[live] = source
        return located

    def _place(self, module: LoraModule) -> str:
        """The live name of the weight that a LoRA layer updates."""
        parameters = [
            name
            for name in (self.skeleton.slots if self.config.target_parameters else ())
            if any(f".{name}".endswith(f".{target}") for target in self.config.target_parameters)
            and self._find(f"{module.path}.{name.rpartition('.')[2]}") == name
        ]
        if module.depth < len(parameters):
            return parameters[-1 - module.depth]
        name = self._find(f"{module.path}.weight") or self._find(f"{module.path}.in_proj_weight")
        if name is None or module.depth or self.slots[name].kind == "other":
            raise self._no_place(module.label)
        tied_on = self.config.ensure_tying and any(name in group for group in self.skeleton.ties)
        if not (tied_on or module.inside_attention or any(map(self.config.may_target, _paths(module, name)))):
            raise Misfit(f"{self.config.path} does not target {module.path}, so peft would ignore {module.label}")
        return name

    def _dequantize(self, targets: list[str]) -> None:
        """Give each linear layer the weight that it had in training."""
        method, kept = self.quantization.method, self.quantization.float_modules
        if self.base.stored_quant:
            for name, recipe in self.recipes.items():
                if recipe.source.computed and self.slots[name].kind == "transposed":
                    recipe.source = transposed(recipe.source)
            return
        if method == "none":
            return
        rearranged = any(slot.quantizable and slot.converted for slot in self.slots.values())
        if rearranged or not self.skeleton.knows_ties or any(name not in self.skeleton.slots for name in targets):
            raise UsageError(
                f"base_quant {method} cannot be applied: which layers of {self.base.name} it took is unknown"
            )
        for name, recipe in self.recipes.items():
            slot, path = self.slots[name], name.removesuffix(".weight")
            if kept is None:
                spared = any(re.match(rf"(?:{key})(\.|$)", path) or path.endswith(key) for key in self.skeleton.spared)
            else:
                spared = any(f".{path}".endswith(f".{key}") for key in kept)
            if slot.quantizable and not spared:
                dtype = self.quantization.dtype or recipe.dtype
                if slot.kind == "transposed":
                    recipe.source = transposed(round_trip(transposed(recipe.source), self.quantization, dtype))
                else:
                    recipe.source = round_trip(recipe.source, self.quantization, dtype)

    def _tie(self, touched: set[str]) -> None:
        for group in self.skeleton.ties:
            present = sorted(
                (name for name in group if name in self.recipes), key=lambda n: n != self.skeleton.embedding
            )
            if not present:
                continue
            first = self.recipes[present[0]]
            # transformers leaves stored tensors apart if their values differ.
            apart = [n for n in present[1:] if touched & {*group} and not same_values(first, self.recipes[n])]
            members = [name for name in group if name not in apart]
            self.shared |= dict.fromkeys(members, members)
            self.recipes |= {name: Recipe.of(first.source) for name in members if name not in present}

    def _recipe(self, name: str, label: str) -> Recipe:
        if name in self.recipes:
            return self.recipes[name]
        if self.slots[name].converted:
            raise UsageError(
                f"{label} cannot be merged: transformers rearranges stored tensors to make {name}, in a way that "
                "lmkin does not undo. Use peft's merge_and_unload"
            )
        raise self._no_place(label)

    def _rebuild_start(self, module: LoraModule, name: str) -> None:
        kind = self.slots[name].kind
        if kind == "embedding":
            return
        quantized = self.base.stored_quant or self.quantization.method != "none"
        if quantized or self.config.replication or kind not in ("linear", "transposed"):
            raise UsageError(
                f"init_lora_weights {self.config.start!r} cannot be rebuilt for {module.path} on a quantised base, "
                "with replicated layers or on a parameter. Save it with path_initial_model_for_weight_conversion"
            )
        rank, scale = self.config.rank_and_scale(*_paths(module, name))
        weight = self._recipe(name, module.label).source
        source = residual(weight, str(self.config.start), rank, scale, kind == "transposed", self.quantization.dtype)
        for member in self.shared.get(name, [name]):
            self.recipes[member].source, self.recipes[member].replaces = source, weight

    def _replace(self, name: str, source: LazyTensor) -> None:
        slot = self.slots[name]
        if source.shape != slot.shape:
            raise wrong_shape(source, slot.shape)
        if slot.kind == "custom" and not self.skeleton.knows_ties and self.base.config.get("tie_word_embeddings", True):
            raise UsageError(f"{source.label} cannot be merged: the code of {self.base.name} may tie it to another")
        for part in slot.parts:
            self._replace(part.stored, expert_rows(source, part))
        if slot.parts:
            return
        if name not in self.recipes and not slot.converted:
            self.recipes[name] = Recipe(source, self.dtype if source.is_float else source.dtype, is_new=True)
            return
        recipe = self._recipe(name, source.label)
        if source.is_float != recipe.source.is_float:
            raise Misfit(f"{source.label} has dtype {source.dtype}, and the base calls for {recipe.dtype}")
        recipe.source, recipe.replaces = source, recipe.replaces or recipe.source

    def _add_lora(self, module: LoraModule, name: str) -> None:
        slot = self.slots[name]
        if name in self.adapted:
            raise UsageError(f"{module.label} is the second LoRA layer for {name}; save one adapter alone")
        self.adapted.add(name)
        self._refuse_special_layer(name, module.label)
        is_parameter = any(f".{name}".endswith(f".{target}") for target in self.config.target_parameters)
        if is_parameter and slot.kind in ("other", "embedding", "transposed") and len(slot.shape) == 2:
            slot = replace(slot, kind="linear")
        if slot.kind == "other":
            raise self._no_place(module.label)
        rank, scale = self.config.rank_and_scale(*([name] if is_parameter else _paths(module, name)))
        if module.inside_attention:
            # peft hands this layer the settings of the attention module around it.
            rank, scale = self.config.rank_and_scale(*(path.rpartition(".")[0] for path in _paths(module, name)))
            scale *= 2 if self.config.doubles_attention_output else 1
        update = lora_update(module, slot, rank, scale, self.config)
        for part in slot.parts:
            self.recipes[part.stored].updates.append(expert_update(functools.partial(self._recent, update), part))
        if slot.parts:
            return
        if slot.window and len(module.tensors) == 2:
            name, first_row = slot.window
            update = in_window(update, first_row, self.slots[name].shape[0])
        recipe = self._recipe(name, module.label)
        if not recipe.source.is_float:
            raise UsageError(f"{recipe.source.label} has dtype {recipe.source.dtype}, which cannot take an update")
        recipe.updates.append(update)
        recipe.magnitude = module.tensors.get("magnitude_vector")
        recipe.outputs_are_columns = slot.kind in ("transposed", "embedding")
        if bias := module.tensors.get("B.bias"):
            bias_name = name.removesuffix("weight") + "bias"
            if bias_name not in self.slots or name.endswith("in_proj_weight"):
                raise UsageError(
                    f"lora_bias cannot be merged: {module.path} has no bias, and its model cannot gain one"
                )
            self._add_missing_biases()
            self._recipe(bias_name, bias.label).updates.append(bias_update(bias, scale))

    def _add_missing_biases(self) -> None:
        """Those that a config switch added to the model for the sake of `lora_bias`."""
        for name, slot in self.slots.items():
            if (
                name.endswith(".bias")
                and name not in self.recipes
                and name.removesuffix("bias") + "weight" in self.recipes
            ):
                self.recipes[name] = Recipe(zeros(slot.shape, self.dtype, name), self.dtype, is_new=True)

    def _refuse_special_layer(self, name: str, label: str) -> None:
        if name == self.skeleton.head and self.skeleton.normalized_head:
            raise UsageError(
                f"{label} cannot be merged: this model normalises the rows of {name}, and peft changes them after or "
                "instead of that, which no stored weight reproduces. Train the head through modules_to_save"
            )
        if self.slots[name].kind == "custom":
            raise UsageError(f"{label} cannot be merged: the layer of {name} may do more than apply its weight")

    def _token_rows(self) -> dict[str, tuple[list[int], LazyTensor]]:
        rows: dict[str, tuple[list[int], LazyTensor]] = {}
        for module, source in self.adapter.tokens.items():
            if (name := self._find(f"{module}.weight")) is None:
                raise self._no_place(source.label)
            ids = self.config.token_ids(module, name.removesuffix(".weight"))
            # A raw state dict repeats the embedding's rows under each module that is tied to it.
            if ids is None and not any(name in group for group in self.skeleton.ties):
                raise Misfit(f"{self.config.path} has no trainable_token_indices for {source.label}")
            rows |= {} if ids is None else {name: (ids, source)}
        listed = len(self.config.tokens) if isinstance(self.config.tokens, dict) else 1
        embedding = self.skeleton.embedding or ""
        group = next((group for group in self.skeleton.ties if embedding in group), [])
        if embedding in rows and all(rows[name][0] == rows[embedding][0] for name in group if name in rows):
            rows = {**dict.fromkeys(group, rows[embedding]), **rows}
        if self.config.tokens and len(rows) < listed:
            raise CheckpointError(f"the adapter lacks rows for the trainable_token_indices in {self.config.path}")
        return rows

    def _add_tokens(self, name: str, ids: list[int], source: LazyTensor, taken: bool) -> None:
        self._refuse_special_layer(name, source.label)
        shape, recipe = self.slots[name].shape, self._recipe(name, source.label)
        if taken:
            raise UsageError(f"{name} has trainable tokens and is also adapted in another way, which peft cannot run")
        if source.shape != (len(ids), *shape[1:]) or not all(0 <= token < shape[0] for token in ids):
            raise Misfit(
                f"wrong base: {source.label} holds rows {list(source.shape)} for {len(ids)} trainable_token_indices "
                f"up to {max(ids, default=0)}, and {name} has shape {list(shape)}"
            )
        if len(set(ids)) < len(ids):
            raise UsageError(f"trainable_token_indices in {self.config.path} lists a token twice")
        if recipe.source.shape[0] < shape[0] and set(ids) >= set(range(recipe.source.shape[0], shape[0])):
            recipe.source = resized(recipe.source, shape[0])
        recipe.token_rows = ids, source

    def _check_base_is_whole(self) -> None:
        """Of another class than the one that was saved, the head may well be absent."""
        is_declared = self.skeleton.model_class in (None, *(self.base.config.get("architectures") or ()))
        absent = [
            name for name in self.skeleton.required if name not in self.recipes and not self.slots[name].converted
        ]
        refuse_missing(self.base, [name for name in absent if is_declared or _without_numbers(name) != name])

    def _check_targets(self) -> None:
        """A layer that the config targets and the adapter skips points to a deeper base, or to lost tensors."""
        kinds = {_without_numbers(name) for name in self.adapted}
        skipped = [
            name
            for name, slot in self.skeleton.slots.items()
            if name.endswith(".weight")
            and slot.kind != "other"
            and name not in self.adapted
            and self.config.surely_targets(name.removesuffix(".weight"))
        ]
        # A tower that training did not load has layers of the adapted names, but in other places.
        adapted_names = {name.split(".")[-2] for name in self.adapted}
        # The config of a wrapper's adapter excludes modules by paths that its text model alone does not have.
        has_own_paths = not out_of_wrapper(self.base, next(iter(self.adapter.modules), ""))
        for name in skipped:
            if _without_numbers(name) in kinds or (has_own_paths and name.split(".")[-2] not in adapted_names):
                raise skipped_target(self.config.path, name.removesuffix(".weight"), self.base)
        for name, recipe in self.recipes.items():
            is_saved = name in self.skeleton.slots and self.config.saves_whole(name.rpartition(".")[0])
            if is_saved and name.endswith(".weight") and not recipe.adapted:
                raise Misfit(f"the adapter lacks {name}, which modules_to_save in {self.config.path} calls for")
        if skipped:
            logger.info("The adapter targets %s, but has no tensors for it; it stays as it is", skipped[0])

    def _check_shapes(self) -> None:
        for name, recipe in self.recipes.items():
            have, want = recipe.source.shape, self.slots[name].shape
            if have != want and name.endswith("final_logits_bias"):
                recipe.source = transposed(resized(transposed(recipe.source), want[1]))
            elif have != want and have[1:] == want[1:]:
                raise Misfit(
                    f"the adapter calls for {want[0]} rows in {name}, but does not hold them, and {self.base.name} "
                    f"has {have[0]}. If the vocabulary grew, save the adapter with save_embedding_layers=True"
                )
            elif have != want:
                raise Misfit(f"{recipe.source.label} has shape {list(have)}, and config.json calls for {list(want)}")


def _paths(module: LoraModule, name: str) -> tuple[str, str]:
    """The module's path as the adapter spells it, and as the live model does."""
    return module.path, name.rpartition(".")[0]


def _without_numbers(name: str) -> str:
    return re.sub(r"\.\d+\.", ".", name)
