"""Primitives without operands: constants and iota."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ..builder import FOLD_LIMIT
from ..factors import FactorRule, LocalShard, axis_factors
from ..graph import Source, Value, constant
from ..primitive import Primitive
from ..types import INT64, TensorType, region_shape, region_slices


@dataclass(frozen=True)
class Constant(Primitive):
    """Data that is part of the graph. Code uses `constant(data)`, and the builder makes these nodes."""

    value: Value = field(compare=False)
    identity: Hashable = field(repr=False)

    foldable = False

    @classmethod
    def of(cls, value: Value) -> "Constant":
        bare = Value(value.type, value.data)
        if isinstance(value.data, np.ndarray) and value.type.size <= FOLD_LIMIT:
            return cls(bare, (value.type, value.data.tobytes()))
        return cls(bare, id(value.data))

    @property
    def attributes(self) -> dict[str, Any]:
        return {"value": self.value.read()} if self.value.ndim == 0 else {}

    def infer(self) -> TensorType:
        return self.value.type

    def evaluate(self) -> np.ndarray:
        return self.value.read()

    def factors(self) -> FactorRule:
        return FactorRule(inputs=[], outputs=[axis_factors(self.value.ndim)])

    def partition_rule(self, shard: LocalShard, *operands: Value) -> Sequence[Value]:
        (region,) = shard.outputs
        if isinstance(self.value.data, Source):
            return [
                Value(
                    self.value.type.with_shape(region_shape(region)), _SourceRegion(self.value.data, region)
                )
            ]
        return [constant(self.value.read()[region_slices(region)])]

    def flops(self, *operands: TensorType) -> int:
        return 0


@dataclass(frozen=True)
class _SourceRegion(Source):
    """A lazy slice of a Source, so that compiling touches no data."""

    whole: Source
    region: tuple[range, ...]

    def read(self, region: tuple[range, ...]) -> np.ndarray:
        spans = zip(self.region, region_slices(region), strict=True)
        return self.whole.read(tuple(outer[inner] for outer, inner in spans))


@dataclass(frozen=True)
class Iota(Primitive):
    """The vector 0, 1, ..., `size` - 1."""

    size: int
    dtype: np.dtype = INT64

    def infer(self) -> TensorType:
        return TensorType((self.size,), self.dtype)

    def evaluate(self) -> np.ndarray:
        return np.arange(self.size).astype(self.dtype)

    def factors(self) -> FactorRule:
        return FactorRule(inputs=[], outputs=[[0]])

    def partition_rule(self, shard: LocalShard, *operands: Value) -> Sequence[Value]:
        ((span,),) = shard.outputs
        return [Iota(len(span), self.dtype)() + span.start]


def iota(size: int, dtype: np.dtype = INT64) -> Value:
    return Iota(size, dtype)()
