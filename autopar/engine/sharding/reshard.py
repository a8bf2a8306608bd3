"""Resharding (redistribution): from one sharding to another, in steps of at most one collective."""

import functools
import itertools
from collections.abc import Callable
from enum import Enum
from typing import NamedTuple

from ..ir.types import TensorType
from .sharding import DimSharding, Sharding


class ReshardKind(Enum):
    SLICE = "slice"
    """Replicated to sharded: each rank keeps its shard."""
    TO_PARTIAL = "fill"
    """Replicated or sharded to partial: each element stays on one rank, and is zero on the others."""
    ALL_GATHER = "all-gather"
    ALL_TO_ALL = "all-to-all"
    ALL_REDUCE = "all-reduce"
    REDUCE_SCATTER = "reduce-scatter"

    def bytes_sent(self, ranks: int, before: int, after: int) -> int:
        """The bytes that a rank sends with ring algorithms, if its shard has these sizes before and after."""
        match self:
            case ReshardKind.ALL_GATHER:
                return (ranks - 1) * before
            case ReshardKind.REDUCE_SCATTER:
                return (ranks - 1) * after
            case ReshardKind.ALL_REDUCE:
                return 2 * (ranks - 1) * before // ranks
            case ReshardKind.ALL_TO_ALL:
                return (ranks - 1) * max(before, after) // ranks
        return 0


class ReshardStep(NamedTuple):
    kind: ReshardKind
    source: Sharding
    target: Sharding
    axes: tuple[int, ...] = (0,)
    """The mesh axes along which it acts, as one group. It gathers at most one dimension, and shards at most one."""

    @property
    def ranks(self) -> int:
        """The number of ranks in each group."""
        return self.source.mesh.extent(self.axes)

    @property
    def is_collective(self) -> bool:
        return self.kind not in (ReshardKind.SLICE, ReshardKind.TO_PARTIAL)

    def shard_bytes(self, whole: TensorType) -> tuple[int, int]:
        """The bytes of the largest shard before and after it, in the dtype that travels."""
        if self.source.partial:
            whole = TensorType(whole.shape, self.source.local_dtype(whole.dtype))
        return self.source.most_bytes(whole), self.target.most_bytes(whole)

    def bytes_sent(self, whole: TensorType) -> int:
        """The bytes that the busiest rank sends."""
        return self.kind.bytes_sent(self.ranks, *self.shard_bytes(whole))


@functools.lru_cache(maxsize=1 << 12)
def reshard_steps(source: Sharding, target: Sharding) -> tuple[ReshardStep, ...]:
    """The steps from `source` to `target`, with those that shrink the shard first. A partial `target` is a sum.

    The steps depend on neither the tensor's shape nor the mesh's.
    """
    steps: list[ReshardStep] = []
    while source != target:
        steps.append(next_step(source, target))
        source = steps[-1].target
    return tuple(steps)


def next_step(sharding: Sharding, target: Sharding) -> ReshardStep:
    # A dimension's axes are a stack: only those at its end can leave it, and only there can others join.
    differing = list(map(_differing_axes, sharding.dims, target.dims))
    spare, missing = [own for own, _ in differing], [others for _, others in differing]
    ready = [dimension for dimension, axes in enumerate(missing) if axes and not spare[dimension]]
    to_reduce = [axis for axis in sharding.partial if axis not in target.partial or sharding.combine != "sum"]
    used, wanted = sum([dim.axes for dim in sharding.dims], sharding.partial), sum(missing, ())

    def step(
        kind: ReshardKind, axes: tuple[int, ...], gathered: int | None = None, sharded: int | None = None
    ) -> ReshardStep:
        dims = list(sharding.dims)
        if gathered is not None:
            dims[gathered] = dims[gathered].first(len(dims[gathered].axes) - len(axes))
        if sharded is not None:
            dims[sharded] = target.dims[sharded].first(len(dims[sharded].axes) + len(axes))
        if kind is ReshardKind.TO_PARTIAL:
            partial = tuple(sorted({*sharding.partial, *axes}))
        else:
            partial = sharding.partial and tuple(axis for axis in sharding.partial if axis not in axes)
        after = Sharding(sharding.mesh, tuple(dims), partial, sharding.combine if partial else "sum")
        return ReshardStep(kind, sharding, after, axes)

    for sharded in ready:
        if axes := _head(missing[sharded], lambda axis: axis not in used):
            return step(ReshardKind.SLICE, axes, sharded=sharded)
    for sharded in ready if to_reduce else ():
        if axes := _head(missing[sharded], to_reduce.__contains__):
            return step(ReshardKind.REDUCE_SCATTER, axes, sharded=sharded)
    for gathered, leaving in enumerate(spare):
        if leaving and leaving == missing[gathered][: len(leaving)]:  # Only the block size changes.
            return step(ReshardKind.ALL_TO_ALL, leaving, gathered, gathered)
        for start, sharded in itertools.product(range(len(leaving)), ready) if leaving else ():
            if leaving[start:] == missing[sharded][: len(leaving) - start]:
                return step(ReshardKind.ALL_TO_ALL, leaving[start:], gathered, sharded)
    if axes := tuple(axis for axis in to_reduce if axis not in wanted):
        return step(ReshardKind.ALL_REDUCE, axes)
    for gathered, leaving in enumerate(spare):
        if leaving and (
            axes := _tail(leaving, lambda axis: axis not in wanted and axis not in target.partial)
        ):
            return step(ReshardKind.ALL_GATHER, axes, gathered)
    for gathered, leaving in enumerate(spare):
        if sharding.combine == "sum" and (axes := _tail(leaving, target.partial.__contains__)):
            return step(ReshardKind.TO_PARTIAL, axes, gathered)
    for gathered, leaving in enumerate(spare):
        if leaving:  # The axes are in each other's way.
            return step(ReshardKind.ALL_GATHER, leaving, gathered)
    return step(
        ReshardKind.TO_PARTIAL, tuple(axis for axis in target.partial if axis not in sharding.partial)
    )


@functools.cache
def _differing_axes(a: DimSharding, b: DimSharding) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """The mesh axes of each, after the leading ones on which both agree."""
    common = sum(a.first(count + 1) == b.first(count + 1) for count in range(min(len(a.axes), len(b.axes))))
    return a.axes[common:], b.axes[common:]


def _head(axes: tuple[int, ...], accept: Callable[[int], bool]) -> tuple[int, ...]:
    return tuple(itertools.takewhile(accept, axes))


def _tail(axes: tuple[int, ...], accept: Callable[[int], bool]) -> tuple[int, ...]:
    return _head(axes[::-1], accept)[::-1]
