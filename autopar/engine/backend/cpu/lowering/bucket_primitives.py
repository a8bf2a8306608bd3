"""Bucketed asynchronous collectives: several of one kind as a start and a finish, with compute in between."""

from dataclasses import dataclass

from ....ir.primitives.collective import AllGather, AllReduce, Collective, ReduceScatter
from ....ir.types import TensorType

Joinable = AllGather | AllReduce | ReduceScatter


@dataclass(frozen=True)
class StartBucket(Collective):
    """Starts a bucket: takes an operand for each part, and returns the bucket's send and receive buffer."""

    number: int
    """The bucket's id in its graph."""
    parts: tuple[Joinable, ...]

    def infer(self, *operands: TensorType) -> TensorType:
        size = sum(x.size + part.infer(x).size for part, x in zip(self.parts, operands, strict=True))
        return TensorType((size,), operands[0].dtype)


@dataclass(frozen=True)
class FinishBucket(Collective):
    """Waits for a bucket: takes its buffer, and returns the result of each part."""

    number: int
    parts: tuple[Joinable, ...]
    types: tuple[TensorType, ...]

    def infer(self, buffer: TensorType) -> tuple[TensorType, ...]:
        return self.types
