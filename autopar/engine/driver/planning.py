"""From a graph to a plan and this rank's program, which fit in memory: alone, or with the other ranks."""

import functools
import time
from collections.abc import Sequence
from typing import Any

from ..backend.cpu.collectives.progress_thread import bucket_bytes
from ..backend.cpu.lowering import Program
from ..backend.cpu.lowering.arena import needed_bytes
from ..backend.cpu.lowering.micro_batches import lower_step
from ..distributed.launch import LAUNCH
from ..distributed.resources import own_memory
from ..distributed.world import join
from ..ir.graph import Graph
from ..options import Options
from ..passes.loop_phases import loop_of
from ..passes.remat import rematerialize_marked
from ..planner.memory.fit import fit
from ..planner.memory.fitted_plan import DoesNotFit, FittedPlan
from ..planner.pipeline.plan import AnyPlan, Pipeline
from ..planner.pipeline.split import Stage
from ..planner.pipeline.stage_search import StageDoesNotFit, StageSearch
from ..planner.search.presets import StrategyError
from ..planner.search.search import search
from ..runtime import consistency
from ..runtime.compiled_step import Shardings
from ..sharding.cluster import load_cluster
from ..spmd.partition import partition
from .optimizer_state import fully_sharded
from .plan_cache import cached_choices


def plan_alone(
    graph: Graph, inputs: Shardings, state: Shardings, options: Options
) -> tuple[AnyPlan, Program]:
    planning = _Planning(graph, inputs, state, options._replace(memory_limit=_memory_limit(options)))
    plan = planning.find([options.device])
    program = planning.program(plan, options.device)
    return plan if isinstance(plan, Pipeline) else plan.but(lowered_bytes=needed_bytes(program)), program


def plan_together(
    activity: str, graph: Graph, inputs: Shardings, state: Shardings, options: Options
) -> tuple[AnyPlan, Program]:
    """Rank 0 plans. It has the largest shards, but if another's program is too large, it heeds that one too."""
    consistency.require_same_graph(activity, graph)
    limit = min(join().all_gather_object(activity, _memory_limit(options)))
    options, measured_ranks = options._replace(memory_limit=limit), [0]
    planning = _Planning(graph, inputs, state, options, bucket_bytes(limit))

    def find() -> Any:
        return planning.find(measured_ranks).to_choices()

    while True:
        choices = consistency.from_first_rank(
            activity, functools.partial(cached_choices, find, graph, options, inputs, state, measured_ranks)
        )
        plan = planning.from_choices(choices)
        program = planning.program(plan, options.device)
        needs = join().all_gather_object(activity, needed_bytes(program))
        plan, fullest = plan.but(lowered_bytes=max(needs)), needs.index(max(needs))
        if plan.peak_bytes <= limit:
            return plan, program
        if fullest in measured_ranks:
            raise StageDoesNotFit(plan) if isinstance(plan, Pipeline) else DoesNotFit(plan)
        measured_ranks.append(fullest)


def _memory_limit(options: Options) -> int | None:
    """A job of another size than this one is for machines whose memory isn't known, unless a file says it."""
    stated = options.memory_limit or (options.cluster and load_cluster(options.cluster).device.memory_bytes)
    return stated or (own_memory() if options.ranks == LAUNCH.ranks else None)


