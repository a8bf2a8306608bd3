"""Where a graph is cut: around each node that runs on the host, and between the periods of whatever repeats."""

import itertools
import math
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import replace

import numpy as np

from ...ir.graph import Graph, Node, Value
from ...ir.order import hoisted
from ...ir.primitives.collective import Collective
from ...ir.primitives.creation import Constant, Iota
from ...ir.primitives.elementwise import Cast, Elementwise
from ...ir.primitives.indexing import CheckIndices
from ...ir.uses import Pass, passes
from ...ir.views import VIEWS, bases
from ...planner.cost.fusion_model import FusionModel, FusionRules
from .dtypes import is_integral
from .host_calls import runs_on_host
from .repeats import Repeat, repeats

FREE = (Constant, *VIEWS)
"""The primitives that belong to no group, since each segment that reads one makes it again."""
POINTWISE = (Cast, Elementwise, Iota)

_LEAST_NODES = 24
"""Shorter periods are taken several at a time, since each segment costs a call from Python."""
_LEAST_SAVED = 64
"""The nodes that a repeat must spare the compiler to be worth more segments."""
_FUSION = FusionRules(has_epilogues=True, longest_row=math.inf, updates_in_cache=False)


def groups(graph: Graph) -> list[list[Node]]:
    """The nodes of each segment, in the order in which they run. There is at least one group."""
    graph = replace(graph, nodes=tuple(_with_early_updates(graph)))
    base, kernels = bases(graph), FusionModel(graph, _FUSION).kernels
    found: list[list[Node]] = []
    working = (node for node in graph.nodes if not isinstance(node.primitive, FREE))
    for host_node, run in itertools.groupby(working, lambda node: runs_on_host(node) and node):
        if host_node:
            found.append([host_node])
            continue
        nodes = _with_early_preamble(list(run), graph)
        cuts = _cuts(_tokens(nodes, graph), _fused_edges(nodes, base, kernels))
        found += [nodes[start:stop] for start, stop in itertools.pairwise(sorted({0, *cuts, len(nodes)}))]
    return found or [[]]


def _with_early_updates(graph: Graph) -> list[Node]:
    """The order whose memory the planner predicted: an update follows its gradient, and its weight's last read."""
    base, in_pass, producers = bases(graph), passes(graph), graph.producers
    olds = dict(zip((base.get(new, new) for new in graph.updates), graph.state, strict=True))
    readers: dict[Value, list[Node]] = defaultdict(list)
    before: dict[Node, list[Node]] = {}
    for node in graph.nodes:
        before[node] = [producers[value] for value in node.inputs if value in producers]
        before[node] += [each for value in node.outputs if value in olds for each in readers[olds[value]]]
        for value in () if isinstance(node.primitive, FREE) else node.inputs:
            readers[base.get(value, value)].append(node)

    def may_move(node: Node) -> bool:
        primitive = node.primitive
        is_ordered = primitive.has_effects or isinstance(primitive, Collective) or runs_on_host(node)
        return isinstance(primitive, FREE) or (in_pass[node] is Pass.UPDATE and not is_ordered)

    return hoisted(graph.nodes, before.__getitem__, may_move)


def _with_early_preamble(nodes: Sequence[Node], graph: Graph) -> list[Node]:
    """First come constant expressions, and the masks, indices and checks that need only the inputs.

    Otherwise a mask that all layers share would make the first one differ, and state that the forward pass
    writes would wait for the check of the labels.
    """
    base, inputs = bases(graph), set(graph.inputs)
    reads_inputs: dict[Value, bool] = {}
    """For each value of the preamble."""
    early, late = list[Node](), list[Node]()
    for node in nodes:
        operands = [x for value in node.inputs if not _is_constant(x := base.get(value, value), graph)]
        is_early = isinstance(node.primitive, (*POINTWISE, CheckIndices)) and all(
            x in inputs or x in reads_inputs for x in operands
        )
        reads = any(reads_inputs.get(x, True) for x in operands)
        if is_early and (not reads or is_integral(node.outputs[0].dtype)):
            reads_inputs[node.outputs[0]] = reads
            early.append(node)
        else:
            late.append(node)
    return early + late


def _is_constant(value: Value, graph: Graph) -> bool:
    return value in graph.producers and isinstance(graph.producers[value].primitive, Constant)


def _tokens(nodes: Sequence[Node], graph: Graph) -> np.ndarray:
    """A number for each node, equal for those that do the same to operands of the same types and views."""

    def operand(value: Value) -> Hashable:
        node = graph.producers.get(value)
        is_view = node and isinstance(node.primitive, VIEWS)
        return (node.primitive, operand(node.inputs[0])) if node and is_view else value.type

    numbers: dict[Hashable, int] = {}
    return np.array([numbers.setdefault((x.primitive, *map(operand, x.inputs)), len(numbers)) for x in nodes])


def _fused_edges(nodes: Sequence[Node], base: dict[Value, Value], kernels: dict[Node, Node]) -> np.ndarray:
    """A row for each value read within its own kernel: the positions of its producer and last reader, and its bytes."""
    made = {value: index for index, node in enumerate(nodes) for value in node.outputs}
    last = {
        value: index
        for index, node in enumerate(nodes)
        for value in map(base.get, node.inputs, node.inputs)
        if value in made and kernels[nodes[made[value]]] is kernels[node]
    }
    return np.array([(made[x], index, x.type.nbytes) for x, index in last.items()], np.int64).reshape(-1, 3)


def _cuts(tokens: np.ndarray, edges: np.ndarray) -> Iterator[int]:
    """The positions before which to cut. The repeat that saves most goes first, and a period may have repeats too."""
    found, uncut = list(repeats(tokens)), [(0, len(tokens))]
    while uncut:
        start, stop = uncut.pop()
        best = max((each.within(start, stop) for each in found), key=_saved, default=None)
        if not best or _saved(best) < _LEAST_SAVED or len(cuts := _between_periods(best, edges)) < 3:
            continue
        first, size = cuts[0], cuts.step
        inner = [0, *_cuts(tokens[first : first + size], edges - (first, first, 0))]
        yield from (cut + offset for cut in cuts[:-1] for offset in inner)
        yield cuts[-1]
        uncut += [(start, first), (cuts[-1], stop)]


def _size(repeat: Repeat) -> int:
    return repeat.period * math.ceil(_LEAST_NODES / repeat.period)


def _saved(repeat: Repeat) -> int:
    return ((repeat.stop - repeat.start) // _size(repeat) - 1) * _size(repeat)


def _between_periods(repeat: Repeat, edges: np.ndarray) -> range:
    """The cuts at that phase of the period where the fewest bytes pass within a kernel."""
    start, stop, period = repeat
    made, read, nbytes = edges[(start <= edges[:, 0]) & (edges[:, 0] < start + period)].T
    changes = np.zeros(2 * period + 1)
    is_short = read - made < period  # any phase cuts the others
    np.add.at(changes, made[is_short] - start + 1, nbytes[is_short])
    np.add.at(changes, read[is_short] - start + 1, -nbytes[is_short])
    costs = np.cumsum(changes)[:-1].reshape(2, period).sum(0)
    # Of those that are about as good, the earliest leaves the most whole periods.
    phase = int(np.argmax(costs <= costs.min() + costs.max() / 100))
    return range(start + phase, stop + 1, _size(repeat))
