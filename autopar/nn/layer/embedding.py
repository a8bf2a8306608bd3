"""Lookup tables."""

import math
import warnings
from typing import Any

import numpy as np

from ... import context, ops
from ...common.dtype import Type, float32
from ...common.initializer import initializer
from ...common.parameter import Parameter
from ...common.tensor import Tensor, handed_on, wrap
from ...engine.ir.graph import Source, Value
from ...engine.ir.primitives.indexing import Scatter
from ...engine.ir.types import Region, ShapeError
from ...ops._base import call_as, lift
from ...ops._settings import at_least, choice, typed
from ...ops.function._operands import widened
from ..cell import Cell
from ._weights import SparseTable

__all__ = ["Embedding", "EmbeddingLookup", "MultiFieldEmbeddingLookup"]


class _WithZeroRow(Source):
    """A table's initial values but for one row, still drawn shard by shard."""

    def __init__(self, table: Value, row: int) -> None:
        self.table, self.row = table, row

    def read(self, region: Region) -> np.ndarray:
        data = self.table.data
        block = data.read(region) if isinstance(data, Source) else self.table.read()[np.ix_(*region)]
        block[np.asarray(region[0]) == self.row] = 0
        return block


class Embedding(Cell):
    """The row `padding_idx` starts at zero, and is trained like any other.

    An id outside the table is an IndexError, or with `use_one_hot` gives zeros.
    """

    def __init__(
        self,
        vocab_size: int,
        embedding_size: int,
        use_one_hot: bool = False,
        embedding_table: Any = "normal",
        dtype: Type = float32,
        padding_idx: int | None = None,
    ) -> None:
        super().__init__()
        self.vocab_size = at_least("vocab_size", vocab_size)
        self.embedding_size = at_least("embedding_size", embedding_size)
        self.dtype = dtype
        self.use_one_hot, self.padding_idx = typed("use_one_hot", use_one_hot, bool), padding_idx
        table = handed_on(initializer(embedding_table, (vocab_size, embedding_size), dtype))
        if padding_idx is not None:
            if at_least("padding_idx", padding_idx, 0) >= vocab_size:
                raise ValueError(f"For 'Embedding', 'padding_idx' is {padding_idx}, of {vocab_size} rows")
            table = Value(table.type, _WithZeroRow(table, padding_idx))
        self.embedding_table = Parameter(wrap(table))
        self.gather = ops.EmbeddingLookup() if use_one_hot else ops.Gather()

    def construct(self, ids: Tensor) -> Tensor:
        rows = self.gather(self.embedding_table, ids, 0)
        return rows.astype(self._float_type or rows.dtype)

    def extend_repr(self) -> str:
        return f"vocab_size={self.vocab_size}, embedding_size={self.embedding_size}"


