"""The schedules that a pipeline may use, a closed form for their time, and the order in which they are tried."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from ...sharding.layout import FRAMEWORKS, Framework, ParallelLayout
from ...spmd.schedule import Schedule, ScheduleRequest
from .simulate import StageTimes
from .stage_assignment import StageError

_MOST_CHUNKS = 8
"""Beyond this, what is left of the bubble isn't worth the messages."""

_WEIGHT_SHARE = 0.3
"""The share of a micro-batch's time that the weights' gradients take: a third of its matmuls."""

_MOST_SCHEDULES = 3
"""How many are planned for one stage count."""

_WORTH_TRYING = 0.99
"""The share of the best time so far that another schedule's estimate must promise."""

_WORTH_MEMORY = 0.98
"""The share to which a deeper warm-up must shorten the step."""

_HANDICAP = 1.005
"""The factor on an estimate for each chunk after the first and for a split backward pass: simple wins ties."""


class PipelineRequest(NamedTuple):
    """What the user has pinned."""

    schedule: ScheduleRequest = ScheduleRequest()
    layout: ParallelLayout = ParallelLayout()
    framework: Framework | None = None

    @property
    def frameworks(self) -> tuple[Framework, ...]:
        """Those of which one must be able to run the plan, if any. With every degree pinned, that is either."""
        if self.framework:
            return (self.framework,)
        return FRAMEWORKS if self.layout.data and self.layout.tensor and self.layout.stages else ()

    def in_chunks(self, chunks: int) -> "PipelineRequest":
        """The request for stages whose chunks are settled."""
        name = "interleaved" if self.schedule.name == "1f1b" else self.schedule.name
        return self._replace(schedule=ScheduleRequest(name, chunks))


NOTHING_PINNED = PipelineRequest()


