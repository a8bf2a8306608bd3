"""From a graph to a plan and this rank's program, which fit in memory: alone, or with the other ranks."""

import functools
import time
from collections.abc import Sequence
from typing import Any

from .ir.graph import Graph
from .lowering import Program
from .lowering.arena import needed_bytes
from .lowering.loop import lower_step
from .lowering.partition import partition
from .options import Options
from .pipeline.choice import StageDoesNotFit, Stager
from .pipeline.plan import AnyPlan, Pipeline
from .pipeline.splitting import Stage
from .planner import DoesNotFit, FittedPlan, StrategyError, fit, load_cluster, search
from .planner.recomputation import recompute_as_asked
from .planner.repetition import loop_of
from .runtime import agreement
from .runtime.background import bucket_bytes
from .runtime.capacity import own_memory
from .runtime.launch import LAUNCH
from .runtime.step import Layouts
from .runtime.world import join
from .steering.optimizer_state import fully_sharded
from .steering.plan_cache import cached_choices


def plan_alone(graph: Graph, inputs: Layouts, state: Layouts, options: Options) -> tuple[AnyPlan, Program]:
    planning = _Planning(graph, inputs, state, options._replace(memory_limit=_memory_limit(options)))
    plan = planning.find([options.device])
    program = planning.program(plan, options.device)
    return plan if isinstance(plan, Pipeline) else plan.but(lowered_bytes=needed_bytes(program)), program


def plan_together(
    doing: str, graph: Graph, inputs: Layouts, state: Layouts, options: Options
) -> tuple[AnyPlan, Program]:
    """Rank 0 plans. It has the largest shards, but if another's program is too large, it heeds that one too."""
    agreement.require_same_graph(doing, graph)
    limit = min(join().exchange(doing, _memory_limit(options)))
    options, heeded = options._replace(memory_limit=limit), [0]
    planning = _Planning(graph, inputs, state, options, bucket_bytes(limit))

    def find() -> Any:
        return planning.find(heeded).to_choices()

    while True:
        choices = agreement.from_first_rank(
            doing, functools.partial(cached_choices, find, graph, options, inputs, state, heeded)
        )
        plan = planning.from_choices(choices)
        program = planning.program(plan, options.device)
        needs = join().exchange(doing, needed_bytes(program))
        plan, fullest = plan.but(lowered_bytes=max(needs)), needs.index(max(needs))
        if plan.peak_bytes <= limit:
            return plan, program
        if fullest in heeded:
            raise StageDoesNotFit(plan) if isinstance(plan, Pipeline) else DoesNotFit(plan)
        heeded.append(fullest)


def _memory_limit(options: Options) -> int | None:
    """A job of another size than this one is for machines whose memory isn't known, unless a file says it."""
    stated = options.memory_limit or (options.cluster and load_cluster(options.cluster).device.memory_bytes)
    return stated or (own_memory() if options.ranks == LAUNCH.ranks else None)


class _Planning:
    """The plans of one graph. Each is lowered once for a rank, whether to measure it or to run it."""

    def __init__(
        self, graph: Graph, inputs: Layouts, state: Layouts, options: Options, buckets: int = 0
    ) -> None:
        """`buckets` are the bytes for collectives in the background, which only a plain step has."""
        self._buckets = 0 if loop_of(graph) else buckets
        self._graph, self._options = graph, options
        self._cluster = load_cluster(options.cluster) if options.cluster else None
        # Any rank may need any row of a micro-batch, so each is given them all.
        self._inputs = () if loop_of(graph) else inputs
        self._state = state
        self._lowered: list[tuple[Any, Program]] = []

    def find(self, heeded: Sequence[int]) -> AnyPlan:
        """The programs of the `heeded` ranks, and of their like in other stages, are sure to fit."""
        options, start = self._options, time.perf_counter()
        if options.stages == 1 or options.devices == 1:
            return self._fit(self._whole, options.devices, heeded)
        try:
            # Most candidates lose, and needn't be lowered.
            plan = self._choose(None)
            spent = time.perf_counter() - start
            return self._measured(plan, heeded).but(search_seconds=spent)
        except DoesNotFit:
            pass  # But the prediction of memory errs both ways, so only the programs can tell that none fits.
        return self._choose(heeded).but(search_seconds=time.perf_counter() - start)

    def from_choices(self, choices: Any) -> AnyPlan:
        if "stages" in choices:
            return self._stager.from_choices(choices)
        return FittedPlan.from_choices(self._whole.graph, choices)

    def program(self, plan: AnyPlan, rank: int) -> Program:
        if isinstance(plan, Pipeline):
            return self.program(plan.plan(rank // plan.width), rank % plan.width)
        key = rank, plan.original, plan.layouts
        program = next((program for known, program in self._lowered if known == key), None)
        if program is None:
            buckets = self._buckets if plan.mesh.size == self._options.devices else 0
            self._lowered.append(
                (key, program := lower_step(partition(plan.graph, plan.as_fed, rank, buckets)))
            )
        return program

    @functools.cached_property
    def _whole(self) -> Stage:
        return Stage.whole(recompute_as_asked(self._graph))

    @functools.cached_property
    def _stager(self) -> Stager:
        return Stager(self._graph, self._options.devices, self._cluster, self._options.homes, self._state)

    def _choose(self, heeded: Sequence[int] | None) -> AnyPlan:
        options, fit_stage = self._options, functools.partial(self._fit, heeded=heeded)
        if options.stages:
            return self._stager.as_asked(options.stages, fit_stage)
        return self._stager.fastest(fit_stage, lambda: fit_stage(self._whole, options.devices))

    def _measured(self, plan: AnyPlan, heeded: Sequence[int]) -> AnyPlan:
        """With the memory of its programs. A stage that then exceeds the limit is planned again."""

        def measured(plan: FittedPlan, stage: Stage) -> FittedPlan:
            needed, limit = self._measure(plan, heeded), self._options.memory_limit
            if limit and needed > limit:
                return self._fit(stage, plan.mesh.size, heeded)
            return plan.but(lowered_bytes=needed)

        if not isinstance(plan, Pipeline):
            return measured(plan, self._whole)
        stages = plan.split.stages
        return plan.but(found={leader: measured(each, stages[leader]) for leader, each in plan.found.items()})

    def _measure(self, plan: FittedPlan, heeded: Sequence[int]) -> int:
        return max(needed_bytes(self.program(plan, rank % plan.mesh.size)) for rank in heeded)

    def _fit(self, stage: Stage, devices: int, heeded: Sequence[int] | None) -> FittedPlan:
        """With no rank to heed, the prediction of the memory has the last word."""
        graph, options, cluster = stage.graph, self._options, self._cluster
        inputs = (self._inputs or None) if devices == options.devices else None
        state = tuple(self._state[place] for place in stage.state)
        sharded = set(options.sharded_state)
        measure = functools.partial(self._measure, heeded=heeded) if heeded else None

        def by(strategy: str) -> FittedPlan:
            layouts = state
            if places := [own for own, place in enumerate(stage.state) if place in sharded]:
                layouts = fully_sharded(
                    search(graph, devices, cluster, inputs, state, strategy), state, places
                )
            return fit(graph, devices, cluster, inputs, layouts, strategy, options.memory_limit, measure)

        try:
            return by(options.strategy)
        except StrategyError:
            # A hand-made plan says how to train. A job's other graphs, which may have one row, only follow it.
            if graph.has_backward_pass and not any(state):
                raise
            return by("auto")
