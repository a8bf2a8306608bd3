"""What to recompute, and in which order: the most bytes saved for a second first.

The forward pass is cut into segments where little is in flight. What crosses a cut is always kept, so a
recomputation never reaches back beyond its own segment.
"""

import itertools
from collections import Counter, deque
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from ...ir.graph import Graph, Node, Value
from ...ir.uses import Pass
from ...ir.views import VIEWS, bases
from ...passes.loop_phases import loop_of
from ...passes.remat import can_rematerialize
from ...sharding.plan import ShardingPlan
from ..cost.cost_model import CostModel
from ..cost.micro_batches import SOURCES, held_copies
from ..cost.peak_memory import PeakMemory

_SEGMENT_SIZES = 20
"""How many sizes of segment are tried, each smaller than the one before by the root of 2."""


class RematCandidate(NamedTuple):
    """One more value that the forward pass doesn't keep, given that it drops those before it."""

    places: tuple[int, ...]
    """The nodes to repeat for it."""
    seconds: float
    nbytes: int
    price: float
    """Seconds for each byte that it saves."""


def drops(plan: ShardingPlan, peak_memory: PeakMemory, model: CostModel) -> list[RematCandidate]:
    graph, base_of = plan.graph, bases(plan.graph)
    saved: Counter[Node] = Counter()
    for value, nbytes in peak_memory.saved().items():
        if (producer := graph.producers.get(base_of.get(value, value))) and can_rematerialize(producer):
            saved[producer] += nbytes
    if not saved:
        return []
    place = {node: index for index, node in enumerate(graph.nodes)}
    forward = dict(zip(graph.nodes[: max(map(place.__getitem__, saved)) + 1], plan.strategies, strict=False))
    sizes = {
        value: plan.reshard_points.get((value, None), sharding).most_bytes(value.type)
        * held_copies(graph, value, Pass.BACKWARD)
        for node, strategy in forward.items()
        for value, sharding in zip(node.outputs, strategy.outputs, strict=True)
    }
    kept = _checkpoints(graph, list(forward), sizes, saved)
    seconds = {node: model.seconds(node, strategy) for node, strategy in forward.items()}
    for move in peak_memory.spmd_graph.moves:  # Its results are resharded again too.
        producer = graph.producers.get(base_of.get(move.source.value, move.source.value))
        if producer and producer in forward and not move.tags.backward:
            seconds[producer] += model.reshard_seconds(move)

    def needs(last: Node) -> tuple[set[Node], set[Value]]:
        """The nodes that make its results from what is held, and the values that must be held for that alone."""
        pending, nodes, held = [last], {last}, set()
        for node in pending:
            for value in (base_of.get(value, value) for value in node.inputs):
                producer = graph.producers.get(value)
                if producer is None or producer in nodes or producer in saved or not producer.outputs[0].ndim:
                    continue
                if producer in kept or not can_rematerialize(producer):
                    held.add(value)
                else:
                    nodes.add(producer)
                    pending.append(producer)
        return nodes, held

    offers = []
    for node in saved.keys() - kept:
        nodes, held = needs(node)
        # A value that only makes way for its checkpoint comes late: it pays once others use the same one.
        gain = max(saved[node] - sum(sizes[value] for value in held), saved[node] / 16, 1)
        price = sum(sorted(seconds[each] for each in nodes)) / gain
        offers.append((price, place[node], saved[node], nodes, held))

    found, repeated, holding = [], set[Node](), set[Value]()
    for price, _, nbytes, nodes, held in sorted(offers, key=lambda offer: offer[:2]):
        places = tuple(sorted(place[node] for node in nodes - repeated))
        nbytes -= sum(sizes[value] for value in held - holding)
        found.append(
            RematCandidate(places, sum(seconds[graph.nodes[each]] for each in places), nbytes, price)
        )
        repeated |= nodes
        holding |= held
    return found


def _checkpoints(
    graph: Graph, nodes: Sequence[Node], sizes: Mapping[Value, int], saved: Mapping[Node, int]
) -> set[Node]:
    """The nodes whose results cross a cut, and the last segment, which the backward pass needs at once."""
    base_of, forward = bases(graph), [node for node in nodes if not node.tags.backward]
    varying = {*graph.inputs, *graph.state}
    varying.update(value for node in forward if isinstance(node.primitive, SOURCES) for value in node.outputs)
    forward = [node for node in forward if node.inputs and not isinstance(node.primitive, VIEWS)]
    lives = dict[Value, range]()
    for place, node in enumerate(forward):
        for value in (base_of.get(value, value) for value in node.inputs):
            if value in lives:
                lives[value] = range(lives[value].start, place + 1)
            if value in varying:  # What comes of constants alone, such as a mask, can be made anywhere.
                varying.update(node.outputs)
                lives.update(dict.fromkeys(node.outputs, range(place + 1, place + 1)))

    changes = [0] * (len(forward) + 1)
    for value, life in lives.items():
        changes[life.start] += sizes[value]
        changes[life.stop] -= sizes[value]
    widths = list(itertools.accumulate(changes))
    for place, pair in enumerate(itertools.pairwise(forward), 1):
        # Of equally narrow places, the one between the outermost Cells.
        paths = zip(*(node.origin.cells for node in pair), strict=False)
        widths[place] += sum(1 for _ in itertools.takewhile(lambda cells: cells[0] == cells[1], paths))
    totals = [0, *itertools.accumulate(saved.get(node, 0) for node in forward)]
    limits = [totals[-1] / 2 ** (step / 2) for step in range(_SEGMENT_SIZES)]
    in_flight = loop.in_flight if (loop := loop_of(graph)) else 1
    _, dims = min((_dims(widths, totals, limit, in_flight) for limit in limits), key=lambda found: found[0])

    crossed = [0, *itertools.accumulate(place in dims for place in range(len(forward) + 1))]
    kept = {
        graph.producers[value] for value, life in lives.items() if crossed[life.stop] > crossed[life.start]
    }
    return kept.union(forward[max(dims) :]) if in_flight == 1 else kept


def _dims(widths: Sequence[int], totals: Sequence[int], limit: float, in_flight: int) -> tuple[int, set[int]]:
    """The narrowest cuts whose segments save up to `limit` each, after the memory that they need in all.

    A cut at `place` comes before that node: `widths[place]` bytes cross it, and `totals[place]` are saved ahead.
    Those count all the micro-batches in flight, of which one at a time is recomputed.
    """
    least, previous, starts = [0], [0], deque([0])
    for place in range(1, len(widths)):
        while len(starts) > 1 and totals[place] - totals[starts[0]] > limit:
            starts.popleft()
        previous.append(starts[0])
        least.append(least[starts[0]] + widths[place])
        while starts and least[starts[-1]] >= least[place]:
            starts.pop()
        starts.append(place)
    dims, largest, place = set(), 0, len(widths) - 1
    while place:
        largest, place = max(largest, totals[place] - totals[previous[place]]), previous[place]
        dims.add(place)
    return least[-1] + largest // in_flight, dims
