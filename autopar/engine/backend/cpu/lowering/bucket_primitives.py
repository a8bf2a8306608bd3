"""Several collectives of one kind as one, in two halves, between which the rank computes."""

from dataclasses import dataclass

from ....ir.primitives.collective import AllGather, AllReduce, Collective, ReduceScatter
from ....ir.types import TensorType

Joinable = AllGather | AllReduce | ReduceScatter


@dataclass(frozen=True)
class StartBucket(Collective):
    """It takes an operand for each part, and gives the room that holds what is sent and what will arrive."""

    number: int
    """Tells a graph's buckets apart."""
    parts: tuple[Joinable, ...]

    def infer(self, *operands: TensorType) -> TensorType:
        size = sum(x.size + part.infer(x).size for part, x in zip(self.parts, operands, strict=True))
        return TensorType((size,), operands[0].dtype)


@dataclass(frozen=True)
class FinishBucket(Collective):
    """It takes the room, and gives the result of each part."""

    number: int
    parts: tuple[Joinable, ...]
    types: tuple[TensorType, ...]

    def infer(self, room: TensorType) -> tuple[TensorType, ...]:
        return self.types
