"""From one layout to another, in steps of at most one collective."""

import functools
import itertools
from collections.abc import Callable
from enum import Enum
from typing import NamedTuple

from ..ir.types import TensorType
from .layout import Cut, Layout


class Kind(Enum):
    SLICE = "slice"
    """Each rank keeps its part of a tensor that all have."""
    FILL = "fill"
    """A tensor becomes a partial sum: each element stays on one rank, and is zero on the others."""
    ALL_GATHER = "all-gather"
    ALL_TO_ALL = "all-to-all"
    ALL_REDUCE = "all-reduce"
    REDUCE_SCATTER = "reduce-scatter"

    def bytes_sent(self, ranks: int, before: int, after: int) -> int:
        """With a ring's algorithms, by a rank whose block has these sizes."""
        match self:
            case Kind.ALL_GATHER:
                return (ranks - 1) * before
            case Kind.REDUCE_SCATTER:
                return (ranks - 1) * after
            case Kind.ALL_REDUCE:
                return 2 * (ranks - 1) * before // ranks
            case Kind.ALL_TO_ALL:
                return (ranks - 1) * max(before, after) // ranks
        return 0


class Step(NamedTuple):
    kind: Kind
    source: Layout
    target: Layout
    axes: tuple[int, ...] = (0,)
    """The mesh axes along which it acts, as one group. It joins at most one dimension, and cuts at most one."""

    @property
    def ranks(self) -> int:
        """How many take part in each group."""
        return self.source.mesh.extent(self.axes)

    @property
    def is_collective(self) -> bool:
        return self.kind not in (Kind.SLICE, Kind.FILL)

    def bytes_sent(self, whole: TensorType) -> int:
        """By the busiest rank."""
        return self.kind.bytes_sent(self.ranks, self.source.most_bytes(whole), self.target.most_bytes(whole))


def overlap(a: range, b: range) -> int:
    return max(0, min(a.stop, b.stop) - max(a.start, b.start))


@functools.lru_cache(maxsize=1 << 12)
def route(source: Layout, target: Layout) -> tuple[Step, ...]:
    """What shrinks the tensor comes first, and what enlarges it last. A partial `target` is a sum.

    The steps depend on neither the tensor's shape nor the mesh's.
    """
    steps: list[Step] = []
    while source != target:
        steps.append(next_step(source, target))
        source = steps[-1].target
    return tuple(steps)


def next_step(layout: Layout, target: Layout) -> Step:
    # A dimension's axes are a stack: only those at its end can leave it, and only there can others join.
    differing = list(map(_differing_axes, layout.cuts, target.cuts))
    spare, missing = [own for own, _ in differing], [others for _, others in differing]
    ready = [dimension for dimension, axes in enumerate(missing) if axes and not spare[dimension]]
    unsettled = [axis for axis in layout.partial if axis not in target.partial or layout.combine != "sum"]
    used, wanted = sum([cut.axes for cut in layout.cuts], layout.partial), sum(missing, ())

    def step(kind: Kind, axes: tuple[int, ...], joined: int | None = None, cut: int | None = None) -> Step:
        cuts = list(layout.cuts)
        if joined is not None:
            cuts[joined] = cuts[joined].first(len(cuts[joined].axes) - len(axes))
        if cut is not None:
            cuts[cut] = target.cuts[cut].first(len(cuts[cut].axes) + len(axes))
        if kind is Kind.FILL:
            partial = tuple(sorted({*layout.partial, *axes}))
        else:
            partial = layout.partial and tuple(axis for axis in layout.partial if axis not in axes)
        after = Layout(layout.mesh, tuple(cuts), partial, layout.combine if partial else "sum")
        return Step(kind, layout, after, axes)

    for cut in ready:
        if axes := _head(missing[cut], lambda axis: axis not in used):
            return step(Kind.SLICE, axes, cut=cut)
    for cut in ready if unsettled else ():
        if axes := _head(missing[cut], unsettled.__contains__):
            return step(Kind.REDUCE_SCATTER, axes, cut=cut)
    for joined, leaving in enumerate(spare):
        if leaving and leaving == missing[joined][: len(leaving)]:  # only the granule changes
            return step(Kind.ALL_TO_ALL, leaving, joined, joined)
        for start, cut in itertools.product(range(len(leaving)), ready) if leaving else ():
            if leaving[start:] == missing[cut][: len(leaving) - start]:
                return step(Kind.ALL_TO_ALL, leaving[start:], joined, cut)
    if axes := tuple(axis for axis in unsettled if axis not in wanted):
        return step(Kind.ALL_REDUCE, axes)
    for joined, leaving in enumerate(spare):
        if leaving and (
            axes := _tail(leaving, lambda axis: axis not in wanted and axis not in target.partial)
        ):
            return step(Kind.ALL_GATHER, axes, joined)
    for joined, leaving in enumerate(spare):
        if layout.combine == "sum" and (axes := _tail(leaving, target.partial.__contains__)):
            return step(Kind.FILL, axes, joined)
    for joined, leaving in enumerate(spare):
        if leaving:  # The axes are in each other's way.
            return step(Kind.ALL_GATHER, leaving, joined)
    return step(Kind.FILL, tuple(axis for axis in target.partial if axis not in layout.partial))


@functools.cache
def _differing_axes(a: Cut, b: Cut) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """The axes of each, after the first ones, which cut alike."""
    common = sum(a.first(count + 1) == b.first(count + 1) for count in range(min(len(a.axes), len(b.axes))))
    return a.axes[common:], b.axes[common:]


def _head(axes: tuple[int, ...], accept: Callable[[int], bool]) -> tuple[int, ...]:
    return tuple(itertools.takewhile(accept, axes))


def _tail(axes: tuple[int, ...], accept: Callable[[int], bool]) -> tuple[int, ...]:
    return _head(axes[::-1], accept)[::-1]
