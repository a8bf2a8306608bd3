"""Factor rules: the loops of a primitive, named as einsum names them.

All that the planner knows of a primitive follows from its rule. To split a factor is to split every
dimension that carries it; an output that lacks the factor is then a partial result.
"""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Literal

from .types import Region, Shape, TensorType

Factor = int | str
Dimensions = Sequence[Factor | None]
"""The factor of each dimension of one operand; None where the primitive needs the dimension whole."""

Combine = Literal["sum", "max", "min", "prod"]


@dataclass(frozen=True)
class FactorRule:
    inputs: Sequence[Dimensions]
    outputs: Sequence[Dimensions]
    combine: Combine = "sum"
    """How partial results make the whole one."""
    linear: Sequence[Sequence[int]] = ()
    """Sets of operands in which the primitive is linear: if just those are partial sums, so is the result."""

    def sizes(self, inputs: Sequence[TensorType], outputs: Sequence[TensorType]) -> dict[Factor, int]:
        """How many steps each factor's loop has, in order of first appearance.

        A dimension may be a multiple of its factor, as 25088 is of 512 in a reshape of (512, 7, 7). The
        factor is then its major part, and the dimension is cut in granules of the remainder, here 49.
        """
        sizes: dict[Factor, int] = {}
        for factors, operand in zip([*self.inputs, *self.outputs], [*inputs, *outputs], strict=True):
            for factor, size in zip(factors, operand.shape, strict=True):
                if factor is not None:
                    sizes[factor] = math.gcd(sizes.get(factor, 0), size)
        return sizes


@dataclass(frozen=True)
class LocalShard:
    """One rank's share of a node: the block of each operand that it has, and of each result that it makes."""

    inputs: tuple[Region, ...]
    outputs: tuple[Region, ...]


def axis_factors(ndim: int, whole: Collection[int] = ()) -> list[Factor | None]:
    """A factor for each axis, named by its number, but for the axes in `whole`."""
    return [None if axis in whole else axis for axis in range(ndim)]


def broadcast_factors(shape: Shape, result: Shape) -> list[Factor | None]:
    """Those of `axis_factors(len(result))` along which an operand of `shape` varies."""
    return [
        axis if size == result[axis] else None for axis, size in enumerate(shape, len(result) - len(shape))
    ]
