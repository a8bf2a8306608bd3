"""Sharding the optimizer's state as far as it goes, whether or not that is the fastest."""

from collections.abc import Sequence

from ..capture.state import Variable
from ..ir.graph import Graph
from ..ir.types import Shape
from ..planner import Layout, Plan
from ..planner.uses import Pass, uses


def optimizer_state(graph: Graph, variables: Sequence[Variable]) -> tuple[int, ...]:
    """The places of the state that only the update reads, but for Parameters with `parallel_optimizer=False`."""
    readers, trains = uses(graph), graph.has_backward_pass
    return tuple(
        place
        for place, (value, variable) in enumerate(zip(graph.state, variables, strict=True))
        if graph.updates[place] is not value
        and value.type.size > 1
        and getattr(variable, "parallel_optimizer", False)
        # An optimizer that is called by itself is a graph with no passes to tell apart.
        and (
            all(use.during is Pass.UPDATE for use in readers[value])
            if trains
            else not getattr(variable, "requires_grad", True)
        )
    )


def fully_sharded(
    plan: Plan, given: Sequence[Layout | None], places: Sequence[int]
) -> tuple[Layout | None, ...]:
    """`given`, and for the state at `places` the plan's layouts, cut along every axis on which they are copied."""
    layouts = list(given)
    for place in places:
        layouts[place] = given[place] or _without_copies(
            plan.state_layouts[place], plan.graph.state[place].shape
        )
    return tuple(layouts)


def _without_copies(layout: Layout, shape: Shape) -> Layout:
    for axis, count in enumerate(layout.mesh.shape):
        if layout.dimension(axis) is None:
            left = [size // slices for size, slices in zip(shape, layout.slices, strict=True)]
            even = [dimension for dimension, size in enumerate(left) if size and size % count == 0]
            dimension = even[0] if even else left.index(max(left))
            layout = layout.split(shape, dimension, axis, layout.cuts[dimension].granule)
    return layout
