"""Which values of a training graph are weights, and which are their gradients."""

from ...ir.graph import Graph, Node, Value
from ...ir.masters import masters
from ...ir.primitives.elementwise import Cast, Elementwise
from ...ir.primitives.pipeline import Accumulate
from ...ir.uses import Pass, cached_per_graph, passes, uses
from ...ir.views import VIEWS


@cached_per_graph
def weights(graph: Graph) -> set[Value]:
    """The state that isn't the optimizer's, with its casts and views. Master weights are the optimizer's."""
    found = {value for value in graph.state if {use.in_pass for use in uses(graph)[value]} != {Pass.UPDATE}}
    for node, in_pass in passes(graph).items():
        if is_copy(node) and node.inputs[0] in found and in_pass is not Pass.UPDATE:
            found.update(node.outputs)
    return found - masters(graph)


@cached_per_graph
def gradients(graph: Graph) -> set[Value]:
    """What the backward pass hands to the update, with the terms of those sums and the accumulators."""
    found: set[Value] = set()

    def hands_on(consumer: Node | None, in_pass: Pass) -> bool:
        if consumer is None or in_pass is Pass.UPDATE:
            return True
        is_light = is_copy(consumer) or isinstance(consumer.primitive, Elementwise)
        return is_light and consumer.outputs[0] in found

    for node in reversed(graph.nodes):
        if isinstance(node.primitive, Accumulate):
            producer = graph.producers.get(node.inputs[0])
            found.update(node.outputs if producer and producer.tags.backward else ())
        for value in node.outputs if node.tags.backward and not node.tags.is_remat else ():
            if uses(graph)[value] and all(hands_on(use.node, use.in_pass) for use in uses(graph)[value]):
                found.add(value)
    return found


def is_copy(node: Node) -> bool:
    return isinstance(node.primitive, (Cast, *VIEWS))