def schedules(pins: PipelineRequest, stages: int, micro_batches: int, layers: int) -> list[Schedule]:
    """The schedules to choose from. Raises StageError if the framework has none that was asked for."""
    request, frameworks = pins.schedule, pins.frameworks
    if why := request.misfit():
        raise StageError(why)
    if stages == 1 or micro_batches == 1:
        return [next(_with_chunks(None, 1 if stages == 1 else request.chunks or 1))]
    counts = [request.chunks or 1]
    if request.name != "1f1b" and not request.chunks and (most := min(layers // stages, _MOST_CHUNKS)) > 1:
        counts = list(range(1 + (request.name == "interleaved"), most + 1))
    found = [each for chunks in counts for each in _with_chunks(request.name, chunks)]
    if not frameworks:
        return found
    if known := [
        each for each in found if any(_has(name, each, stages, micro_batches) for name in frameworks)
    ]:
        return known
    if not pins.framework:  # A pinned schedule takes precedence over pinned degrees.
        return [each for each in found if each.warmup_depth == _usual_depth(each)]
    asked = f"'{request.name or 'interleaved'}'" + f" with chunks={request.chunks}" * bool(request.chunks)
    raise StageError(
        f"{pins.framework} has no schedule {asked} for {stages} stages and {micro_batches} micro-batches. Choose "
        f"another schedule{', or make the micro-batches a multiple of the stages' * bool(micro_batches % stages)}"
    )


def _with_chunks(name: str | None, chunks: int) -> Iterator[Schedule]:
    for depth in (1, 2):
        if name != "zero_bubble":
            yield Schedule("interleaved" if chunks > 1 else "1f1b", chunks, depth)
        if name in (None, "zero_bubble"):
            yield Schedule("zero_bubble", chunks, depth)


def _usual_depth(schedule: Schedule) -> int:
    return 2 if schedule.name == "interleaved" else 1


def _has(framework: Framework, schedule: Schedule, stages: int, micro_batches: int) -> bool:
    """Whether Megatron-LM, or torchtitan through `torch.distributed.pipelining`, runs this very table."""
    if schedule.warmup_depth != _usual_depth(schedule):
        return False
    if schedule.chunks == 1:
        return not schedule.splits_backward
    if framework == "megatron":
        return not schedule.splits_backward and micro_batches % stages == 0
    return micro_batches % max(micro_batches // stages, 1) == 0


class ScheduleChoice:
    """Proposes the schedules of one stage count, best first. What each plan takes corrects the other estimates."""

    def __init__(
        self,
        candidates: Sequence[Schedule],
        stages: int,
        micro_batches: int,
        estimate: Callable[[Schedule, Sequence[StageTimes]], float],
    ) -> None:
        """`estimate` gives a schedule's time, given those of any stages that have been planned."""
        self._memory = {each: _memory_order(each, stages, micro_batches) for each in candidates}
        self._estimate, self._left, self._tries = estimate, list(candidates), 0
        self.lightest = min(candidates, key=self._memory.__getitem__)
        self._is_short_of_memory = self._has_plan = False
        self.expected = self._estimates(())

    def next(self, to_beat: float) -> Schedule | None:
        """The next schedule to plan, if any is worth that."""
        if not self.expected or self._tries == _MOST_SCHEDULES:
            return None
        schedule = min(self.expected, key=self.expected.__getitem__)
        if self._tries and self.expected[schedule] >= _WORTH_TRYING * to_beat:
            return None
        if self._is_short_of_memory and not self._has_plan:
            schedule = self.lightest
        self._tries += 1
        self._left.remove(schedule)
        return schedule

    def note(self, planned: Schedule, stages: Sequence[StageTimes], seconds: float) -> None:
        """Recomputation is expected of the schedules that hold as much, and the error of those with as many chunks."""
        again = 1 / (1 - max(stage.recomputed_share for stage in stages))
        error = max(1.0, seconds / again / self._estimate(planned, stages))
        self._has_plan = True
        self.expected = {
            each: own
            * (again if self._memory[each] > self._memory[planned] else 1)
            * (error if each.chunks >= planned.chunks else 1)
            for each, own in self._estimates(stages).items()
        }

    def note_failure(self, failed: Schedule) -> None:
        """Only lighter schedules remain, and the lightest tells whether any fits."""
        self._is_short_of_memory = True
        self._left = [each for each in self._left if self._memory[each] < self._memory[failed]]
        self.expected = {each: own for each, own in self.expected.items() if each in self._left}

    def _estimates(self, planned: Sequence[StageTimes]) -> dict[Schedule, float]:
        """Those of the schedules that are left. A deeper warm-up must shorten the step to be worth its memory."""
        seconds = {each: self._estimate(each, planned) for each in self._memory}
        return {
            each: seconds[each] * _HANDICAP ** (each.splits_backward + each.chunks - 1)
            for each in self._left
            if each.warmup_depth == 1
            or seconds[each] < _WORTH_MEMORY * seconds.get(each._replace(warmup_depth=1), math.inf)
        }


def _memory_order(schedule: Schedule, stages: int, micro_batches: int) -> tuple[float, ...]:
    """A sort key: the micro-batches whose activations the first stage holds. Deferred gradients add a little."""
    _, chunks, depth = schedule
    group = math.ceil(micro_batches / max(micro_batches // stages, 1))
    ahead = (1 + (chunks - 1) * group + depth * (stages - 1)) / chunks
    return min(micro_batches, ahead) + 0.5 * schedule.splits_backward, chunks, depth, schedule.splits_backward


def closed_form(
    schedule: Schedule,
    micro_batches: int,
    loads: np.ndarray,
    message: float,
    weight_share: float = _WEIGHT_SHARE,
) -> float:
    """The seconds of the loop. `loads[chunk, stage]` are those of a micro-batch, and `message` those of a transfer.

    In the steady state a chunk takes its time on the busiest stage, or that of a link, or its share of the round
    trip through the later stages. Filling and draining the pipeline adds the bubble, which the largest chunk decides.
    """
    chunks, stages = loads.shape
    deferred = weight_share * loads.mean() * schedule.splits_backward
    round_trips = loads.mean(axis=1) + (2 * message - deferred) * (stages - 1) / stages
    periods = np.maximum(loads.max(axis=1), np.maximum(round_trips / schedule.warmup_depth, message))
    # The weights' gradients leave the critical path, and fill as much again of the bubble.
    filled = deferred * (1 + min(1, (micro_batches * chunks - 1) / max(stages - 1, 1)))
    bubble = (stages - 1) * (loads.mean(axis=1).max() - filled + 2 * message)
    return float(max(micro_batches * periods.sum() + bubble, loads.sum() - loads.size * deferred))
