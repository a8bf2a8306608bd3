"""A lower bound on the time of the plans that fit in a memory limit, by Lagrange's relaxation.

At the turn from the forward pass to the backward, a device holds no more than the limit. So at any price for a byte

    seconds >= least(seconds + price * bytes at the turn) - price * limit

and the least is taken in two parts. The search finds it for the shardings, with the state at that price. And each
activation that the backward pass needs is either held or made again, whichever costs less.
"""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from ...ir.graph import Node, Value
from ...ir.uses import Pass, passes
from ...ir.views import bases
from ...passes.remat import can_rematerialize
from ...sharding.plan import ShardingPlan
from ...sharding.sharding import Mesh
from ...sharding.strategies import replicated_strategy
from ..search.cost_graph import CostGraph
from ..search.search import Search

_PRICES = np.geomspace(1e-4, 1e3, 256)
"""At 1, all of the limit is worth as much as the step's time."""

_NEGLIGIBLE = 1.003


def bound_within(limit: int, search: Search, strategy: str, known: Sequence[ShardingPlan]) -> float:
    """`known` are plans of that search, the fastest first. They only suggest at which price to search again."""
    fastest = known[0]
    prices = _PRICES * fastest.seconds / limit
    rest = _activations(search.costs, prices) - prices * limit
    bound = fastest.lower_bound + max(0.0, (rest + prices * search.least_state(strategy)).max())
    hoped = rest + np.min([plan.seconds + prices * _state_bytes(plan) for plan in known], axis=0)
    if hoped[best := hoped.argmax()] > bound * _NEGLIGIBLE:
        bound = max(bound, rest[best] + search.bound_with_state(prices[best], strategy))
    return float(bound)


def _state_bytes(plan: ShardingPlan) -> int:
    """With the gathered copies that wait for the backward pass."""
    total = 0
    for value, sharding in zip(plan.graph.state, plan.state_shardings, strict=True):
        own, held = (
            each.most_bytes(value.type)
            for each in (sharding, plan.reshard_points.get((value, None), sharding))
        )
        total += own + held * (held > own)
    return total


def _activations(costs: CostGraph, prices: np.ndarray) -> np.ndarray:
    """The least that they cost at each price, were all the bytes and all the work shared evenly.

    To repeat a node takes its operands too. Each of their readers is charged an equal part of what they cost.
    """
    graph, in_pass = costs.graph, passes(costs.graph)
    base_of, kernels = bases(graph), costs.model.kernels.fusion.kernels
    sizes: dict[Value, int] = {}
    """A part of a value may be sent elsewhere, and held there alone."""
    needed: dict[Node, int] = defaultdict(int)
    consumers: dict[Node, dict[Node, int]] = defaultdict(dict)
    for node in graph.nodes:
        for value in node.inputs:
            size, producer = (
                sizes.get(value, value.type.nbytes),
                graph.producers.get(base_of.get(value, value)),
            )
            if node not in kernels:
                sizes[node.outputs[0]] = min(size, node.outputs[0].type.nbytes)
            elif producer in kernels and in_pass[producer] is Pass.FORWARD:
                if in_pass[node] is Pass.FORWARD:
                    consumers[producer][node] = size
                else:
                    needed[producer] = max(needed[producer], size)

    total, alone = np.zeros_like(prices), Mesh((1,))
    operands: dict[Node, np.ndarray | float] = defaultdict(float)
    for node in kernels:
        if node in needed or node in consumers:
            cost = prices * (needed[node] if node in needed else min(consumers[node].values()))
            if can_rematerialize(node):
                cost = np.minimum(
                    cost,
                    costs.model.seconds(node, replicated_strategy(node, alone)) + operands.pop(node, 0.0),
                )
            if node in needed:
                total += cost
            else:
                for consumer in consumers[node]:
                    operands[consumer] = operands[consumer] + cost / len(consumers[node])
    return total / costs.devices
