"""A compiled function on this rank: what each stage made of it, and its ties to memory and Parameters."""

import functools
import operator
import statistics
import weakref
from collections.abc import Iterator, Sequence

import numpy as np

from ..backend.cpu.collectives.mpi import bind_collective
from ..backend.cpu.executable import Executable
from ..backend.cpu.lowering import Program
from ..capture.state import Variable
from ..capture.tracing import Captured
from ..distributed.world import fingerprint_of
from ..ir.graph import Graph, Node, Value
from ..ir.primitives.collective import Collective
from ..passes.loop_phases import unrolled
from ..planner.pipeline.plan import ENDS, AnyPlan, Pipeline, StateConstraints
from ..report.pipeline import report_of
from ..report.text import Report
from ..sharding.sharding import Sharding
from . import fingerprints
from .channels import Channels, StagedPlacement, placements, with_all_ends
from .eager_collectives import bind_explicit
from .shards import Placement, is_placed, place, state_shard

Shardings = tuple[Sharding | None, ...]
"""None leaves a sharding to the search."""

_value_of = operator.attrgetter("_value")  # `peek` outside any graph, but fast enough for every step


def state_constraints(graph: Graph, variables: Sequence[Variable], devices: int) -> StateConstraints:
    """Training heeds only what training chose. Of Parameters in different pipelines, those in the commonest count."""
    trains = graph.has_backward_pass
    placed = [
        shard.placement
        if shard and len(shard.placement.regions) == devices and (shard.is_settled or not trains)
        else None
        for shard in map(state_shard, variables)
    ]
    counts = [len(each.by_stage) for each in placed if isinstance(each, StagedPlacement)]
    if not counts:
        return StateConstraints(tuple(each.sharding if each else None for each in placed))
    stages = statistics.mode(counts)
    staged = [
        each if isinstance(each, StagedPlacement) and len(each.by_stage) == stages else None
        for each in placed
    ]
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
    """It has no memory and no machine code before `bind`, so compiling alone can stop at one."""

    def __init__(self, captured: Captured, plan: AnyPlan, program: Program, device: int) -> None:
        """For a pipeline, `plan` is then that of this rank's stage, and `graph` still the whole one."""
        self.captured, self.whole_plan = captured, plan
        self.pipeline = plan if isinstance(plan, Pipeline) else None
        if isinstance(plan, Pipeline):
            self.graph, self.plan = plan.split.graph, plan.plan(device // plan.ranks_per_stage)
            self.inputs, self.state, self.outputs = (placements(plan, end, device) for end in ENDS)
            self.program = with_all_ends(program, plan, self.inputs, self.state, self.outputs, device=device)
        else:
            self.graph, self.plan, self.program = plan.graph, plan, program
            shardings = plan.as_fed.input_shardings, plan.state_shardings, plan.output_shardings
            self.inputs, self.state, self.outputs = (
                [
                    Placement(value.type, sharding, device)
                    for value, sharding in zip(getattr(self.graph, end), own, strict=True)
                ]
                for end, own in zip(ENDS, shardings, strict=True)
            )
        self._post = self.pipeline and Channels(self.pipeline, device)
        self.executable: Executable | None = None
        self._held: list[Value] | None = None
        self._arrays: list[np.ndarray] = []

    @functools.cached_property
    def token(self) -> int:
        """The same on ranks that have the same graph and plan."""
        return fingerprint_of(
            fingerprints.of_nodes(self.graph), self.whole_plan.to_choices() | {"search_seconds": 0}
        )

    @functools.cached_property
    def report(self) -> Report:
        return report_of(self.whole_plan)

    @functools.cached_property
    def plain_graph(self) -> Graph:
        """The graph without its loop over micro-batches, for the reference kernels."""
        return unrolled(self.graph)

    @functools.cached_property
    def collectives(self) -> list[Node]:
        """Those that the graph had before it was partitioned."""
        return list(_collectives(self.graph))

    def fits_state(self) -> bool:
        """Whether its plan has the shardings that other graphs have by now chosen for its Parameters."""
        stages = len(self.pipeline.representatives) if self.pipeline else 1
        given = state_constraints(self.graph, self.captured.variables, stages * self.plan.mesh.size)
        if given.stages != stages:
            return given.stages == 1
        owner_stages = [own.owner_stage if isinstance(own, StagedPlacement) else None for own in self.state]
        return all(
            owner_stage in (None, own)
            for owner_stage, own in zip(given.owner_stages, owner_stages, strict=False)
        ) and all(
            sharding is None or sharding.on(own.sharding.mesh, own.type.shape) == own.sharding
            for sharding, own in zip(given.shardings, self.state, strict=True)
        )

    def unplaced(self) -> list[bool]:
        """Which Parameters `bind` has to fill."""
        return [not is_placed(*pair) for pair in zip(self.captured.variables, self.state, strict=True)]

    def bind(self) -> None:
        """Put each Parameter where the program expects it, and make ready to run."""
        variables = self.captured.variables
        shards = [place(*pair) for pair in zip(variables, self.state, strict=True)]
        if self.executable is None:
            trains = self.graph.has_backward_pass
            for shard in shards:
                shard.is_settled |= trains
                shard.releases = [
                    weakref.WeakMethod(self._release),
                    *(each for each in shard.releases if each()),
                ]
            bind = self._post.bind if self._post else bind_explicit if self.collectives else bind_collective
            self.executable = Executable(self.program, bind)
        self._held, self._arrays = list(map(_value_of, variables)), [shard.array for shard in shards]

    def is_bound(self) -> bool:
        """Whether its Parameters are as `bind` left them, but for what programs have done to them since."""
        return list(map(_value_of, self.captured.variables)) == self._held

    def run(
        self, inputs: Sequence[np.ndarray], state: Sequence[np.ndarray] | None = None
    ) -> list[np.ndarray]:
        """It updates `state`, which by default is this rank's shards of the Parameters."""
        assert self.executable is not None
        outputs = self.executable.run(inputs, self._arrays if state is None else state)
        if self._post:
            self._post.flush()
        return outputs

    def _release(self) -> None:
        self.executable, self._held, self._arrays = None, None, []
