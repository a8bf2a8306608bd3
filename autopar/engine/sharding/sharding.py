"""The sharding of a tensor over a device mesh: JAX's NamedSharding, or DTensor's placements."""

import functools
import itertools
from typing import NamedTuple

import numpy as np

from ..ir.factors import Combine
from ..ir.mesh import Mesh, NamedSharding
from ..ir.types import Region, Shape, TensorType, region_shape, with_headroom


class DimSharding(NamedTuple):
    """The sharding of one dimension: over each of the mesh `axes` in turn, in whole blocks of `block_size` elements."""

    axes: tuple[int, ...] = ()
    block_size: int = 1
    even: int = 0
    """With a block size, how many leading axes divide evenly, and so shard just as they would without it."""

    def first(self, count: int) -> "DimSharding":
        """The coarser sharding over only the first `count` axes."""
        return (
            DimSharding(self.axes[:count])
            if count <= self.even
            else DimSharding(self.axes[:count], *self[1:])
        )

    def span(self, size: int, mesh: Mesh, rank: int) -> range:
        """The rank's range. As in `numpy.array_split`, the first shards get a block more, and the last may get none."""
        start, length = 0, size // self.block_size
        for axis in self.axes:
            index = mesh.coordinate(rank, axis)
            each, extra = divmod(length, mesh.shape[axis])
            start, length = start + index * each + min(index, extra), each + (index < extra)
        return range(start * self.block_size, (start + length) * self.block_size)


class Sharding(NamedTuple):
    """A tensor's distribution: along each mesh axis it is sharded in one dimension, partial, or replicated.

    Start from `Sharding.replicated` and use `split`, so that shardings with the same shards are equal.
    """

    mesh: Mesh
    dims: tuple[DimSharding, ...]
    partial: tuple[int, ...] = ()
    """The mesh axes along which the ranks hold partial results, still to be reduced by `combine`."""
    combine: Combine = "sum"

    @staticmethod
    @functools.cache
    def replicated(mesh: Mesh, ndim: int) -> "Sharding":
        return Sharding(mesh, (DimSharding(),) * ndim)

    @staticmethod
    def of(named: NamedSharding, shape: Shape) -> "Sharding":
        sharding = Sharding.replicated(named.mesh, len(shape))
        for dimension, axes in enumerate(named.axes):
            for axis in axes:
                sharding = sharding.split(shape, dimension, axis)
        return sharding

    def split(self, shape: Shape, dimension: int, axis: int = 0, block_size: int = 1) -> "Sharding":
        """This sharding, with `dimension` sharded over the mesh's `axis` as well."""
        if self.mesh.shape[axis] == 1:
            return self
        axes = (*self.dims[dimension].axes, axis)
        blocks = shape[dimension] // block_size
        even = sum(blocks % self.mesh.extent(axes[: count + 1]) == 0 for count in range(len(axes)))
        dim = (
            DimSharding(axes) if block_size == 1 or even == len(axes) else DimSharding(axes, block_size, even)
        )
        dims = (*self.dims[:dimension], dim, *self.dims[dimension + 1 :])
        return Sharding(self.mesh, dims, self.partial, self.combine)

    def with_partial(self, combine: Combine = "sum", axis: int = 0) -> "Sharding":
        """This sharding, partial along the mesh's `axis` as well."""
        return Sharding(self.mesh, self.dims, tuple(sorted({*self.partial, axis})), combine)

    def on(self, mesh: Mesh, shape: Shape) -> "Sharding | None":
        """This sharding on a mesh that refines its own, or None. Uneven shards may end elsewhere."""
        sharding = Sharding.replicated(mesh, len(shape))
        if self.is_replicated or mesh == self.mesh:
            return self._replace(mesh=mesh)
        if (parts := self.mesh.parts_in(mesh)) is None:
            return None
        for dimension, dim in enumerate(self.dims):
            for axis in itertools.chain.from_iterable(parts[coarse] for coarse in dim.axes):
                sharding = sharding.split(shape, dimension, axis, dim.block_size)
        return sharding

    def dimension(self, axis: int = 0) -> int | None:
        """The dimension that the mesh's `axis` shards, if any."""
        for index, dim in enumerate(self.dims):
            if axis in dim.axes:
                return index
        return None

    @property
    def slices(self) -> tuple[int, ...]:
        """The number of shards in each dimension."""
        return tuple(self.mesh.extent(dim.axes) for dim in self.dims)

    @property
    def is_replicated(self) -> bool:
        return not self.partial and not any(dim.axes for dim in self.dims)

    def region(self, shape: Shape, rank: int) -> Region:
        """The shard that `rank` holds of a tensor of `shape`. None is larger than that of the mesh's first rank."""
        return tuple(dim.span(size, self.mesh, rank) for dim, size in zip(self.dims, shape, strict=True))

    def local_dtype(self, dtype: np.dtype) -> np.dtype:
        """The dtype of the shards. A partial sum of float16 is float32, since it may overflow where the whole doesn't.

        One of bfloat16 stays so, as in Megatron-LM. It is an activation's, which is rounded to bfloat16 anyway, and
        the next layer waits for its bytes. Weights' gradients are float32 in the graph.
        """
        return with_headroom(dtype) if self.partial and self.combine == "sum" else dtype

    def local_type(self, whole: TensorType, rank: int) -> TensorType:
        return TensorType(region_shape(self.region(whole.shape, rank)), self.local_dtype(whole.dtype))

    def most_bytes(self, whole: TensorType) -> int:
        """The size of the largest shard, which is that of the mesh's first rank."""
        count = (self.local_dtype(whole.dtype) if self.partial else whole.dtype).itemsize
        for (axes, block_size, _), size in zip(self.dims, whole.shape, strict=True):
            count *= -(size // block_size // -self.mesh.extent(axes)) * block_size if axes else size
        return count

    def __str__(self) -> str:
        parts = [
            f"dim {index} / {slices}" + (f" in blocks of {dim.block_size}" if dim.block_size > 1 else "")
            for index, (dim, slices) in enumerate(zip(self.dims, self.slices, strict=True))
            if dim.axes
        ]
        return ", ".join([*parts, f"partial {self.combine}"] if self.partial else parts) or "replicated"


def batch_sharding(shape: Shape, devices: int) -> Sharding:
    """The sharding of an input of whole `shape` when each rank hands in its own rows. A scalar has none."""
    whole = Sharding.replicated(Mesh((devices,)), len(shape))
    return whole.split(shape, 0) if shape else whole
