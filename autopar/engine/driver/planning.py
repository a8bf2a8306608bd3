"""From a graph to a plan and this rank's program, which fit in memory: alone, or with the other ranks."""

import functools
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from msgspec import structs

from ..backend.base import Program, backend_for
from ..distributed.launch import LAUNCH
from ..distributed.world import join
from ..ir.graph import Graph
from ..options import Options
from ..passes.loop_phases import loop_of
from ..passes.remat import rematerialize_marked
from ..planner.memory.fit import Problem, fit
from ..planner.memory.fitted_plan import DoesNotFit, FittedPlan
from ..planner.nearest_layout import pins_of
from ..planner.pipeline.megatron import or_megatron
from ..planner.pipeline.plan import Plan
from ..planner.pipeline.split import Stage
from ..planner.pipeline.stage_search import StageDoesNotFit, StageSearch
from ..planner.search.presets import SearchSpace, StrategyError
from ..planner.search.search import search
from ..runtime import consistency
from ..runtime.compiled_step import CompiledStep, Shardings
from ..sharding.cluster import load_cluster
from ..sharding.layout import ParallelLayout
from .one_layout import in_one_layout
from .optimizer_state import fully_sharded
from .plan_cache import cached_choices

_SPARE_SHARE = 16
"""A back end may use the memory limit over this to overlap communication."""

Planned = tuple[Plan, Callable[[], Program]]
"""A plan, and how to get this rank's program, which a plan for another cluster may never need."""


def plan_alone(
    graph: Graph, inputs: Shardings, state: Shardings, options: Options, runs: bool = False
) -> Planned:
    """Plan without the other ranks. Unless it `runs` here, a plan for another kind of device is not lowered."""
    planning = Planning(graph, inputs, state, options._replace(memory_limit=_memory_limit(options)))
    is_measured = runs or planning.cluster.device.kernels == planning.backend.default_cluster.device.kernels
    plan = planning.find([options.device] if is_measured else [])
    return plan, functools.partial(planning.program, plan, options.device)


