"""The user's sharding constraints (`Primitive.shard`), as a slice count for each factor of a node."""

import itertools
import math
import warnings
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ..ir.graph import Graph, Node, Value
from ..ir.primitives.markers import ShardingConstraint
from ..ir.types import Shape
from .strategies import Dimension, OpFactor, StrategySpace


class ConstraintError(RuntimeError):
    """A user's sharding constraint that no plan for these devices can meet."""


class _ConstrainedValue(NamedTuple):
    """A value whose sharding a constraint fixes."""

    constraint: ShardingConstraint
    shape: Shape
    """The shape of the operand that the user constrained."""
    slices: tuple[int | None, ...]
    """The slice count of each dimension. None for one that doesn't come from that operand."""


class Constraints:
    def __init__(self, graph: Graph, devices: int) -> None:
        self._devices = devices
        self._constrained: dict[Value, _ConstrainedValue] = {}
        for node in graph.nodes:
            if isinstance(node.primitive, ShardingConstraint):
                self._constrained[node.outputs[0]] = _ConstrainedValue(
                    node.primitive, node.inputs[0].shape, node.primitive.slices
                )
            else:
                self._pass_on(node)
        _warn_of_inner_constraints(graph)

    def applied(self, node: Node, space: StrategySpace) -> StrategySpace:
        """The node's strategy space under the constraints. Raises ConstraintError.

        A dimension that the node needs replicated is sharded by the ShardingConstraint before it, and then gathered.
        """
        constrained = self._constrained_operands(node)
        if not constrained:
            return space
        factors = []
        for factor in space.factors:
            counts = {
                operand.slices[axis]
                for index, operand in constrained.items()
                if (axis := factor.dimensions[index]) is not None
            } - {None}
            if len(counts) > 1:
                raise _error(
                    node, constrained, "the operands must be sharded alike in the dimensions that they share"
                )
            factors.append(factor._replace(slices=counts.pop()) if counts else factor)
        if (fitted := _on_devices(factors, self._devices)) is None:
            raise _error(node, constrained, _misfit(factors, self._devices))
        linear = tuple(
            axis_use for axis_use in space.linear if constrained.keys().isdisjoint(axis_use.indices)
        )
        return space._replace(factors=fitted, linear=linear)

    def block_sizes(self) -> Iterator[tuple[Dimension, int]]:
        """The block sizes of constraints that leave devices empty. Neighbouring ops may need them too."""
        for value, (_, _, slices) in self._constrained.items():
            factors = [
                OpFactor(size, (), slices=count) for size, count in zip(value.shape, slices, strict=True)
            ]
            for axis, factor in enumerate(_on_devices(factors, self._devices) or ()):
                yield (value, axis), factor.block_sizes[0]

    def _constrained_operands(self, node: Node) -> dict[int, _ConstrainedValue]:
        """The operands that the node must read as constrained, by their index."""
        if isinstance(node.primitive, ShardingConstraint):
            return {0: self._constrained[node.outputs[0]]}
        return {
            index: operand
            for index, value in enumerate(node.inputs)
            if (operand := self._constrained.get(value))
            and operand.constraint.call == node.tags.call
            and not node.tags.backward
        }

    def _pass_on(self, node: Node) -> None:
        """Pass a constraint through a node that only reshapes or checks an operand, to the one that does the work."""
        constrained = self._constrained_operands(node)
        if len(constrained) != 1 or sum(value.ndim > 0 for value in node.inputs) != 1:
            return
        ((index, operand),) = constrained.items()
        if not operand.constraint.binds_work:
            return
        rule = node.primitive.factors(*node.input_types)
        counts = dict(zip(rule.inputs[index], operand.slices, strict=True))
        counts.pop(None, None)
        for value, factors in zip(node.outputs, rule.outputs, strict=True):
            if counts.keys() <= set(factors):  # else it is a reduction, and the work is done
                self._constrained[value] = operand._replace(slices=tuple(map(counts.get, factors)))


def _on_devices(factors: Sequence[OpFactor], devices: int) -> tuple[OpFactor, ...] | None:
    """The factors, with a total number of shards that divides `devices`, if there is a way.

    Where the constraint's own number doesn't, a factor gets more slices, in blocks that leave the added ones empty.
    """
    if devices % _parts(factors) == 0:
        return tuple(factors)

    def ways(factor: OpFactor) -> list[OpFactor]:
        count = factor.slices or 1
        if count == 1 or (factor.size > count and factor.size % count):
            return [factor]
        most = count * devices // _parts(factors)
        wider = [slices for slices in range(count + 1, most + 1) if devices % slices == 0]
        return [
            factor,
            *(factor._replace(slices=slices, block_sizes=(factor.size // count or 1,)) for slices in wider),
        ]

    fitting = (way for way in itertools.product(*map(ways, factors)) if devices % _parts(way) == 0)
    return min(fitting, key=_parts, default=None)


def _parts(factors: Sequence[OpFactor]) -> int:
    return math.prod(factor.slices or 1 for factor in factors)


def _misfit(factors: Sequence[OpFactor], devices: int) -> str:
    if (parts := _parts(factors)) > devices:
        return f"that makes {parts} parts, which is more than the {devices} devices"
    counts = " x ".join(str(factor.slices) for factor in factors if (factor.slices or 1) > 1)
    return (
        f"that makes {parts} parts, which doesn't divide the {devices} devices. Some can stay empty only if the "
        f"parts are equal, and the devices form a grid of at least {counts}"
    )


def _error(node: Node, constrained: dict[int, _ConstrainedValue], reason: str) -> ConstraintError:
    origin = node.origin
    what = " and ".join(
        f"shape {operand.shape} into {operand.constraint.slices}" for operand in constrained.values()
    )
    return ConstraintError(f"{origin.file}:{origin.line}: For '{origin.op}', can't shard {what}: {reason}")


def _warn_of_inner_constraints(graph: Graph) -> None:
    bodies = [body for node in graph.nodes for body in node.primitive.bodies.values()]
    for body in bodies:
        for node in body.nodes:
            bodies += node.primitive.bodies.values()
            if isinstance(node.primitive, ShardingConstraint) and max(node.primitive.slices) > 1:
                message = (
                    f"shard() on '{node.origin.op}' has no effect in a branch or loop on a tensor's value"
                )
                warnings.warn_explicit(message, UserWarning, node.origin.file, node.origin.line)
