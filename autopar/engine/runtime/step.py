"""A compiled function on this rank: what each stage made of it, and its ties to memory and Parameters."""

import functools
import operator
import weakref
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from ..capture.state import Variable
from ..capture.tracing import Captured
from ..ir.graph import Graph, Node, Value
from ..ir.primitives.collective import Collective
from ..lowering import Program
from ..planner import FittedPlan, Layout
from . import fingerprints
from .collectives import bind_collective
from .executable import Executable
from .explicit import bind_explicit
from .shards import Placement, is_placed, place, state_shard
from .world import token_of

Layouts = tuple[Layout | None, ...]
"""None leaves a layout to the search."""

_value_of = operator.attrgetter("_value")  # `peek` outside any graph, but fast enough for every step


def binding_layouts(graph: Graph, variables: Sequence[Variable], devices: int) -> Layouts:
    """The layouts that a graph must take its Parameters in. Training heeds only what training chose."""
    trains = graph.has_backward_pass
    return tuple(
        shard.placement.layout
        if shard and shard.placement.layout.mesh.size == devices and (shard.is_settled or not trains)
        else None
        for shard in map(state_shard, variables)
    )


def _collectives(graph: Graph) -> Iterator[Node]:
    for node in graph.nodes:
        if isinstance(node.primitive, Collective):
            yield node
        for body in node.primitive.bodies.values():
            yield from _collectives(body)


class Step:
    """It has no memory and no machine code before `bind`, so compiling alone can stop at one."""

    def __init__(self, captured: Captured, plan: FittedPlan, program: Program, device: int) -> None:
        self.captured, self.graph, self.plan, self.program = captured, plan.graph, plan, program

        def placements(values: Sequence[Value], layouts: Sequence[Layout]) -> list[Placement]:
            return [
                Placement(value.type, layout, device) for value, layout in zip(values, layouts, strict=True)
            ]

        self.inputs = placements(self.graph.inputs, plan.as_fed.input_layouts)
        self.state = placements(self.graph.state, plan.state_layouts)
        self.outputs = placements(self.graph.outputs, plan.output_layouts)
        self.executable: Executable | None = None
        self._held: list[Value] | None = None
        self._arrays: list[np.ndarray] = []

    @functools.cached_property
    def token(self) -> int:
        """The same on ranks that have the same graph and plan."""
        return token_of(fingerprints.of_nodes(self.graph), replace(self.plan, search_seconds=0).to_choices())

    @functools.cached_property
    def collectives(self) -> list[Node]:
        """Those that the graph had before it was partitioned."""
        return list(_collectives(self.graph))

    def fits_state(self) -> bool:
        """Whether its plan has the layouts that other graphs have by now chosen for its Parameters."""
        layouts = binding_layouts(self.graph, self.captured.variables, self.plan.mesh.size)
        return all(
            layout is None or layout.on(self.plan.mesh, own.type.shape) == own.layout
            for layout, own in zip(layouts, self.state, strict=True)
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
            self.executable = Executable(self.program, bind_explicit if self.collectives else bind_collective)
        self._held, self._arrays = list(map(_value_of, variables)), [shard.array for shard in shards]

    def is_bound(self) -> bool:
        """Whether its Parameters are as `bind` left them, but for what programs have done to them since."""
        return list(map(_value_of, self.captured.variables)) == self._held

    def run(self, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
        assert self.executable is not None
        return self.executable.run(inputs, self._arrays)

    def _release(self) -> None:
        self.executable, self._held, self._arrays = None, None, []
