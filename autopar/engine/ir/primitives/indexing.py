"""Gather and scatter, and the bounds check of their indices.

A table is `[*batch, rows, *features]`, its indices are `[*batch, *picks]`, and the gathered rows are `[*batch, *picks,
*features]`. An index out of bounds gathers zeros and scatters nothing, which is how a rank that holds a shard of the
rows ignores the others.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ..factors import Combine, Dimensions, FactorRule, LocalShard, axis_factors
from ..graph import Value
from ..primitive import Backward, Cotangents, Primitive
from ..types import INT64, ShapeError, TensorType, accumulator
from .elementwise import cast, equal, maximum, select
from .reduction import COMBINERS, neutral


def _dimensions(batch: int, picks: int, features: int) -> tuple[Dimensions, Dimensions, Dimensions]:
    """The factors of the table, the indices and the gathered rows."""
    picked = axis_factors(batch + picks + features)
    return [*picked[:batch], "rows", *picked[batch + picks :]], picked[: batch + picks], picked


def _check_indices(indices: TensorType, other: TensorType, shared: int) -> None:
    if indices.dtype.kind not in "iu":
        raise TypeError(f"indices must be integers, but these are {indices.dtype.name}")
    if indices.ndim < shared or indices.shape[:shared] != other.shape[:shared]:
        raise ShapeError(
            f"shapes {other.shape} and {indices.shape} should agree on their first {shared} axes"
        )


def _flat_rows(indices: np.ndarray, batch: int, rows: int) -> tuple[np.ndarray, np.ndarray]:
    """The in-bounds mask of the indices, and their rows in a table whose batch and row axes are flattened."""
    tables = math.prod(indices.shape[:batch])
    by_table = indices.reshape(tables, math.prod(indices.shape[batch:])).astype(INT64)
    inside = (by_table >= 0) & (by_table < rows)
    return inside.reshape(indices.shape), (by_table + rows * np.arange(tables)[:, None])[inside]


def _local(indices: Value, rows: range) -> Value:
    return cast(indices, INT64) - rows.start if rows.start else indices


@dataclass(frozen=True)
class Gather(Primitive):
    batch: int = 0

    def infer(self, table: TensorType, indices: TensorType) -> TensorType:
        _check_indices(indices, table, self.batch)
        if table.ndim <= self.batch:
            raise ShapeError(f"shape {table.shape} has no axis {self.batch} to index")
        return table.with_shape(indices.shape + table.shape[self.batch + 1 :])

    def evaluate(self, table: np.ndarray, indices: np.ndarray) -> np.ndarray:
        outer, features = table.shape[: self.batch + 1], table.shape[self.batch + 1 :]
        inside, rows = _flat_rows(indices, self.batch, outer[-1])
        picked = np.zeros(indices.shape + features, table.dtype)
        picked[inside] = table.reshape(math.prod(outer), *features)[rows]
        return picked

    def pull_back(self, backward: Backward) -> Cotangents:
        (table, indices), (d_out,) = backward.inputs, backward.cotangents
        assert d_out is not None
        updates = cast(d_out, backward.cotangent_dtype(table))
        return [Scatter(table.shape[self.batch], self.batch)(updates, indices), None]

    def factors(self, table: TensorType, indices: TensorType) -> FactorRule:
        rows, picks, picked = _dimensions(self.batch, indices.ndim - self.batch, table.ndim - self.batch - 1)
        return FactorRule(inputs=[rows, picks], outputs=[picked], linear=[(0,)])

    def partition_rule(self, shard: LocalShard, *operands: Value) -> Sequence[Value]:
        table, indices = operands
        return [self(table, _local(indices, shard.inputs[0][self.batch]))]

    def flops(self, *operands: TensorType) -> int:
        return self.infer(*operands).size


@dataclass(frozen=True)
class Scatter(Primitive):
    """A table in which each row reduces the updates that index it. A row without updates is `neutral`."""

    rows: int
    batch: int = 0
    combine: Combine = "sum"

    def infer(self, updates: TensorType, indices: TensorType) -> TensorType:
        _check_indices(indices, updates, indices.ndim)
        return updates.with_shape((*indices.shape[: self.batch], self.rows, *updates.shape[indices.ndim :]))

    def evaluate(self, updates: np.ndarray, indices: np.ndarray) -> np.ndarray:
        outer, features = (*indices.shape[: self.batch], self.rows), updates.shape[indices.ndim :]
        inside, rows = _flat_rows(indices, self.batch, self.rows)
        wide = accumulator(updates.dtype)
        table = np.full((math.prod(outer), *features), neutral(self.combine, wide), wide)
        COMBINERS[self.combine].at(table, rows, updates[inside].astype(wide, copy=False))
        return table.reshape(outer + features).astype(updates.dtype, copy=False)

    def gradient(self, d_out: Value, out: Value, updates: Value, indices: Value) -> tuple[Value, None]:
        def at_updates(table: Value) -> Value:
            return Gather(self.batch)(table, indices)

        def total(values: Value, combine: Combine = "sum") -> Value:
            return at_updates(Scatter(self.rows, self.batch, combine)(values, indices))

        if self.combine == "sum":
            return at_updates(d_out), None
        if self.combine == "prod":
            # The product of a row's other updates, found without dividing by zero.
            zero = cast(equal(updates, 0), updates.dtype)
            others = total(updates + zero, "prod") / (updates + zero)
            return select(equal(total(zero), zero), at_updates(d_out) * others, 0), None
        winners = cast(equal(updates, at_updates(out)), updates.dtype)
        return winners * at_updates(d_out) / maximum(total(winners), 1), None

    def factors(self, updates: TensorType, indices: TensorType) -> FactorRule:
        rows, picks, picked = _dimensions(self.batch, indices.ndim - self.batch, updates.ndim - indices.ndim)
        return FactorRule([picked, picks], [rows], self.combine, [(0,)] if self.combine == "sum" else [])

    def partition_rule(self, shard: LocalShard, *operands: Value) -> Sequence[Value]:
        (updates, indices), rows = operands, shard.outputs[0][self.batch]
        return [Scatter(len(rows), self.batch, self.combine)(updates, _local(indices, rows))]


@dataclass(frozen=True)
class CheckIndices(Primitive):
    """The identity on indices, which raises IndexError if any is outside `allowed`."""

    allowed: range
    where: str
    """The op and the user's line, for the message."""

    foldable = False  # it may be in a branch that is never taken

    def infer(self, indices: TensorType) -> TensorType:
        return indices

    def evaluate(self, indices: np.ndarray) -> np.ndarray:
        for index in (int(indices.min()), int(indices.max())) if indices.size else ():
            if index not in self.allowed:
                span = f"[{self.allowed.start}, {self.allowed.stop})"
                raise IndexError(f"{self.where}index {index} is out of range {span}")
        return indices

    def factors(self, indices: TensorType) -> FactorRule:
        return FactorRule(inputs=[axis_factors(indices.ndim)], outputs=[axis_factors(indices.ndim)])
