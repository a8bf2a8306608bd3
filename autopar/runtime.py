"""The device's queue of work. There is one, in order, so all streams are the same."""

import time
from contextlib import nullcontext

from . import context
from ._keys import accepted
from ._namespace import leave_out_names
from .engine.backend.base import backend_for
from .engine.ir.types import FLOAT32, TensorType

__all__ = [
    "Event",
    "Stream",
    "StreamCtx",
    "communication_stream",
    "current_stream",
    "default_stream",
    "dispatch_threads_num",
    "empty_cache",
    "launch_blocking",
    "set_cpu_affinity",
    "set_cur_stream",
    "set_kernel_launch_capture",
    "set_kernel_launch_group",
    "set_memory",
    "synchronize",
]


def synchronize() -> None:
    """Wait until the device has done all that it was given."""
    backend = backend_for(context._options().runs_on)
    backend.to_host(backend.empty(TensorType((1,), FLOAT32)), FLOAT32)


class Event:
    """A point in the device's work. Recording one waits for the device."""

    def __init__(self, enable_timing: bool = False, blocking: bool = False) -> None:
        self._seconds: float | None = None

    def record(self, stream: "Stream | None" = None) -> None:
        synchronize()
        self._seconds = time.perf_counter()

    def wait(self, stream: "Stream | None" = None) -> None:
        pass

    synchronize = wait

    def query(self) -> bool:
        return True

    def elapsed_time(self, end_event: "Event") -> float:
        """In milliseconds."""
        if self._seconds is None or end_event._seconds is None:
            raise RuntimeError("For 'elapsed_time', record both events first")
        return 1000 * (end_event._seconds - self._seconds)


class Stream:
    """The one queue, so no stream has to wait for another."""

    def __init__(self, priority: int = 0) -> None:
        pass

    def synchronize(self) -> None:
        synchronize()

    def query(self) -> bool:
        synchronize()
        return True

    def record_event(self, event: Event | None = None) -> Event:
        (event := event or Event()).record()
        return event

    def wait_event(self, event: Event) -> None:
        pass

    def wait_stream(self, stream: "Stream") -> None:
        pass


_STREAM = Stream()


def current_stream() -> Stream:
    return _STREAM


default_stream = communication_stream = current_stream
StreamCtx = nullcontext

set_memory = accepted("runtime.set_memory", ": set memory_limit in the parallel context")
set_cur_stream = accepted("runtime.set_cur_stream")
empty_cache = accepted("runtime.empty_cache")
launch_blocking = accepted("runtime.launch_blocking")
dispatch_threads_num = accepted("runtime.dispatch_threads_num")
set_cpu_affinity = accepted("runtime.set_cpu_affinity")
set_kernel_launch_group = accepted("runtime.set_kernel_launch_group")
set_kernel_launch_capture = accepted("runtime.set_kernel_launch_capture")

leave_out_names(
    __name__,
    *("MemPool", "PluggableAllocator", "use_mem_pool", "memory_replay", "memory_stats", "memory_summary"),
    *("memory_allocated", "max_memory_allocated", "reset_max_memory_allocated", "reset_peak_memory_stats"),
    *("memory_reserved", "max_memory_reserved", "reset_max_memory_reserved"),
    *("get_device_limit", "set_device_limit"),
    *("StreamLimitCtx", "get_stream_limit", "set_stream_limit", "reset_stream_limit"),
)