class _Lookup(Cell):
    BATCH_SLICE, FIELD_SLICE = "batch_slice", "field_slice"
    TABLE_ROW_SLICE, TABLE_COLUMN_SLICE = "table_row_slice", "table_column_slice"

    def __init__(
        self,
        vocab_size: int,
        embedding_size: int,
        param_init: Any = "normal",
        target: str = "CPU",
        slice_mode: str = "batch_slice",
        manual_shapes: Any = None,
        max_norm: float | None = None,
        sparse: bool = True,
        dtype: Type = float32,
    ) -> None:
        super().__init__()
        self.vocab_size = at_least("vocab_size", vocab_size)
        self.embedding_size = at_least("embedding_size", embedding_size)
        self.target, self.sparse = choice("target", target, ("CPU", "DEVICE")), typed("sparse", sparse, bool)
        if max_norm is not None and typed("max_norm", max_norm, float) <= 0:
            raise ValueError(
                f"For '{type(self).__name__}', 'max_norm' should be positive, but got {max_norm}"
            )
        self.max_norm = max_norm
        table = initializer(param_init, (vocab_size, embedding_size), dtype)
        self.embedding_table = SparseTable(table) if sparse else Parameter(table)
        self.gatherv2, self.embeddinglookup = ops.Gather(), ops.EmbeddingLookup()
        if manual_shapes is not None:
            warnings.warn(
                "the rows of each field have no effect in autopar: ids count in the whole table", stacklevel=2
            )
        self._pin(slice_mode)

    def _pin(self, slice_mode: str) -> None:
        ranks, stages = map(context.get_auto_parallel_context, ("device_num", "pipeline_stages"))
        by_rows, by_columns = ((max(1, ranks // stages), 1),), ((1, max(1, ranks // stages)),)
        pins = {
            self.BATCH_SLICE: None,
            self.FIELD_SLICE: by_rows,
            self.TABLE_ROW_SLICE: by_rows,
            self.TABLE_COLUMN_SLICE: by_columns,
        }
        for lookup in (self.gatherv2, self.embeddinglookup):
            lookup.shard(pins[choice("slice_mode", slice_mode, pins)])

    def _rows(self, indices: Tensor) -> Tensor:
        rows = (self.embeddinglookup if self.target == "CPU" else self.gatherv2)(
            self.embedding_table, indices, 0
        )
        rows = rows.astype(self._float_type or rows.dtype)
        return rows if self.max_norm is None else ops.l2_normalize(rows, -1, self.max_norm**2) * self.max_norm


class EmbeddingLookup(_Lookup):
    """A table whose rows are clipped to `max_norm` as they are read.

    With `sparse`, `LazyAdam`, `FTRL` and an L2 penalty leave alone the rows that have no gradient in a step.

    An id outside the table gives zeros, or with `target="DEVICE"` is an IndexError. In the automatic modes
    `slice_mode` pins the table by rows or columns; the default leaves that to the search.
    """

    def construct(self, indices: Tensor) -> Tensor:
        return self._rows(indices)


def _combine_fields(rows: Tensor, weights: Tensor, field_ids: Tensor, fields: int, operator: str) -> Tensor:
    if not rows.shape[:-1] == weights.shape == field_ids.shape or weights.ndim != 2:
        shapes = f"{rows.shape[:-1]}, {weights.shape} and {field_ids.shape}"
        raise ShapeError(f"ids, values and fields should have one shape of 2 dimensions, but have {shapes}")
    weights = ops.expand_dims(weights, -1).astype(rows.dtype)
    if operator == "MAX":
        best = lift(Scatter(fields, 1, "max"), ops.where(weights != 0, rows * weights, -math.inf), field_ids)
        return ops.where(best == -math.inf, 0, best)
    sums = lift(Scatter(fields, 1), rows * weights, field_ids)
    return sums if operator == "SUM" else ops.div_no_nan(sums, lift(Scatter(fields, 1), weights, field_ids))


class MultiFieldEmbeddingLookup(_Lookup):
    """From ids, their weights and their fields, each `[batch, length]`, to `[batch, field_size, embedding_size]`.

    `operator` is "SUM", "MEAN" or "MAX". A weight of 0 leaves an id out, and a field without ids is zeros.
    """

    OPERATOR_SUM, OPERATOR_MEAN, OPERATOR_MAX = "SUM", "MEAN", "MAX"

    def __init__(
        self,
        vocab_size: int,
        embedding_size: int,
        field_size: int,
        param_init: Any = "normal",
        target: str = "CPU",
        slice_mode: str = "batch_slice",
        feature_num_list: Any = None,
        max_norm: float | None = None,
        sparse: bool = True,
        operator: str = "SUM",
        dtype: Type = float32,
    ) -> None:
        super().__init__(
            vocab_size,
            embedding_size,
            param_init,
            target,
            slice_mode,
            feature_num_list,
            max_norm,
            sparse,
            dtype,
        )
        self.field_size = at_least("field_size", field_size)
        self.operator = choice("operator", operator, ("SUM", "MEAN", "MAX"))

    def construct(self, input_indices: Tensor, input_values: Tensor, field_ids: Tensor) -> Tensor:
        rows = self._rows(input_indices)
        return call_as(
            type(self).__name__,
            _combine_fields,
            widened(rows),
            input_values,
            field_ids,
            self.field_size,
            self.operator,
        ).astype(rows.dtype)
