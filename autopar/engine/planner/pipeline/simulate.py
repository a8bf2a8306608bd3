"""How long the parts of a stage's step take, and so the pipeline's."""

import weakref
from collections.abc import Sequence

from ...ir.primitives.pipeline import Receive
from ...ir.tags import Phase
from ...passes.loop_phases import loop_of
from ...sharding.spmd_graph import Reshard
from ...spmd.schedule import Span, StageTimes, timeline
from ..cost.cost_model import CostModel
from ..memory.fitted_plan import FittedPlan
from .plan import AnyPlan, Pipeline

_times: weakref.WeakKeyDictionary[FittedPlan, StageTimes] = weakref.WeakKeyDictionary()


def stage_times(plan: FittedPlan) -> StageTimes:
    if plan not in _times:
        model, loop = CostModel(plan.graph, plan.cluster), loop_of(plan.graph)
        once, passes, messages, has_turned = [0.0, 0.0], [0.0, 0.0], [0.0, 0.0], False
        for event in plan.peak_memory.events:
            seconds = model.event_seconds(event)
            tags = event.tags if isinstance(event, Reshard) else event.node.tags
            has_turned |= tags.backward
            if tags.trip_count == 1 if loop else has_turned and not tags.backward:
                once[tags.phase is Phase.AFTER or not loop] += seconds
            else:
                is_message = not isinstance(event, Reshard) and isinstance(event.node.primitive, Receive)
                (messages if is_message else passes)[has_turned] += seconds / tags.trip_count
        _times[plan] = StageTimes(once[0], (passes[0], passes[1]), (messages[0], messages[1]), once[1])
    return _times[plan]


def schedule_of(pipeline: Pipeline, in_flight_counts: Sequence[int] = ()) -> list[list[Span]]:
    """With other `in_flight_counts`, it is what that many micro-batches in flight would make of the same plans."""
    times = [stage_times(pipeline.found[representative]) for representative in pipeline.representatives]
    loop = loop_of(pipeline.split.graph)
    return timeline(times, in_flight_counts or pipeline.split.in_flight_counts(), loop.count if loop else 1)


def step_seconds(plan: AnyPlan, in_flight_counts: Sequence[int] = ()) -> float:
    if isinstance(plan, Pipeline):
        return max(spans[-1].end for spans in schedule_of(plan, in_flight_counts))
    if plan.mesh.size > 1:
        return plan.seconds
    return sum(map(CostModel(plan.graph, plan.cluster).event_seconds, plan.peak_memory.events), 0.0)
