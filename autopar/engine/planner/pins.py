"""The user's pins, as the number of slices into which they cut each loop of a node."""

import math
import warnings
from typing import NamedTuple

from ..ir.graph import Graph, Node, Value
from ..ir.primitives.markers import Pin
from ..ir.types import Shape
from .strategies import Menu


class _Pinned(NamedTuple):
    """A value that a pin decides how to cut."""

    pin: Pin
    shape: Shape
    """Of the operand that the user pinned."""
    slices: tuple[int | None, ...]
    """None for a dimension that doesn't come from the pinned operand."""


class Pins:
    def __init__(self, graph: Graph, devices: int) -> None:
        self._devices = devices
        self._pinned: dict[Value, _Pinned] = {}
        for node in graph.nodes:
            if isinstance(node.primitive, Pin):
                self._pinned[node.outputs[0]] = _Pinned(
                    node.primitive, node.inputs[0].shape, node.primitive.slices
                )
            else:
                self._pass_on(node)
        _warn_of_inner_pins(graph)

    def applied(self, node: Node, menu: Menu) -> Menu:
        """A dimension that the node needs whole is cut by the Pin before it, and then joined again."""
        pinned = self._pinned_operands(node)
        if not pinned:
            return menu
        loops = []
        for loop in menu.loops:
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
        parts = math.prod(loop.slices or 1 for loop in loops)
        if self._devices % parts:
            fault = "is more than" if parts > self._devices else "doesn't divide"
            raise _refusal(
                node, pinned, f"that makes {parts} parts, which {fault} the {self._devices} devices"
            )
        linear = tuple(task for task in menu.linear if pinned.keys().isdisjoint(task.places))
        return menu._replace(loops=tuple(loops), linear=linear)

    def _pinned_operands(self, node: Node) -> dict[int, _Pinned]:
        """Those that the node must read as pinned, by their place."""
        if isinstance(node.primitive, Pin):
            return {0: self._pinned[node.outputs[0]]}
        return {
            place: operand
            for place, value in enumerate(node.inputs)
            if (operand := self._pinned.get(value))
            and operand.pin.call == node.origin.call
            and not node.origin.backward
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


def _refusal(node: Node, pinned: dict[int, _Pinned], reason: str) -> RuntimeError:
    origin = node.origin
    what = " and ".join(f"shape {operand.shape} into {operand.pin.slices}" for operand in pinned.values())
    return RuntimeError(f"{origin.file}:{origin.line}: For '{origin.op}', can't cut {what}: {reason}")


def _warn_of_inner_pins(graph: Graph) -> None:
    bodies = [body for node in graph.nodes for body in node.primitive.bodies.values()]
    for body in bodies:
        for node in body.nodes:
            bodies += node.primitive.bodies.values()
            if isinstance(node.primitive, Pin) and max(node.primitive.slices) > 1:
                message = (
                    f"the pin of '{node.origin.op}' has no effect in a branch or loop on a tensor's value"
                )
                warnings.warn_explicit(message, UserWarning, node.origin.file, node.origin.line)
