"""Choices that the search doesn't get to make: the user's pins, and those of a hand-made plan."""

import warnings
from collections.abc import Sequence

from ..ir.graph import Graph, Node, Value
from ..ir.primitives.markers import Pin
from .layout import Layout
from .strategies import Options, Strategy


class Allowed:
    """What is left of the options, once the pins have had their say."""

    def __init__(self, graph: Graph, options: Options, strategy: str) -> None:
        self._options = options
        self._pins = {
            node.outputs[0]: node.primitive for node in graph.nodes if isinstance(node.primitive, Pin)
        }
        _warn_of_inner_pins(graph)
        self._batch = None
        if strategy == "data_parallel":
            self._batch = options.tied_to((value, 0) for value in graph.inputs if value.ndim)

    def layouts(self, value: Value) -> list[Layout]:
        whole, *split = self._options.layouts(value)
        return [whole, *(layout for layout in split if self._may_cut(value, layout))]

    def state_layouts(self, value: Value) -> list[Layout]:
        layouts = self._options.layouts(value)
        return layouts if self._batch is None else layouts[:1]

    def strategies(self, node: Node, may_be_partial: Sequence[bool]) -> list[Strategy]:
        """`may_be_partial` says which operands can arrive as partial sums."""
        pinned = self._pinned_operands(node)
        found = self._options.strategies(node, least_steps=1 if pinned else 2)
        if any(may_be_partial):
            found += [
                strategy
                for strategy in self._options.linear_strategies(node)
                if any(
                    may and layout.partial
                    for may, layout in zip(may_be_partial, strategy.inputs, strict=True)
                )
            ]
        if pinned:
            return _honouring(node, pinned, found, self._options.mesh.size)
        if self._batch is None:
            return found
        values = (*node.inputs, *node.outputs)
        cuts = [
            {
                self._may_cut(value, layout)
                for value, layout in zip(values, (*inputs, *outputs), strict=True)
                if layout.dimension() is not None
            }
            for inputs, outputs in found
        ]
        by_batch = [strategy for strategy, cut in zip(found, cuts, strict=True) if True in cut]
        return by_batch or [strategy for strategy, cut in zip(found, cuts, strict=True) if not cut]

    def _may_cut(self, value: Value, layout: Layout) -> bool:
        return self._batch is None or (value, layout.dimension()) in self._batch

    def _pinned_operands(self, node: Node) -> dict[int, tuple[int, ...]]:
        """The slice counts in which the node must read some of its operands, by their place."""
        if isinstance(node.primitive, Pin):
            return {0: node.primitive.slices}
        return {
            place: pin.slices
            for place, value in enumerate(node.inputs)
            if (pin := self._pins.get(value)) and pin.call == node.origin.call and not node.origin.backward
        }


def _honouring(
    node: Node, pinned: dict[int, tuple[int, ...]], strategies: list[Strategy], devices: int
) -> list[Strategy]:
    found = [
        strategy
        for strategy in strategies
        if all(
            strategy.inputs[place].slices == slices and not strategy.inputs[place].partial
            for place, slices in pinned.items()
        )
    ]
    if found:
        return found
    if any([count for count in slices if count > 1] not in ([], [devices]) for slices in pinned.values()):
        reason = f"on {devices} devices a pin cuts one dimension into {devices} slices, or none"
    elif all(
        any(strategy.inputs[place].slices == slices for strategy in strategies)
        for place, slices in pinned.items()
    ):
        reason = "the operands must be cut alike in the dimensions that they share, and in only one of the op's loops"
    else:
        reason = "the op needs that dimension whole"
    origin = node.origin
    what = " and ".join(f"shape {node.inputs[place].shape} into {slices}" for place, slices in pinned.items())
    raise RuntimeError(f"{origin.file}:{origin.line}: For '{origin.op}', can't cut {what}: {reason}")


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
