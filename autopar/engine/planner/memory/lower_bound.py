"""A lower bound on the time of the plans that fit in a memory limit, by weak Lagrangian duality.

When the backward pass begins, a device holds no more than the limit. So for any multiplier `price`,

    seconds >= min(seconds + price * bytes held then) - price * limit

The minimum is bounded in two parts. The search bounds it for the shardings, with the state at that price. Each
activation that the backward pass needs is either saved or rematerialized, whichever costs less.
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
from ..search.presets import SearchSpace
from ..search.search import Search

_PRICES = np.geomspace(1e-4, 1e3, 256)
"""The multipliers tried. At 1, the whole limit costs as much as the step's time."""

_NEGLIGIBLE = 1.003


def bound_within(limit: int, search: Search, space: SearchSpace, known: Sequence[ShardingPlan]) -> float:
    """The bound. `known` are plans of that search, fastest first, which only suggest the multiplier to solve at."""
    fastest = known[0]
    prices = _PRICES * fastest.seconds / limit
    rest = _activations(search.costs, prices) - prices * limit
    bound = fastest.lower_bound + max(
        0.0, (rest + prices * min(map(search.least_state, search.cover(space)))).max()
    )
    estimates = rest + np.min([plan.seconds + prices * _state_bytes(plan) for plan in known], axis=0)
    if estimates[best := estimates.argmax()] > bound * _NEGLIGIBLE:
        bound = max(bound, rest[best] + search.bound_with_state(prices[best], space))
    return float(bound)


def _state_bytes(plan: ShardingPlan) -> int:
    """The bytes of the state, with the all-gathered copies that are kept for the backward pass."""
    total = 0
    for value, sharding in zip(plan.graph.state, plan.state_shardings, strict=True):
        own, held = (
            each.most_bytes(value.type)
            for each in (sharding, plan.reshard_points.get((value, None), sharding))
        )
        total += own + held * (held > own)
    return total


def _activations(costs: CostGraph, prices: np.ndarray) -> np.ndarray:
    """The least cost of the activations at each price, if all bytes and all work were sharded evenly.

    Rematerializing a node needs its operands too. Each of their consumers is charged an equal part of their cost.
    """
    graph, in_pass = costs.graph, passes(costs.graph)
    base_of, kernels = bases(graph), costs.model.kernels.fusion.kernels
    sizes: dict[Value, int] = {}
    """The bytes to count for each view: a slice of a value may be sent elsewhere, and held there alone."""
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
