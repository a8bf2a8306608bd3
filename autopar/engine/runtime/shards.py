"""What a rank holds of a tensor that lasts: a Parameter, or a large result. It lies outside every arena."""

import functools
import weakref
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from ..backend.cpu.allocator import allocate
from ..capture.state import Variable, peek, write
from ..distributed.transfers import Regions, transfer
from ..distributed.world import fingerprint_of, join
from ..ir.graph import Source, Value
from ..ir.types import Region, TensorType, region_shape, region_slices
from ..sharding.sharding import Sharding

_DRAWN_BYTES = 1 << 20


@dataclass(frozen=True)
class Placement:
    """Which block of a tensor each rank has."""

    type: TensorType
    sharding: Sharding
    rank: int

    @functools.cached_property
    def regions(self) -> Regions:
        return tuple(self.sharding.region(self.type.shape, rank) for rank in range(self.sharding.mesh.size))

    @property
    def mine(self) -> Region:
        return self.regions[self.rank]

    @functools.cached_property
    def is_split(self) -> bool:
        return any(region != self.type.region for region in self.regions)

    def gathered(self, block: np.ndarray) -> np.ndarray:
        """The whole tensor, from this rank's block. If it is split, all ranks must have agreed to call this."""
        if not self.is_split:
            return block
        return transfer(block, self.regions, (self.type.region,) * len(self.regions))


class Shard(Source):
    """This rank's block of a tensor. If the tensor is split, all ranks must read it together."""

    def __init__(self, placement: Placement, array: np.ndarray, name: str) -> None:
        self.placement, self.array, self.name = placement, array, name
        self._made_at = join().barriers if placement.is_split else 0

    @property
    def token(self) -> int:
        """The same on all ranks for the shards of one tensor."""
        return fingerprint_of(self.name, self._made_at)

    def read(self, region: Region) -> np.ndarray:
        if not self.placement.is_split:
            return np.array(self.array[region_slices(region)])
        spans = [(span.start, span.stop) for span in region]
        asked = join().all_gather_object(f"began to read {self.name}, which is sharded,", spans, self.token)
        wanted = tuple(tuple(range(*span) for span in spans) for spans in asked)
        return transfer(self.array, self.placement.regions, wanted)


class StateShard(Shard):
    """A Parameter's. Programs update it in place, so whoever reads it gets a copy."""

    mutable = True

    def __init__(self, placement: Placement, name: str) -> None:
        super().__init__(placement, allocate(placement.type.with_shape(region_shape(placement.mine))), name)
        self.is_settled = False
        """Whether a training graph has chosen its sharding, which every other graph must then take."""
        self.releases: list[weakref.WeakMethod[Callable[[], None]]] = []
        """How to make each of its users let go of it."""


# By the variable's id. It outlasts a write to the variable, so that the sharding and the memory do too.
_shards: dict[int, StateShard] = {}


def describe(variable: Variable) -> str:
    return repr(getattr(variable, "name", ""))


def split_shard(value: Value) -> Shard | None:
    return value.data if isinstance(value.data, Shard) and value.data.placement.is_split else None


def state_shard(variable: Variable) -> StateShard | None:
    return _shards.get(id(variable))


def is_placed(variable: Variable, placement: Placement) -> bool:
    shard = state_shard(variable)
    return shard is not None and peek(variable).data is shard and shard.placement == placement


def place(variable: Variable, placement: Placement) -> StateShard:
    """Have the variable hold this rank's block of its value, and nothing else of it."""
    old = state_shard(variable)
    if old and is_placed(variable, placement):
        return old
    shard = old if old and old.placement == placement else StateShard(placement, describe(variable))
    _fill(shard.array, peek(variable), placement.mine)
    write(variable, Value(placement.type, shard))
    _shards[id(variable)] = shard
    if old is None:
        weakref.finalize(variable, _shards.pop, id(variable)).atexit = False
    elif old is not shard:
        for reference in old.releases:
            if release := reference():
                release()
    return shard


def _fill(array: np.ndarray, value: Value, region: Region) -> None:
    if not isinstance(value.data, Source):
        array[...] = value.read()[region_slices(region)]
    elif isinstance(value.data, Shard) or array.nbytes <= _DRAWN_BYTES:
        array[...] = value.data.read(region)
    else:  # a few rows at a time, so that even the block doesn't exist twice
        count = max(1, _DRAWN_BYTES * len(array) // array.nbytes)
        for start in range(0, len(array), count):
            array[start : start + count] = value.data.read((region[0][start : start + count], *region[1:]))
