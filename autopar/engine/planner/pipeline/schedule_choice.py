"""The schedules that a pipeline may use, and a closed form for their time, by which the search orders them."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ...sharding.layout import FRAMEWORKS, Framework, ParallelLayout
from ...spmd.schedule import Schedule, ScheduleRequest
from .stage_assignment import StageError

_MOST_CHUNKS = 8
"""Beyond this, what is left of the bubble isn't worth the messages."""

_WEIGHT_SHARE = 0.3
"""The share of a micro-batch's time that the weights' gradients take: a third of its matmuls."""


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
    raise StageError(
        f"{pins.framework} has no schedule '{found[-1]}' for {stages} stages and {micro_batches} micro-batches. "
        "Choose another schedule, or make the micro-batches a multiple of the stages"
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


def memory_order(schedule: Schedule, stages: int, micro_batches: int) -> tuple[float, ...]:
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
