"""The shapes of mesh that the search tries."""

import itertools
from collections.abc import Collection, Iterator

from .constraints import ConstraintError
from .layout import ParallelLayout, divisors
from .sharding import Mesh
from .strategies import OpFactor, constrained_assignments

FREE_AXES = 2
"""The most axes of a mesh on which any axis may do anything, unless sharding constraints need more."""
MOST_AXES = 4
"""The most axes of a mesh whose axes have roles."""


def named_mesh(layout: ParallelLayout, ranks: tuple[int, ...] = ()) -> Mesh:
    """A stage's mesh, with tensor parallelism between neighbouring ranks. The experts' axis is a part of the data's."""
    data, tensor, context, expert = (degree or 1 for degree in layout[:4])
    sizes = {"data": data // expert, "expert": expert, "context": context, "tensor": tensor}
    names = tuple(name for name, size in sizes.items() if size > 1)
    return Mesh(tuple(map(sizes.__getitem__, names)), ranks, names)


def meshes(
    devices: int,
    constraints: Collection[tuple[OpFactor, ...]],
    settled: Collection[Mesh],
    ranks: tuple[int, ...] | None = None,
) -> list[Mesh]:
    """The meshes on which all sharding constraints can be met, the fewest axes first.

    Parameters that are `settled` on a mesh keep the graph on it, or on its coarsest refinement that meets them.
    `ranks` is the order of the ranks, if the constraints fix it.
    """
    if ranks is None:
        ranks = max((mesh.ranks for mesh in settled), default=())
    settled = [mesh for mesh in settled if mesh.ranks == ranks]
    found: list[Mesh] = []
    for axes in range(1, devices.bit_length()):
        suiting = [
            mesh
            for mesh in (Mesh(shape, ranks) for shape in _shapes(devices, axes))
            if all(other.parts_in(mesh) for other in settled)
            and all(next(constrained_assignments(factors, mesh.shape), None) for factors in constraints)
        ]
        if axes > FREE_AXES and suiting:
            return [
                max(suiting, key=lambda mesh: sum(_is_in_order(factors, mesh) for factors in constraints))
            ]
        found += suiting
        if found and (settled or axes == FREE_AXES):
            break
    if not found and not settled:
        raise ConstraintError(f"no mesh of {devices} devices meets all the sharding constraints")
    return found or meshes(devices, constraints, (), ranks)


def _shapes(devices: int, axes: int) -> Iterator[tuple[int, ...]]:
    if axes == 1:
        yield (devices,)
        return
    for first in reversed(divisors(devices)[1:-1]):
        yield from ((first, *rest) for rest in _shapes(devices // first, axes - 1))


def _is_in_order(factors: tuple[OpFactor, ...], mesh: Mesh) -> bool:
    """Whether each factor can have neighbouring mesh axes, in the order of the factors."""
    assignment = next(constrained_assignments(factors, mesh.shape))
    return tuple(factor for factor, _ in itertools.groupby(filter(None, assignment))) == factors
