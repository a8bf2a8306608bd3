"""From one sharding to another, in steps of at most one collective."""

import functools
import itertools
from collections.abc import Callable
from enum import Enum
from typing import NamedTuple

from ..ir.types import TensorType
from .sharding import DimSharding, Sharding


class ReshardKind(Enum):
    SLICE = "slice"
    """Each rank keeps its part of a tensor that all have."""
    TO_PARTIAL = "fill"
    """A tensor becomes a partial sum: each element stays on one rank, and is zero on the others."""
    ALL_GATHER = "all-gather"
    ALL_TO_ALL = "all-to-all"
    ALL_REDUCE = "all-reduce"
    REDUCE_SCATTER = "reduce-scatter"

    def bytes_sent(self, ranks: int, before: int, after: int) -> int:
        """With a ring's algorithms, by a rank whose block has these sizes."""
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
    """The mesh axes along which it acts, as one group. It joins at most one dimension, and cuts at most one."""

    @property
    def ranks(self) -> int:
        """How many take part in each group."""
        return self.source.mesh.extent(self.axes)

    @property
    def is_collective(self) -> bool:
        return self.kind not in (ReshardKind.SLICE, ReshardKind.TO_PARTIAL)

    def bytes_sent(self, whole: TensorType) -> int:
        """By the busiest rank."""
        return self.kind.bytes_sent(self.ranks, self.source.most_bytes(whole), self.target.most_bytes(whole))


def overlap(a: range, b: range) -> int:
    return max(0, min(a.stop, b.stop) - max(a.start, b.start))


@functools.lru_cache(maxsize=1 << 12)
def reshard_steps(source: Sharding, target: Sharding) -> tuple[ReshardStep, ...]:
    """What shrinks the tensor comes first, and what enlarges it last. A partial `target` is a sum.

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
    unsettled = [axis for axis in sharding.partial if axis not in target.partial or sharding.combine != "sum"]
    used, wanted = sum([cut.axes for cut in sharding.dims], sharding.partial), sum(missing, ())

    def step(
        kind: ReshardKind, axes: tuple[int, ...], joined: int | None = None, cut: int | None = None
    ) -> ReshardStep:
        dims = list(sharding.dims)
        if joined is not None:
            dims[joined] = dims[joined].first(len(dims[joined].axes) - len(axes))
        if cut is not None:
            dims[cut] = target.dims[cut].first(len(dims[cut].axes) + len(axes))
        if kind is ReshardKind.TO_PARTIAL:
            partial = tuple(sorted({*sharding.partial, *axes}))
        else:
            partial = sharding.partial and tuple(axis for axis in sharding.partial if axis not in axes)
        after = Sharding(sharding.mesh, tuple(dims), partial, sharding.combine if partial else "sum")
        return ReshardStep(kind, sharding, after, axes)

    for cut in ready:
        if axes := _head(missing[cut], lambda axis: axis not in used):
            return step(ReshardKind.SLICE, axes, cut=cut)
    for cut in ready if unsettled else ():
        if axes := _head(missing[cut], unsettled.__contains__):
            return step(ReshardKind.REDUCE_SCATTER, axes, cut=cut)
    for joined, leaving in enumerate(spare):
        if leaving and leaving == missing[joined][: len(leaving)]:  # only the granule changes
            return step(ReshardKind.ALL_TO_ALL, leaving, joined, joined)
        for start, cut in itertools.product(range(len(leaving)), ready) if leaving else ():
            if leaving[start:] == missing[cut][: len(leaving) - start]:
                return step(ReshardKind.ALL_TO_ALL, leaving[start:], joined, cut)
    if axes := tuple(axis for axis in unsettled if axis not in wanted):
        return step(ReshardKind.ALL_REDUCE, axes)
    for joined, leaving in enumerate(spare):
        if leaving and (
            axes := _tail(leaving, lambda axis: axis not in wanted and axis not in target.partial)
        ):
            return step(ReshardKind.ALL_GATHER, axes, joined)
    for joined, leaving in enumerate(spare):
        if sharding.combine == "sum" and (axes := _tail(leaving, target.partial.__contains__)):
            return step(ReshardKind.TO_PARTIAL, axes, joined)
    for joined, leaving in enumerate(spare):
        if leaving:  # The axes are in each other's way.
            return step(ReshardKind.ALL_GATHER, leaving, joined)
    return step(
        ReshardKind.TO_PARTIAL, tuple(axis for axis in target.partial if axis not in sharding.partial)
    )


@functools.cache
def _differing_axes(a: DimSharding, b: DimSharding) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """The axes of each, after the first ones, which cut alike."""
    common = sum(a.first(count + 1) == b.first(count + 1) for count in range(min(len(a.axes), len(b.axes))))
    return a.axes[common:], b.axes[common:]


def _head(axes: tuple[int, ...], accept: Callable[[int], bool]) -> tuple[int, ...]:
    return tuple(itertools.takewhile(accept, axes))


def _tail(axes: tuple[int, ...], accept: Callable[[int], bool]) -> tuple[int, ...]:
    return _head(axes[::-1], accept)[::-1]
