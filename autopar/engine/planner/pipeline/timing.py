"""The time of a plan: that of each part of its stages, and of its schedule, which gives the bubble."""

import weakref
from collections import defaultdict

from ...ir.primitives.pipeline import Receive
from ...ir.tags import EPILOGUE, PROLOGUE, Part, PartKind, Phase
from ...passes.loop_phases import loop_of
from ...sharding.spmd_graph import Reshard
from ..cost.cost_model import CostModel
from ..cost.dispatch import event_seconds
from ..memory.fitted_plan import FittedPlan
from .plan import Plan
from .simulate import Span, StageTimes, makespan, simulate

_times: weakref.WeakKeyDictionary[FittedPlan, StageTimes] = weakref.WeakKeyDictionary()


def stage_times(plan: FittedPlan) -> StageTimes:
    """The times of a stage's parts. A backward pass that runs within the forward part is listed apart from it."""
    if plan not in _times:
        model, loop, is_backward = CostModel(plan.graph, plan.cluster), loop_of(plan.graph), False
        parts, messages = defaultdict[Part, float](float), defaultdict[Part, float](float)
        recomputed = 0.0
        for event, seconds in zip(
            plan.peak_memory.events, event_seconds(plan.peak_memory, model), strict=True
        ):
            tags = event.tags if isinstance(event, Reshard) else event.node.tags
            is_backward |= tags.backward
            if tags.trip_count == 1 if loop else is_backward and not tags.backward:
                parts[EPILOGUE if tags.phase is Phase.AFTER or not loop else PROLOGUE] += seconds
            else:
                kind = max(tags.part.kind, PartKind.BACKWARD) if is_backward else tags.part.kind
                is_message = not isinstance(event, Reshard) and isinstance(event.node.primitive, Receive)
                (messages if is_message else parts)[Part(kind, tags.part.chunk)] += seconds / tags.trip_count
                recomputed += tags.is_remat * seconds / tags.trip_count
        _times[plan] = StageTimes(dict(parts), dict(messages), recomputed)
    return _times[plan]


def times_of(plan: Plan) -> list[StageTimes]:
    return [stage_times(plan.found[representative]) for representative in plan.representatives]


def timeline(plan: Plan) -> list[list[Span]]:
    return simulate(times_of(plan), plan.actions)


def step_seconds(plan: Plan) -> float:
    return makespan(timeline(plan))
