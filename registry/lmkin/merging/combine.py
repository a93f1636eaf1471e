"""Several adapters' plans as one: what peft computes with all of them active, each at its weight."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from lmkin.errors import UsageError
from lmkin.merging.recipe import Delta, MergePlan, Recipe, Update, same_values
from lmkin.weights.encoding import Weights

logger = logging.getLogger(__name__)

_ABSENT = object()


@dataclass(frozen=True)
class Part:
    """One adapter, planned as if it were alone."""

    folder: Path
    weight: float
    plan: MergePlan


def combine(base: Weights, parts: Sequence[Part]) -> MergePlan:
    for part in parts:
        _say_what_is_not_scaled(part)
    plans = [part.plan for part in parts]
    recipes = {}
    for name in dict.fromkeys(name for plan in plans for name in plan.recipes):
        shares = [(part, _scaled(found, part.weight)) for part in parts if (found := _recipe_for(part.plan, name))]
        changing = [(part, recipe) for part, recipe in shares if recipe.adapted]
        if name in base.tensors and len(shares) < len(parts):
            if changing:
                dropping = next(part for part in parts if name not in part.plan.recipes)
                raise _conflict(changing[0][0], dropping, f"the first changes {name}, and the second's model has none")
            continue
        recipes[name] = _together(name, changing) if len(changing) > 1 else (changing or shares)[0][1]
    config = _config(base.config, parts)
    # The class of an adapter that changed the model's head comes first.
    by_head = sorted(plans, key=lambda plan: plan.config.get("architectures") == base.config.get("architectures"))
    return MergePlan(
        recipes,
        config,
        plans[0].base_quant,
        {name for plan in plans for name in plan.fixed_dtype},
        max((plan.vocabulary for plan in plans if plan.vocabulary), default=None),
        next((plan.model_class for plan in by_head if plan.model_class), None),
        shares=[_lora_of(part) for part in parts] if len(parts) > 1 else [],
    )


def _lora_of(part: Part) -> list[Recipe]:
    return [_scaled(recipe, part.weight) for recipe in part.plan.recipes.values() if recipe.updates and part.weight]


def _recipe_for(plan: MergePlan, name: str) -> Recipe | None:
    """Another adapter may untie what this one leaves tied."""
    return plan.recipes.get(plan.tied.get(name, name))


def _scaled(recipe: Recipe, weight: float) -> Recipe:
    def scale(update: Update) -> Update:
        def scaled(device: torch.device) -> Delta:
            left, right = update(device)
            return Delta(left * weight, right)

        return scaled

    return replace(recipe, updates=list(recipe.updates if weight == 1 else map(scale, recipe.updates)))


def _together(name: str, shares: list[tuple[Part, Recipe]]) -> Recipe:
    owner, start = _owner(name, shares)
    for part, recipe in shares:
        if part is not owner and recipe.source.shape != start.source.shape:
            raise _conflict(owner, part, f"they were trained with different vocabularies, and both change {name}")
        if part is not owner and (start.token_rows or start.is_copy) and recipe.updates:
            raise _conflict(owner, part, f"the first replaces {name}, on which the second has a LoRA layer")
    layers = [replace(recipe, source=start.source, token_rows=None) for _, recipe in shares if recipe.updates]
    if any(layer.magnitude for layer in layers):
        return replace(start, updates=[], magnitude=None, layers=layers)
    updates = [update for layer in layers for update in layer.updates]
    return replace(start, updates=updates, whole=any(layer.whole for layer in layers))


def _owner(name: str, shares: list[tuple[Part, Recipe]]) -> tuple[Part, Recipe]:
    """The adapter whose values the tensor starts from. peft saves some tensors whole that training never changed."""
    owners = [(part, recipe) for part, recipe in shares if _brings_values(recipe)]
    for part, recipe in owners[1:]:
        first = owners[0][1]
        is_exclusive = any(one.token_rows or one.is_copy for one in (first, recipe))
        if is_exclusive or not same_values(Recipe.of(first.source), Recipe.of(recipe.source)):
            what = f"rows of {name}" if first.token_rows and recipe.token_rows else name
            raise _conflict(owners[0][0], part, f"both replace {what}")
    return (owners or shares)[0]


def _brings_values(recipe: Recipe) -> bool:
    if recipe.token_rows or recipe.is_copy or (recipe.is_new and not recipe.source.computed):
        return True
    return recipe.replaces is not None and not same_values(Recipe.of(recipe.source), Recipe.of(recipe.replaces))


def _say_what_is_not_scaled(part: Part) -> None:
    if part.weight == 1:
        return
    whole = [name for name, recipe in part.plan.recipes.items() if recipe.magnitude or _brings_values(recipe)]
    if whole:
        logger.warning(
            "As in peft, the weight of %s scales only its LoRA updates. What else it trained is taken whole: %s%s",
            *(part.folder, ", ".join(whole[:3]), f" and {len(whole) - 3} more" if len(whole) > 3 else ""),
        )


def _config(base: dict[str, Any], parts: Sequence[Part]) -> dict[str, Any]:
    changes: dict[str, tuple[Part, Any]] = {}
    for part in parts:
        for key in {**base, **part.plan.config}:
            if (value := part.plan.config.get(key, _ABSENT)) != base.get(key, _ABSENT):
                first, wanted = changes.setdefault(key, (part, value))
                if wanted != value:
                    kind = "vocabularies" if "vocab" in key else "models"
                    raise _conflict(first, part, f"they bring different {kind}, with another {key} in config.json")
    merged = base | {key: value for key, (_, value) in changes.items()}
    return {key: value for key, value in merged.items() if value is not _ABSENT}


def _conflict(first: Part, second: Part, cause: str) -> UsageError:
    return UsageError(f"{first.folder} and {second.folder} cannot be merged together: {cause}. Merge one of them alone")
