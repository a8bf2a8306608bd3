"""The rematerialization policy: which activations to recompute, greedily by seconds per byte saved.

The forward pass is divided into segments where few bytes are live, as in activation checkpointing (Chen et al.,
"Training Deep Nets with Sublinear Memory Cost", 2016). What crosses a boundary is a checkpoint and always kept, so
rematerialization never reaches back beyond its own segment.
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
"""The number of segment sizes tried, each smaller than the one before by the root of 2."""


class RematCandidate(NamedTuple):
    """One more activation to rematerialize, given that the candidates before it are rematerialized."""

    indices: tuple[int, ...]
    """The nodes to run again for it."""
    seconds: float
    nbytes: int
    price: float
    """The seconds per byte saved."""


def remat_candidates(plan: ShardingPlan, peak_memory: PeakMemory, model: CostModel) -> list[RematCandidate]:
    graph, base_of = plan.graph, bases(plan.graph)
    saved: Counter[Node] = Counter()
    for value, nbytes in peak_memory.saved().items():
        if (producer := graph.producers.get(base_of.get(value, value))) and can_rematerialize(producer):
            saved[producer] += nbytes
    if not saved:
        return []
    position = {node: index for index, node in enumerate(graph.nodes)}
    forward = dict(
        zip(graph.nodes[: max(map(position.__getitem__, saved)) + 1], plan.strategies, strict=False)
    )
    sizes = {
        value: plan.reshard_points.get((value, None), sharding).most_bytes(value.type)
        * held_copies(graph, value, Pass.BACKWARD)
        for node, strategy in forward.items()
        for value, sharding in zip(node.outputs, strategy.outputs, strict=True)
    }
    kept = _checkpoints(graph, list(forward), sizes, saved)
    seconds = {node: model.seconds(node, strategy) for node, strategy in forward.items()}
    for reshard in peak_memory.spmd_graph.reshards:  # Rematerialized results are resharded again too.
        producer = graph.producers.get(base_of.get(reshard.source.value, reshard.source.value))
        if producer and producer in forward and not reshard.tags.backward:
            seconds[producer] += model.reshard_seconds(reshard)

    def needs(last: Node) -> tuple[set[Node], set[Value]]:
        """The nodes that recompute `last` from what is saved, and the values that must be saved only for that."""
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

    candidates = []
    for node in saved.keys() - kept:
        nodes, held = needs(node)
        # A value that only trades places with its checkpoint comes late: it pays once others share that.
        gain = max(saved[node] - sum(sizes[value] for value in held), saved[node] / 16, 1)
        price = sum(sorted(seconds[each] for each in nodes)) / gain
        candidates.append((price, position[node], saved[node], nodes, held))

    found, rematerialized, holding = [], set[Node](), set[Value]()
    for price, _, nbytes, nodes, held in sorted(candidates, key=lambda candidate: candidate[:2]):
        indices = tuple(sorted(position[node] for node in nodes - rematerialized))
        nbytes -= sum(sizes[value] for value in held - holding)
        found.append(
            RematCandidate(indices, sum(seconds[graph.nodes[each]] for each in indices), nbytes, price)
        )
        rematerialized |= nodes
        holding |= held
    return found


def _checkpoints(
    graph: Graph, nodes: Sequence[Node], sizes: Mapping[Value, int], saved: Mapping[Node, int]
) -> set[Node]:
    """The nodes to keep: those whose results cross a boundary, and the last segment, which is needed at once."""
    base_of, forward = bases(graph), [node for node in nodes if not node.tags.backward]
    varying = {*graph.inputs, *graph.state}
    varying.update(value for node in forward if isinstance(node.primitive, SOURCES) for value in node.outputs)
    forward = [node for node in forward if node.inputs and not isinstance(node.primitive, VIEWS)]
    lives = dict[Value, range]()
    for index, node in enumerate(forward):
        for value in (base_of.get(value, value) for value in node.inputs):
            if value in lives:
                lives[value] = range(lives[value].start, index + 1)
            if value in varying:  # What depends on constants alone, such as a mask, needs no checkpoint.
                varying.update(node.outputs)
                lives.update(dict.fromkeys(node.outputs, range(index + 1, index + 1)))

    changes = [0] * (len(forward) + 1)
    for value, life in lives.items():
        changes[life.start] += sizes[value]
        changes[life.stop] -= sizes[value]
    widths = list(itertools.accumulate(changes))
    for index, pair in enumerate(itertools.pairwise(forward), 1):
        # Of equally narrow boundaries, prefer the one between the outermost Cells.
        paths = zip(*(node.origin.cells for node in pair), strict=False)
        widths[index] += sum(1 for _ in itertools.takewhile(lambda cells: cells[0] == cells[1], paths))
    totals = [0, *itertools.accumulate(saved.get(node, 0) for node in forward)]
    limits = [totals[-1] / 2 ** (step / 2) for step in range(_SEGMENT_SIZES)]
    in_flight = loop.in_flight if (loop := loop_of(graph)) else 1
    _, boundaries = min(
        (_boundaries(widths, totals, limit, in_flight) for limit in limits), key=lambda found: found[0]
    )

    crossed = [0, *itertools.accumulate(index in boundaries for index in range(len(forward) + 1))]
    kept = {
        graph.producers[value] for value, life in lives.items() if crossed[life.stop] > crossed[life.start]
    }
    return kept.union(forward[max(boundaries) :]) if in_flight == 1 else kept


def _boundaries(
    widths: Sequence[int], totals: Sequence[int], limit: float, in_flight: int
) -> tuple[int, set[int]]:
    """The memory needed, and the narrowest boundaries, for segments that save up to `limit` bytes each.

    A boundary at `index` comes before that node: `widths[index]` bytes cross it, and `totals[index]` are saved
    before it. Both count all micro-batches in flight, of which one at a time is rematerialized.
    """
    least, previous, starts = [0], [0], deque([0])
    for index in range(1, len(widths)):
        while len(starts) > 1 and totals[index] - totals[starts[0]] > limit:
            starts.popleft()
        previous.append(starts[0])
        least.append(least[starts[0]] + widths[index])
        while starts and least[starts[-1]] >= least[index]:
            starts.pop()
        starts.append(index)
    boundaries, largest, index = set(), 0, len(widths) - 1
    while index:
        largest, index = max(largest, totals[index] - totals[previous[index]]), previous[index]
        boundaries.add(index)
    return least[-1] + largest // in_flight, boundaries
