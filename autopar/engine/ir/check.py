"""The IR verifier. `AUTOPAR_CHECK_IR=1` runs it between the compiler's passes."""

import os

from .graph import Graph
from .primitives.pipeline import Accumulate, MicroBatchIndex
from .tags import Phase


def checked(graph: Graph) -> Graph:
    """The graph itself, verified first if the debug switch is on."""
    if os.environ.get("AUTOPAR_CHECK_IR", "0") not in ("", "0"):
        check(graph)
    return graph


def check(graph: Graph) -> None:
    """Raise ValueError unless each value is defined once, before its uses, and with the right type and tags."""
    _check_tags(graph)
    defined = {*graph.inputs, *graph.state}
    for node in graph.nodes:
        what = f"{node.primitive.name} at {node.attribution}"
        if not defined.issuperset(node.inputs):
            raise ValueError(f"{what} uses a value before its definition")
        if not defined.isdisjoint(node.outputs):
            raise ValueError(f"{what} defines a value again")
        if node.primitive.result_types(*node.input_types) != tuple(value.type for value in node.outputs):
            raise ValueError(f"the results of {what} don't have the types of its shape rule")
        for body in node.primitive.bodies.values():
            check(body)
        defined.update(node.outputs)
    if not defined.issuperset((*graph.outputs, *graph.updates)):
        raise ValueError("the graph returns a value that it doesn't define")
    if [value.type for value in graph.state] != [value.type for value in graph.updates]:
        raise ValueError("an update doesn't have the type of its state")


def _check_tags(graph: Graph) -> None:
    counts = [node.primitive.count for node in graph.nodes if isinstance(node.primitive, MicroBatchIndex)]
    for node in graph.nodes:
        tags, what = node.tags, f"{node.primitive.name} at {node.attribution}"
        if tags.stage is not None and tags.stage < 0:
            raise ValueError(f"{what} is in stage {tags.stage}")
        if tags.is_remat and not tags.backward:
            raise ValueError(f"{what} is rematerialized outside the backward pass")
        repeats = tags.phase is Phase.LOOP or (
            isinstance(node.primitive, Accumulate) and tags.phase is Phase.AFTER
        )
        if [tags.trip_count] != (counts if repeats else [1]):
            raise ValueError(f"{what} runs {tags.trip_count} times, in phase {tags.phase.name}")
        if any(graph.producers[x].tags.phase > tags.phase for x in node.inputs if x in graph.producers):
            raise ValueError(f"{what} reads a value of a later phase")
