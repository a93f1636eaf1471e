"""From the tensors of the live model to those of the merged folder."""

import logging
from dataclasses import dataclass

from lmkin.checkpoints.config_edits import untied
from lmkin.merging.misfits import Misfit
from lmkin.merging.peft.skeleton import Skeleton, Slot
from lmkin.merging.recipe import MergePlan, Recipe, same_values
from lmkin.weights.encoding import Weights

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class LiveTensors:
    """All by their names in the live model. `shared` gives the names that really are one tensor there."""

    base: Weights
    skeleton: Skeleton
    slots: dict[str, Slot]
    recipes: dict[str, Recipe]
    shared: dict[str, list[str]]

    def as_plan(self, base_quant: str) -> MergePlan:
        """Give the tensors their stored names, keep tied what still can be, and edit the config to match."""
        config, skeleton = self.base.config, self.skeleton
        broken = [
            members
            for members in {id(members): members for members in self.shared.values()}.values()
            if any(self.recipes[name].changed for name in members)
            and not all(same_values(self.recipes[members[0]], self.recipes[name]) for name in members[1:])
        ]
        if broken and skeleton.flag_only_ties:
            config = untied(config)
            logger.info("Untied %s: the adapter gives them different values", " and ".join(broken[0]))
        elif broken:
            logger.warning(
                "The adapter gives %s different values, but tie_word_embeddings must stay set in this model. "
                "transformers 5 keeps them apart, with a warning; older releases would tie them again",
                " and ".join(broken[0]),
            )
        output = {name: Recipe.of(source) for name, source in self.base.tensors.items()}
        for name, recipe in self.recipes.items():
            if self.slots[name].stored or name not in self.shared or broken:
                output[self.slots[name].stored or name] = recipe

        used = {slot.stored for slot in self.slots.values()}
        declared = config.get("architectures") or [skeleton.model_class]
        if skeleton.model_class not in (None, *declared) and self._has_new_head():
            config = {**config, "architectures": [skeleton.model_class]}
            dropped = [name for name in self.base.tensors if name not in used and not skeleton.legacy]
            output = {name: recipe for name, recipe in output.items() if name not in dropped}
            left_out = f", which has no use for {', '.join(dropped[:5])}{' and more' * (len(dropped) > 5)}"
            logger.info("The output is a %s%s", skeleton.model_class, left_out if dropped else "")
        buffers = {name for name in self.base.tensors if name not in used and name.endswith("masked_bias")}
        vocabulary = self.slots[skeleton.embedding] if skeleton.embedding else Slot(())
        return MergePlan(
            output,
            config,
            base_quant,
            skeleton.float32 | buffers,
            vocabulary.shape[0] if vocabulary.kind == "embedding" else None,
            skeleton.model_class,
            self._left_to_ties(output),
        )

    def _left_to_ties(self, output: dict[str, Recipe]) -> dict[str, str]:
        tied = {}
        for name, members in self.shared.items():
            written = (self.slots[member].stored for member in members if self.slots[member].stored in output)
            if (self.slots[name].stored or name) not in output and (twin := next(written, None)):
                tied[name] = twin
        return tied

    def _has_new_head(self) -> bool:
        if not any(recipe.is_new and not recipe.source.computed for recipe in self.recipes.values()):
            return False
        for name, slot in self.skeleton.slots.items():
            if name not in self.recipes and not slot.converted:
                raise Misfit(
                    f"{self.skeleton.model_class} needs {name}, which neither {self.base.name} nor the adapter holds: "
                    "it was random in training and is lost. Add its module to modules_to_save"
                )
        return True
