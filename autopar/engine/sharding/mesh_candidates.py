"""The shapes of mesh that the search tries."""

import itertools
from collections.abc import Collection, Iterator

from .constraints import ConstraintError
from .sharding import Mesh
from .strategies import OpFactor, pinned_assignments

FREE_AXES = 2
"""A mesh has more axes than this only if pins need them."""


def meshes(devices: int, pins: Collection[tuple[OpFactor, ...]], settled: Collection[Mesh]) -> list[Mesh]:
    """Those on which every op's pinned loops can be cut, the fewest axes first.

    Parameters that are `settled` on a mesh keep the graph on it, or on its coarsest refinement that suits the pins.
    """
    found: list[Mesh] = []
    for axes in range(1, devices.bit_length()):
        suiting = [
            mesh
            for mesh in map(Mesh, _shapes(devices, axes))
            if all(other.parts_in(mesh) for other in settled)
            and all(next(pinned_assignments(loops, mesh.shape), None) for loops in pins)
        ]
        if axes > FREE_AXES and suiting:
            return [max(suiting, key=lambda mesh: sum(_is_in_order(loops, mesh) for loops in pins))]
        found += suiting
        if found and (settled or axes == FREE_AXES):
            break
    if not found and not settled:
        raise ConstraintError(f"no mesh of {devices} devices meets all the sharding constraints")
    return found or meshes(devices, pins, ())


def _shapes(devices: int, axes: int) -> Iterator[tuple[int, ...]]:
    if axes == 1:
        yield (devices,)
        return
    for first in range(devices // 2, 1, -1):
        if devices % first == 0:
            yield from ((first, *rest) for rest in _shapes(devices // first, axes - 1))


def _is_in_order(loops: tuple[OpFactor, ...], mesh: Mesh) -> bool:
    """Whether each loop can have neighbouring axes, in the order of the loops."""
    assignment = next(pinned_assignments(loops, mesh.shape))
    return tuple(loop for loop, _ in itertools.groupby(filter(None, assignment))) == loops
