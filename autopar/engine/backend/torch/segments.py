"""Cutting a graph into segments: each node that runs on the host is one, and Inductor compiles those between."""

import itertools
from collections import defaultdict
from dataclasses import replace

from ...ir.graph import Graph, Value
from ...ir.views import VIEWS, bases
from ...spmd.subgraphs import subgraphs
from .host_calls import runs_on_host


def segments(graph: Graph) -> list[Graph]:
    """Graphs that share `graph`'s Values and, run in order, do what it does. The last one gives its outputs."""
    runs = itertools.groupby(graph.nodes, lambda node: runs_on_host(node) and node)
    groups = [list(nodes) for _, nodes in runs]
    if not groups or runs_on_host(groups[-1][0]):
        groups.append([])
    base, last = bases(graph), len(groups) - 1
    made, last_read = dict[Value, int](), dict[Value, int]()
    for index, group in enumerate(groups):
        for node in group:
            made.update(dict.fromkeys(node.outputs, index))
            if not isinstance(node.primitive, VIEWS):
                last_read.update((base.get(value, value), index) for value in node.inputs)
    changed = {old: new for old, new in zip(graph.state, graph.updates, strict=True) if new is not old}
    last_read.update((base.get(value, value), last) for value in (*graph.outputs, *changed.values()))

    # State is updated as soon as nothing reads its old value, so that the two aren't held side by side.
    updates: dict[int, dict[Value, Value]] = defaultdict(dict)
    for old, new in changed.items():
        updates[max(made.get(base.get(new, new), 0), last_read.get(old, 0))][old] = new
    needed = [[*updates[index].values(), *graph.outputs * (index == last)] for index in range(len(groups))]
    found = [
        replace(
            each,
            inputs=tuple(value for value in each.inputs if value not in updates[index]),
            outputs=graph.outputs if index == last else each.outputs,
            state=tuple(updates[index]),
            updates=tuple(updates[index].values()),
        )
        for index, each in enumerate(subgraphs(groups, needed))
    ]
    return found
