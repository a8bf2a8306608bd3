"""This rank's shards of the tensors that outlive a step: Parameters and large results. They are in no arena."""

import weakref
from collections.abc import Callable

import numpy as np

from ..backend.base import Backend, DeviceArray
from ..capture.state import Variable, peek, rebind
from ..distributed.transfers import transfer
from ..distributed.world import fingerprint_of, join
from ..ir.graph import Source, Value
from ..ir.types import Region, region_index
from .placements import Placement

_CHUNK_BYTES = 1 << 20


class Shard(Source):
    """This rank's shard of a tensor. If the tensor is sharded, all ranks must read it together."""

    def __init__(self, placement: Placement, backend: Backend, array: DeviceArray, name: str) -> None:
        self.placement, self.backend, self.array, self.name = placement, backend, array, name
        self.is_on_device = not (backend.is_host or placement.is_split)
        self._made_at = join().barriers if len(placement.regions) > 1 else 0

    @property
    def fingerprint(self) -> int:
        """An id of the tensor, which its shards on all ranks have in common."""
        return fingerprint_of(self.name, self._made_at)

    def to_host(self) -> np.ndarray:
        """The shard as a NumPy array, which may share its memory."""
        return self.backend.to_host(self.array, self.placement.type.dtype)

    def read(self, region: Region) -> np.ndarray:
        if not self.placement.is_split:
            return np.array(self.backend.to_host(self.array[region_index(region)], self.placement.type.dtype))
        spans = [(span.start, span.stop) for span in region]
        asked = join().all_gather_object(
            f"began to read {self.name}, which is sharded,", spans, self.fingerprint
        )
        wanted = tuple(tuple(range(*span) for span in spans) for spans in asked)
        return transfer(self.to_host(), self.placement.regions, wanted)


class StateShard(Shard):
    """A Parameter's shard. Programs update it in place, so a read returns a copy."""

    mutable = True

    def __init__(self, placement: Placement, backend: Backend, name: str) -> None:
        super().__init__(placement, backend, backend.empty(placement.local_type), name)
        self.is_settled = False
        """Whether a training graph has chosen its sharding, which every other graph must then take."""
        self.releases: list[weakref.WeakMethod[Callable[[], None]]] = []
        """Callbacks that make each CompiledStep that uses the shard drop it."""


# By the variable's id. It outlasts a write to the variable, so that the sharding and the memory do too.
_shards: dict[int, StateShard] = {}


def describe(variable: Variable) -> str:
    return repr(getattr(variable, "name", ""))


def split_shard(value: Value) -> Shard | None:
    return value.data if isinstance(value.data, Shard) and value.data.placement.is_split else None


def state_shard(variable: Variable) -> StateShard | None:
    return _shards.get(id(variable))


def is_placed(variable: Variable, placement: Placement, backend: Backend) -> bool:
    shard = state_shard(variable)
    return (
        shard is not None
        and peek(variable).data is shard
        and (shard.placement, shard.backend) == (placement, backend)
    )


def place(variable: Variable, placement: Placement, backend: Backend) -> StateShard:
    """Make the variable hold only this rank's shard of its value."""
    old = state_shard(variable)
    if old and is_placed(variable, placement, backend):
        return old
    is_alike = old and (old.placement, old.backend) == (placement, backend)
    shard = old if old and is_alike else StateShard(placement, backend, describe(variable))
    _fill(shard, peek(variable))
    rebind(variable, Value(placement.type, shard, is_global=True))  # not a write: the elements are the same
    variable._after_write()
    _shards[id(variable)] = shard
    if old is None:
        weakref.finalize(variable, _shards.pop, id(variable)).atexit = False
    elif old is not shard:
        for reference in old.releases:
            if release := reference():
                release()
    return shard


def _fill(shard: Shard, value: Value) -> None:
    array, from_host, data = shard.array, shard.backend.from_host, value.data
    region, nbytes = shard.placement.mine, shard.placement.local_type.nbytes
    if not isinstance(data, Source):
        array[...] = from_host(value.read()[region_index(region)])
    elif isinstance(data, Shard) and data.backend is shard.backend and not data.placement.is_split:
        array[...] = data.array[region_index(region)]
    elif isinstance(data, Shard) or nbytes <= _CHUNK_BYTES:
        array[...] = from_host(data.read(region))
    else:  # a few rows at a time, so that not even the shard exists twice
        count = max(1, _CHUNK_BYTES * len(array) // nbytes)
        for start in range(0, len(array), count):
            array[start : start + count] = from_host(
                data.read((region[0][start : start + count], *region[1:]))
            )
