"""Ranks arranged in a mesh, and the ways in which they can hold one tensor between them."""

import functools
import math
from collections.abc import Iterable
from typing import NamedTuple

from ..ir.factors import Combine
from ..ir.types import Region, Shape, TensorType, region_shape


class Mesh(NamedTuple):
    """The ranks as an array of `shape`, numbered in row-major order."""

    shape: tuple[int, ...]

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def extent(self, axes: Iterable[int]) -> int:
        return math.prod(self.shape[axis] for axis in axes)

    def stride(self, axis: int) -> int:
        return math.prod(self.shape[axis + 1 :])

    def coordinate(self, rank: int, axis: int) -> int:
        return rank // self.stride(axis) % self.shape[axis]

    def group(self, rank: int, axis: int) -> tuple[int, ...]:
        """The ranks that differ from `rank` only along `axis`, itself included."""
        stride = self.stride(axis)
        first = rank - self.coordinate(rank, axis) * stride
        return tuple(range(first, first + self.shape[axis] * stride, stride))


class Cut(NamedTuple):
    """How one dimension is divided: by each of the mesh's `axes` in turn, between runs of `granule` elements."""

    axes: tuple[int, ...] = ()
    granule: int = 1

    def span(self, size: int, mesh: Mesh, rank: int) -> range:
        """As in `numpy.array_split`, the first parts get one granule more, and the last may get none."""
        start, length = 0, size // self.granule
        for axis in self.axes:
            index = mesh.coordinate(rank, axis)
            each, extra = divmod(length, mesh.shape[axis])
            start, length = start + index * each + min(index, extra), each + (index < extra)
        return range(start * self.granule, (start + length) * self.granule)


class Layout(NamedTuple):
    """Along each mesh axis a tensor is cut in one dimension, or partial, or else copied.

    Start from `Layout.replicated` and use `split`, so that layouts which cut alike are equal.
    """

    mesh: Mesh
    cuts: tuple[Cut, ...]
    partial: tuple[int, ...] = ()
    """The mesh axes along which the ranks' blocks have yet to be combined."""
    combine: Combine = "sum"

    @staticmethod
    @functools.cache
    def replicated(mesh: Mesh, ndim: int) -> "Layout":
        return Layout(mesh, (Cut(),) * ndim)

    def split(self, shape: Shape, dimension: int, axis: int = 0, granule: int = 1) -> "Layout":
        """This layout, with `dimension` cut along the mesh's `axis` as well."""
        if self.mesh.shape[axis] == 1:
            return self
        axes = (*self.cuts[dimension].axes, axis)
        is_even = shape[dimension] // granule % math.prod(self.mesh.shape[axis] for axis in axes) == 0
        cut = Cut(axes, 1 if is_even else granule)
        cuts = (*self.cuts[:dimension], cut, *self.cuts[dimension + 1 :])
        return Layout(self.mesh, cuts, self.partial, self.combine)

    def uncombined(self, combine: Combine = "sum", axis: int = 0) -> "Layout":
        """This layout, partial along the mesh's `axis` as well."""
        return Layout(self.mesh, self.cuts, tuple(sorted({*self.partial, axis})), combine)

    def dimension(self, axis: int = 0) -> int | None:
        """The dimension that the mesh's `axis` cuts, if any."""
        return next((index for index, cut in enumerate(self.cuts) if axis in cut.axes), None)

    @property
    def slices(self) -> tuple[int, ...]:
        """The number of parts in each dimension."""
        return tuple(math.prod(self.mesh.shape[axis] for axis in cut.axes) for cut in self.cuts)

    @property
    def is_replicated(self) -> bool:
        return not self.partial and not any(cut.axes for cut in self.cuts)

    def region(self, shape: Shape, rank: int) -> Region:
        """The block that `rank` holds of a tensor of `shape`. No rank's is larger than rank 0's."""
        return tuple(cut.span(size, self.mesh, rank) for cut, size in zip(self.cuts, shape, strict=True))

    def local_type(self, whole: TensorType, rank: int) -> TensorType:
        return whole.with_shape(region_shape(self.region(whole.shape, rank)))

    def most_bytes(self, whole: TensorType) -> int:
        """The size of the largest block, which is rank 0's."""
        count = whole.dtype.itemsize
        for (axes, granule, *_), size in zip(self.cuts, whole.shape, strict=True):
            count *= -(size // granule // -self.mesh.extent(axes)) * granule if axes else size
        return count

    def __str__(self) -> str:
        parts = [
            f"dim {index} / {slices}" + (f" in runs of {cut.granule}" if cut.granule > 1 else "")
            for index, (cut, slices) in enumerate(zip(self.cuts, self.slices, strict=True))
            if cut.axes
        ]
        return ", ".join([*parts, f"partial {self.combine}"] if self.partial else parts) or "replicated"


def batch_layout(shape: Shape, devices: int) -> Layout:
    """The layout of an input of whole `shape` when each rank hands in its own rows. A scalar has none."""
    whole = Layout.replicated(Mesh((devices,)), len(shape))
    return whole.split(shape, 0) if shape else whole
