"""Markers: identity primitives that annotate a value for autodiff or the planner."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import TypeVar

import numpy as np

from ..factors import FactorRule, LocalShard, axis_factors
from ..graph import Value
from ..mesh import NamedSharding
from ..primitive import Backward, Cotangents, Primitive
from ..types import TensorType
from .shape import or_zeros

T = TypeVar("T")


@dataclass(frozen=True)
class Marker(Primitive):
    """A primitive that returns its last operands unchanged."""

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
    """An alias of a value, so that the gradient with respect to it counts only the uses of the alias."""


@dataclass(frozen=True)
class StopGradient(Marker):
    def pull_back(self, backward: Backward) -> Cotangents:
        return [None] * len(backward.inputs)


@dataclass(frozen=True)
class OwnGradient(Marker):
    """A custom VJP: takes a call's arguments and then its results, and makes `rule` the call's gradient."""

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
    """The user's sharding constraint: the one marker that the simplifier keeps.

    The value has `slices[axis]` shards along each axis, and the forward nodes of the op call `call` must read it in
    that sharding.
    """

    slices: tuple[int, ...]
    call: int = field(repr=False)
    binds_work: bool = field(default=True, repr=False)
    """Whether it also holds past the nodes that only prepare the value, such as a reshape before a matmul."""
    sharding: NamedSharding | None = None
    """Which rank holds which shard. Without it, the search chooses the mesh axes."""
    binds_state: bool = False
    """Whether a Parameter is also kept in that sharding between steps."""

    foldable = False

    def factors(self, x: TensorType) -> FactorRule:
        return FactorRule(inputs=[axis_factors(x.ndim)], outputs=[axis_factors(x.ndim)])

    def partition_rule(self, shard: LocalShard, *operands: Value) -> Sequence[Value]:
        return operands
