"""Pipeline schedules as data: a list of actions for each stage, which the executor runs and the simulator times.

With `S` stages of `V` chunks each, a micro-batch passes `S * V` virtual stages: chunk 0 of every stage, then chunk 1
of every stage, and so on. Every schedule takes the micro-batches through a part in order.
"""

import functools
import itertools
from collections import deque
from typing import NamedTuple

from ..ir.tags import EPILOGUE, PROLOGUE, Part, PartKind

SCHEDULE_NAMES = ("1f1b", "interleaved", "zero_bubble")
MAX_CHUNKS = 1024


class Action(NamedTuple):
    part: Part
    micro_batch: int = 0


Actions = tuple[Action, ...]
Table = tuple[Actions, ...]
"""The actions of each stage, in order."""


class Schedule(NamedTuple):
    """A schedule, for any number of stages and micro-batches."""

    name: str = "1f1b"
    chunks: int = 1
    warmup_depth: int = 1
    """At 1 the warm-up puts a micro-batch in each later stage. At 2 there is one on each link too, so that messages
    travel while the stages compute, at the cost of more activations.
    """

    @property
    def splits_backward(self) -> bool:
        return self.name == "zero_bubble"

    def table(self, stages: int, count: int) -> Table:
        return _table(self, stages, count)

    def __str__(self) -> str:
        title = {"1f1b": "1F1B", "interleaved": "interleaved 1F1B", "zero_bubble": "zero bubble"}[self.name]
        return title + f" with {self.chunks} chunks a stage" * (self.chunks > 1)


ONE_F_ONE_B = Schedule()


class ScheduleRequest(NamedTuple):
    """What the user has pinned of a schedule. None leaves a field to the search."""

    name: str | None = None
    chunks: int | None = None

    @property
    def interleaves(self) -> bool:
        """Whether it asks for a schedule under which a stage may run several times in a forward pass."""
        return self.chunks > 1 if self.chunks else self.name in ("interleaved", "zero_bubble")

    def misfit(self) -> str | None:
        if self.name == "1f1b" and (self.chunks or 1) > 1:
            return f"the schedule '1f1b' has one chunk a stage. For {self.chunks}, use 'interleaved' or 'zero_bubble'"
        return None


def one_forward_one_backward(stage: int, stages: int, count: int, warmup_depth: int = 1) -> Actions:
    """A stage's 1F1B (Narayanan et al., "Memory-Efficient Pipeline-Parallel DNN Training", 2021).

    After the warm-up, the stage frees one micro-batch's activations before it makes another's.
    """
    return interleaved(stage, stages, count, 1, warmup_depth)


def interleaved(stage: int, stages: int, count: int, chunks: int, warmup_depth: int = 2) -> Actions:
    """A stage's interleaved 1F1B (Narayanan et al., "Efficient Large-Scale Language Model Training", 2021).

    A group of micro-batches goes through one chunk, and then through the next. The pipeline fills in the time of a
    chunk for each stage, which divides the bubble by `chunks`.
    """
    groups = _groups(stages, count)
    forward, backward = (
        [Action(part, index) for group in groups for part in parts for index in group]
        for parts in (
            [Part(PartKind.FORWARD, chunk) for chunk in range(chunks)],
            [Part(PartKind.BACKWARD, chunk) for chunk in reversed(range(chunks))],
        )
    )
    ahead = 1 + (chunks - 1) * max(map(len, groups)) + warmup_depth * (stages - 1 - stage)
    steady = itertools.chain.from_iterable(itertools.zip_longest(backward, forward[ahead:]))
    return Action(PROLOGUE), *forward[:ahead], *filter(None, steady), Action(EPILOGUE)


def zero_bubble(stage: int, stages: int, count: int, chunks: int = 1, warmup_depth: int = 1) -> Actions:
    """A stage's ZB-H1, which may be interleaved (Qi et al., "Zero Bubble Pipeline Parallelism", 2024).

    The stage before waits only for the gradient of the input. Stage `s` defers the weights' gradients by `s`
    backward passes, and computes the last ones in what would be its bubble.
    """
    # A micro-batch must be done with one chunk before its backward pass enters the next.
    delay = stage if chunks == 1 else min(stage, min(map(len, _groups(stages, count))) - 1)
    actions, deferred = list[Action](), deque[Action]()
    for action in interleaved(stage, stages, count, chunks, warmup_depth)[:-1]:
        actions.append(action)
        if action.part.kind is PartKind.BACKWARD:
            deferred.append(Action(Part(PartKind.WEIGHT_GRADIENT, action.part.chunk), action.micro_batch))
            if len(deferred) > delay:
                actions.append(deferred.popleft())
    return *actions, *deferred, Action(EPILOGUE)


def _groups(stages: int, count: int) -> list[range]:
    """The micro-batches in nearly equal groups. Each has one for every stage if it can, or a stage would idle."""
    groups = max(count // stages, 1)
    edges = [-(-count * group // groups) for group in range(groups + 1)]
    return list(itertools.starmap(range, itertools.pairwise(edges)))


@functools.lru_cache(maxsize=16)
def _table(schedule: Schedule, stages: int, count: int) -> Table:
    name, chunks, depth = schedule
    if name == "1f1b":
        return tuple(one_forward_one_backward(stage, stages, count, depth) for stage in range(stages))
    actions = zero_bubble if name == "zero_bubble" else interleaved
    return tuple(actions(stage, stages, count, chunks, depth) for stage in range(stages))
