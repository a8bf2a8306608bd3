"""Primitives that compute nothing, and say something to autodiff or the planner."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import TypeVar

import numpy as np

from ..factors import FactorRule, LocalShard, axis_factors
from ..graph import Value
from ..primitive import Backward, Cotangents, Primitive
from ..types import TensorType
from .shape import or_zeros

T = TypeVar("T")


@dataclass(frozen=True)
class Marker(Primitive):
    """Its results are its last operands."""

    def passed(self, operands: Sequence[T]) -> tuple[T, ...]:
        return tuple(operands)

    def infer(self, *operands: TensorType) -> tuple[TensorType, ...]:
        return self.passed(operands)

    def evaluate(self, *operands: np.ndarray) -> tuple[np.ndarray, ...]:
        return self.passed(operands)

    def pull_back(self, backward: Backward) -> Cotangents:
        return backward.cotangents

    def flops(self, *operands: TensorType) -> int:
        return 0


@dataclass(frozen=True)
class Watch(Marker):
    """A new name for a value, so that a gradient by it counts only the uses made through that name."""


@dataclass(frozen=True)
class StopGradient(Marker):
    def pull_back(self, backward: Backward) -> Cotangents:
        return [None] * len(backward.inputs)


@dataclass(frozen=True)
class OwnGradient(Marker):
    """Takes a call's arguments and then its results, and makes `rule` the call's gradient."""

    arguments: int
    rule: Callable[[Sequence[Value], Sequence[Value], Sequence[Value]], Cotangents] = field(repr=False)
    """`(arguments, results, the results' cotangents)` to the arguments' cotangents."""

    def passed(self, operands: Sequence[T]) -> tuple[T, ...]:
        return tuple(operands[self.arguments :])

    def pull_back(self, backward: Backward) -> Cotangents:
        cotangents = or_zeros(backward.cotangents, backward.outputs)
        found = self.rule(backward.inputs[: self.arguments], backward.outputs, cotangents)
        return [*found, *[None] * len(backward.outputs)]


@dataclass(frozen=True)
class ShardingConstraint(Marker):
    """The user's choice of sharding: the one marker that the simplifier keeps.

    The value is cut into `slices[axis]` parts along each axis, and the forward nodes of the op call `call`
    read it just so.
    """

    slices: tuple[int, ...]
    call: int = field(repr=False)
    binds_work: bool = field(default=True, repr=False)
    """Whether it also holds past the nodes that only prepare the value, such as a reshape before a product."""

    foldable = False

    def factors(self, x: TensorType) -> FactorRule:
        return FactorRule(inputs=[axis_factors(x.ndim)], outputs=[axis_factors(x.ndim)])

    def partition_rule(self, shard: LocalShard, *operands: Value) -> Sequence[Value]:
        return operands
