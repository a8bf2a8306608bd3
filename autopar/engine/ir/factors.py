"""Factor rules: a primitive's iteration space in einsum notation, like the sharding rules of OpenXLA's Shardy.

The planner derives every sharding strategy from the rule. Sharding a factor shards every dimension that carries it, and
an output that lacks the factor is then partial.
"""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Literal

from .types import Region, Shape, TensorType

Factor = int | str
Dimensions = Sequence[Factor | None]
"""The factor of each dimension of one operand; None where the dimension must be replicated."""

Combine = Literal["sum", "max", "min", "prod"]


@dataclass(frozen=True)
class FactorRule:
    inputs: Sequence[Dimensions]
    outputs: Sequence[Dimensions]
    combine: Combine = "sum"
    """The reduce op that combines partial results."""
    linear: Sequence[Sequence[int]] = ()
    """Sets of operands in which the primitive is linear: if exactly those are partial sums, so is the result."""

    def sizes(self, inputs: Sequence[TensorType], outputs: Sequence[TensorType]) -> dict[Factor, int]:
        """The size of each factor, in order of first appearance.

        A dimension may be a multiple of its factor, as 25088 is of 512 in a reshape of (512, 7, 7). The factor is then
        its major part, and the dimension is sharded with the remainder, here 49, as its block size.
        """
        sizes: dict[Factor, int] = {}
        for factors, operand in zip([*self.inputs, *self.outputs], [*inputs, *outputs], strict=True):
            for factor, size in zip(factors, operand.shape, strict=True):
                if factor is not None:
                    sizes[factor] = math.gcd(sizes.get(factor, 0), size)
        return sizes


@dataclass(frozen=True)
class LocalShard:
    """One rank's share of a node: the region of its shard of each operand and of each result."""

    inputs: tuple[Region, ...]
    outputs: tuple[Region, ...]


def axis_factors(ndim: int, replicated: Collection[int] = ()) -> list[Factor | None]:
    """One factor per axis, named by the axis's number; None for the axes in `replicated`."""
    return [None if axis in replicated else axis for axis in range(ndim)]


def broadcast_factors(shape: Shape, result: Shape) -> list[Factor | None]:
    """The factors of an operand of `shape` that is broadcast to `result`; None where it is broadcast."""
    return [
        axis if size == result[axis] else None for axis, size in enumerate(shape, len(result) - len(shape))
    ]
