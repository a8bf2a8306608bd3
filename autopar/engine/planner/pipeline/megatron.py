"""Megatron-LM's usual layout of a pipeline's stages, which the search's plan should never lose to."""

import math
from collections.abc import Callable
from dataclasses import replace

from ...sharding.cluster import Cluster
from ...sharding.constraints import ConstraintError
from ...sharding.layout import ParallelLayout
from ..memory.fitted_plan import DoesNotFit, FittedPlan
from ..search.presets import SearchSpace, StrategyError
from .plan import Plan
from .timing import step_seconds


def megatron_layout(ranks: int, cluster: Cluster) -> ParallelLayout:
    """Tensor parallelism within a host, and ZeRO-1 between the hosts of a stage."""
    tensor = math.gcd(ranks, cluster.devices_per_host or ranks)
    return ParallelLayout(data=ranks // tensor, tensor=tensor, context=1, zero=int(ranks > tensor))


def or_megatron(plan: Plan, space: SearchSpace, fit: Callable[..., FittedPlan]) -> Plan:
    """The plan, or its stages in that layout if they are faster. `fit` takes a stage, its devices and a `space`.

    They can be, since a stage's search minimizes the sum of its times, while only some of them lengthen the bubble.
    """
    if plan.stage_count == 1 or (ranks := plan.ranks_per_stage) == 1:
        return plan
    layout = megatron_layout(ranks, plan.fullest.cluster)._replace(recompute=space.layout.recompute)
    try:
        found = {
            stage: fit(plan.split.stages[stage], ranks, space=space._replace(layout=layout))
            for stage in plan.found
        }
    except (ConstraintError, DoesNotFit, StrategyError):
        return plan
    return min(plan, replace(plan, found=found), key=step_seconds)
