"""Optimistic times of pipelines that haven't been planned, by which the search orders and prunes them."""

import contextlib
import functools
import itertools
from collections import Counter
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from ...ir.graph import Graph
from ...passes.loop_phases import loop_of
from ...sharding.constraints import ConstraintError
from ...spmd.schedule import Schedule
from ..memory.fitted_plan import FittedPlan
from ..search.presets import StrategyError
from .schedule_choice import closed_form
from .simulate import StageTimes
from .split import Split, Stage
from .stage_assignment import StageError
from .stage_cuts import StageCuts
from .timing import stage_times

_LARGE = 4000
"""The number of nodes below which planning every stage count is quick."""

_SAMPLE_STAGES, _SAMPLE_REPEATS = 32, 4
"""The parts into which a large graph is split, and how many must be equal for one to be a sample of the model."""

_SAMPLE_MARGIN = 0.98

FitStage = Callable[[Stage, int], FittedPlan]
"""Plans a stage for a number of devices. Raises DoesNotFit, ConstraintError or StrategyError."""


class Rates(NamedTuple):
    """What a stage's ranks take for each second that one device takes for a micro-batch."""

    each_micro_batch: float
    once: float = 0.0
    message: float | None = None
    """The seconds of a transfer, if a plan has told them."""


class Estimates:
    def __init__(
        self, graph: Graph, cuts: StageCuts, split: Callable[[Sequence[range], Sequence[int]], Split]
    ) -> None:
        """`split` splits the graph for stages on these hosts, given each node's preferred stage."""
        self._graph, self._cuts, self._split = graph, cuts, split
        self._micro_batches = loop.count if (loop := loop_of(graph)) else 1

    def rates(self, ranks: int, sketch: FitStage | None = None) -> Rates:
        """Perfect scaling, unless the model repeats its layers: then the `sketch` of a few stands for all."""
        if sketch and (sample := self._sample):
            # A constraint may need more ranks than a stage has.
            with contextlib.suppress(ConstraintError, StrategyError):
                stage, seconds = sample
                times, scale = stage_times(sketch(stage, ranks)), _SAMPLE_MARGIN / seconds
                return Rates(times.each_micro_batch * scale, times.once * scale)
        return Rates(1 / ranks)

    def rates_of(self, stages: Sequence[StageTimes], count: int) -> Rates:
        """The rates that some planned stages out of `count` have, without their rematerialization."""
        work = len(stages) * self._cuts.seconds() / count
        return Rates(
            sum(each.each_micro_batch - each.recomputed for each in stages) / work,
            sum(each.once for each in stages) / work,
            max((seconds for each in stages for seconds in each.messages.values()), default=None),
        )

    def seconds(
        self, schedule: Schedule, hosts: Sequence[range], ranks: int, edges: Sequence[int], rates: Rates
    ) -> float:
        """The time of a step whose virtual stages lie between `edges`."""
        cuts, stages = self._cuts, len(hosts)
        loads = np.reshape(list(itertools.starmap(cuts.seconds, itertools.pairwise(edges))), (-1, stages))
        link, nbytes = cuts.link(hosts), max((cuts.crossing_bytes[at] for at in edges[1:-1]), default=0)
        message = 1e-6 * link.latency_microseconds + 1e-9 * nbytes / ranks / link.gb_per_second
        message = message if rates.message is None else rates.message
        loop = closed_form(
            schedule, self._micro_batches, loads * rates.each_micro_batch, message * (stages > 1)
        )
        return loop + cuts.seconds() / stages * rates.once

    @functools.cached_property
    def _sample(self) -> tuple[Stage, float] | None:
        """Some layers of a large model that repeats them, and their seconds on one device."""
        if len(self._graph.nodes) < _LARGE:
            return None
        hosts = [range(1)] * min(_SAMPLE_STAGES, self._cuts.most_stages)
        edges = self._cuts.balanced(hosts)
        with contextlib.suppress(StageError):
            stages = self._split(hosts, self._cuts.preferred_stages(edges)).stages
            shapes = [stage.shape for stage in stages]
            ((shape, repeats),) = Counter(shapes).most_common(1)
            if repeats >= _SAMPLE_REPEATS:
                index = shapes.index(shape)
                return stages[index], self._cuts.seconds(edges[index], edges[index + 1])
        return None
