"""The back-end interface: device arrays, programs, executables and point-to-point messages."""

import functools
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple, Protocol

import numpy as np

from .. import registry
from ..distributed.transfers import Regions, transfer
from ..ir.tags import FORWARD, Part
from ..ir.types import TensorType
from ..options import DeviceChoice
from ..sharding.cluster import Cluster
from ..sharding.plan import ShardingPlan
from ..spmd.schedule import Action

DeviceArray = Any
"""A back end's own array, with no wrapper: NumPy's or PyTorch's. The runtime only slices it, and assigns to slices."""

Wait = Callable[[], None]
"""Waits for a message. Until it returns, the message's array must be left alone."""

ONE_ACTION = (Action(FORWARD),)


class Timing(NamedTuple):
    """One kernel or collective of a profiled step."""

    name: str
    origins: list[str]
    communicates: bool
    start: float
    """On the clock of `time.perf_counter`."""
    seconds: float


class Program(Protocol):
    """One rank's step, lowered. It has no memory and no machine code, so it may be of any size."""

    @property
    def parts(self) -> Collection[Part]: ...

    @property
    def memory_bytes(self) -> int:
        """The peak memory on the device, including state, inputs and outputs."""


class Channels(Protocol):
    """The transport behind a program's Send and Receive nodes."""

    def send(self, channel: int, shard: DeviceArray) -> None: ...

    def receive(self, channel: int, shard: DeviceArray) -> None:
        """Fill `shard` with the channel's next message."""


class Executable(ABC):
    """A Program that is ready to run. `run` is the executor of every schedule, on every back end."""

    def __init__(self) -> None:
        self._lock = threading.Lock()  # it has the memory for one step
        self._timings: list[Timing] | None = None

    def run(
        self,
        inputs: Sequence[DeviceArray],
        state: Sequence[DeviceArray],
        actions: Sequence[Action] = ONE_ACTION,
    ) -> list[DeviceArray]:
        """One step: updates `state` in place, and returns the outputs. The device may still be at work on both."""
        with self._lock:
            try:
                self._begin(inputs, state)
                for action in actions:
                    self._execute(action)
                return self._outputs()
            finally:
                self._end()

    @contextmanager
    def timed(self) -> Iterator[list[Timing]]:
        """Yield a list that, after the block, has a Timing for each call that ran inside it."""
        self._timings = timings = list[Timing]()
        try:
            yield timings
        finally:
            self._timings = None

    @abstractmethod
    def _begin(self, inputs: Sequence[DeviceArray], state: Sequence[DeviceArray]) -> None: ...

    @abstractmethod
    def _execute(self, action: Action) -> None: ...

    @abstractmethod
    def _outputs(self) -> list[DeviceArray]: ...

    @abstractmethod
    def _end(self) -> None:
        """Release the step's arrays, whether or not it succeeded."""


class Backend(ABC):
    """A device, and the compiler and the transport that go with it."""

    name: str
    """The device's name, for messages."""
    is_host: bool
    """Whether its arrays are NumPy's."""
    prefetches: bool
    """Whether a receive may be started long before its message is sent."""
    overlaps = True
    """Whether `lower` has a use for spare memory in this job."""
    default_cluster: Cluster
    """The cluster to plan for if the user names none."""

    @abstractmethod
    def memory_limit(self) -> int:
        """The bytes that this rank may use."""

    @abstractmethod
    def lower(self, plan: ShardingPlan, rank: int, first_rank: int = 0, spare_bytes: int = 0) -> Program:
        """The program of `rank` of the plan's mesh, whose rank 0 is `first_rank` of the job.

        It may take `spare_bytes` more, to overlap communication.
        """

    @abstractmethod
    def load(self, program: Any, channels: Channels | None = None) -> Executable:
        """Compile one of its own programs. Ranks that share collectives load theirs together."""

    @abstractmethod
    def empty(self, type: TensorType) -> DeviceArray: ...

    @abstractmethod
    def from_host(self, array: np.ndarray) -> DeviceArray:
        """An array with these values, which may share the memory."""

    @abstractmethod
    def to_host(self, array: DeviceArray, dtype: np.dtype) -> np.ndarray:
        """The inverse of `from_host`. It waits for the device."""

    def gather(self, shard: DeviceArray, type: TensorType, regions: Regions) -> DeviceArray:
        """All-gather a small tensor from each rank's shard of it. All ranks must have agreed to call this."""
        return self.from_host(
            transfer(self.to_host(shard, type.dtype), regions, (type.region,) * len(regions))
        )

    def connect(self, links: Sequence[tuple[int, int]]) -> None:  # noqa: B027
        """Prepare for messages on each link, a sender and a receiver. Both of those ranks call this together."""

    @abstractmethod
    def send(self, array: DeviceArray, peer: int) -> Wait:
        """Start sending a contiguous array. Messages to one peer arrive in order."""

    @abstractmethod
    def receive(self, array: DeviceArray, peer: int) -> Wait:
        """Start filling a contiguous array with the peer's next message."""


@functools.cache
def backend_for(device: DeviceChoice) -> Backend:
    return registry.load(device.backend, "backend").create(device)
