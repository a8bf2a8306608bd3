"""The Timings of a step, from PyTorch's profiler."""

import contextlib
import os
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch.autograd import DeviceType
from torch.profiler import ProfilerActivity, profile, record_function

from ...ir.graph import Node
from ..base import Timing
from .device import TorchDevice

MESSAGE = "pipeline message"
"""What a wait for a send or a receive is recorded as."""

_STEP = "autopar step"
_COLLECTIVE, _WAIT = "_c10d_functional::", "_c10d_functional::wait_tensor"
_ON_HOST = "autopar::"


def communicating(node: Node, call: Callable[..., Any]) -> Callable[..., Any]:
    """The call that carries out a node on the host, which a profile shows with the node's name and line."""
    label = f"{_ON_HOST}{node.primitive.name} {node.attribution}"

    def recorded(*operands: Any) -> Any:
        if not torch.autograd._profiler_enabled():
            return call(*operands)
        with record_function(label):
            return call(*operands)

    return recorded


@contextlib.contextmanager
def recording(
    device: TorchDevice, timings: list[Timing], collectives: Sequence[Node]
) -> Iterator[AbstractContextManager[None]]:
    """Gives a context for the step to run in, and fills `timings` when it ends.

    By then `collectives` must have the node of each one that ran, in order.
    """
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # or it prints two lines for each step
    start = 0.0

    @contextlib.contextmanager
    def marked_step() -> Iterator[None]:
        nonlocal start
        start = time.perf_counter()
        with record_function(_STEP):
            yield

    activities = [ProfilerActivity.CPU, *[ProfilerActivity.CUDA] * device.is_gpu]
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*Profiler clears events")
        with profile(activities=activities) as profiler:
            yield marked_step()
    events = profiler.events()
    step = next(event for event in events if event.name == _STEP and event.device_type == DeviceType.CPU)
    origins = (str(node.attribution) for node in collectives)
    for name, lines, communicates, first, last in (
        _on_gpu(events) if device.is_gpu else _on_cpu(step, origins)
    ):
        offset = 1e-6 * (first - step.time_range.start)
        timings.append(Timing(name, lines, communicates, start + offset, 1e-6 * (last - first)))


_Event = tuple[str, list[str], bool, float, float]
"""A Timing's name, origins and kind, with its start and its end in the profiler's microseconds."""


def _on_gpu(events: Sequence[Any]) -> Iterator[_Event]:
    for event in events:
        if event.device_type == DeviceType.CUDA and not event.is_user_annotation:
            yield event.name, [], event.name.startswith("nccl"), event.time_range.start, event.time_range.end


def _on_cpu(step: Any, origins: Iterator[str]) -> Iterator[_Event]:
    """The profiler doesn't see Inductor's own kernels, which run between the ops that it does see."""
    done, lines = step.time_range.start, list[str]()
    for event in _ops(step):
        first, last = event.time_range.start, event.time_range.end
        if first > done:
            yield "generated kernels", [], False, done, first
        is_collective = event.name.startswith(_COLLECTIVE)
        if is_collective and event.name != _WAIT:
            lines = list(filter(None, [next(origins, "")]))
        if event.name.startswith(_ON_HOST):
            name, _, origin = event.name.removeprefix(_ON_HOST).partition(" ")
            yield name, list(filter(None, [origin])), True, first, last
        else:
            name = event.name.rpartition("::")[2]
            yield name, lines * is_collective, is_collective or name == MESSAGE, first, last
        done = last


def _ops(event: Any) -> Iterator[Any]:
    """The outermost ops under an event."""
    for child in event.cpu_children:
        yield from [child] if "::" in child.name or child.name == MESSAGE else _ops(child)
