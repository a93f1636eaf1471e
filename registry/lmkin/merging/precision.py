"""The dtype of the output. An update can be so small beside the weights that rounding to theirs would undo it."""

import math
import random
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace

import torch

from lmkin.checkpoints.config_edits import LEAST_DTYPE_KEY, least_dtype, with_dtype
from lmkin.checkpoints.reader import row_chunks
from lmkin.checkpoints.tensor_info import BY_PRECISION, wider
from lmkin.merging.recipe import MergePlan, Merger, Recipe, Workspace

MOST_ROUNDED_AWAY = 0.1
_RUN_ELEMENTS, _RUNS = 2**14, 8
_MOST_TENSORS, _MOST_SLOW_TENSORS = 512, 16


@dataclass(frozen=True)
class _Measured:
    """One tensor's sums of squares: of its update, and of the error of rounding it to each 16-bit dtype."""

    recipe: Recipe
    update: float
    errors: dict[str, float]


class Rounding:
    """What each dtype would cost a plan's update, measured on rows from all over the model before any is written."""

    def __init__(self, plan: MergePlan, device: torch.device, *, overflows_float16: bool) -> None:
        self._dtypes = [one for one in BY_PRECISION if not (overflows_float16 and one == "float16")]
        self._plan, self._all = plan, _measure(plan.recipes.values(), device)
        # A trained head or a strong adapter must not hide the loss of a faint one.
        only_lora = [one for one in self._all if not (one.recipe.replaces or one.recipe.token_rows)]
        self._groups = [self._all, only_lora, *(_measure(alone, device) for alone in plan.shares)]

    @property
    def has_update(self) -> bool:
        return any(one.update for one in self._all)

    def lost(self, plan: MergePlan) -> float:
        """The norm of the rounding error as a share of the update's, in the dtypes of a plan from `planned`."""
        dtypes = {id(self._plan.recipes[name]): recipe.dtype for name, recipe in plan.recipes.items()}
        return _share(self._all, lambda recipe: dtypes[id(recipe)])

    def planned(self, asked: str | None, config_key: str) -> MergePlan:
        """In the dtype asked for. Without one, each tensor keeps its own unless the update needs a wider one."""
        plan = self._plan
        floor = asked or next(one for one in self._dtypes if self._keeps(one, at_least=True))
        recipes = {
            name: replace(recipe, dtype=asked or wider(recipe.dtype, floor))
            for name, recipe in plan.recipes.items()
            if recipe.source.is_float and name not in plan.fixed_dtype
        }
        is_widened = any(recipe.dtype != plan.recipes[name].dtype for name, recipe in recipes.items())
        plan = replace(plan, recipes=plan.recipes | recipes)

        needed = next(one for one in self._dtypes if self._keeps(one, at_least=False))
        needed, written = wider(needed, least_dtype(plan.config) or needed), plan.changed_dtype
        least = min(needed, written, key=BY_PRECISION.index)
        config = {key: value for key, value in plan.config.items() if key != LEAST_DTYPE_KEY}
        config |= {} if least == BY_PRECISION[0] else {LEAST_DTYPE_KEY: least}
        if asked or is_widened or least_dtype(config) != config.get(LEAST_DTYPE_KEY):
            config = with_dtype(config, asked or written, config_key)
        return replace(plan, config=config)

    def _keeps(self, dtype: str, *, at_least: bool) -> bool:
        def dtype_of(recipe: Recipe) -> str:
            return wider(recipe.dtype, dtype) if at_least else dtype

        return not any(_share(group, dtype_of) > MOST_ROUNDED_AWAY for group in self._groups)


def out_of_float16(plan: MergePlan, config_key: str) -> MergePlan:
    """With float32 in its place, for a base whose float16 is only the default of its encoding."""
    wide = {name: replace(one, dtype="float32") for name, one in plan.recipes.items() if one.dtype == "float16"}
    config = with_dtype(plan.config, "float32", config_key) if wide else plan.config
    return replace(plan, recipes=plan.recipes | wide, config=config)


def _share(measured: list[_Measured], dtype_of: Callable[[Recipe], str]) -> float:
    update = sum(one.update for one in measured)
    return math.sqrt(sum(one.errors.get(dtype_of(one.recipe), 0.0) for one in measured) / update) if update else 0.0


def _measure(recipes: Iterable[Recipe], device: torch.device) -> list[_Measured]:
    adapted = [one for one in recipes if one.adapted and one.source.is_float and one.source.shape]
    workspace = Workspace()
    sampled = [_measure_one(one, _sampled_rows(one), weight, device, workspace) for one, weight in _sample(adapted)]
    if any(one.update for one in sampled):
        return sampled
    return [_measure_one(one, _all_rows(one), 1.0, device, workspace) for one in adapted]


def _sample(recipes: list[Recipe]) -> Iterator[tuple[Recipe, float]]:
    """Each with the number of tensors that it stands for."""
    yield from ((one, 1.0) for one in recipes if one.replaces or one.token_rows)
    updated = [one for one in recipes if not (one.replaces or one.token_rows)]
    for is_slow, most in ((False, _MOST_TENSORS), (True, _MOST_SLOW_TENSORS)):
        alike = [one for one in updated if one.needs_whole_tensors == is_slow]
        chosen = random.Random(0).sample(alike, min(len(alike), most))
        yield from ((one, len(alike) / len(chosen)) for one in chosen)


def _all_rows(recipe: Recipe) -> list[tuple[slice, float]]:
    return [(rows, 1.0) for rows in recipe.chunks() if rows]


def _sampled_rows(recipe: Recipe) -> list[tuple[slice, float]]:
    """Each run with the number of runs that it stands for."""
    if recipe.replaces or (recipe.token_rows and (recipe.updates or recipe.layers)):
        return _all_rows(recipe)  # The trained rows may lie anywhere, so a sample could miss them all.
    if recipe.token_rows:
        return [(slice(row, row + 1), 1.0) for row in recipe.token_rows[0]]
    runs = list(filter(None, row_chunks(recipe.source.shape, _RUN_ELEMENTS)))
    count = min(len(runs), _RUNS)
    return [(runs[(2 * place + 1) * len(runs) // (2 * count)], len(runs) / count) for place in range(count)]


def _measure_one(
    recipe: Recipe, runs: list[tuple[slice, float]], weight: float, device: torch.device, workspace: Workspace
) -> _Measured:
    merger, update, errors = Merger(recipe, device, workspace), 0.0, dict.fromkeys(BY_PRECISION[:2], 0.0)
    for rows, count in runs:
        exact = merger.merged(rows).float()
        before = merger.unmerged(rows)[: len(exact)]
        exact = exact[: len(before)]
        update += weight * count * _squares(exact, before)
        for dtype in errors:
            errors[dtype] += weight * count * _squares(exact, exact.to(getattr(torch, dtype)))
    return _Measured(recipe, update, errors)


def _squares(first: torch.Tensor, second: torch.Tensor) -> float:
    return torch.linalg.vector_norm(first - second.float()).item() ** 2
