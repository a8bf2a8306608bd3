"""Communication between ranks."""

from collections.abc import Sequence
from dataclasses import dataclass

from ... import context
from ..._namespace import leave_out_names
from ...common.tensor import Tensor
from ...communication.management import _members
from .. import function as F
from .._base import one_of
from .._settings import Configured, at_least
from ..function.communication import COMBINATIONS, WORLD, ReduceOp

__all__ = ["AllGather", "AllReduce", "AlltoAll", "Broadcast", "ReduceOp", "ReduceScatter"]
leave_out_names(__name__, "NeighborExchange", "NeighborExchangeV2")


@dataclass(eq=False, repr=False)
class AllReduce(Configured):
    op: str = ReduceOp.SUM
    group: str = WORLD

    def check(self) -> None:
        one_of(self.op, "op", *COMBINATIONS)

    def compute(self, x: Tensor) -> Tensor:
        return F.all_reduce(x, self.op, self.group)


@dataclass(eq=False, repr=False)
class AllGather(Configured):
    group: str = WORLD

    def compute(self, x: Tensor) -> Tensor:
        return F.all_gather(x, self.group)


@dataclass(eq=False, repr=False)
class ReduceScatter(Configured):
    op: str = ReduceOp.SUM
    group: str = WORLD

    def check(self) -> None:
        one_of(self.op, "op", *COMBINATIONS)

    def compute(self, x: Tensor) -> Tensor:
        return F.reduce_scatter(x, self.op, self.group)


@dataclass(eq=False, repr=False)
class Broadcast(Configured):
    """Takes a tuple of tensors, and gives those of `root_rank`."""

    root_rank: int
    group: str = WORLD

    def compute(self, tensors: Sequence[Tensor]) -> tuple[Tensor, ...]:
        if not isinstance(tensors, tuple | list):
            raise TypeError(f"the input should be a tuple of tensors, but got {type(tensors).__name__}")
        return tuple(F.broadcast(x, self.root_rank, self.group) for x in tensors)


@dataclass(eq=False, repr=False)
class AlltoAll(Configured):
    """`split_count` is the number of ranks in the group."""

    split_count: int
    split_dim: int
    concat_dim: int
    group: str = WORLD

    def check(self) -> None:
        at_least("split_count", self.split_count)

    def compute(self, x: Tensor) -> Tensor:
        if (ranks := len(_members(self.group, context._options().ranks))) != self.split_count:
            raise ValueError(f"'split_count' should be the group's size, {ranks}, but got {self.split_count}")
        return F.all_to_all(x, self.split_dim, self.concat_dim, self.group)