class _Planning:
    """The plans of one graph. Each is lowered once for a rank, whether to measure it or to run it."""

    def __init__(
        self, graph: Graph, inputs: Shardings, state: Shardings, options: Options, buckets: int = 0
    ) -> None:
        """`buckets` are the bytes for collectives in the background, which only a plain step has."""
        self._buckets = 0 if loop_of(graph) else buckets
        self._graph, self._options = graph, options
        self._cluster = load_cluster(options.cluster) if options.cluster else None
        # Any rank may need any row of a micro-batch, so each is given them all.
        self._inputs = () if loop_of(graph) else inputs
        self._state = state
        self._lowered: list[tuple[Any, Program]] = []

    def find(self, measured_ranks: Sequence[int]) -> AnyPlan:
        """The programs of the `measured_ranks` ranks, and of their like in other stages, are sure to fit."""
        options, start = self._options, time.perf_counter()
        if options.stages == 1 or options.devices == 1:
            return self._fit(self._whole, options.devices, measured_ranks)
        try:
            # Most candidates lose, and needn't be lowered.
            plan = self._choose(None)
            spent = time.perf_counter() - start
            return self._measured(plan, measured_ranks).but(search_seconds=spent)
        except DoesNotFit:
            pass  # But the prediction of memory errs both ways, so only the programs can tell that none fits.
        return self._choose(measured_ranks).but(search_seconds=time.perf_counter() - start)

    def from_choices(self, choices: Any) -> AnyPlan:
        if "stages" in choices:
            return self._stage_search.from_choices(choices)
        return FittedPlan.from_choices(self._whole.graph, choices)

    def program(self, plan: AnyPlan, rank: int) -> Program:
        if isinstance(plan, Pipeline):
            return self.program(plan.plan(rank // plan.ranks_per_stage), rank % plan.ranks_per_stage)
        key = rank, plan.original, plan.shardings
        program = next((program for known, program in self._lowered if known == key), None)
        if program is None:
            buckets = self._buckets if plan.mesh.size == self._options.devices else 0
            self._lowered.append(
                (key, program := lower_step(partition(plan.graph, plan.as_fed, rank, buckets)))
            )
        return program

    @functools.cached_property
    def _whole(self) -> Stage:
        return Stage.whole(rematerialize_marked(self._graph))

    @functools.cached_property
    def _stage_search(self) -> StageSearch:
        return StageSearch(
            self._graph, self._options.devices, self._cluster, self._options.owner_stages, self._state
        )

    def _choose(self, measured_ranks: Sequence[int] | None) -> AnyPlan:
        options, fit_stage = self._options, functools.partial(self._fit, measured_ranks=measured_ranks)
        if options.stages:
            return self._stage_search.as_asked(options.stages, fit_stage)
        return self._stage_search.fastest(fit_stage, lambda: fit_stage(self._whole, options.devices))

    def _measured(self, plan: AnyPlan, measured_ranks: Sequence[int]) -> AnyPlan:
        """With the memory of its programs. A stage that then exceeds the limit is planned again."""

        def measured(plan: FittedPlan, stage: Stage) -> FittedPlan:
            needed, limit = self._measure(plan, measured_ranks), self._options.memory_limit
            if limit and needed > limit:
                return self._fit(stage, plan.mesh.size, measured_ranks)
            return plan.but(lowered_bytes=needed)

        if not isinstance(plan, Pipeline):
            return measured(plan, self._whole)
        stages = plan.split.stages
        return plan.but(
            found={
                representative: measured(each, stages[representative])
                for representative, each in plan.found.items()
            }
        )

    def _measure(self, plan: FittedPlan, measured_ranks: Sequence[int]) -> int:
        return max(needed_bytes(self.program(plan, rank % plan.mesh.size)) for rank in measured_ranks)

    def _fit(self, stage: Stage, devices: int, measured_ranks: Sequence[int] | None) -> FittedPlan:
        """With no rank to heed, the prediction of the memory has the last word."""
        graph, options, cluster = stage.graph, self._options, self._cluster
        inputs = (self._inputs or None) if devices == options.devices else None
        state = tuple(self._state[place] for place in stage.state)
        sharded = set(options.sharded_state)
        measure = functools.partial(self._measure, measured_ranks=measured_ranks) if measured_ranks else None

        def by(strategy: str) -> FittedPlan:
            shardings = state
            if places := [own for own, place in enumerate(stage.state) if place in sharded]:
                shardings = fully_sharded(
                    search(graph, devices, cluster, inputs, state, strategy), state, places
                )
            return fit(graph, devices, cluster, inputs, shardings, strategy, options.memory_limit, measure)

        try:
            return by(options.strategy)
        except StrategyError:
            # A hand-made plan says how to train. A job's other graphs, which may have one row, only follow it.
            if graph.has_backward_pass and not any(state):
                raise
            return by("auto")
