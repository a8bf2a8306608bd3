"""From a graph to a plan and this rank's program, which fit in memory: alone, or with the other ranks."""

import functools
from collections.abc import Sequence
from typing import Any

from .ir.graph import Graph
from .lowering import Program, lower
from .lowering.arena import needed_bytes
from .lowering.partition import partition
from .options import Options
from .planner import DoesNotFit, FittedPlan, StrategyError, fit, load_cluster, search
from .runtime import agreement
from .runtime.capacity import own_memory
from .runtime.launch import LAUNCH
from .runtime.step import Layouts
from .runtime.world import join
from .steering.optimizer_state import fully_sharded
from .steering.plan_cache import cached_choices


def plan_alone(graph: Graph, inputs: Layouts, state: Layouts, options: Options) -> tuple[FittedPlan, Program]:
    programs = _Programs()
    options = options._replace(memory_limit=_memory_limit(options))
    plan = _fit(graph, inputs, state, options, programs, [options.device])
    program = programs.of(plan, options.device)
    return plan.but(lowered_bytes=needed_bytes(program)), program


def plan_together(
    doing: str, graph: Graph, inputs: Layouts, state: Layouts, options: Options
) -> tuple[FittedPlan, Program]:
    """Rank 0 plans. It has the largest shards, but if another's program is too large, it heeds that one too."""
    agreement.require_same_graph(doing, graph)
    limit = min(join().exchange(doing, _memory_limit(options)))
    options, programs, heeded = options._replace(memory_limit=limit), _Programs(), [0]

    def find() -> Any:
        return _fit(graph, inputs, state, options, programs, heeded).to_choices()

    while True:
        choices = agreement.from_first_rank(
            doing, functools.partial(cached_choices, find, graph, options, inputs, state, heeded)
        )
        plan = FittedPlan.from_choices(graph, choices)
        program = programs.of(plan, options.device)
        needs = join().exchange(doing, needed_bytes(program))
        plan, fullest = plan.but(lowered_bytes=max(needs)), needs.index(max(needs))
        if plan.peak_bytes <= limit:
            return plan, program
        if fullest in heeded:
            raise DoesNotFit(plan)
        heeded.append(fullest)


def _memory_limit(options: Options) -> int | None:
    """A job of another size than this one is for machines whose memory isn't known, unless a file says it."""
    stated = options.memory_limit or (options.cluster and load_cluster(options.cluster).device.memory_bytes)
    return stated or (own_memory() if options.ranks == LAUNCH.ranks else None)


class _Programs:
    """Lowers each plan of one graph once for a rank, whether to measure it or to run it."""

    def __init__(self) -> None:
        self._lowered: list[tuple[Any, Program]] = []

    def of(self, plan: FittedPlan, rank: int) -> Program:
        key = rank, plan.layouts
        program = next((program for known, program in self._lowered if known == key), None)
        if program is None:
            self._lowered.append((key, program := lower(partition(plan.graph, plan.as_fed, rank))))
        return program


def _fit(
    graph: Graph, inputs: Layouts, state: Layouts, options: Options, programs: _Programs, ranks: Sequence[int]
) -> FittedPlan:
    def measure(plan: FittedPlan) -> int:
        return max(needed_bytes(programs.of(plan, rank)) for rank in ranks)

    cluster = load_cluster(options.cluster) if options.cluster else None

    def by(strategy: str) -> FittedPlan:
        layouts = state
        if options.sharded_state:
            fastest = search(graph, options.devices, cluster, inputs, state, strategy)
            layouts = fully_sharded(fastest, state, options.sharded_state)
        return fit(graph, options.devices, cluster, inputs, layouts, strategy, options.memory_limit, measure)

    try:
        return by(options.strategy)
    except StrategyError:
        # A hand-made plan says how to train. A job's other graphs, which may have one row, only follow it.
        if graph.has_backward_pass and not any(state):
            raise
        return by("auto")
