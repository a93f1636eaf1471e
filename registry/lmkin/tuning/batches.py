"""Which examples make up each step, and how a step is cut into forward passes.

A step's examples depend on the seed and the batch size alone. Every process works out the same plan, so one device,
several devices and a resumed run all take the same steps.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch

from lmkin.data.tokens import TokenizedExample
from lmkin.data.windows import UNTRAINED

# What one more forward pass costs, counted in tokens of padding. A GPU pays more for a pass and less for a token.
_PASS_COST = {"cpu": 96}
_ACCELERATOR_PASS_COST = 768


@dataclass(frozen=True)
class Share:
    """One process's part of a step."""

    passes: list[list[TokenizedExample]]
    trained_tokens: int
    """Of the whole step, on all processes."""


@dataclass(frozen=True, kw_only=True)
class Splitter:
    max_tokens: int
    device_type: str = "cpu"
    rank: int = 0
    world_size: int = 1
    lockstep: bool = False
    """Sharded weights are gathered in every pass, so all processes must make as many."""

    def share(self, examples: Sequence[TokenizedExample]) -> Share:
        longest_first = sorted(examples, key=len, reverse=True)
        by_rank = [self._passes(longest_first[rank :: self.world_size]) for rank in range(self.world_size)]
        count = max(map(len, by_rank)) if self.lockstep else 1
        passes = by_rank[self.rank]
        idle_passes: list[list[TokenizedExample]] = [[] for _ in range(count - len(passes))]
        return Share(passes + idle_passes, sum(example.trained_tokens for example in examples))

    def _passes(self, longest_first: Sequence[TokenizedExample]) -> list[list[TokenizedExample]]:
        pass_cost = _PASS_COST.get(self.device_type, _ACCELERATOR_PASS_COST)
        passes: list[list[TokenizedExample]] = []
        for index, example in enumerate(longest_first):
            if passes:
                width, rows = len(passes[-1][0]), len(passes[-1])
                room = self.max_tokens // width - rows
                padding_saved = (width - len(example)) * min(room, len(longest_first) - index)
                if room > 0 and padding_saved <= pass_cost:
                    passes[-1].append(example)
                    continue
            passes.append([example])
        return passes


class Steps(torch.utils.data.Dataset[Share]):
    """The whole run, one item a step. Each epoch has its own order, and its last step may be short."""

    def __init__(
        self, examples: Sequence[TokenizedExample], *, count: int, batch_size: int, seed: int, splitter: Splitter
    ) -> None:
        self._examples, self._count, self._batch_size, self._seed = examples, count, batch_size, seed
        self._splitter = splitter
        self._epoch, self._order = -1, np.arange(0)

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, step: int) -> Share:
        epoch, batch = divmod(step, math.ceil(len(self._examples) / self._batch_size))
        if epoch != self._epoch:
            self._epoch = epoch
            self._order = np.random.default_rng([self._seed, epoch]).permutation(len(self._examples))
        chosen = self._order[batch * self._batch_size : (batch + 1) * self._batch_size]
        return self._splitter.share([self._examples[index] for index in chosen])


def collate(examples: Sequence[TokenizedExample], *, with_mask: bool) -> dict[str, torch.Tensor]:
    """Rows padded on the right. A causal model never looks there, and without a mask its fastest kernel runs."""
    shape = (max(len(examples), 1), max(map(len, examples), default=1))
    ids, targets = np.zeros(shape, np.int64), np.full(shape, UNTRAINED, np.int64)
    for row, example in enumerate(examples):
        ids[row] = np.pad(example.ids, (0, shape[1] - len(example)), mode="edge")
        targets[row, : len(example)] = example.targets
    batch = {"input_ids": torch.from_numpy(ids), "targets": torch.from_numpy(targets)}
    if with_mask and examples:
        batch["attention_mask"] = (torch.arange(shape[1]) < torch.tensor([[len(row)] for row in examples])).long()
    return batch
