"""One layout for all stages of a pipeline, as frameworks need it. Each stage is searched by itself."""

import contextlib
from collections.abc import Callable
from dataclasses import replace

from ..planner.memory.fitted_plan import DoesNotFit, FittedPlan
from ..planner.nearest_layout import pins_of
from ..planner.pipeline.plan import Plan
from ..planner.pipeline.stage_search import StageDoesNotFit
from ..planner.pipeline.timing import step_seconds
from ..planner.search.presets import SearchSpace, StrategyError
from ..sharding.layout import RECOMPUTE_MODES, ParallelLayout


def in_one_layout(plan: Plan, space: SearchSpace, fit: Callable[..., FittedPlan]) -> Plan:
    """The fastest plan that gives all stages the layout of one of them. Raises StageDoesNotFit.

    `fit` takes a stage, its number of devices and a `space`.
    """
    own = {stage: pins_of(found) for stage, found in plan.found.items()}
    layouts = list(dict.fromkeys(own.values()))
    if len(layouts) == 1:
        return plan

    def refitted(stage: int, layout: ParallelLayout) -> FittedPlan:
        try:
            if own[stage] == layout:
                return plan.found[stage]
            return fit(plan.split.stages[stage], plan.ranks_per_stage, space=space._replace(layout=layout))
        except DoesNotFit as error:
            return error.least

    def plans(layouts: list[ParallelLayout]) -> list[Plan]:
        found = []
        for layout in layouts:
            with contextlib.suppress(StrategyError):  # A stage may lack what an axis shards, such as experts.
                found.append(replace(plan, found={stage: refitted(stage, layout) for stage in own}))
        return found

    tried = plans(layouts)
    if not any(
        map(_fits, tried)
    ):  # One stage may have needed the higher ZeRO, and another the recomputation.
        zero = max(layout.zero or 0 for layout in layouts)
        modes = [mode for mode in RECOMPUTE_MODES if any(layout.recompute == mode for layout in layouts)]
        leanest = (layout._replace(zero=zero, recompute=modes[-1] if modes else None) for layout in layouts)
        tried += plans(list(dict.fromkeys(leanest)))
    if tried and not any(map(_fits, tried)):
        raise StageDoesNotFit(min(tried, key=lambda each: each.peak_bytes))
    return min(filter(_fits, tried), key=step_seconds, default=plan)


def _fits(plan: Plan) -> bool:
    return (limit := plan.fullest.memory_limit) is None or plan.peak_bytes <= limit
