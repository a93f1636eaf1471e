"""A table that stays in its file, of which only the rows that are asked for are read."""

from functools import partial
from typing import Any

import numpy as np

from lmkin.checkpoints.maps import SharedMaps
from lmkin.engine.matrix import TiledMatrix
from lmkin.weights.tensor import LazyTensor, widened

# The system maps each row's neighbours along with it, which would count as the process's memory.
_ROWS_BEFORE_DROPPING = 256


class MappedRows:
    """Looks rows up as a `Matrix` does."""

    def __init__(self, table: LazyTensor) -> None:
        self._table, self._maps, self._rows_read = table, SharedMaps(), 0
        self.rows, self.columns = table.shape
        self.lookup(np.zeros(1, np.int64))  # From now on, the file may be moved.

    def lookup(self, indices: np.ndarray, threads: int = 1) -> np.ndarray:
        distinct, order = np.unique(indices, return_inverse=True)
        values = self._maps.reading(partial(self._read, distinct.tolist(), threads))
        self._rows_read += len(distinct)
        if self._rows_read >= _ROWS_BEFORE_DROPPING:
            self._maps.drop_pages()
            self._rows_read = 0
        return values[order]

    def _read(self, indices: list[int], threads: int) -> np.ndarray:
        table, rows = self._table, [slice(index, index + 1) for index in indices]
        blocks: list[Any] = [table.exact_blocks(table.form, row) for row in rows] if table.form else [None]
        if table.form is None or any(row is None for row in blocks):
            return widened(np.concatenate([table.narrow_array(row) for row in rows]))
        tiles = TiledMatrix.empty(table.form, len(rows), self.columns)
        tiles.write(slice(0, len(rows)), np.concatenate(blocks), threads)
        return tiles.lookup(np.arange(len(rows)), threads)
