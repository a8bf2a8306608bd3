"""The user's pins, as the number of slices into which they cut each loop of a node."""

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


class _Pinned(NamedTuple):
    """A value that a pin decides how to cut."""

    pin: ShardingConstraint
    shape: Shape
    """Of the operand that the user pinned."""
    slices: tuple[int | None, ...]
    """None for a dimension that doesn't come from the pinned operand."""


class Constraints:
    def __init__(self, graph: Graph, devices: int) -> None:
        self._devices = devices
        self._pinned: dict[Value, _Pinned] = {}
        for node in graph.nodes:
            if isinstance(node.primitive, ShardingConstraint):
                self._pinned[node.outputs[0]] = _Pinned(
                    node.primitive, node.inputs[0].shape, node.primitive.slices
                )
            else:
                self._pass_on(node)
        _warn_of_inner_pins(graph)

    def applied(self, node: Node, space: StrategySpace) -> StrategySpace:
        """A dimension that the node needs whole is cut by the ShardingConstraint before it, and then joined again."""
        pinned = self._pinned_operands(node)
        if not pinned:
            return space
        loops = []
        for loop in space.loops:
            counts = {
                operand.slices[axis]
                for place, operand in pinned.items()
                if (axis := loop.dimensions[place]) is not None
            } - {None}
            if len(counts) > 1:
                raise _refusal(
                    node, pinned, "the operands must be cut alike in the dimensions that they share"
                )
            loops.append(loop._replace(slices=counts.pop()) if counts else loop)
        if (dealt := _on_devices(loops, self._devices)) is None:
            raise _refusal(node, pinned, _misfit(loops, self._devices))
        linear = tuple(task for task in space.linear if pinned.keys().isdisjoint(task.places))
        return space._replace(loops=dealt, linear=linear)

    def block_sizes(self) -> Iterator[tuple[Dimension, int]]:
        """The runs in which pins that leave devices empty cut their operands. Neighbours may want them too."""
        for value, (_, _, slices) in self._pinned.items():
            loops = [
                OpFactor(size, (), slices=count) for size, count in zip(value.shape, slices, strict=True)
            ]
            for axis, loop in enumerate(_on_devices(loops, self._devices) or ()):
                yield (value, axis), loop.runs[0]

    def _pinned_operands(self, node: Node) -> dict[int, _Pinned]:
        """Those that the node must read as pinned, by their place."""
        if isinstance(node.primitive, ShardingConstraint):
            return {0: self._pinned[node.outputs[0]]}
        return {
            place: operand
            for place, value in enumerate(node.inputs)
            if (operand := self._pinned.get(value))
            and operand.pin.call == node.tags.call
            and not node.tags.backward
        }

    def _pass_on(self, node: Node) -> None:
        """An op may first reshape or check an operand. The pin is meant for the node that then does the work."""
        pinned = self._pinned_operands(node)
        if len(pinned) != 1 or sum(value.ndim > 0 for value in node.inputs) != 1:
            return
        ((place, operand),) = pinned.items()
        if not operand.pin.binds_work:
            return
        rule = node.primitive.factors(*node.input_types)
        counts = dict(zip(rule.inputs[place], operand.slices, strict=True))
        counts.pop(None, None)
        for value, factors in zip(node.outputs, rule.outputs, strict=True):
            if counts.keys() <= set(factors):  # else it is a reduction, and the work is done
                self._pinned[value] = operand._replace(slices=tuple(map(counts.get, factors)))


def _on_devices(loops: Sequence[OpFactor], devices: int) -> tuple[OpFactor, ...] | None:
    """The loops, cut into a number of parts that divides `devices`, if they can be.

    Where the pin's own number doesn't, a loop gets more slices, and runs so long that the added ones are empty.
    """
    if devices % _parts(loops) == 0:
        return tuple(loops)

    def ways(loop: OpFactor) -> list[OpFactor]:
        count = loop.slices or 1
        if count == 1 or (loop.size > count and loop.size % count):
            return [loop]
        most = count * devices // _parts(loops)
        wider = [slices for slices in range(count + 1, most + 1) if devices % slices == 0]
        return [loop, *(loop._replace(slices=slices, runs=(loop.size // count or 1,)) for slices in wider)]

    fitting = (way for way in itertools.product(*map(ways, loops)) if devices % _parts(way) == 0)
    return min(fitting, key=_parts, default=None)


def _parts(loops: Sequence[OpFactor]) -> int:
    return math.prod(loop.slices or 1 for loop in loops)


def _misfit(loops: Sequence[OpFactor], devices: int) -> str:
    if (parts := _parts(loops)) > devices:
        return f"that makes {parts} parts, which is more than the {devices} devices"
    counts = " x ".join(str(loop.slices) for loop in loops if (loop.slices or 1) > 1)
    return (
        f"that makes {parts} parts, which doesn't divide the {devices} devices. Some can stay empty only if the "
        f"parts are equal, and the devices form a grid of at least {counts}"
    )


def _refusal(node: Node, pinned: dict[int, _Pinned], reason: str) -> ConstraintError:
    origin = node.origin
    what = " and ".join(f"shape {operand.shape} into {operand.pin.slices}" for operand in pinned.values())
    return ConstraintError(f"{origin.file}:{origin.line}: For '{origin.op}', can't cut {what}: {reason}")


def _warn_of_inner_pins(graph: Graph) -> None:
    bodies = [body for node in graph.nodes for body in node.primitive.bodies.values()]
    for body in bodies:
        for node in body.nodes:
            bodies += node.primitive.bodies.values()
            if isinstance(node.primitive, ShardingConstraint) and max(node.primitive.slices) > 1:
                message = (
                    f"the pin of '{node.origin.op}' has no effect in a branch or loop on a tensor's value"
                )
                warnings.warn_explicit(message, UserWarning, node.origin.file, node.origin.line)
