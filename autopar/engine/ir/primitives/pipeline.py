"""The primitives of the micro-batch loop, and the sends and receives between pipeline stages.

The loop has no body of its own. Whatever depends on its MicroBatchIndex is computed for each micro-batch, up to an
Accumulate. So autodiff, the search and fusion see one micro-batch, as a plain graph, whatever the trip count.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from ..factors import Combine, FactorRule, LocalShard, axis_factors
from ..graph import Value
from ..occupancy import ONE_AT_A_TIME, Occupancy
from ..primitive import Backward, Cotangents, Opaque, Primitive
from ..types import INT64, TensorType, accumulator, region_shape
from .elementwise import add, cast, maximum, minimum, multiply
from .indexing import Gather, Scatter
from .markers import Marker
from .shape import reshape, transpose

COMBINING = {"sum": add, "max": maximum, "min": minimum, "prod": multiply}


class CannotLoop(Exception):
    """The graph's micro-batches can't run as one loop. The message says why."""


@dataclass(frozen=True)
class _InOrder(Primitive):
    """A primitive whose result depends on when it runs, so it is never folded, merged, dropped or rematerialized."""

    foldable = False

    @property
    def has_effects(self) -> bool:
        return True


@dataclass(frozen=True)
class MicroBatchIndex(_InOrder, Opaque):
    """The loop's induction variable, from 0 to `count` - 1."""

    count: int
    occupancy: Occupancy = field(default=ONE_AT_A_TIME, repr=False, compare=False)

    @property
    def in_flight(self) -> int:
        return self.occupancy.in_flight

    def infer(self) -> TensorType:
        return TensorType((), INT64)


@dataclass(frozen=True)
class LoopInvariant(Marker):
    """A value from outside the loop, as every micro-batch reads it."""

    foldable = False

    def pull_back(self, backward: Backward) -> Cotangents:
        return [term and accumulate(term) for term in backward.cotangents]


@dataclass(frozen=True)
class Accumulate(Primitive):
    """Reduces its operand over the micro-batches. A partial sum passes through, so ranks all-reduce only once."""

    combine: Combine = "sum"

    foldable = False

    def infer(self, x: TensorType) -> TensorType:
        return TensorType(x.shape, accumulator(x.dtype))

    def gradient(self, d_out: Value, out: Value, x: Value) -> Value:
        return LoopInvariant()(cast(d_out, x.dtype))

    def factors(self, x: TensorType) -> FactorRule:
        return FactorRule(
            [axis_factors(x.ndim)], [axis_factors(x.ndim)], linear=[(0,)] if self.combine == "sum" else []
        )


@dataclass(frozen=True)
class Carry(_InOrder, Opaque):
    """Reads a loop-carried value: what the previous micro-batch gave to this slot's Carried. Undefined at first."""

    slot: int = field(repr=False, compare=False)
    variable: str = field(repr=False, compare=False)
    type: TensorType

    def infer(self) -> TensorType:
        return self.type


@dataclass(frozen=True)
class Carried(_InOrder, Opaque):
    """Writes a loop-carried value, given its Carry's result and the next value. After the loop it is the last one."""

    slot: int = field(repr=False, compare=False)

    def infer(self, carry: TensorType, following: TensorType) -> TensorType:
        return following


@dataclass(frozen=True)
class Send(_InOrder):
    """Sends its operand to the Receive of the same channel, in another stage."""

    channel: int = field(repr=False, compare=False)
    copies: int = field(repr=False, compare=False)
    """How many of its messages may be in flight at once, each in a send buffer of its own."""

    def infer(self, x: TensorType) -> tuple[TensorType, ...]:
        return ()

    def factors(self, x: TensorType) -> FactorRule:
        return FactorRule([axis_factors(x.ndim)], [])


@dataclass(frozen=True)
class Receive(_InOrder):
    """Receives what another stage sends. Stages that differ only in their channels can share a plan."""

    channel: int = field(repr=False, compare=False)
    type: TensorType
    batch: tuple[int, ...]
    """The dimensions that run over the micro-batch."""
    crosses_hosts: bool

    def infer(self) -> TensorType:
        return self.type

    def factors(self) -> FactorRule:
        return FactorRule([], [axis_factors(self.type.ndim)])

    def partition_rule(self, shard: LocalShard, *operands: Value) -> Sequence[Value]:
        return [replace(self, type=self.type.with_shape(region_shape(shard.outputs[0])))()]


def accumulate(x: Value, combine: Combine = "sum") -> Value:
    return cast(Accumulate(combine)(x), x.dtype)


def micro_batch(x: Value, index: Value, count: int, axis: int = 0) -> Value:
    """Part `index` of `count` equal parts along `axis`."""
    parts = reshape(x, (*x.shape[:axis], count, x.shape[axis] // count, *x.shape[axis + 1 :]))
    return Gather()(transpose(parts, (axis, *range(axis), *range(axis + 1, x.ndim + 1))), index)


def joined(x: Value, index: Value, count: int, axis: int = 0) -> Value:
    """The inverse of `micro_batch`, once the loop has ended."""
    parts = accumulate(Scatter(count)(x, index))
    in_place = transpose(parts, (*range(1, axis + 1), 0, *range(axis + 1, x.ndim + 1)))
    return reshape(in_place, x.type.resized(axis, count * x.shape[axis]).shape)
