"""Exchanging tensors with other libraries by DLPack, without a copy."""

import weakref
from typing import Any

import numpy as np

from .. import registry
from ..backend.base import backend_for
from ..capture.state import Variable, peek
from ..ir.graph import Value, constant
from ..ir.types import BFLOAT16
from ..options import DeviceChoice
from ..sharding.sharding import Mesh, Sharding
from .fingerprints import note_shared
from .placements import Placement
from .shards import Shard, place, state_shard

HOST = (1, 0)
"""DLPack's device type and number of main memory."""
_PINNED = 3

_exported: weakref.WeakSet[Shard] = weakref.WeakSet()


def _torch() -> Any:
    return registry.load("torch", "dlpack")


def _whole_shard(value: Value) -> Shard | None:
    return value.data if isinstance(value.data, Shard) and not value.data.placement.is_split else None


def dlpack_device(value: Value) -> tuple[int, int]:
    return shard.array.__dlpack_device__() if (shard := _whole_shard(value)) else HOST


def exported(value: Value) -> Any:
    """An array that speaks DLPack, in the value's own memory. A sharded tensor is gathered on the host."""
    shard = _whole_shard(value)
    if shard and shard.mutable:
        _exported.add(shard)
    if shard and not shard.backend.is_host:
        return _torch().exported(shard.array, value.dtype, shard.backend)
    array = shard.array if shard else value.read()
    if not array.flags.writeable or min(array.strides, default=0) < 0:  # which not every consumer can take
        array = array.copy()
    note_shared(array)
    # NumPy's DLPack lacks bfloat16.
    return _torch().exported_from_host(array) if value.dtype == BFLOAT16 else array


def keep_exported(parameter: Variable) -> None:
    """After a write to a Parameter whose memory another library holds, put the new value there."""
    shard = state_shard(parameter)
    if shard and shard in _exported and peek(parameter).type == shard.placement.type:
        place(parameter, shard.placement, shard.backend)


def imported(foreign: Any, gpu: DeviceChoice) -> Value:
    """A value in the memory of another library's array. `gpu` is where that is, unless it is on the host."""
    if foreign.__dlpack_device__()[0] in (HOST[0], _PINNED):
        is_bfloat16 = "bfloat16" in str(getattr(foreign, "dtype", "")).lower()
        return constant(_torch().imported_to_host(foreign) if is_bfloat16 else np.from_dlpack(foreign))
    backend = backend_for(gpu)
    array, type = _torch().imported(foreign, backend)
    placement = Placement(type, Sharding.replicated(Mesh((1,)), type.ndim), 0)
    return Value(type, Shard(placement, backend, array, "a tensor from DLPack"))
