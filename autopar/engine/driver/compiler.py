"""The compilation pipeline from a function to a CompiledStep, and the cache of its results."""

import functools
import warnings
from collections.abc import Callable, Hashable, Sequence
from typing import Any

from ..backend.base import backend_for
from ..capture.micro_batches import unrolling
from ..capture.signatures import inputs_and_signature
from ..capture.state import Variable, peek
from ..capture.tracing import Captured, capture, inputs_of, signature
from ..capture.trees import map_leaves
from ..distributed.world import require_launch
from ..ir.check import checked
from ..ir.graph import Graph
from ..ir.origin import user_line
from ..ir.primitives.pipeline import CannotLoop
from ..options import Options
from ..passes.loop_phases import loop_of, phased
from ..passes.simplify import simplify
from ..planner.pipeline.plan import StateConstraints
from ..planner.search.presets import StrategyError
from ..runtime import consistency, replicas
from ..runtime.batch_inputs import Decisions, global_inputs, refuse_row_counts
from ..runtime.call import BoundCall, arrival_of
from ..runtime.compiled_step import CompiledStep, Shardings, state_constraints
from ..runtime.eager_collectives import with_group_barriers
from ..runtime.input_sharding import input_shardings
from ..spmd.schedule import ScheduleRequest
from ..util.gc import collector_paused
from .micro_batch_search import best_count, in_micro_batches
from .optimizer_state import optimizer_state
from .planning import Planned, Planning, add_overlap, agreed, plan_alone, plan_together
from .step_cache import STEPS_KEPT, StepCache

_CALLS_KEPT = 4 * STEPS_KEPT

Arguments = tuple[Sequence[Any], dict[str, Any]]
PlanAndLower = Callable[[Graph, Shardings, Shardings, Options], Planned]


@collector_paused
def compile_function(
    function: Callable[..., Any],
    arguments: Arguments,
    shardings: Shardings,
    options: Options,
    plan_and_lower: PlanAndLower,
    activity: str | None = None,
) -> CompiledStep:
    """Capture, simplify and plan a function. The inputs have their global shapes, and no data is read.

    With an `activity`, all ranks are doing so together.
    """
    if (
        options.layout.pins_sharding
        and options.devices > 1
        and (why := options.layout.misfit(options.devices))
    ):
        raise StrategyError(f"the parallel layout is impossible: {why}")
    if options.load_from and options.micro_batches is None:
        options = options._replace(micro_batches=options.load_from.micro_batches())
    captured, graph = _joint_graph(function, arguments, options)
    if options.micro_batches is None and _may_accumulate(graph):

        def search(limited: Options) -> int:
            def planning_of(looped: Graph) -> Planning:
                looped, state, own = _constrained(looped, captured, limited)
                return Planning(looped, shardings, state, own)

            return best_count(graph, limited, planning_of)

        graph = in_micro_batches(graph, agreed(activity, search, graph, options))
    graph, state, options = _constrained(graph, captured, options)
    plan, program = plan_and_lower(graph, shardings, state, options)
    if options.schedule.interleaves and plan.stage_count == 1 < plan.devices and graph.has_backward_pass:
        _warn("the pipeline schedule has no effect, because the plan has one stage. Pin the stages too")
    if options.save_to:
        options.save_to.save(plan)
    return CompiledStep(captured, plan, program, options.device, backend_for(options.runs_on))


def _constrained(graph: Graph, captured: Captured, options: Options) -> tuple[Graph, Shardings, Options]:
    """The graph with a plan file's constraints, the shardings that its state must keep, and its own options."""
    graph = checked(with_group_barriers(checked(graph)))
    given = state_constraints(graph, captured.variables, options.devices)
    if options.load_from:
        graph, given = options.load_from.apply(graph, captured.graph, given, options.devices)
    own = options.layout
    if (
        (saved := given.layout)
        and graph.has_backward_pass
        and not own.pins_sharding
        and options.strategy == "auto"
    ):
        options = options._replace(
            layout=saved._replace(stages=own.stages, recompute=own.recompute or saved.recompute)
        )
    state, options = _with_stages(graph, given, options)
    if options.shards_optimizer:
        options = options._replace(sharded_state=optimizer_state(graph, captured.variables))
    return graph, state, options


def _may_accumulate(graph: Graph) -> bool:
    return graph.has_backward_pass and bool(graph.inputs) and not loop_of(graph)


def _joint_graph(
    function: Callable[..., Any], arguments: Arguments, options: Options
) -> tuple[Captured, Graph]:
    """The simplified joint forward and backward graph, with its micro-batch loop if it has one or is to get one."""
    types = [peek(tensor).type for tensor in inputs_of(arguments)]
    micro_batches = options.micro_batches or 1
    try:
        captured = capture(function, *arguments, types)
        graph = phased(checked(simplify(checked(captured.graph))))
    except CannotLoop as reason:
        _warn(f"the micro-batches are compiled one by one, and all are in memory at once, because {reason}")
        with unrolling():
            captured = capture(function, *arguments, types)
        return captured, simplify(captured.graph)
    if micro_batches > 1 and _may_accumulate(graph):
        try:
            return captured, in_micro_batches(graph, micro_batches)
        except CannotLoop as reason:
            _warn(f"grad_accumulation_step={micro_batches} has no effect on this step, because {reason}")
    return captured, graph


