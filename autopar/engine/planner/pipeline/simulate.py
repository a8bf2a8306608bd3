"""The simulator: how long each part of a stage takes, and when the schedule runs it, which gives the bubble.

The schedule is synchronous 1F1B, or PipeDream-Flush (Narayanan et al., "Memory-Efficient Pipeline-Parallel DNN
Training", 2021). `spmd.schedule` builds it.
"""

import weakref
from collections.abc import Collection, Sequence
from typing import NamedTuple

from ...ir.primitives.pipeline import Receive
from ...ir.tags import Phase
from ...passes.loop_phases import loop_of
from ...sharding.spmd_graph import Reshard
from ...spmd.schedule import Action, Part, Schedule
from ..cost.cost_model import CostModel
from ..memory.fitted_plan import FittedPlan
from .plan import Plan


class StageTimes(NamedTuple):
    """The seconds of a stage's parts. The pairs are for one micro-batch: forward, and backward."""

    before: float
    passes: tuple[float, float]
    messages: tuple[float, float]
    """The transfer time of what each pass receives."""
    after: float


class Span(NamedTuple):
    action: Action
    start: float
    end: float


_times: weakref.WeakKeyDictionary[FittedPlan, StageTimes] = weakref.WeakKeyDictionary()


def stage_times(plan: FittedPlan) -> StageTimes:
    if plan not in _times:
        model, loop = CostModel(plan.graph, plan.cluster), loop_of(plan.graph)
        once, passes, messages, is_backward = [0.0, 0.0], [0.0, 0.0], [0.0, 0.0], False
        for event in plan.peak_memory.events:
            seconds = model.event_seconds(event)
            tags = event.tags if isinstance(event, Reshard) else event.node.tags
            is_backward |= tags.backward
            if tags.trip_count == 1 if loop else is_backward and not tags.backward:
                once[tags.phase is Phase.AFTER or not loop] += seconds
            else:
                is_message = not isinstance(event, Reshard) and isinstance(event.node.primitive, Receive)
                (messages if is_message else passes)[is_backward] += seconds / tags.trip_count
        _times[plan] = StageTimes(once[0], (passes[0], passes[1]), (messages[0], messages[1]), once[1])
    return _times[plan]


def simulate(stages: Sequence[StageTimes], schedule: Schedule, awaiting: Collection[int]) -> list[list[Span]]:
    """When each stage runs each of its actions.

    A forward pass awaits the message of the stage before. In the `awaiting` stages, a backward pass awaits that of
    the one after. Each way, a link carries one message at a time.
    """
    spans: list[list[Span]] = [[] for _ in stages]
    ends: dict[tuple[int, Action], float] = {}
    arrivals = [[0.0, 0.0] for _ in stages]
    while len(ends) < sum(map(len, schedule)):
        done = len(ends)
        for stage, (times, own, actions) in enumerate(zip(stages, spans, schedule, strict=True)):
            while len(own) < len(actions):
                action, start = actions[len(own)], own[-1].end if own else 0.0
                way = action.part is Part.BACKWARD
                if (action.part is Part.FORWARD and stage > 0) or (way and stage in awaiting):
                    if (sent := ends.get((stage + 1 if way else stage - 1, action))) is None:
                        break
                    arrivals[stage][way] = max(arrivals[stage][way], sent) + times.messages[way]
                    start = max(start, arrivals[stage][way])
                ends[stage, action] = end = start + (times.before, *times.passes, times.after)[action.part]
                own.append(Span(action, start, end))
        if len(ends) == done:
            raise ValueError("the schedule's stages wait for each other")
    return spans


def timeline(plan: Plan, warmup_depth: int | None = None) -> list[list[Span]]:
    """The simulated schedule of a plan; with a `warmup_depth`, that of the same sharding plans at that depth."""
    times = [stage_times(plan.found[representative]) for representative in plan.representatives]
    awaiting = plan.split.awaiting if loop_of(plan.graph) else range(plan.stage_count - 1)
    return simulate(times, plan.split.schedule(warmup_depth), awaiting)


def step_seconds(plan: Plan, warmup_depth: int | None = None) -> float:
    return max(spans[-1].end for spans in timeline(plan, warmup_depth))
