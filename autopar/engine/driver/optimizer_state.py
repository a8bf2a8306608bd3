"""Optimizer-state sharding (ZeRO stage 1) on request, whether or not it is the fastest."""

from collections.abc import Sequence

from ..capture.state import Variable
from ..ir.graph import Graph
from ..ir.masters import masters
from ..ir.types import Shape
from ..ir.uses import Pass, uses
from ..sharding.plan import ShardingPlan
from ..sharding.sharding import Sharding


def optimizer_state(graph: Graph, variables: Sequence[Variable]) -> tuple[int, ...]:
    """The indices of the master weights and of the state that only the update reads.

    Parameters with `parallel_optimizer=False` are left out.
    """
    consumers, trains = uses(graph), graph.has_backward_pass
    return tuple(
        index
        for index, (value, variable) in enumerate(zip(graph.state, variables, strict=True))
        if graph.updates[index] is not value
        and value.type.size > 1
        and getattr(variable, "parallel_optimizer", False)
        # An optimizer that is called by itself is a graph with no passes to tell apart.
        and (
            value in masters(graph) or all(use.in_pass is Pass.UPDATE for use in consumers[value])
            if trains
            else not getattr(variable, "requires_grad", True)
        )
    )


def fully_sharded(
    plan: ShardingPlan, given: Sequence[Sharding | None], indices: Sequence[int]
) -> tuple[Sharding | None, ...]:
    """`given`, with the plan's shardings for the state at `indices`, sharded over every axis that replicated it."""
    shardings = list(given)
    for index in indices:
        shardings[index] = given[index] or _without_replication(
            plan.state_shardings[index], plan.graph.state[index].shape
        )
    return tuple(shardings)


def _without_replication(sharding: Sharding, shape: Shape) -> Sharding:
    for axis, count in enumerate(sharding.mesh.shape):
        if sharding.dimension(axis) is None:
            left = [size // slices for size, slices in zip(shape, sharding.slices, strict=True)]
            even = [dimension for dimension, size in enumerate(left) if size and size % count == 0]
            dimension = even[0] if even else left.index(max(left))
            sharding = sharding.split(shape, dimension, axis, sharding.dims[dimension].block_size)
    return sharding
