"""Rematerialization applied to a plan, with no new search."""

from collections.abc import Sequence
from dataclasses import replace

from ...ir.uses import Pass
from ...passes.remat import Rematerializer
from ...sharding.plan import ShardingPlan


def rematerialized_plan(plan: ShardingPlan, places: Sequence[int]) -> ShardingPlan:
    """The plan for `rematerialize(plan.graph, places)` that runs each repeat as it runs its original."""
    if not places:
        return plan
    rewrite = Rematerializer(plan.graph, {plan.graph.nodes[place] for place in places})
    strategies = dict(zip(plan.graph.nodes, plan.strategies, strict=True))
    reshard_points = dict(plan.reshard_points)
    for value, again in rewrite.repeats.items():
        if sharding := reshard_points.get((value, None)):
            reshard_points[again, None] = sharding
        if sharding := reshard_points.get((value, Pass.BACKWARD)):
            reshard_points[again, Pass.BACKWARD] = sharding
    reshard_points = {
        stop: sharding for stop, sharding in reshard_points.items() if stop[0] not in rewrite.unneeded
    }
    chosen = tuple(strategies[rewrite.originals.get(node, node)] for node in rewrite.graph.nodes)
    return replace(plan, graph=rewrite.graph, strategies=chosen, reshard_points=reshard_points)
