"""The simulator: when each stage runs each action of a schedule, given how long its parts take."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from ...ir.tags import EPILOGUE, PROLOGUE, Part, PartKind
from ...spmd.schedule import Action, Table


class StageTimes(NamedTuple):
    """The seconds of one run of each of a stage's parts. A part that isn't listed takes none."""

    parts: Mapping[Part, float]
    messages: Mapping[Part, float]
    """The transfer time of what a part receives. A backward part that isn't listed awaits no gradient."""
    recomputed: float = 0.0
    """The part of each micro-batch's time that goes into rematerialization."""

    @property
    def once(self) -> float:
        return self.parts.get(PROLOGUE, 0.0) + self.parts.get(EPILOGUE, 0.0)

    @property
    def each_micro_batch(self) -> float:
        return sum(self.parts.values()) - self.once

    @property
    def recomputed_share(self) -> float:
        return self.recomputed / (self.each_micro_batch or 1)


class Span(NamedTuple):
    action: Action
    start: float
    end: float


class _Step(NamedTuple):
    """What the simulator knows of one part of one stage."""

    seconds: float
    ends: list[float]
    """When it was done with each micro-batch so far."""
    awaited: list[float] | None
    """The `ends` of the part that it awaits."""
    message: float
    link: list[float]
    """Holds the time at which the last message in its direction arrived."""


def simulate(stages: Sequence[StageTimes], table: Table) -> list[list[Span]]:
    """When each stage runs each of its actions.

    A forward part awaits the message of the virtual stage before, and a backward part that of the one after. Each
    way, a link carries one message at a time.
    """
    ends = [{part: list[float]() for part, _ in actions} for actions in table]
    steps = [_steps(stage, times, ends) for stage, times in enumerate(stages)]
    spans: list[list[Span]] = [[] for _ in stages]
    left = sum(map(len, table))
    while left:
        before = left
        for own, actions, step_of in zip(spans, table, steps, strict=True):
            time = own[-1].end if own else 0.0
            for position in range(len(own), len(actions)):
                action = actions[position]
                seconds, done, awaited, message, link = step_of[action.part]
                if awaited is not None:
                    if len(awaited) <= action.micro_batch:
                        break
                    link[0] = max(link[0], awaited[action.micro_batch]) + message
                    time = max(time, link[0])
                own.append(Span(action, time, time := time + seconds))
                done.append(time)
                left -= 1
        if left == before:
            raise ValueError("the schedule's stages wait for each other")
    return spans


def _steps(stage: int, times: StageTimes, ends: Sequence[Mapping[Part, list[float]]]) -> dict[Part, _Step]:
    steps, links = {}, {kind: [0.0] for kind in PartKind}
    for part, own in ends[stage].items():
        awaited = None
        if part.kind is PartKind.FORWARD or (part.kind is PartKind.BACKWARD and part in times.messages):
            virtual = part.chunk * len(ends) + stage
            chunk, sender = divmod(virtual - 1 if part.kind is PartKind.FORWARD else virtual + 1, len(ends))
            awaited = ends[sender].get(Part(part.kind, chunk))
        seconds, message = times.parts.get(part, 0.0), times.messages.get(part, 0.0)
        steps[part] = _Step(seconds, own, awaited, message, links[part.kind])
    return steps


def makespan(spans: Sequence[Sequence[Span]]) -> float:
    return max(own[-1].end for own in spans)
