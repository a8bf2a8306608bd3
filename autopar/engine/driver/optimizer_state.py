"""Sharding the optimizer's state as far as it goes, whether or not that is the fastest."""

from collections.abc import Sequence

from ..capture.state import Variable
from ..ir.graph import Graph
from ..ir.types import Shape
from ..ir.uses import Pass, uses
from ..sharding.plan import ShardingPlan
from ..sharding.sharding import Sharding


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
            all(use.in_pass is Pass.UPDATE for use in readers[value])
            if trains
            else not getattr(variable, "requires_grad", True)
        )
    )


def fully_sharded(
    plan: ShardingPlan, given: Sequence[Sharding | None], places: Sequence[int]
) -> tuple[Sharding | None, ...]:
    """`given`, and for the state at `places` the plan's shardings, cut along every axis on which they are copied."""
    shardings = list(given)
    for place in places:
        shardings[place] = given[place] or _without_copies(
            plan.state_shardings[place], plan.graph.state[place].shape
        )
    return tuple(shardings)


def _without_copies(sharding: Sharding, shape: Shape) -> Sharding:
    for axis, count in enumerate(sharding.mesh.shape):
        if sharding.dimension(axis) is None:
            left = [size // slices for size, slices in zip(shape, sharding.slices, strict=True)]
            even = [dimension for dimension, size in enumerate(left) if size and size % count == 0]
            dimension = even[0] if even else left.index(max(left))
            sharding = sharding.split(shape, dimension, axis, sharding.dims[dimension].block_size)
    return sharding
