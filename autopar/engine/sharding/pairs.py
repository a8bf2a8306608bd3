"""Strategies that shard a Pair, and so communicate inside their node: ring attention, for one."""

import functools

from ..ir.factors import Exchange
from ..ir.graph import Node
from ..ir.primitive import Primitive
from ..ir.types import TensorType
from .strategies import Strategy

_Dimensions = tuple[int | None, ...]


def paired_axes(node: Node, strategy: Strategy) -> tuple[int, ...]:
    """The mesh axes that shard both a factor and its Pair's dimensions. Empty for most strategies."""
    if not node.primitive.exchange:
        return ()

    def axes_of(dimensions: _Dimensions) -> tuple[int, ...]:
        shardings = zip((*strategy.inputs, *strategy.outputs), dimensions, strict=True)
        return next(sharding.dims[axis].axes for sharding, axis in shardings if axis is not None)

    return tuple(
        axis
        for own, paired in _pairs(node.primitive, node.input_types)
        for axis in axes_of(own)
        if axis in axes_of(paired)
    )


def exchange_of(node: Node, strategy: Strategy) -> Exchange | None:
    """The node's own communication on the busiest rank, if the strategy has any."""
    if not (node.primitive.exchange and (axes := paired_axes(node, strategy))):
        return None
    local = (each.local_type(x, 0) for each, x in zip(strategy.inputs, node.input_types, strict=True))
    return node.primitive.exchange(strategy.inputs[0].mesh.extent(axes), *local)


@functools.lru_cache(maxsize=1 << 12)
def _pairs(primitive: Primitive, operands: tuple[TensorType, ...]) -> list[tuple[_Dimensions, _Dimensions]]:
    rule = primitive.factors(*operands)
    return [(rule.dimensions(factor), dimensions) for factor, dimensions in rule.pairs]
