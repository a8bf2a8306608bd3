"""Factor rules: a primitive's iteration space in einsum notation, like the sharding rules of OpenXLA's Shardy.

The planner derives every sharding strategy from the rule. Sharding a factor shards every dimension that carries it, and
an output that lacks the factor is then partial.
"""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from .types import Region, Shape, TensorType

Factor = int | str
Dimensions = Sequence[Factor | None]
"""The factor of each dimension of one operand; None where the dimension must be replicated."""

Combine = Literal["sum", "max", "min", "prod"]


class Pair(NamedTuple):
    """Dimensions that a mesh axis may shard along with `factor`, as a ring does the keys along with the queries.

    The ranks along that axis then communicate inside the primitive's partition rule. If the dimensions are those of
    another factor, each axis may shard either or both. If not, all axes of `factor` shard them, or none does.
    """

    factor: Factor
    dimensions: tuple[int | None, ...]
    """The dimension in each operand, and then in each result. None has both it and the factor."""


@dataclass(frozen=True)
class FactorRule:
    inputs: Sequence[Dimensions]
    outputs: Sequence[Dimensions]
    combine: Combine = "sum"
    """The reduce op that combines partial results."""
    linear: Sequence[Sequence[int]] = ()
    """Sets of operands in which the primitive is linear: if exactly those are partial sums, so is the result."""
    pairs: Sequence[Pair] = ()

    def dimensions(self, factor: Factor) -> tuple[int | None, ...]:
        """The dimension that carries the factor in each operand, and then in each result."""
        return tuple(side.index(factor) if factor in side else None for side in (*self.inputs, *self.outputs))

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
    peers: "Peers | None" = None
    """Given if the strategy shards a Pair."""


class Peers(NamedTuple):
    """The ranks along the mesh axes that shard a Pair."""

    group: tuple[int, ...]
    rank: int
    shards: tuple[LocalShard, ...]
    """Each one's share of the node, in the group's order."""

    @property
    def position(self) -> int:
        return self.group.index(self.rank)


class Transfer(NamedTuple):
    """Equal collectives among Peers."""

    kind: Literal["collective-permute", "all-to-all"]
    nbytes: int
    """What a rank sends to others in each."""
    calls: int = 1
    overlaps: bool = False
    """Whether the node computes meanwhile."""


class Exchange(NamedTuple):
    """What a partition rule that communicates costs the busiest rank, besides its share of the node's kernel."""

    transfers: tuple[Transfer, ...]
    scratch_bytes: int = 0
    copied_bytes: int = 0
    """The memory traffic of packing messages and merging results."""
    kernels: int = 0
    """The number of further kernel launches."""


def axis_factors(ndim: int, replicated: Collection[int] = ()) -> list[Factor | None]:
    """One factor per axis, named by the axis's number; None for the axes in `replicated`."""
    return [None if axis in replicated else axis for axis in range(ndim)]


def broadcast_factors(shape: Shape, result: Shape) -> list[Factor | None]:
    """The factors of an operand of `shape` that is broadcast to `result`; None where it is broadcast."""
    return [
        axis if size == result[axis] else None for axis, size in enumerate(shape, len(result) - len(shape))
    ]
