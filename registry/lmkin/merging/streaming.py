"""Streaming a plan to disk."""

import logging
import math
import os
import threading
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from dataclasses import dataclass

import torch

from lmkin.checkpoints.writer import CheckpointWriter
from lmkin.errors import CheckpointError, UsageError
from lmkin.merging.recipe import MergePlan, Merger, Recipe, Workspace
from lmkin.progress import byte_bar
from lmkin.weights.tensor import peak

MAX_WORKERS = 8
ROUNDING_SAMPLE = 8
"""Rounding is measured on one chunk in this many, since measuring costs as much as merging."""

logger = logging.getLogger(__name__)


@dataclass
class Tally:
    """Tensors changed, and the sums of squares of the update and of the rounding error."""

    changed: int = 0
    update: float = 0.0
    error: float = 0.0

    @property
    def rounded_away(self) -> float:
        return math.sqrt(self.error / self.update) if self.update else 0.0


def write_plan(plan: MergePlan, writer: CheckpointWriter, device: torch.device) -> Tally:
    """Write every tensor. Workers take a tensor each, so that one's reads and writes overlap another's arithmetic."""
    stop, workspace = threading.Event(), Workspace()
    with byte_bar("Merging", plan.size) as bar:

        def run(name: str) -> Tally:
            recipe, tally = plan.recipes[name], Tally()
            merger = Merger(recipe, device, workspace)
            chunks = list(recipe.chunks())
            # Replaced rows may lie anywhere, so a sample could miss the whole update.
            step = 1 if recipe.token_rows or recipe.replaces else ROUNDING_SAMPLE
            weight = len(chunks) / len(chunks[::step])
            warned = False
            for number, rows in enumerate(chunks):
                if stop.is_set():
                    break
                exact = merger.merged(rows)
                rounded = workspace.cast(exact, getattr(torch, recipe.dtype))
                if recipe.source.is_float and not math.isfinite(peak(rounded)):
                    _refuse_non_finite(name, recipe, exact, rounded, merger.unmerged(rows))
                    if not warned and exact.isnan().any():
                        logger.warning("%s holds NaN values, which were copied", recipe.source.label)
                        warned = True
                if recipe.adapted and recipe.source.is_float and rows and number % step == 0:
                    before = merger.unmerged(rows)[: len(exact)]
                    tally.update += weight * _squares(exact[: len(before)], before)
                    tally.error += weight * _squares(exact[: len(before)], rounded[: len(before)])
                writer.write(name, rounded)
                bar.update(rounded.nbytes)
            # peft saves embeddings whole even where training left them alone.
            is_copy = recipe.replaces and recipe.replaces.shape == recipe.source.shape and not recipe.replaces.computed
            tally.changed = int(
                recipe.changed and not (is_copy and not (recipe.updates or recipe.layers or tally.update))
            )
            return tally

        # These go one at a time, with all cores on each, which keeps the peak to one tensor's worth.
        large = [name for name, recipe in plan.recipes.items() if recipe.needs_whole_tensors]
        results = [run(name) for name in large]

        threads = torch.get_num_threads()
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
        pool = ThreadPoolExecutor(min(cores + 1, MAX_WORKERS), initializer=torch.set_num_threads, initargs=(1,))
        try:
            jobs = [pool.submit(run, name) for name, recipe in plan.recipes.items() if not recipe.needs_whole_tensors]
            finished, _ = wait(jobs, return_when=FIRST_EXCEPTION)
            results += [job.result() for job in jobs if job in finished]
        finally:
            stop.set()
            pool.shutdown(cancel_futures=True)
            torch.set_num_threads(threads)
    return Tally(sum(r.changed for r in results), sum(r.update for r in results), sum(r.error for r in results))


def _squares(first: torch.Tensor, second: torch.Tensor) -> float:
    return torch.linalg.vector_norm(second.to(torch.float32, copy=True).sub_(first)).item() ** 2


def _refuse_non_finite(
    name: str, recipe: Recipe, exact: torch.Tensor, rounded: torch.Tensor, base: torch.Tensor
) -> None:
    overflowed = exact.isfinite() & ~rounded.isfinite()
    if overflowed.any():
        raise UsageError(
            f"{name} overflows {recipe.dtype}: it reaches {exact[overflowed].abs().max().item():.4g}, and the limit "
            f"is {torch.finfo(rounded.dtype).max:.5g}. Pass --dtype bfloat16 or --dtype float32"
        )
    if recipe.changed and not base.isfinite().all():
        raise CheckpointError(f"{recipe.source.label} holds NaN or infinite values")
    if recipe.changed:
        raise CheckpointError(f"merging makes NaN or infinite values in {name}: the adapter's values are too extreme")
