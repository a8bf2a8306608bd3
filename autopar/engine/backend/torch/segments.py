"""A graph as segments that run one after another: its nodes that run on the host, and what Inductor compiles."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace

from ...ir.attribution import UNATTRIBUTED
from ...ir.graph import Graph, Node, Value
from ...ir.primitives.composite import Composite, body_graph
from ...ir.primitives.elementwise import Cast
from ...ir.primitives.fused_scores import FusedAttention
from ...ir.primitives.indexing import CheckIndices
from ...ir.uses import cached_per_graph
from ...ir.views import bases
from ...util.gc import collector_paused
from .boundaries import Boundaries
from .cuts import FREE, POINTWISE, groups
from .host_calls import runs_on_host


@collector_paused
def segments(graph: Graph) -> list[Graph]:
    """Graphs that share `graph`'s Values and, run in order, do what it does.

    Each of its outputs comes from the segment that computes it, and so must be no view, constant or argument.
    """
    graph = replace(graph, nodes=tuple(each for node in graph.nodes for each in _opened(node)))
    found = groups(graph)
    boundaries, updates = Boundaries(graph, found), _updates(graph, found)
    overwritten: set[Value] = set()
    homes: dict[Value, Value] = {}
    """The state that holds each new value by now, so that it needn't be stored twice."""
    closed: list[list[Node]] = []
    for index, group in enumerate(found):
        nodes = boundaries.closed(group, list(updates[index].values()), overwritten)
        closed.append(nodes if any(map(runs_on_host, group)) else [_reading(x, homes) for x in nodes])
        overwritten.update(updates[index])
        homes.update((new, old) for old, new in updates[index].items() if new in graph.producers)

    # A value that several segments compute comes from the first.
    first = {
        x: index for index in reversed(range(len(found))) for node in closed[index] for x in node.outputs
    }
    read_later, backwards = set(graph.outputs), []
    for index in reversed(range(len(found))):
        made = [x for node in closed[index] for x in node.outputs]
        outputs = tuple(x for x in made if x in read_later and first[x] == index)
        state, new = tuple(updates[index]), tuple(updates[index].values())
        segment = _pruned(Graph((), tuple(closed[index]), outputs, state, new))
        read_later.update(segment.inputs)
        if segment.nodes or segment.state:
            backwards.append(segment)
    return backwards[::-1]


def _reading(node: Node, homes: dict[Value, Value]) -> Node:
    inputs = tuple(map(homes.get, node.inputs, node.inputs))
    return node if inputs == node.inputs else replace(node, inputs=inputs)


def _pruned(graph: Graph) -> Graph:
    """The graph without what only later segments need and recompute, and with the inputs that it then lacks."""
    needed, kept = {*graph.outputs, *graph.updates}, []
    for node in reversed(graph.nodes):
        if not (isinstance(node.primitive, (*FREE, *POINTWISE)) and needed.isdisjoint(node.outputs)):
            kept.append(node)
            needed.update(node.inputs)
    graph = replace(graph, nodes=tuple(reversed(kept)))
    reads = dict.fromkeys([*(x for node in graph.nodes for x in node.inputs), *graph.updates])
    known = {*graph.producers, *graph.state}
    return replace(graph, inputs=tuple(x for x in reads if x not in known))


def _opened(node: Node) -> Iterator[Node]:
    """A composite's body in its place, so that a cut may keep a norm's operand and recompute its result."""
    if not isinstance(node.primitive, Composite) or isinstance(node.primitive, FusedAttention):
        yield node
        return
    body = with_computed_outputs(body_graph(node.primitive, node.input_types))
    known = dict(zip((*body.inputs, *body.outputs), (*node.inputs, *node.outputs), strict=True))
    for each in body.nodes:
        operands = tuple(map(known.__getitem__, each.inputs))
        results = tuple(known.setdefault(x, Value(x.type)) for x in each.outputs)
        yield from _opened(Node(each.primitive, operands, results, *node.attribution))


def _updates(graph: Graph, found: Sequence[Sequence[Node]]) -> dict[int, dict[Value, Value]]:
    """The state that each group updates: as soon as nothing reads the old value, and every index has been checked."""
    base, made, last_read, last_check = bases(graph), dict[Value, int](), dict[Value, int](), 0
    for index, group in enumerate(found):
        for node in group:
            made.update(dict.fromkeys(node.outputs, index))
            last_read.update((base.get(value, value), index) for value in node.inputs)
            last_check = index if isinstance(node.primitive, CheckIndices) else last_check
    first_backward = next(
        (i for i, group in enumerate(found) if i and any(x.tags.backward for x in group)), 0
    )
    changed = {old: new for old, new in zip(graph.state, graph.updates, strict=True) if new is not old}
    last_read.update((base.get(new, new), len(found) - 1) for new in changed.values())
    updates: dict[int, dict[Value, Value]] = defaultdict(dict)
    # In the order of their making, which identical layers share.
    position = {x: index for index, x in enumerate(made)}
    for old, new in sorted(changed.items(), key=lambda pair: position.get(base.get(pair[1], pair[1]), -1)):
        # The random counter would set the last layer of the forward pass apart.
        earliest = max(last_check, first_backward * (old.type.size == 1))
        updates[max(made.get(base.get(new, new), 0), last_read.get(old, 0), earliest)][old] = new
    return updates


@cached_per_graph
def with_computed_outputs(graph: Graph) -> Graph:
    """The graph with a copy in place of each output that is a view, a constant, an argument or a repetition."""
    outputs: dict[Value, None] = {}
    copies: dict[Node | None, list[Node]] = defaultdict(list)
    """By the node that they follow."""
    for value in graph.outputs:
        node = graph.producers.get(value)
        if not node or isinstance(node.primitive, FREE) or value in outputs:
            attribution = node.attribution if node else UNATTRIBUTED
            copy = Node(Cast(value.dtype), (value,), (Value(value.type),), *attribution)
            copies[node].append(copy)
            (value,) = copy.outputs
        outputs[value] = None
    nodes = [*copies[None], *(each for node in graph.nodes for each in (node, *copies[node]))]
    return replace(graph, nodes=tuple(nodes), outputs=tuple(outputs))


def host_operands(graph: Graph) -> Collection[Value]:
    """The values whose memory is read on the host."""
    base = bases(graph)
    return {base.get(x, x) for node in graph.nodes if runs_on_host(node) for x in node.inputs}
