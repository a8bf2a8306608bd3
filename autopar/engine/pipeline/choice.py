"""How many stages, and where to cut: each candidate is planned by the search, and timed by its schedule."""

import contextlib
import functools
import math
import time
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from ..ir.graph import Graph, Value
from ..planner import Cluster, DoesNotFit, FittedPlan, Layout, StrategyError
from ..planner.repetition import batch_dimensions, loop_of
from ..planner.strategies import Menus
from .cuts import Cutter
from .plan import Pipeline
from .splitting import Split, Stage
from .staging import Flow, StageError, staged
from .timing import step_seconds

FitStage = Callable[[Stage, int], FittedPlan]
"""Plans a stage for so many devices. Raises DoesNotFit or StrategyError."""


class StageDoesNotFit(DoesNotFit):
    def __init__(self, pipeline: Pipeline) -> None:
        super().__init__(pipeline.fullest)
        self.pipeline = pipeline

    def __str__(self) -> str:
        stage = next(index for index, plan in self.pipeline.found.items() if plan is self.least)
        return f"in stage {stage} of a pipeline of {len(self.pipeline.leaders)}, {super().__str__()}"


class Stager:
    """The pipelines of one graph on one cluster."""

    def __init__(
        self,
        graph: Graph,
        devices: int,
        cluster: Cluster | None,
        homes: Sequence[int | None] = (),
        layouts: Sequence[Layout | None] = (),
    ) -> None:
        """`homes` and `layouts` are those that the state has already."""
        self.graph, self.devices, self.cluster = graph, devices, cluster or Cluster()
        self.homes = {
            value: home for value, home in zip(graph.state, homes, strict=False) if home is not None
        }
        self._layouts = layouts
        self._flow = Flow(graph)
        self.line = self._flow.line
        self.cutter = Cutter(self._flow, self.cluster)

    def hosts(self, count: int) -> list[range]:
        """Those of each of so many stages."""
        width, each = self.devices // count, self.cluster.devices_per_host or self.devices
        return [
            range(first // each, (first + width - 1) // each + 1) for first in range(0, self.devices, width)
        ]

    def counts(self) -> list[int]:
        """The numbers of stages that are worth a try. With more than micro-batches, most would stand idle."""
        loop = loop_of(self.graph)
        most = min(self.devices, loop.count if loop else 1, self.cutter.most_stages)
        return [count for count in range(2, most + 1) if self.devices % count == 0]

    def wishes(self, count: int, heeds_labels: bool = True) -> list[int]:
        if self.devices % count:
            raise StageError(f"pipeline_stages={count} should divide device_num, which is {self.devices}")
        if self.homes:
            return self.cutter.around(self.homes)
        return (heeds_labels and self.cutter.as_labelled(count)) or self.cutter.balanced(self.hosts(count))

    def split(self, count: int, wishes: Sequence[int]) -> Split:
        return Split(staged(self._flow, wishes, self.homes), self.hosts(count), self._batch)

    def pipeline(
        self, count: int, wishes: Sequence[int], fit: FitStage, to_beat: float = math.inf
    ) -> Pipeline | None:
        """None if one of its stages alone is too slow. Raises StageDoesNotFit."""
        start, split = time.perf_counter(), self.split(count, wishes)
        first: dict[Any, int] = {}
        leaders = [
            first.setdefault(
                (stage.shape, *(self._layouts[place] for place in stage.state if self._layouts)), index
            )
            for index, stage in enumerate(split.stages)
        ]
        found, fits = {}, True
        for leader in first.values():
            try:
                found[leader] = fit(split.stages[leader], self.devices // count)
            except DoesNotFit as error:
                found[leader], fits = error.least, False
            if to_beat < math.inf and (not fits or step_seconds(found[leader]) >= to_beat):
                return None
        pipeline = Pipeline(
            split, wishes, leaders, found, time.perf_counter() - start, self._ideal_seconds(1)
        )
        if not fits:
            raise StageDoesNotFit(pipeline)
        return pipeline

    def fastest(self, fit: FitStage, unstaged: Callable[[], FittedPlan]) -> FittedPlan | Pipeline:
        """Of all pipelines and none. One is tried only if it could win with perfect scaling within its stages."""
        best: FittedPlan | Pipeline | None = None
        seconds, failures = math.inf, list[DoesNotFit]()
        for count in [1, *self.counts()]:
            if self._ideal_seconds(count) >= seconds:
                break
            try:
                with contextlib.suppress(
                    *([StageError, StrategyError, RuntimeError] if count > 1 and best else [])
                ):
                    found = (
                        self.pipeline(count, self.wishes(count, False), fit, seconds)
                        if count > 1
                        else unstaged()
                    )
                    if found and step_seconds(found) < seconds:
                        best, seconds = found, step_seconds(found)
            except DoesNotFit as error:
                failures.append(error)
        if best is None:
            raise min(failures, key=lambda error: error.least.peak_bytes)
        return best

    def from_choices(self, data: Mapping[str, Any]) -> Pipeline:
        leaders = data["leaders"]
        split = self.split(len(leaders), data["wishes"])
        found = {
            leader: FittedPlan.from_choices(split.stages[leader].graph, choices)
            for leader, choices in zip(sorted(set(leaders)), data["stages"], strict=True)
        }
        return Pipeline(split, data["wishes"], leaders, found, data["search_seconds"], data["lower_bound"])

    def _ideal_seconds(self, count: int) -> float:
        loop = loop_of(self.graph)
        runs = loop.count if loop else 1
        return self.cutter.loop_seconds / self.devices * (runs + count - 1) / runs

    @functools.cached_property
    def _batch(self) -> dict[Value, tuple[int, ...]]:
        axes: dict[Value, tuple[int, ...]] = defaultdict(tuple)
        for value, axis in Menus(self.graph, self.devices, {}).tied_to(batch_dimensions(self.graph)):
            axes[value] = tuple(sorted((*axes[value], axis)))
        return axes
