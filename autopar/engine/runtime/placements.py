"""Placements: which shard of a tensor each rank of the job holds, across all pipeline stages."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ..distributed.transfers import Regions, transfer
from ..ir.graph import Value
from ..ir.types import Region, TensorType, region_shape
from ..planner.pipeline.plan import Plan
from ..planner.pipeline.stage_assignment import is_everywhere
from ..sharding.sharding import Mesh, Sharding


@dataclass(frozen=True)
class Placement:
    """A tensor's shards on all ranks. In a pipeline, `sharding` is that on the first stage that has the tensor."""

    type: TensorType
    sharding: Sharding
    rank: int
    by_stage: tuple[Sharding | None, ...] = ()
    """In a pipeline, its sharding on each stage. The ranks of a stage without one have empty shards."""

    @functools.cached_property
    def regions(self) -> Regions:
        nothing, ranks = (range(0),) * self.type.ndim, range(self.sharding.mesh.size)
        return tuple(
            sharding.region(self.type.shape, rank) if sharding else nothing
            for sharding in self.by_stage or [self.sharding]
            for rank in ranks
        )

    @property
    def mine(self) -> Region:
        return self.regions[self.rank]

    @property
    def local_type(self) -> TensorType:
        return self.type.with_shape(region_shape(self.mine))

    @property
    def owner_stage(self) -> int | None:
        return self.by_stage.index(self.sharding) if self.by_stage else None

    @functools.cached_property
    def is_split(self) -> bool:
        return any(region != self.type.region for region in self.regions)

    @functools.cached_property
    def replicated(self) -> "Placement":
        """The placement in which every rank has the whole tensor."""
        return Placement(
            self.type, Sharding.replicated(Mesh((len(self.regions),)), self.type.ndim), self.rank
        )

    def gathered(self, shard: np.ndarray) -> np.ndarray:
        """The global tensor, from this rank's shard. If it is sharded, all ranks must have agreed to call this."""
        if not self.is_split:
            return shard
        return transfer(shard, self.regions, (self.type.region,) * len(self.regions))


def placements(plan: Plan, end: str, rank: int) -> list[Placement]:
    """The placements of the whole graph's inputs, state or outputs, as `end` (one of ENDS) says."""

    def placement(value: Value, shardings: Sequence[Sharding | None]) -> Placement:
        first = next(filter(None, shardings), None)
        if first and plan.stage_count == 1:
            return Placement(value.type, first, rank)
        if first and not is_everywhere(value):
            return Placement(value.type, first, rank, tuple(shardings))
        return Placement(value.type, Sharding.replicated(Mesh((plan.devices,)), value.ndim), rank)

    return list(map(placement, getattr(plan.graph, end), plan.shardings(end)))
