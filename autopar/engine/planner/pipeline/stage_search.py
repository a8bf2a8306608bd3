"""The search over stage counts, schedules and boundaries. Each candidate's stages are sharded, and it is simulated."""

import functools
import itertools
import math
import time
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from ...ir.graph import Graph, Value
from ...passes.loop_phases import loop_of, without_epilogue
from ...sharding.cluster import Cluster
from ...sharding.constraints import ConstraintError
from ...sharding.sharding import Sharding
from ...sharding.strategies import StrategySpaces
from ...spmd.schedule import ONE_F_ONE_B, Schedule
from ..cost.micro_batches import batch_dimensions
from ..memory.fitted_plan import DoesNotFit, FittedPlan
from ..search.presets import StrategyError
from .estimates import Estimates, FitStage, Rates
from .plan import Plan
from .schedule_choice import NOTHING_PINNED, PipelineRequest, ScheduleChoice, schedules
from .simulate import StageTimes
from .split import Split, Splitter
from .stage_assignment import Dataflow, StageError, staged
from .stage_cuts import StageCuts
from .timing import stage_times, step_seconds, times_of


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


class _TooSlow(Exception):
    """One stage alone takes longer than the plan to beat."""

    def __init__(self, stage: StageTimes, seconds: float) -> None:
        super().__init__()
        self.stage, self.seconds = stage, seconds


