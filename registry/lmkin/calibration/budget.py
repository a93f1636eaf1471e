"""The types that each matrix may take, and the bytes that there are for them all."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from lmkin.architecture import Architecture, GatedDelta
from lmkin.calibration.allocation import allocate, types_for
from lmkin.engine.matrix import Arena, TiledMatrix
from lmkin.errors import UsageError
from lmkin.modeling.lowbit.conversion import Source
from lmkin.weights.block_formats import BlockFormat
from lmkin.weights.mixes import type_in

# For what a header gains as types and offsets change.
_HEADER_ROOM = 16


@dataclass(frozen=True)
class SizeLimit:
    most: int
    size_of: Callable[[Any], int]
    """What a model would take on disk as it is typed now. It must not read the matrices."""


class Budget:
    """Without a `limit`, the matrices may take what their plain types do, and are no narrower than a `named` type.

    The members of a group, such as a layer's experts, share a type.
    """

    def __init__(
        self,
        model: Any,
        sources: list[Source],
        named: BlockFormat | None,
        limit: SizeLimit | None,
        network: Architecture | None,
    ) -> None:
        self._model, self._sources, self._named, self._limit = model, sources, named, limit
        self._runs = dict(_column_runs(network)) if network else {}
        self._groups: dict[str, list[Source]] = defaultdict(list)
        for source in sources:
            self._groups[source.group].append(source)
        self.options = {name: self._options(group[0]) for name, group in self._groups.items()}
        self._prices = {name: [self._price(name, form) for form in forms] for name, forms in self.options.items()}
        plain = sum(self._price(name, group[0].matrix.form) for name, group in self._groups.items())
        self._spare = plain - sum(prices[0] for prices in self._prices.values())
        if limit:
            self.give(dict.fromkeys(self.options, 0))
            if (smallest := limit.size_of(model)) > limit.most:
                raise UsageError(
                    f"This model cannot fit in {_as_size(limit.most)}. The smallest that it can be is "
                    f"--size {_as_size(smallest)}."
                )
            self._spare = limit.most - smallest - _HEADER_ROOM * len(sources)

    @property
    def has_choice(self) -> bool:
        return self._spare > 0 and any(len(forms) > 1 for forms in self.options.values())

    def spend(self, losses: Mapping[str, Sequence[float]]) -> dict[str, int]:
        """Give each group the best of its `options`, and say which."""
        spare = self._spare
        while True:
            self.give(chosen := allocate(self._prices, losses, spare))
            if not self._limit or (excess := self._limit.size_of(self._model) - self._limit.most) <= 0:
                return chosen
            # The file holds some matrix twice.
            spare = sum(self._prices[name][one] - self._prices[name][0] for name, one in chosen.items()) - excess

    def give(self, chosen: Mapping[str, int]) -> None:
        """The matrices are left empty."""
        forms = {source: self.options[source.group][chosen[source.group]] for source in self._sources}
        retype(forms)
        if not self._named:
            counts = Counter[BlockFormat]()
            for source, form in forms.items():
                counts[form] += 0 if source.embeddings else math.prod(source.rows.shape)
            self._model._low_bit.origin.form = counts.most_common(1)[0][0]

    def _options(self, source: Source) -> list[BlockFormat]:
        columns, plain = source.matrix.columns, source.matrix.form
        if source.is_exact:
            return [plain]
        narrowest = self._named and min(type_in(self._named, columns), plain, key=lambda form: form.bits_per_weight)
        return types_for(self._runs.get(source.group, columns), narrowest)

    def _price(self, name: str, form: BlockFormat) -> int:
        return sum(source.matrix.rows * form.row_bytes(source.matrix.columns) for source in self._groups[name])


def _column_runs(network: Architecture) -> Iterator[tuple[str, int]]:
    """A GGUF file has a recurrence's heads in another order, and blocks must move whole."""
    for index, block in enumerate(network.blocks):
        if isinstance(delta := block.mixer, GatedDelta) and delta.value_heads > delta.key_heads:
            yield network.block_prefix(index) + network.names.delta_out, delta.value_dim


def retype(forms: Mapping[Source, BlockFormat]) -> None:
    """Give these matrices other types, in new memory."""
    arena = Arena(sum(TiledMatrix.size(form, *source.rows.shape) for source, form in forms.items()))
    for source, form in forms.items():
        source.matrix.allocate(form, arena)


def _as_size(count: int) -> str:
    """As --size takes it, rounded up to four digits."""
    digits = len(str(count))
    step, thousands = 10 ** max(digits - 4, 0), min((digits - 1) // 3, 3)
    return f"{-(-count // step) * step / 1000**thousands:g}{('B', 'kB', 'MB', 'GB')[thousands]}"
