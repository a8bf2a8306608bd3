"""A lower bound on the time of the plans that fit in a memory limit, by Lagrange's relaxation.

At the turn from the forward pass to the backward, a device holds no more than the limit. So at any price for a byte

    seconds >= least(seconds + price * bytes at the turn) - price * limit

and the least is taken in two parts. The search finds it for the layouts, with the state at that price. And each
activation that the backward pass needs is either held or made again, whichever costs less.
"""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from ..ir.graph import Node, Value
from .cost_graph import CostGraph
from .forecast import bases, forecast
from .layout import Mesh
from .plan import Plan
from .recomputation import can_repeat
from .search import Search
from .strategies import unsplit
from .uses import Pass, passes

_PRICES = np.geomspace(1e-4, 1e3, 256)
"""At 1, all of the limit is worth as much as the step's time."""

_NEGLIGIBLE = 1.003


def bound_within(limit: int, search: Search, strategy: str, known: Sequence[Plan]) -> float:
    """`known` are plans of that search, the fastest first. They only suggest at which price to search again."""
    fastest = known[0]
    prices = _PRICES * fastest.seconds / limit
    rest = _activations(search.costs, prices) - prices * limit
    bound = fastest.lower_bound + max(0.0, (rest + prices * search.least_state(strategy)).max())
    hoped = rest + np.min([plan.seconds + prices * _state_bytes(plan) for plan in known], axis=0)
    if hoped[best := hoped.argmax()] > bound * _NEGLIGIBLE:
        bound = max(bound, rest[best] + search.bound_with_state(prices[best], strategy))
    return float(bound)


def _state_bytes(plan: Plan) -> int:
    """With the gathered copies that wait for the backward pass."""
    total = 0
    for value, layout in zip(plan.graph.state, plan.state_layouts, strict=True):
        own, held = (each.most_bytes(value.type) for each in (layout, plan.stops.get((value, None), layout)))
        total += own + held * (held > own)
    return total


def _activations(costs: CostGraph, prices: np.ndarray) -> np.ndarray:
    """The least that they cost at each price, were all the bytes and all the work shared evenly.

    To repeat a node takes its operands too. Each of their readers is charged an equal part of what they cost.
    """
    graph, during = costs.graph, passes(costs.graph)
    base_of, kernels = bases(graph), forecast(graph).kernels
    sizes: dict[Value, int] = {}
    """A part of a value may be sent elsewhere, and held there alone."""
    needed: dict[Node, int] = defaultdict(int)
    readers: dict[Node, dict[Node, int]] = defaultdict(dict)
    for node in graph.nodes:
        for value in node.inputs:
            size, maker = sizes.get(value, value.type.nbytes), graph.producers.get(base_of.get(value, value))
            if node not in kernels:
                sizes[node.outputs[0]] = min(size, node.outputs[0].type.nbytes)
            elif maker in kernels and during[maker] is Pass.FORWARD:
                if during[node] is Pass.FORWARD:
                    readers[maker][node] = size
                else:
                    needed[maker] = max(needed[maker], size)

    total, alone = np.zeros_like(prices), Mesh((1,))
    operands: dict[Node, np.ndarray | float] = defaultdict(float)
    for node in kernels:
        if node in needed or node in readers:
            cost = prices * (needed[node] if node in needed else min(readers[node].values()))
            if can_repeat(node):
                cost = np.minimum(
                    cost, costs.model.seconds(node, unsplit(node, alone)) + operands.pop(node, 0.0)
                )
            if node in needed:
                total += cost
            else:
                for reader in readers[node]:
                    operands[reader] = operands[reader] + cost / len(readers[node])
    return total / costs.devices
