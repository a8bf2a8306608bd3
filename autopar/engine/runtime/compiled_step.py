"""A compiled function on this rank: its graph, plan and program, and their binding to memory and Parameters."""

import functools
import operator
import statistics
import weakref
from collections.abc import Callable, Iterator, Sequence

from ..backend.base import Backend, DeviceArray, Executable, Program
from ..capture.state import Variable
from ..capture.tracing import Captured
from ..distributed.world import fingerprint_of
from ..ir.graph import Graph, Node, Value
from ..ir.primitives.collective import Collective
from ..planner.pipeline.plan import ENDS, Plan, StateConstraints
from ..report.pipeline import report_of
from ..report.text import Report
from ..sharding.sharding import Sharding
from ..spmd.schedule import Action
from . import fingerprints
from .channels import PipelineChannels
from .placements import placements
from .shards import is_placed, place, state_shard

Shardings = tuple[Sharding | None, ...]
"""None leaves a sharding to the search."""

_value_of = operator.attrgetter("_value")  # `peek` outside any graph, but fast enough for every step


def state_constraints(graph: Graph, variables: Sequence[Variable], devices: int) -> StateConstraints:
    """The shardings that the Parameters already have, and that this graph must keep.

    A training graph ignores those that inference graphs chose. Of Parameters in pipelines of different lengths, only
    those in the commonest count.
    """
    trains = graph.has_backward_pass
    placed = [
        shard.placement
        if shard and len(shard.placement.regions) == devices and (shard.is_settled or not trains)
        else None
        for shard in map(state_shard, variables)
    ]
    counts = [len(each.by_stage) for each in placed if each and each.by_stage]
    if not counts:
        return StateConstraints(tuple(each.sharding if each else None for each in placed))
    stages = statistics.mode(counts)
    staged = [each if each and len(each.by_stage) == stages else None for each in placed]
    return StateConstraints(
        tuple(each.sharding if each else None for each in staged),
        stages,
        tuple(each.owner_stage if each else None for each in staged),
    )


def _collectives(graph: Graph) -> Iterator[Node]:
    for node in graph.nodes:
        if isinstance(node.primitive, Collective):
            yield node
        for body in node.primitive.bodies.values():
            yield from _collectives(body)


class CompiledStep:
    """A function's plan and this rank's program. It has no memory and no machine code before `bind`."""

    def __init__(
        self, captured: Captured, plan: Plan, lower: Callable[[], Program], rank: int, backend: Backend
    ) -> None:
        self.captured, self.plan, self.graph, self.rank, self.backend = (
            captured,
            plan,
            plan.graph,
            rank,
            backend,
        )
        self._lower = lower
        stage = plan.stage_of(rank)
        self.stage_plan, self._stage = plan.stage_plan(stage), plan.split.stages[stage]
        self.inputs, self.state, self.outputs = (placements(plan, end, rank) for end in ENDS)
        self.is_planned_alone = False
        """Whether this rank planned it without the others, so that its program overlaps no collective yet."""
        self.executable: Executable | None = None
        self._channels: PipelineChannels | None = None
        self._held: list[Value] | None = None
        self._arrays: list[DeviceArray] = []

    @functools.cached_property
    def program(self) -> Program:
        program = self._lower()
        del self._lower  # which holds the programs of the plans that lost
        return program

    @functools.cached_property
    def _actions(self) -> list[Action]:
        actions = self.plan.actions[self.plan.stage_of(self.rank)]
        return [action for action in actions if action.part in self.program.parts]

    @functools.cached_property
    def fingerprint(self) -> int:
        """A hash of the graph and the plan, for ranks to compare."""
        return fingerprint_of(
            fingerprints.of_nodes(self.graph), self.plan.to_choices() | {"search_seconds": 0}
        )

    @functools.cached_property
    def report(self) -> Report:
        return report_of(self.plan)

    @functools.cached_property
    def collectives(self) -> list[Node]:
        """The user's explicit collectives: those that the graph had before partitioning."""
        return list(_collectives(self.graph))

    def fits_state(self) -> bool:
        """Whether its plan has the shardings that other graphs have by now chosen for its Parameters."""
        given = state_constraints(self.graph, self.captured.variables, self.plan.devices)
        if given.stages != self.plan.stage_count:
            return given.stages == 1
        return all(
            owner_stage in (None, own.owner_stage)
            for owner_stage, own in zip(given.owner_stages, self.state, strict=False)
        ) and all(
            sharding is None or sharding.on(own.sharding.mesh, own.type.shape) == own.sharding
            for sharding, own in zip(given.shardings, self.state, strict=True)
        )

    def unplaced(self) -> list[bool]:
        """Which Parameters `bind` has to fill."""
        return [
            not is_placed(*pair, self.backend)
            for pair in zip(self.captured.variables, self.state, strict=True)
        ]

    def bind(self) -> None:
        """Shard each Parameter as the program expects it, and load the executable."""
        variables = self.captured.variables
        shards = [place(*pair, self.backend) for pair in zip(variables, self.state, strict=True)]
        if self.executable is None:
            trains = self.graph.has_backward_pass
            for shard in shards:
                shard.is_settled |= trains
                shard.releases = [
                    weakref.WeakMethod(self.release),
                    *(each for each in shard.releases if each()),
                ]
            if self.plan.split.channels:
                self._channels = PipelineChannels(self.plan, self.rank, self.backend)
            self.executable = self.backend.load(self.program, self._channels)
        self._held, self._arrays = list(map(_value_of, variables)), [shard.array for shard in shards]

    def is_bound(self) -> bool:
        """Whether the Parameters are as `bind` left them, apart from programs' in-place updates."""
        return list(map(_value_of, self.captured.variables)) == self._held

    def run(
        self, inputs: Sequence[DeviceArray], state: Sequence[DeviceArray] | None = None
    ) -> list[DeviceArray]:
        """Run one step on this rank's shards. Updates `state`, which by default is the Parameters' shards."""
        assert self.executable is not None
        state, stage = self._arrays if state is None else state, self._stage
        if self.plan.stage_count == 1:
            return self.executable.run(inputs, state, self._actions)
        own = [inputs[index] for index in stage.inputs], [state[index] for index in stage.state]
        outputs = dict(zip(stage.outputs, self.executable.run(*own, self._actions), strict=True))
        if self._channels:
            self._channels.flush()
        return [
            outputs[index] if index in outputs else self.backend.empty(placement.local_type)
            for index, placement in enumerate(self.outputs)
        ]

    def release(self) -> None:
        self.executable, self._channels, self._held, self._arrays = None, None, None, []