def plan_together(
    activity: str, graph: Graph, inputs: Shardings, state: Shardings, options: Options
) -> Planned:
    """Plan on rank 0 and broadcast. If another rank's program exceeds the limit, plan again with it measured too."""
    consistency.require_same_graph(activity, graph)
    limit = min(join().all_gather_object(activity, _memory_limit(options)))
    options, measured_ranks = options._replace(memory_limit=limit), [0]
    planning = Planning(graph, inputs, state, options, limit // _SPARE_SHARE)

    def find() -> Any:
        try:
            plan = planning.find(measured_ranks)
        except DoesNotFit:
            if not planning.spare_bytes:
                raise
            planning.spare_bytes = 0  # Overlap is the last thing to go.
            plan = planning.find(measured_ranks)
        return planning.spare_bytes, plan.to_choices()

    while True:
        facts = planning.cluster, inputs, state, measured_ranks, planning.spare_bytes
        planning.spare_bytes, choices = consistency.from_first_rank(
            activity, functools.partial(cached_choices, find, graph, options, *facts)
        )
        plan = planning.from_choices(choices)
        program = planning.program(plan, options.device)
        needs = join().all_gather_object(activity, program.memory_bytes)
        plan, fullest = plan.with_memory(needs), needs.index(max(needs))
        if plan.peak_bytes <= limit:
            break
        if fullest not in measured_ranks:
            measured_ranks.append(fullest)
        elif planning.spare_bytes:
            planning.spare_bytes = 0
        else:
            raise StageDoesNotFit(plan) if plan.stage_count > 1 else DoesNotFit(plan.fullest)
    return plan, lambda: program


def agreed(activity: str | None, find: Callable[[Options], Any], graph: Graph, options: Options) -> Any:
    """What `find` gives under the memory limit. With an `activity`, rank 0 finds it for all, under their least."""
    if activity is None:
        return find(options._replace(memory_limit=_memory_limit(options)))
    options = options._replace(memory_limit=min(join().all_gather_object(activity, _memory_limit(options))))
    cluster = options.cluster and load_cluster(options.cluster)
    return consistency.from_first_rank(
        activity, functools.partial(cached_choices, functools.partial(find, options), graph, options, cluster)
    )


def add_overlap(activity: str, step: CompiledStep, options: Options) -> None:
    """Lower a step that each rank planned alone again, with buckets in the memory that its plan leaves.

    Buckets need the other ranks, since all must form the same.
    """
    step.is_planned_alone = False
    if not step.backend.overlaps:
        return
    world, ranks = join(), step.plan.ranks(step.plan.stage_of(step.rank))
    limits, needs = zip(
        *world.all_gather_object(activity, [_memory_limit(options), step.program.memory_bytes]), strict=True
    )
    limit = min(limits)
    spare_bytes = max(0, min(limit // _SPARE_SHARE, limit - max(needs)))
    program = step.backend.lower(step.stage_plan.as_fed, ranks.index(step.rank), ranks.start, spare_bytes)
    if max(world.all_gather_object(activity, program.memory_bytes)) <= limit:
        step.program = program


def _memory_limit(options: Options) -> int | None:
    """The limit in bytes. A job of another size than this one has none, unless it is stated."""
    stated = options.memory_limit or (options.cluster and load_cluster(options.cluster).device.memory_bytes)
    return stated or (backend_for(options.runs_on).memory_limit() if options.ranks == LAUNCH.ranks else None)


class Planning:
    """The plans of one graph. Each is lowered once for a rank, whether to measure it or to run it."""

    def __init__(
        self, graph: Graph, inputs: Shardings, state: Shardings, options: Options, spare_bytes: int = 0
    ) -> None:
        self.spare_bytes = spare_bytes
        """For overlapping communication. All ranks must have the same, or they would form different buckets."""
        self._graph, self._options = graph, options
        self.backend = backend_for(options.runs_on)
        self.cluster = load_cluster(options.cluster) if options.cluster else self.backend.default_cluster
        if options.runs_on.tf32_matmuls:
            self.cluster = structs.replace(self.cluster, device=self.cluster.device.with_tf32())
        # Any rank may need any row of a micro-batch, so each is given them all.
        self._inputs = () if loop_of(graph) else inputs
        self._state = state
        # One device runs any job, so that a script can be checked against it.
        layout = options.layout if options.devices > 1 else ParallelLayout(recompute=options.layout.recompute)
        self._space = SearchSpace(options.strategy, layout._replace(stages=None), options.framework)
        self._lowered: list[tuple[Any, Program]] = []

    def find(self, measured_ranks: Sequence[int]) -> Plan:
        """The fastest plan. It is sure to fit on `measured_ranks`, and on their counterparts in other stages."""
        options, start = self._options, time.perf_counter()
        if options.stages == 1 or options.devices == 1:
            plan = Plan.unstaged(self._fit(self._whole, options.devices, measured_ranks))
            return self._measured(plan, measured_ranks)
        try:
            # Most candidates lose, and needn't be lowered.
            plan = replace(self._choose([]), search_seconds=time.perf_counter() - start)
            return self._measured(plan, measured_ranks)
        except DoesNotFit:
            # The prediction of memory errs both ways, so only the programs can tell that none fits.
            if not measured_ranks:
                raise
        return replace(self._choose(measured_ranks), search_seconds=time.perf_counter() - start)

    def estimate(self) -> float:
        """A time that its plan is not expected to beat."""
        if self._options.devices == 1 or not loop_of(self._graph):
            return 0.0
        return min(self._stage_search.estimates(self._sketch).values())

    def from_choices(self, choices: Any) -> Plan:
        if len(choices["representatives"]) > 1:
            return self._stage_search.from_choices(choices)
        plan = Plan.unstaged(FittedPlan.from_choices(self._whole.graph, *choices["stages"]))
        return replace(plan, search_seconds=choices["search_seconds"])

    def program(self, plan: Plan, rank: int) -> Program:
        ranks = plan.ranks(stage := plan.stage_of(rank))
        return self._lower(plan.stage_plan(stage), ranks.index(rank), ranks.start)

    def _lower(self, plan: FittedPlan, rank: int, first_rank: int = 0) -> Program:
        key = rank, first_rank, self.spare_bytes, plan.original, plan.shardings
        program = next((program for known, program in self._lowered if known == key), None)
        if program is None:
            program = self.backend.lower(plan.as_fed, rank, first_rank, self.spare_bytes)
            self._lowered.append((key, program))
        return program

    @functools.cached_property
    def _whole(self) -> Stage:
        return Stage.whole(rematerialize_marked(self._graph))

    @functools.cached_property
    def _stage_search(self) -> StageSearch:
        options = self._options
        return StageSearch(
            self._graph, options.devices, self.cluster, options.owner_stages, self._state, options.pipeline
        )

    def _choose(self, measured_ranks: Sequence[int]) -> Plan:
        options, fit_stage = self._options, functools.partial(self._fit, measured_ranks=measured_ranks)
        if options.stages:
            plan = self._stage_search.as_asked(options.stages, fit_stage)
        else:
            plan = self._stage_search.fastest(
                fit_stage, lambda: fit_stage(self._whole, options.devices), self._sketch
            )
        if any(self._state):
            return plan
        return (or_megatron if self._space.is_free else in_one_layout)(plan, self._space, fit_stage)

    def _sketch(self, stage: Stage, devices: int) -> FittedPlan:
        """A stage's plan with no memory limit."""
        unlimited = Planning(
            self._graph, self._inputs, self._state, self._options._replace(memory_limit=None)
        )
        return unlimited._fit(stage, devices, ())

    def _measured(self, plan: Plan, measured_ranks: Sequence[int]) -> Plan:
        """The plan with the memory of its programs. A stage that then exceeds the limit is planned again."""

        def measured(stage: int, own: FittedPlan) -> FittedPlan:
            needed, limit = self._measure(own, measured_ranks), self._options.memory_limit
            if limit and needed > limit:
                keeps_layout = plan.stage_count > 1 and not self._space.is_free
                space = self._space._replace(layout=pins_of(own)) if keeps_layout else self._space
                return self._fit(plan.split.stages[stage], own.mesh.size, measured_ranks, space)
            return own.annotated(lowered_bytes=needed)

        if not measured_ranks:
            return plan
        return replace(plan, found={stage: measured(stage, own) for stage, own in plan.found.items()})

    def _measure(self, plan: FittedPlan, measured_ranks: Sequence[int]) -> int:
        return max(self._lower(plan, rank % plan.mesh.size).memory_bytes for rank in measured_ranks)

    def _fit(
        self, stage: Stage, devices: int, measured_ranks: Sequence[int], space: SearchSpace | None = None
    ) -> FittedPlan:
        """A stage's plan. With no rank to measure, the memory estimate decides."""
        graph, options, cluster = stage.graph, self._options, self.cluster
        inputs = (self._inputs or None) if devices == options.devices else None
        state = tuple(self._state[index] for index in stage.state)
        sharded = set(options.sharded_state)
        measure = functools.partial(self._measure, measured_ranks=measured_ranks) if measured_ranks else None

        def by(space: SearchSpace) -> FittedPlan:
            shardings = state
            if indices := [own for own, index in enumerate(stage.state) if index in sharded]:
                shardings = fully_sharded(
                    search(graph, devices, cluster, inputs, state, space), state, indices
                )
            problem = Problem(graph, devices, cluster, inputs, shardings)
            return fit(problem, space.strategy, options.memory_limit, measure, space.layout, space.framework)

        try:
            return by(space or self._space)
        except StrategyError as error:
            # A layout says how to train. A job's other graphs, which may have one row, only follow it.
            if graph.has_backward_pass and not any(state):
                raise
            return by(SearchSpace()).annotated(preset_fallback=str(error))
