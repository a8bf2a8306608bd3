"""How long the parts of a stage's step take, and so the pipeline's."""

import weakref

from ..ir.origin import Phase
from ..planner import FittedPlan
from ..planner.itinerary import Move
from ..planner.repetition import loop_of
from ..planner.report import Report
from .plan import Pipeline
from .schedule import Span, StageTimes, timeline

_times: weakref.WeakKeyDictionary[FittedPlan, StageTimes] = weakref.WeakKeyDictionary()


def stage_times(plan: FittedPlan) -> StageTimes:
    if plan not in _times:
        report, loop = Report(plan), loop_of(plan.graph)
        parts, has_turned = [0.0] * 4, False
        for event, seconds in zip(report.footprint.events, report.event_seconds, strict=True):
            origin = event.origin if isinstance(event, Move) else event.node.origin
            has_turned |= origin.backward
            if origin.runs > 1 or not loop:
                parts[1 + has_turned] += seconds / origin.runs
            else:
                parts[3 * (origin.phase is Phase.AFTER)] += seconds
        before, forward, backward, after = parts
        _times[plan] = StageTimes(before, forward, backward, after, 1)
    return _times[plan]


def schedule_of(pipeline: Pipeline) -> list[list[Span]]:
    loops = [loop_of(stage.graph) for stage in pipeline.split.stages]
    times = [
        stage_times(pipeline.found[leader])._replace(in_flight=loop.in_flight if loop else 1)
        for leader, loop in zip(pipeline.leaders, loops, strict=True)
    ]
    return timeline(times, loops[0].count if loops[0] else 1)


def step_seconds(plan: FittedPlan | Pipeline) -> float:
    if isinstance(plan, Pipeline):
        return max(spans[-1].end for spans in schedule_of(plan))
    return Report(plan).step_seconds
