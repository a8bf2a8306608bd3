"""How long the parts of a stage's step take, and so the pipeline's."""

import weakref
from collections.abc import Sequence

from ..ir.origin import Phase
from ..ir.primitives.pipeline import Receive
from ..planner import FittedPlan
from ..planner.itinerary import Move
from ..planner.repetition import loop_of
from ..planner.report import Report
from .plan import AnyPlan, Pipeline
from .schedule import Span, StageTimes, timeline

_times: weakref.WeakKeyDictionary[FittedPlan, StageTimes] = weakref.WeakKeyDictionary()


def stage_times(plan: FittedPlan) -> StageTimes:
    if plan not in _times:
        report, loop = Report(plan), loop_of(plan.graph)
        once, passes, messages, has_turned = [0.0, 0.0], [0.0, 0.0], [0.0, 0.0], False
        for event, seconds in zip(report.footprint.events, report.event_seconds, strict=True):
            origin = event.origin if isinstance(event, Move) else event.node.origin
            has_turned |= origin.backward
            if origin.runs == 1 if loop else has_turned and not origin.backward:
                once[origin.phase is Phase.AFTER or not loop] += seconds
            else:
                is_message = not isinstance(event, Move) and isinstance(event.node.primitive, Receive)
                (messages if is_message else passes)[has_turned] += seconds / origin.runs
        _times[plan] = StageTimes(once[0], (passes[0], passes[1]), (messages[0], messages[1]), once[1])
    return _times[plan]


def schedule_of(pipeline: Pipeline, flights: Sequence[int] = ()) -> list[list[Span]]:
    """With other `flights`, it is what that many micro-batches in flight would make of the same plans."""
    times = [stage_times(pipeline.found[leader]) for leader in pipeline.leaders]
    loop = loop_of(pipeline.split.graph)
    return timeline(times, flights or pipeline.split.flights(), loop.count if loop else 1)


def step_seconds(plan: AnyPlan, flights: Sequence[int] = ()) -> float:
    if isinstance(plan, Pipeline):
        return max(spans[-1].end for spans in schedule_of(plan, flights))
    return Report(plan).step_seconds
