"""The user's pins, as the number of slices into which they cut each loop of a node."""

import math
import warnings

from ..ir.graph import Graph, Node
from ..ir.primitives.markers import Pin
from .strategies import Menu


class Pins:
    def __init__(self, graph: Graph, devices: int) -> None:
        self._devices = devices
        self._pins = {
            node.outputs[0]: node.primitive for node in graph.nodes if isinstance(node.primitive, Pin)
        }
        _warn_of_inner_pins(graph)

    def applied(self, node: Node, menu: Menu) -> Menu:
        """A dimension that the node needs whole is cut by the Pin before it, and then joined again."""
        pinned = self._pinned_operands(node)
        if not pinned:
            return menu
        loops = []
        for loop in menu.loops:
            counts = {
                slices[axis]
                for place, slices in pinned.items()
                if (axis := loop.dimensions[place]) is not None
            }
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

    def _pinned_operands(self, node: Node) -> dict[int, tuple[int, ...]]:
        """The slice counts in which the node must read some of its operands, by their place."""
        if isinstance(node.primitive, Pin):
            return {0: node.primitive.slices}
        return {
            place: pin.slices
            for place, value in enumerate(node.inputs)
            if (pin := self._pins.get(value)) and pin.call == node.origin.call and not node.origin.backward
        }


def _refusal(node: Node, pinned: dict[int, tuple[int, ...]], reason: str) -> RuntimeError:
    origin = node.origin
    what = " and ".join(f"shape {node.inputs[place].shape} into {slices}" for place, slices in pinned.items())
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
