"""Device meshes, and the shardings that a user states on one."""

import itertools
import math
from collections.abc import Iterable
from typing import NamedTuple


class Mesh(NamedTuple):
    """The ranks as an array of `shape`."""

    shape: tuple[int, ...]
    ranks: tuple[int, ...] = ()
    """The ranks in the array's row-major order. Empty if they are in their own order."""
    names: tuple[str, ...] = ()
    """The axes' names, in a mesh of the user's."""

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def extent(self, axes: Iterable[int]) -> int:
        count = 1
        for axis in axes:  # several times as quick as math.prod, which matters to the search
            count *= self.shape[axis]
        return count

    def stride(self, axis: int) -> int:
        return math.prod(self.shape[axis + 1 :])

    def coordinate(self, rank: int, axis: int) -> int:
        return self._position(rank) // self.stride(axis) % self.shape[axis]

    def group(self, rank: int, *axes: int) -> tuple[int, ...]:
        """The ranks that differ from `rank` only along `axes`, itself included. The last axis varies fastest."""
        found = [self._position(rank)]
        for axis in axes:
            stride, own = self.stride(axis), self.coordinate(rank, axis)
            found = [other + (index - own) * stride for other in found for index in range(self.shape[axis])]
        return tuple(self.ranks[position] for position in found) if self.ranks else tuple(found)

    def parts_in(self, finer: "Mesh") -> list[range] | None:
        """For each axis, the axes of `finer` that it falls into. None if `finer` doesn't refine this mesh."""
        before = [finer.extent(range(axis)) for axis in range(len(finer.shape) + 1)]
        edges = [self.extent(range(axis)) for axis in range(len(self.shape) + 1)]
        if self.size != finer.size or self.ranks != finer.ranks or not set(edges) <= set(before):
            return None
        return [range(before.index(start), before.index(stop)) for start, stop in itertools.pairwise(edges)]

    def _position(self, rank: int) -> int:
        return self.ranks.index(rank) if self.ranks else rank


class SubAxis(NamedTuple):
    """A mesh axis in terms that hold on every mesh that has it, as one axis or several: Shardy's sub-axis."""

    before: int
    """The product of the sizes of the axes before it."""
    size: int


def resolve(sub_axes: Iterable[SubAxis], shape: tuple[int, ...]) -> tuple[int, ...] | None:
    """The axes that make up these sub-axes, in their order, on a mesh of `shape`. None if it lacks one."""
    edges = [math.prod(shape[:axis]) for axis in range(len(shape) + 1)]
    axes: list[int] = []
    for before, size in sub_axes:
        if before not in edges or before * size not in edges:
            return None
        axes += range(edges.index(before), edges.index(before * size))
    return tuple(axes)


class NamedSharding(NamedTuple):
    """A user's sharding: a mesh, and for each dimension of a tensor the axes that shard it, the major one first."""

    mesh: Mesh
    axes: tuple[tuple[int, ...], ...]

    @property
    def slices(self) -> tuple[int, ...]:
        return tuple(map(self.mesh.extent, self.axes))

    @property
    def sub_axes(self) -> tuple[tuple[SubAxis, ...], ...]:
        """Those of each dimension, with neighbours merged, so that equal blocks are described alike."""

        def merged(axes: Iterable[int]) -> tuple[SubAxis, ...]:
            found: list[SubAxis] = []
            for axis in axes:
                before, size = self.mesh.extent(range(axis)), self.mesh.shape[axis]
                if found and math.prod(found[-1]) == before:
                    found[-1] = SubAxis(found[-1].before, found[-1].size * size)
                elif size > 1:
                    found.append(SubAxis(before, size))
            return tuple(found)

        return tuple(map(merged, self.axes))

    def __str__(self) -> str:
        names = self.mesh.names or tuple(map(str, range(len(self.mesh.shape))))
        mesh = ", ".join(f"{name}={size}" for name, size in zip(names, self.mesh.shape, strict=True))
        dimensions = ("*".join(names[axis] for axis in axes) or "None" for axes in self.axes)
        return f"({', '.join(dimensions)}) of the mesh ({mesh})"