def _with_stages(graph: Graph, given: StateConstraints, options: Options) -> tuple[Shardings, Options]:
    """The required state shardings, and the options with this graph's stages. Placed Parameters take precedence."""
    if given.stages > 1:
        schedule = ScheduleRequest(options.schedule.name or given.schedule)
        options = options._replace(owner_stages=given.owner_stages, schedule=schedule)
        return given.shardings, options.with_stages(given.stages)
    is_open = graph.has_backward_pass and not given.holds_weights(graph)
    if options.stages is None:
        may_be_staged = is_open and options.strategy == "auto" and loop_of(graph) is not None
    else:
        may_be_staged = options.stages > 1 and (is_open or any(node.tags.stage for node in graph.nodes))
    if may_be_staged:
        if options.stages is None and len(counts := options.layout.stage_counts(options.devices)) == 1:
            options = options.with_stages(*counts)
        return (None,) * len(graph.state), options
    return given.shardings, options.with_stages(1)


def _warn(message: str) -> None:
    warnings.warn_explicit(message, UserWarning, *user_line())


class CompiledFunction:
    """A function with its compiled steps: one for each signature and each state of its guards."""

    def __init__(self, function: Callable[..., Any], name: str) -> None:
        self.function, self.name = function, name
        self.needs_data = False
        """Set by the caller on finding a data-dependent shape, which means that the function can't be compiled."""
        self.latest: CompiledStep | None = None
        self._steps = StepCache()
        """The compiled steps, by global signature."""
        self._calls: dict[Hashable, BoundCall] = {}
        """The latest bound call for each of this rank's local signatures."""
        self._decisions: Decisions = {}

    def compile(
        self, arguments: Arguments, options: Options, runs: bool = False
    ) -> tuple[CompiledStep, bool]:
        """The program for arguments of their global shapes, and whether it is new. Nothing runs."""
        shardings = input_shardings(list(map(peek, inputs_of(arguments))), options)
        if step := self._find(arguments, shardings, options):
            return step, False
        step = self._add(arguments, shardings, options, functools.partial(plan_alone, runs=runs))
        step.is_planned_alone = True
        return step, True

    def run(self, arguments: Arguments, options: Options) -> Any:
        call, inputs = self.prepared(arguments, options)
        return call.run(inputs)

    def prepared(self, arguments: Arguments, options: Options) -> tuple[BoundCall, Sequence[Variable]]:
        """The bound call and its inputs. On several ranks, all must then run it."""
        inputs, own_signature = inputs_and_signature(arguments)
        key = own_signature, options, options.devices > 1 and tuple(map(arrival_of, inputs))
        call = self._calls.get(key)
        if call is None or not call.is_ready(inputs):
            prepare = self._prepare_together if options.devices > 1 else self._prepare_alone
            call = prepare(arguments, inputs, options)
            self._keep(key, call)
        self._steps.touch(call.step)
        return call, inputs

    def _keep(self, key: Hashable, call: BoundCall) -> None:
        self._steps.touch(call.step)
        self._steps.unload_oldest()
        self._calls.pop(key, None)
        self._calls[key] = call
        if len(self._calls) > _CALLS_KEPT:
            del self._calls[next(iter(self._calls))]

    def _prepare_alone(self, arguments: Arguments, inputs: Sequence[Variable], options: Options) -> BoundCall:
        """Prepare a call whose graph is this rank's own, though it may have explicit collectives."""
        step, _ = self.compile(arguments, options, runs=True)
        if options.parameter_broadcast:
            consistency.broadcast_once(step.captured.variables, options)
        fingerprint = 0
        if step.collectives:
            require_launch(options.ranks, options.rank)
            fingerprint = consistency.require_same_collectives(self._activity(options), step.collectives)
        if fingerprint and options.is_replica:
            replicas.require_equal(self._activity(options), step, options.parameter_broadcast)
        return BoundCall(self.name, step, [None] * len(inputs), fingerprint)

    def _prepare_together(
        self, arguments: Arguments, inputs: Sequence[Variable], options: Options
    ) -> BoundCall:
        require_launch(options.ranks, options.rank)
        refuse_row_counts(arguments)
        activity, own = self._activity(options), list(map(peek, inputs))
        whole, arrivals = global_inputs(activity, own, options, self._decisions)
        shardings = input_shardings(whole, options)
        remaining = iter(whole)
        arguments = map_leaves(
            lambda leaf: leaf if leaf._persistent else leaf._stand_in(next(remaining)), arguments
        )

        step = self._find(arguments, shardings, options)
        fingerprint = step.fingerprint + step.is_planned_alone if step else None
        if not consistency.all_have(activity, fingerprint) or step is None:
            step = self._add(
                arguments, shardings, options, functools.partial(plan_together, activity), activity
            )
        elif step.is_planned_alone:
            add_overlap(activity, step, options)
        consistency.require_same_inputs(activity, own, [arrival is None for arrival in arrivals])
        consistency.unify_state(
            activity, step.captured.variables, step.unplaced(), options.parameter_broadcast
        )
        replicas.watch_updates(step)
        return BoundCall(self.name, step, arrivals, consistency.new_fingerprint())

    def _activity(self, options: Options) -> str:
        """The description for the ranks' barrier. It names the back end, since different ones can't communicate."""
        device = options.runs_on
        where = " on a GPU" if device.is_gpu else " in PyTorch" if device.backend == "torch" else ""
        return f"began a step of {self.name}{where}"

    def _find(self, arguments: Arguments, shardings: Shardings, options: Options) -> CompiledStep | None:
        versions = self._steps.versions((signature(arguments), shardings, options))
        return next((step for step in versions if step.captured.is_current() and step.fits_state()), None)

    def _add(
        self,
        arguments: Arguments,
        shardings: Shardings,
        options: Options,
        plan_and_lower: PlanAndLower,
        activity: str | None = None,
    ) -> CompiledStep:
        step = self.latest = compile_function(
            self.function, arguments, shardings, options, plan_and_lower, activity
        )
        self._steps.add((signature(arguments), shardings, options), step)
        self._calls = {key: call for key, call in self._calls.items() if call.step in self._steps}
        return step
