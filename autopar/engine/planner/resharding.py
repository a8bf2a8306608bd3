"""From one layout to another, in steps of at most one collective."""

from enum import Enum
from typing import NamedTuple

from ..ir.types import TensorType
from .layout import Layout


class Kind(Enum):
    SLICE = "slice"
    """Each rank keeps its part of a tensor that all have."""
    FILL = "fill"
    """A tensor becomes a partial sum: each element stays on one rank, and is zero on the others."""
    ALL_GATHER = "all-gather"
    ALL_TO_ALL = "all-to-all"
    ALL_REDUCE = "all-reduce"
    REDUCE_SCATTER = "reduce-scatter"


class Step(NamedTuple):
    kind: Kind
    source: Layout
    target: Layout
    axes: tuple[int, ...] = (0,)
    """The mesh axes along which it acts."""

    @property
    def ranks(self) -> int:
        """How many take part in each group."""
        return self.source.mesh.extent(self.axes)

    @property
    def is_collective(self) -> bool:
        return self.kind not in (Kind.SLICE, Kind.FILL)

    def bytes_sent(self, whole: TensorType) -> int:
        """By the busiest rank, with a ring's algorithms."""
        ranks = self.ranks
        before, after = (layout.local_type(whole, 0).nbytes for layout in (self.source, self.target))
        match self.kind:
            case Kind.ALL_GATHER:
                return (ranks - 1) * before
            case Kind.REDUCE_SCATTER:
                return (ranks - 1) * after
            case Kind.ALL_REDUCE:
                return 2 * (ranks - 1) * before // ranks
            case Kind.ALL_TO_ALL:
                return max(self._given_away(whole, rank) for rank in self.source.mesh.group(0, *self.axes))
        return 0

    def _given_away(self, whole: TensorType, rank: int) -> int:
        had, has = (layout.region(whole.shape, rank) for layout in (self.source, self.target))
        kept = whole.with_shape(list(map(overlap, had, has)))
        return whole.with_shape(list(map(len, had))).nbytes - kept.nbytes


def overlap(a: range, b: range) -> int:
    return max(0, min(a.stop, b.stop) - max(a.start, b.start))


def route(source: Layout, target: Layout) -> list[Step]:
    """For a mesh of one axis. A partial `target` is a sum."""
    if source == target:
        return []
    if target.partial and source.partial:
        whole = Layout.replicated(source.mesh, len(source.cuts))
        return route(source, whole) + route(whole, target)
    if target.partial:
        kind = Kind.FILL
    elif source.partial:
        kind = Kind.ALL_REDUCE if target.is_replicated else Kind.REDUCE_SCATTER
    elif source.is_replicated:
        kind = Kind.SLICE
    else:
        kind = Kind.ALL_GATHER if target.is_replicated else Kind.ALL_TO_ALL
    return [Step(kind, source, target)]
