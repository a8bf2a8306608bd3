"""The search over stage counts and boundaries. Each candidate's stages are sharded, and its schedule simulated."""

import bisect
import contextlib
import functools
import math
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from ...ir.graph import Graph, Value
from ...passes.loop_phases import loop_of
from ...sharding.cluster import Cluster
from ...sharding.constraints import ConstraintError
from ...sharding.sharding import Sharding
from ...sharding.strategies import StrategySpaces
from ...spmd.schedule import MOST_WARMUP_DEPTH
from ..cost.micro_batches import batch_dimensions
from ..memory.fitted_plan import DoesNotFit, FittedPlan
from ..search.presets import StrategyError
from ..search.search import search
from .plan import Plan
from .simulate import stage_times, step_seconds
from .split import Split, Splitter, Stage
from .stage_assignment import Dataflow, StageError, staged
from .stage_cuts import StageCuts

_LARGE = 4000
"""The number of nodes below which planning every stage count is quick."""

_SAMPLE_STAGES, _SAMPLE_REPEATS = 32, 4
"""The parts into which a large graph is split, and how many must be equal for one to be a sample of the model."""

_SAMPLE_MARGIN = 0.98

_WORTH_MEMORY = 0.97
"""The share to which a deeper warm-up must shorten the step, to be worth its memory."""

FitStage = Callable[[Stage, int], FittedPlan]
"""Plans a stage for a number of devices. Raises DoesNotFit, ConstraintError or StrategyError."""


class StageDoesNotFit(DoesNotFit):
    def __init__(self, pipeline: Plan) -> None:
        super().__init__(pipeline.fullest)
        self.pipeline = pipeline

    @property
    def has_room(self) -> bool:
        """Whether another stage does fit, so that other boundaries might."""
        return any(plan.peak_bytes <= (plan.memory_limit or 0) for plan in self.pipeline.found.values())

    def __str__(self) -> str:
        stage = next(index for index, plan in self.pipeline.found.items() if plan is self.least)
        return f"in stage {stage} of a pipeline of {len(self.pipeline.representatives)}, {super().__str__()}"


