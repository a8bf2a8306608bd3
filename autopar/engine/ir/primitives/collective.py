"""The collective primitives: all-reduce, all-gather, reduce-scatter, all-to-all, permute, broadcast, starts and waits.

Each acts on this rank's own C-contiguous value, and splits or concatenates only along the leading axis, so that every
message is one contiguous range of bytes. Any size may be 0.
"""

from dataclasses import dataclass, field
from typing import Any

from ..factors import Combine
from ..graph import Value
from ..primitive import Opaque
from ..types import ShapeError, TensorType
from .elementwise import cast, equal
from .shape import zeros_like


@dataclass(frozen=True)
class Collective(Opaque):
    """A primitive that the ranks of a group carry out together, and all in the same order."""

    group: tuple[int, ...]
    """The ranks that take part. Every list of sizes is in this order."""
    rank: int = field(repr=False)
    """The rank whose graph this is."""

    foldable = False

    @property
    def position(self) -> int:
        return self.group.index(self.rank)

    @property
    def has_effects(self) -> bool:
        # The others wait for this rank, even if it has no use for the result.
        return True

    def resized(self, x: TensorType, before: int, after: int) -> TensorType:
        if x.shape[:1] != (before,):
            raise ShapeError(f"{self.name} needs {before} rows on rank {self.rank}, but got shape {x.shape}")
        return x.resized(0, after)


@dataclass(frozen=True)
class AllReduce(Collective):
    """Every rank gets the elementwise reduction of all operands."""

    combine: Combine = "sum"

    def infer(self, x: TensorType) -> TensorType:
        return x

    def gradient(self, d_out: Value, out: Value, x: Value) -> Value:
        return _share(self.combine, AllReduce(self.group, self.rank)(d_out), out, x)


@dataclass(frozen=True)
class AllGather(Collective):
    """Every rank gets the concatenation of the operands, which have `sizes` rows."""

    sizes: tuple[int, ...]

    def infer(self, x: TensorType) -> TensorType:
        return self.resized(x, self.sizes[self.position], sum(self.sizes))

    def gradient(self, d_out: Value, out: Value, x: Value) -> Value:
        return ReduceScatter(self.group, self.rank, self.sizes)(d_out)


@dataclass(frozen=True)
class ReduceScatter(Collective):
    """Each rank gets its `sizes` rows of the elementwise reduction of all operands."""

    sizes: tuple[int, ...]
    combine: Combine = "sum"

    def infer(self, x: TensorType) -> TensorType:
        return self.resized(x, sum(self.sizes), self.sizes[self.position])

    def gradient(self, d_out: Value, out: Value, x: Value) -> Value:
        gather = AllGather(self.group, self.rank, self.sizes)
        return gather(d_out) if self.combine == "sum" else _share(self.combine, gather(d_out), gather(out), x)


@dataclass(frozen=True)
class AllToAll(Collective):
    """Sends `send[i]` rows of the operand to the group's rank `i`, and receives `receive[i]` rows from it."""

    send: tuple[int, ...]
    receive: tuple[int, ...]

    def infer(self, x: TensorType) -> TensorType:
        return self.resized(x, sum(self.send), sum(self.receive))

    def gradient(self, d_out: Value, out: Value, x: Value) -> Value:
        return AllToAll(self.group, self.rank, self.receive, self.send)(d_out)


@dataclass(frozen=True)
class CollectivePermute(AllToAll):
    """An all-to-all in which each rank sends to one rank, and receives from one."""

    @staticmethod
    def between(
        group: tuple[int, ...], rank: int, target: int, source: int, sent: int, received: int
    ) -> "CollectivePermute":
        """The one that sends and receives so many rows. `target` and `source` are positions in the group."""
        send, receive = (
            tuple(rows * (position == peer) for position in range(len(group)))
            for peer, rows in ((target, sent), (source, received))
        )
        return CollectivePermute(group, rank, send, receive)


@dataclass(frozen=True)
class BroadcastFrom(Collective):
    """Every rank gets the operand of the rank `root`, which is one of `group`."""

    root: int

    def infer(self, x: TensorType) -> TensorType:
        return x

    def gradient(self, d_out: Value, out: Value, x: Value) -> Value:
        total = AllReduce(self.group, self.rank)(d_out)
        return total if self.rank == self.root else zeros_like(x)


@dataclass(frozen=True)
class Start(Collective):
    """Starts a permute, or a collective of flat parts of equal size. Only a Wait may read the result."""

    collective: Collective
    is_donated: bool = field(default=False, repr=False)
    """Whether it may overwrite its operand."""

    @property
    def name(self) -> str:
        return f"start_{self.collective.name}"

    @property
    def attributes(self) -> dict[str, Any]:
        return self.collective.attributes

    def infer(self, x: TensorType) -> TensorType:
        return self.collective.infer(x)


@dataclass(frozen=True)
class Wait(Collective):
    """Gives the result of a Start's collective. A second operand is state that it sends, which must not change."""

    collective: Collective = field(repr=False)

    @property
    def name(self) -> str:
        return f"wait_{self.collective.name}"

    def infer(self, in_flight: TensorType, *held: TensorType) -> TensorType:
        return in_flight


def _share(combine: Combine, d_out: Value, out: Value, x: Value) -> Value:
    """The cotangent of one rank's `x`, given that of the reduced `out`. Ranks that tie each get all of it."""
    if combine == "sum":
        return d_out
    return d_out * (out / x if combine == "prod" else cast(equal(x, out), x.dtype))
