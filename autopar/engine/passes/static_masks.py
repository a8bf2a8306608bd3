"""Finding the band of diagonals that a mask leaves visible, if it depends on no input."""

import math
from collections.abc import Mapping

import numpy as np

from ..ir.graph import Node, Value
from ..ir.primitives.attention_body import Band
from ..ir.primitives.creation import Constant, Iota
from ..ir.primitives.elementwise import Cast, Elementwise
from ..ir.primitives.shape import Broadcast, Reshape, Slice, Transpose

_MOST_ELEMENTS, _AT_ONCE = 1 << 30, 1 << 20
"""The largest mask that is evaluated, which takes seconds, and how much of it at a time."""

_DEEPEST = 32


class _Dynamic(Exception):
    """The value isn't known at compile time, or isn't worth computing."""


class StaticMasks:
    """Evaluates masks whose last axes are the queries and the keys. Layers that share one evaluate it once."""

    def __init__(self, producers: Mapping[Value, Node]) -> None:
        self._producers = producers
        self._bands: dict[tuple[Value, bool], Band | None] = {}

    def band(self, mask: Value, hides: bool = False) -> Band | None:
        """The band of a boolean mask, if it is one and leaves every query a key.

        `hides` says that True stands for a hidden score.
        """
        if (mask, hides) not in self._bands:
            is_matrix = mask.ndim >= 2 and math.prod(mask.shape[-2:]) == mask.type.size <= _MOST_ELEMENTS
            try:
                self._bands[mask, hides] = self._band(mask, hides) if is_matrix else None
            except _Dynamic:
                self._bands[mask, hides] = None
        return self._bands[mask, hides]

    def _band(self, mask: Value, hides: bool) -> Band | None:
        queries, keys = mask.shape[-2:]

        def visible(rows: slice) -> np.ndarray:
            return self._rows(mask, rows).reshape(-1, keys) != hides

        first, last = (np.flatnonzero(visible(slice(row, row + 1))) for row in (0, queries - 1))
        if not first.size or not last.size:
            return None
        low, high = int(last[0]) - (queries - 1), int(first[-1])
        step, columns = max(1, _AT_ONCE // keys), np.arange(keys, dtype=np.int32)
        for start in range(0, queries, step):
            rows = np.arange(start, min(start + step, queries), dtype=np.int32)[:, None]
            block = visible(slice(start, start + step))
            if not (
                np.array_equal(block, (rows + low <= columns) & (columns <= rows + high))
                and block.any(1).all()
            ):
                return None
        return Band(low, high).within(queries, keys)

    def _rows(self, value: Value, rows: slice, depth: int = 0) -> np.ndarray:
        """Some rows of a value, or all of one that has a single row."""
        node = self._producers.get(value)
        primitive = node and node.primitive
        if not node or depth > _DEEPEST:
            raise _Dynamic
        if isinstance(primitive, Elementwise | Cast):
            return primitive.results(*(self._rows(x, rows, depth + 1) for x in node.inputs))[0]
        is_view = isinstance(primitive, Reshape | Broadcast | Slice | Transpose)
        if not (is_view or isinstance(primitive, Constant | Iota)):
            raise _Dynamic
        if isinstance(primitive, Reshape) and node.inputs[0].shape[-2:] == value.shape[-2:]:
            block = self._rows(node.inputs[0], rows, depth + 1)
            return block.reshape(*value.shape[:-2], *block.shape[-2:])
        if any(x.type.size > _AT_ONCE and not self._is_stored(x) for x in node.inputs):
            raise _Dynamic
        (whole,) = node.primitive.results(*(self._rows(x, slice(None), depth + 1) for x in node.inputs))
        return whole[..., rows, :] if value.ndim >= 2 and value.shape[-2] > 1 else whole

    def _is_stored(self, value: Value) -> bool:
        return value in self._producers and isinstance(self._producers[value].primitive, Constant)
