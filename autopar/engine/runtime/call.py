"""Calling a CompiledStep: from the caller's tensors to this rank's shards, and from its results back to tensors."""

import functools
import operator
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np

from ..backend.base import Backend, DeviceArray
from ..capture.copies import outdate_copies
from ..capture.state import Variable, peek, read
from ..distributed import shutdown
from ..distributed.transfers import Regions, transfer
from ..distributed.world import join
from ..ir.graph import Value
from ..ir.types import region_index
from ..options import Options
from ..sharding.sharding import Sharding, batch_sharding
from . import fingerprints, profiler, replicas
from .compiled_step import CompiledStep
from .placements import Placement
from .shards import Shard, split_shard

GATHERED_BYTES = 1 << 20
"""Results up to this size are all-gathered eagerly, so that one rank can print them alone."""


def is_rows(value: Value, options: Options) -> bool:
    """Whether the input is this rank's part of a batch."""
    return value.ndim > 0 and (value.rows is not None or not (options.full_batch or value.is_global))


def sharding_of(value: Value, options: Options) -> Sharding | None:
    """The sharding in which an input of this global shape arrives. None if every rank has it all, so any will do."""
    if options.devices == 1:
        return None
    if shard := split_shard(value):
        return shard.placement.sharding
    return batch_sharding(value.shape, options.devices) if is_rows(value, options) else None


def arrival_of(tensor: Variable) -> Hashable:
    """Cache key: what `sharding_of` and `is_rows` depend on, besides the type and the options."""
    value = peek(tensor)
    return shard.placement if (shard := split_shard(value)) else value.rows or value.is_global


class BoundCall:
    """A CompiledStep bound to one sharding of its inputs: the fast path, when nothing has changed."""

    def __init__(
        self, name: str, step: CompiledStep, arrivals: Sequence[Regions | None], fingerprint: int
    ) -> None:
        """`arrivals` has each input's region on each rank, or None if every rank has all of it.

        `fingerprint` is for the checked barrier before each run, and 0 if this rank runs alone.
        """
        step.bind()
        self.step, self._token, self._run = step, fingerprint, profiler.runner(step, name)
        self._world = join() if fingerprint else None
        self._shared = [
            index for index, arrival in enumerate(arrivals) if arrival is None and step.plan.devices > 1
        ]
        """The inputs that all ranks must have alike."""
        self._feeds = [_feed(*pair, step.backend) for pair in zip(arrivals, step.inputs, strict=True)]
        self._results = [
            _result(placement, step.backend, f"result {index} of {name}")
            for index, placement in enumerate(step.outputs)
        ]

    def is_ready(self, inputs: Sequence[Variable]) -> bool:
        """Whether it can run as it is, on these inputs. On several ranks, all get the same answer."""
        step, world = self.step, self._world
        if not (step.captured.is_current() and step.is_bound()):
            return False
        if world is None:
            return True
        hashes = [fingerprints.of_input(peek(inputs[index])) for index in self._shared]
        # Python's hash of integers is the same in every process.
        return world.checked_barrier(1 + hash((self._token, *hashes)) % 2**62)

    def blocks(self, inputs: Sequence[Variable]) -> list[DeviceArray]:
        """This rank's shard of each input, as the program takes it."""
        return list(map(operator.call, self._feeds, inputs))

    def run(self, inputs: Sequence[Variable]) -> Any:
        try:
            arrays = self._run(self.blocks(inputs))
            results = list(map(operator.call, self._results, arrays))
        except BaseException as error:
            if self._world:  # The others are in the middle of the step, where no barrier can reach them.
                shutdown.fail(error)
            raise
        if self._world:
            replicas.keep_equal(self.step)
        outdate_copies(self.step.captured.written)
        return self.step.captured.results(results)


def _given(tensor: Variable) -> np.ndarray:
    data = peek(tensor).data
    return data.to_host() if isinstance(data, Shard) else read(tensor).read()


def _feed(
    arrival: Regions | None, placement: Placement, backend: Backend
) -> Callable[[Variable], DeviceArray]:
    """A function from the caller's tensor to the shard that the program takes."""
    if arrival is not None and arrival != placement.regions:
        return lambda tensor: backend.from_host(transfer(_given(tensor), arrival, placement.regions))
    index = region_index(placement.mine) if arrival is None and placement.is_split else None

    def feed(tensor: Variable) -> DeviceArray:
        array = tensor._value.data
        if not isinstance(array, np.ndarray):
            if isinstance(array, Shard) and array.backend is backend:
                return array.array[index] if index else array.array
            array = _given(tensor)
        return backend.from_host(array[index] if index else array)

    return feed


def _result(placement: Placement, backend: Backend, name: str) -> Callable[[DeviceArray], Value]:
    """A function from the program's output shard to a result. One on a device stays there until it is read."""
    value = functools.partial(Value, placement.type, is_global=len(placement.regions) > 1)
    if placement.is_split and placement.type.nbytes <= GATHERED_BYTES:
        whole = _result(placement.replicated, backend, name)
        return lambda array: whole(backend.gather(array, placement.type, placement.regions))
    if placement.is_split or not backend.is_host:
        return lambda array: value(Shard(placement, backend, array, name))
    return value
