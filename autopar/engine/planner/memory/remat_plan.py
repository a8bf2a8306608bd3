"""Rematerialization applied to a plan, with no new search."""

from collections.abc import Sequence
from dataclasses import replace

from ...ir.uses import Pass
from ...passes.remat import Rematerializer
from ...sharding.plan import ShardingPlan


def rematerialized_plan(plan: ShardingPlan, indices: Sequence[int]) -> ShardingPlan:
    """The plan for `rematerialize(plan.graph, indices)` that shards each rematerialized node like its original."""
    if not indices:
        return plan
    rewrite = Rematerializer(plan.graph, {plan.graph.nodes[index] for index in indices})
    strategies = dict(zip(plan.graph.nodes, plan.strategies, strict=True))
    reshard_points = dict(plan.reshard_points)
    for value, remat in rewrite.remats.items():
        if sharding := reshard_points.get((value, None)):
            reshard_points[remat, None] = sharding
        if sharding := reshard_points.get((value, Pass.BACKWARD)):
            reshard_points[remat, Pass.BACKWARD] = sharding
    reshard_points = {
        point: sharding for point, sharding in reshard_points.items() if point[0] not in rewrite.unneeded
    }
    chosen = tuple(strategies[rewrite.originals.get(node, node)] for node in rewrite.graph.nodes)
    return replace(plan, graph=rewrite.graph, strategies=chosen, reshard_points=reshard_points)
