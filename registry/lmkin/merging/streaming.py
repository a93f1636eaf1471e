"""Streaming a plan to disk."""

import math
import os
import re
import threading
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait

import torch

from lmkin.checkpoints.writer import CheckpointWriter
from lmkin.errors import CheckpointError, UsageError
from lmkin.merging.completeness import damaged
from lmkin.merging.recipe import MergePlan, Merger, Recipe, Workspace, same_values
from lmkin.progress import byte_bar
from lmkin.weights.tensor import peak

MAX_WORKERS = 8


class Overflow(UsageError):
    """A value is too large for the dtype of the output."""


def write_plan(plan: MergePlan, writer: CheckpointWriter, device: torch.device) -> int:
    """Write every tensor, and count those that differ from the base's.

    Workers take a tensor each, so that one's reads and writes overlap another's arithmetic.
    """
    stop, workspace = threading.Event(), Workspace()
    with byte_bar("Merging", plan.size) as bar:

        def run(name: str) -> bool:
            recipe = plan.recipes[name]
            merger = Merger(recipe, device, workspace)
            for rows in recipe.chunks():
                if stop.is_set():
                    break
                exact = merger.merged(rows)
                rounded = workspace.cast(exact, getattr(torch, recipe.dtype))
                if recipe.source.is_float and not math.isfinite(peak(rounded)):
                    _refuse_non_finite(name, recipe, exact, rounded, merger.unmerged(rows))
                writer.write(name, rounded)
                bar.update(rounded.nbytes)
            # peft saves embeddings whole even where training left them alone.
            old = recipe.replaces
            return recipe.changed and not (old and not old.computed and same_values(recipe, Recipe.of(old)))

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
    return sum(results)


def _refuse_non_finite(
    name: str, recipe: Recipe, exact: torch.Tensor, rounded: torch.Tensor, base: torch.Tensor
) -> None:
    overflowed = exact.isfinite() & ~rounded.isfinite()
    if overflowed.any():
        raise Overflow(
            f"{name} overflows {recipe.dtype}: it reaches {exact[overflowed].abs().max().item():.4g}, and the limit "
            f"is {torch.finfo(rounded.dtype).max:.5g}. Pass --dtype bfloat16 or --dtype float32"
        )
    # A mask or a bound for clipping may well be infinite.
    if not (recipe.changed or exact.isnan().any()) and re.search(r"(mask|masked_bias|_min|_max|_limit)$", name):
        return
    if not base.isfinite().all():
        raise damaged(recipe.source)
    raise CheckpointError(f"merging makes NaN or infinite values in {name}: the adapter's values are too extreme")