class StageSearch:
    """The pipelines of one graph on one cluster."""

    def __init__(
        self,
        graph: Graph,
        devices: int,
        cluster: Cluster | None,
        owner_stages: Sequence[int | None] = (),
        shardings: Sequence[Sharding | None] = (),
    ) -> None:
        """`owner_stages` and `shardings` are what the state already has."""
        self.graph, self.devices, self.cluster = graph, devices, cluster or Cluster()
        self.owner_stages = {
            value: owner_stage
            for value, owner_stage in zip(graph.state, owner_stages, strict=False)
            if owner_stage is not None
        }
        self._shardings = shardings
        self._flow = Dataflow(graph)
        self._micro_batches = loop.count if (loop := loop_of(graph)) else 1
        self.forward_nodes = self._flow.forward_nodes
        self.stage_cuts = StageCuts(self._flow, self.cluster)

    def hosts(self, count: int) -> list[range]:
        """The hosts of each of `count` stages."""
        ranks_per_stage, each = self.devices // count, self.cluster.devices_per_host or self.devices
        return [
            range(first // each, (first + ranks_per_stage - 1) // each + 1)
            for first in range(0, self.devices, ranks_per_stage)
        ]

    def counts(self) -> list[int]:
        """The stage counts worth trying. With more stages than micro-batches, most would stand idle."""
        most = min(self.devices, self._micro_batches, self.stage_cuts.most_stages)
        return [count for count in range(2, most + 1) if self.devices % count == 0]

    def as_asked(self, count: int, fit: FitStage) -> Plan:
        """The plan of `count` stages: where the Parameters are, where their Cells say, or else balanced."""
        if self.devices % count:
            raise StageError(f"pipeline_stages={count} should divide device_num, which is {self.devices}")
        preferred_stages = (
            self.stage_cuts.around(self.owner_stages)
            if self.owner_stages
            else self.stage_cuts.as_labelled(count)
        )
        found = (
            self._with_best_cuts(count, fit)
            if preferred_stages is None
            else self._with_best_warmup(count, preferred_stages, fit)
        )
        assert found is not None
        return found

    def _with_best_cuts(self, count: int, fit: FitStage, to_beat: float = math.inf) -> Plan | None:
        """The plan with the first boundaries that fit. None and StageDoesNotFit are as for `pipeline`."""
        failures = []
        for preferred_stages in self.stage_cuts.candidates(self.hosts(count)):
            try:
                return self._with_best_warmup(count, preferred_stages, fit, to_beat)
            except StageDoesNotFit as error:
                failures.append(error)
                if not error.has_room:
                    break
        raise min(failures, key=lambda error: error.least.peak_bytes)

    def _with_best_warmup(
        self, count: int, preferred_stages: Sequence[int], fit: FitStage, to_beat: float = math.inf
    ) -> Plan | None:
        """`pipeline`, with a deeper warm-up if that hides the transfers, and fits."""
        if (found := self.pipeline(count, preferred_stages, fit, to_beat)) is None:
            return None
        seconds = step_seconds(found)
        if step_seconds(found, MOST_WARMUP_DEPTH) >= min(_WORTH_MEMORY * seconds, to_beat):
            return found
        known = {
            found.split.stages[representative].shape: plan for representative, plan in found.found.items()
        }

        def as_before(stage: Stage, devices: int) -> FittedPlan:
            """The stage's earlier plan if it still fits, as most do. A measured plan goes back to `fit`."""
            before = known.get(stage.shape)
            if before and before.lowered_bytes is None and len(known) == len(found.found):
                plan = FittedPlan.from_choices(stage.graph, before.to_choices())
                if plan.peak_bytes <= (plan.memory_limit or math.inf):
                    return plan
            return fit(stage, devices)

        with contextlib.suppress(StageDoesNotFit):
            if ahead := self.pipeline(count, preferred_stages, as_before, seconds, MOST_WARMUP_DEPTH):
                return min(found, ahead, key=step_seconds)
        return found

    def pipeline(
        self,
        count: int,
        preferred_stages: Sequence[int],
        fit: FitStage,
        to_beat: float = math.inf,
        warmup_depth: int = 1,
    ) -> Plan | None:
        """The plan of these stages, or None if one alone takes longer than `to_beat`. Raises StageDoesNotFit."""
        start, split = time.perf_counter(), self._split(count, preferred_stages, warmup_depth)
        first: dict[Any, int] = {}
        representatives = [
            first.setdefault(
                (stage.shape, *(self._shardings[position] for position in stage.state if self._shardings)),
                index,
            )
            for index, stage in enumerate(split.stages)
        ]
        found, fits = {}, True
        for representative in first.values():
            try:
                found[representative] = fit(split.stages[representative], self.devices // count)
            except DoesNotFit as error:
                found[representative], fits = error.least, False
            if self._micro_batches * sum(stage_times(found[representative]).passes) >= to_beat:
                return None
        bound = self._micro_batches * self.stage_cuts.seconds() / self.devices
        pipeline = Plan(split, preferred_stages, representatives, found, time.perf_counter() - start, bound)
        if not fits:
            raise StageDoesNotFit(pipeline)
        return pipeline

    def fastest(self, fit: FitStage, unstaged: Callable[[], FittedPlan]) -> Plan:
        """The fastest plan over all stage counts, 1 included, by best-first search on an optimistic estimate."""
        estimates = {count: self._optimistic_seconds(count) for count in [1, *self.counts()]}
        best, seconds, failures = None, math.inf, list[Exception]()
        for count in sorted(estimates, key=estimates.__getitem__):
            if estimates[count] >= seconds:
                break
            try:
                found = Plan.unstaged(unstaged()) if count == 1 else self._with_best_cuts(count, fit, seconds)
            except (ConstraintError, DoesNotFit, StageError, StrategyError) as error:
                failures.append(error)
                continue
            if found and (own := step_seconds(found)) < seconds:
                best, seconds = found, own
        if best is None:
            too_large = [error for error in failures if isinstance(error, DoesNotFit)]
            raise min(too_large, key=lambda error: error.least.peak_bytes, default=failures[0])
        return best

    def from_choices(self, data: Mapping[str, Any]) -> Plan:
        representatives = data["representatives"]
        split = self._split(len(representatives), data["preferred_stages"], data["warmup_depth"])
        found = {
            representative: FittedPlan.from_choices(split.stages[representative].graph, choices)
            for representative, choices in zip(sorted(set(representatives)), data["stages"], strict=True)
        }
        return Plan(
            split,
            data["preferred_stages"],
            representatives,
            found,
            data["search_seconds"],
            data["lower_bound"],
        )

    def _split(self, count: int, preferred_stages: Sequence[int], warmup_depth: int) -> Split:
        return Splitter(
            staged(self._flow, preferred_stages, self.owner_stages),
            self.hosts(count),
            self._batch,
            warmup_depth,
        ).split

    def _optimistic_seconds(self, count: int) -> float:
        """A time that `count` stages are not expected to beat.

        The estimate assumes perfect scaling within a stage, unless the model repeats its layers: then the search's
        plan for a few of them, on the ranks of a stage and with no memory limit, stands for all.
        """
        micro_batches, ranks_per_stage = self._micro_batches, self.devices // count
        passes, once = self.stage_cuts.seconds() / self.devices, 0.0
        if sample := self._sample:
            with contextlib.suppress(ConstraintError):  # A constraint may need more ranks than a stage has.
                graph, share = sample
                times = stage_times(FittedPlan.of(search(graph, ranks_per_stage, self.cluster)))
                scale = _SAMPLE_MARGIN / share / count
                passes, once = sum(times.passes) * scale, (times.before + times.after) * scale
        return (micro_batches + count - 1) * passes + once

    @functools.cached_property
    def _sample(self) -> tuple[Graph, float] | None:
        """Some layers of a large model that repeats them, and their share of it."""
        count = min(_SAMPLE_STAGES, self.stage_cuts.most_stages)
        if len(self.graph.nodes) < _LARGE or len(self.counts()) < 2:
            return None
        hosts = [range(1)] * count
        preferred_stages = self.stage_cuts.balanced(hosts)
        with contextlib.suppress(StageError):
            stages = Splitter(staged(self._flow, preferred_stages, {}), hosts, self._batch).split.stages
            shapes = [stage.shape for stage in stages]
            ((shape, repeats),) = Counter(shapes).most_common(1)
            if repeats >= _SAMPLE_REPEATS:
                index = shapes.index(shape)
                own = self.stage_cuts.seconds(
                    bisect.bisect_left(preferred_stages, index), bisect.bisect_right(preferred_stages, index)
                )
                return stages[index].graph, own / self.stage_cuts.seconds()
        return None

    @functools.cached_property
    def _batch(self) -> dict[Value, tuple[int, ...]]:
        axes: dict[Value, tuple[int, ...]] = defaultdict(tuple)
        for value, axis in StrategySpaces(self.graph, self.devices, {}).tied_to(batch_dimensions(self.graph)):
            axes[value] = tuple(sorted((*axes[value], axis)))
        return axes