class StageSearch:
    """The pipelines of one graph on one cluster."""

    def __init__(
        self,
        graph: Graph,
        devices: int,
        cluster: Cluster | None,
        owner_stages: Sequence[int | None] = (),
        shardings: Sequence[Sharding | None] = (),
        request: PipelineRequest = NOTHING_PINNED,
        whole_layers: bool = False,
    ) -> None:
        """`owner_stages` and `shardings` are what the state already has."""
        self.graph, self.devices, self.cluster = graph, devices, cluster or Cluster()
        self.owner_stages = {
            value: owner_stage
            for value, owner_stage in zip(graph.state, owner_stages, strict=False)
            if owner_stage is not None
        }
        self._shardings, self._request = shardings, request
        self._flow = Dataflow(graph)
        self._micro_batches = loop.count if (loop := loop_of(graph)) else 1
        self.stage_cuts = StageCuts(self._flow, self.cluster, whole_layers or bool(request.frameworks))
        self._estimates = Estimates(graph, self.stage_cuts, self._split)
        self._rates: dict[int, Rates] = {}

    def hosts(self, count: int) -> list[range]:
        """The hosts of each of `count` stages."""
        ranks_per_stage, each = self.devices // count, self.cluster.devices_per_host or self.devices
        return [
            range(first // each, (first + ranks_per_stage - 1) // each + 1)
            for first in range(0, self.devices, ranks_per_stage)
        ]

    def counts(self) -> list[int]:
        """The stage counts worth trying. With more stages than micro-batches, most would stand idle."""
        most = min(self._micro_batches, self.stage_cuts.most_stages // (self._request.schedule.chunks or 1))
        return [count for count in self._request.layout.stage_counts(self.devices) if 1 < count <= most]

    def as_asked(self, count: int, fit: FitStage) -> Plan:
        """The plan of `count` stages: where the Parameters are, where their Cells say, or else balanced."""
        if self.devices % count:
            raise StageError(f"pipeline_stages={count} should divide device_num, which is {self.devices}")
        asked = self._request.schedule
        if self.owner_stages:
            preferred_stages: list[int] | None = self.stage_cuts.around(self.owner_stages, count)
        else:
            preferred_stages = self.stage_cuts.as_labelled(count, asked.interleaves)
            if preferred_stages and asked.chunks not in (None, chunks := max(preferred_stages) // count + 1):
                raise StageError(
                    f"pipeline_chunks is {asked.chunks}, but the Cells' pipeline_stage makes {chunks}. Number the "
                    f"stages from 0 to {count - 1} once for each chunk, or leave pipeline_chunks unset"
                )
        found = self._with_best_schedule(count, fit, math.inf, preferred_stages)
        assert found is not None
        return found

    def balanced(self, count: int, fit: FitStage) -> Plan:
        """The plan of `count` balanced stages, whatever the Cells say."""
        found = self._with_best_schedule(count, fit, math.inf)
        assert found is not None
        return found

    def fastest(
        self, fit: FitStage, unstaged: Callable[[], FittedPlan], sketch: FitStage | None = None
    ) -> Plan:
        """The fastest plan over all stage counts, 1 included, by best-first search on an optimistic estimate.

        `sketch` is `fit` without a memory limit, for a few layers that stand for all.
        """
        estimates = self.estimates(sketch)
        best, seconds, failures = None, math.inf, list[Exception]()
        for count in sorted(estimates, key=estimates.__getitem__):
            if best and estimates[count] >= seconds:
                break
            try:
                found = (
                    Plan.unstaged(unstaged()) if count == 1 else self._with_best_schedule(count, fit, seconds)
                )
            except (ConstraintError, DoesNotFit, StageError, StrategyError) as error:
                failures.append(error)
                continue
            if found and (own := step_seconds(found)) < seconds:
                best, seconds = found, own
        if best is None:
            too_large = [error for error in failures if isinstance(error, DoesNotFit)]
            raise min(too_large, key=lambda error: error.least.peak_bytes, default=failures[0])
        return best

    def estimates(self, sketch: FitStage | None = None) -> dict[int, float]:
        """For each stage count that the request allows, a time that it is not expected to beat."""
        layout = self._request.layout
        allowed = layout.stage_counts(self.devices)
        counts = [count for count in allowed if count == 1 or count in self.counts()] or allowed
        found = {}
        for count in counts:
            self._rates[count] = self._estimates.rates(self.devices // count, sketch if counts[1:] else None)
            try:
                found[count] = min(self._choice(count).expected.values())
            except StageError:
                found[count] = math.inf
        return found

    def _choice(self, count: int, preferred_stages: Sequence[int] | None = None) -> ScheduleChoice:
        cuts, hosts, ranks, request = self.stage_cuts, self.hosts(count), self.devices // count, self._request
        if preferred_stages is not None:
            request = request.in_chunks(max(preferred_stages, default=0) // count + 1)

        @functools.cache
        def edges(chunks: int) -> Sequence[int]:
            if preferred_stages is None:
                return cuts.balanced(hosts, chunks)
            return np.searchsorted(sorted(preferred_stages), range(count * chunks + 1)).tolist()

        def estimate(schedule: Schedule, planned: Sequence[StageTimes]) -> float:
            rates = self._estimates.rates_of(planned, count) if planned else self._rates.get(count)
            return self._estimates.seconds(
                schedule, hosts, ranks, edges(schedule.chunks), rates or Rates(1 / ranks)
            )

        micro_batches = self._micro_batches if self.graph.has_backward_pass else 1
        return ScheduleChoice(
            schedules(request, count, micro_batches, cuts.layers), count, micro_batches, estimate
        )

    def _with_best_schedule(
        self, count: int, fit: FitStage, to_beat: float, preferred_stages: Sequence[int] | None = None
    ) -> Plan | None:
        """The fastest plan of `count` stages, or None if it can't beat `to_beat`. Raises StageDoesNotFit."""
        choice, best = self._choice(count, preferred_stages), None
        while schedule := choice.next(to_beat):
            is_last_resort = schedule == choice.lightest and not best
            try:
                found = self._with_best_cuts(count, schedule, fit, to_beat, preferred_stages, is_last_resort)
            except _TooSlow as slow:
                choice.note(schedule, [slow.stage], slow.seconds)
            except (StageDoesNotFit, StageError):
                if is_last_resort:
                    raise
                choice.note_failure(schedule)
            else:
                choice.note(schedule, times_of(found), seconds := step_seconds(found))
                if seconds < to_beat:
                    best, to_beat = found, seconds
        return best

    def _with_best_cuts(
        self,
        count: int,
        schedule: Schedule,
        fit: FitStage,
        to_beat: float,
        preferred_stages: Sequence[int] | None,
        is_last_resort: bool,
    ) -> Plan:
        """The plan with the first boundaries that fit. Only the last resort trades balance for memory."""
        if preferred_stages is not None:
            return self._pipeline(count, schedule, preferred_stages, fit, to_beat)
        candidates, failures = self.stage_cuts.candidates(self.hosts(count), schedule.chunks), []
        for candidate in itertools.islice(candidates, None if is_last_resort else 1):
            try:
                return self._pipeline(count, schedule, candidate, fit, to_beat)
            except StageDoesNotFit as error:
                failures.append(error)
                if not error.has_room:
                    break
        raise min(failures, key=lambda error: error.least.peak_bytes)

    def _pipeline(
        self, count: int, schedule: Schedule, preferred_stages: Sequence[int], fit: FitStage, to_beat: float
    ) -> Plan:
        """The plan of these stages. Raises _TooSlow or StageDoesNotFit."""
        start, split = time.perf_counter(), self._split(self.hosts(count), preferred_stages, schedule)
        first: dict[Any, int] = {}
        representatives = [
            first.setdefault(
                (stage.shape, *(self._shardings[position] for position in stage.state if self._shardings)),
                index,
            )
            for index, stage in enumerate(split.stages)
        ]
        split, found, fits = split.sharing(representatives), {}, True
        for representative in first.values():
            try:
                found[representative] = fit(split.stages[representative], self.devices // count)
            except DoesNotFit as error:
                found[representative], fits = error.least, False
            times = stage_times(found[representative])
            if (seconds := self._micro_batches * times.each_micro_batch + times.once) >= to_beat:
                raise _TooSlow(times, seconds)
        bound = self._micro_batches * self.stage_cuts.seconds() / self.devices
        pipeline = Plan(split, preferred_stages, representatives, found, time.perf_counter() - start, bound)
        if not fits:
            raise StageDoesNotFit(pipeline)
        return pipeline

    def from_choices(self, data: Mapping[str, Any]) -> Plan:
        representatives, preferred_stages = data["representatives"], data["preferred_stages"]
        split = self._split(self.hosts(len(representatives)), preferred_stages, Schedule(*data["schedule"]))
        split = split.sharing(representatives)
        found = {
            representative: FittedPlan.from_choices(split.stages[representative].graph, choices)
            for representative, choices in zip(sorted(set(representatives)), data["stages"], strict=True)
        }
        return Plan(
            split, preferred_stages, representatives, found, data["search_seconds"], data["lower_bound"]
        )

    def _split(
        self, hosts: Sequence[range], preferred_stages: Sequence[int], schedule: Schedule = ONE_F_ONE_B
    ) -> Split:
        return Splitter(
            staged(self._flow, preferred_stages, self.owner_stages), hosts, self._batch, schedule
        ).split

    @functools.cached_property
    def _batch(self) -> dict[Value, tuple[int, ...]]:
        axes: dict[Value, tuple[int, ...]] = defaultdict(tuple)
        graph = without_epilogue(self.graph)
        for value, axis in StrategySpaces(graph, self.devices, {}).tied_to(batch_dimensions(graph)):
            axes[value] = tuple(sorted((*axes[value], axis)))
        return axes
