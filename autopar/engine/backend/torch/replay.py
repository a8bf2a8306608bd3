"""Replaying a small step as one CUDA graph, since Python would launch its kernels more slowly than they run."""

import math
import os
import threading
import warnings
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

import torch

from ...ir.graph import Graph, Value
from ...ir.uses import cached_per_graph
from ...planner.cost.fusion_model import FusionModel, FusionRules
from ...util.gc import collector_paused
from .device import TorchDevice, compiles
from .loader import Call

Tensors = Sequence[torch.Tensor]

_LAUNCH_SECONDS = 10e-6
_FLOPS, _BYTES_A_SECOND = 4e14, 2e12
"""Those of a fast GPU. A slower one replays some steps that gain little by it."""
_FUSION = FusionRules(has_epilogues=False, longest_row=math.inf, updates_in_cache=False)
_PLAIN_STEPS = 2
"""The steps in a row, in one setting, before one is captured. The first tunes its kernels."""


class Work(NamedTuple):
    """What some segments are predicted to ask of a GPU."""

    kernels: int
    flops: int
    bytes_given: int
    bytes_made: int


@cached_per_graph
def work_of(graph: Graph) -> Work:
    model = FusionModel(graph, _FUSION)
    return Work(
        len(set(model.kernels.values())),
        sum(node.primitive.flops(*node.input_types) for node in model.kernels),
        sum(value.type.nbytes for value in (*graph.inputs, *graph.state, *graph.updates)),
        sum(value.type.nbytes for value in {*model.stored, *graph.outputs}),
    )


def pays(work: Work, copied: Sequence[int]) -> bool:
    """Whether a replay saves enough launches, given the bytes of each input and output, which it must copy."""
    running = work.flops / _FLOPS + (work.bytes_given + 2 * work.bytes_made) / _BYTES_A_SECOND
    saved = (work.kernels - len(copied) - 1) * _LAUNCH_SECONDS - 2 * sum(copied) / _BYTES_A_SECOND
    # Launches overlap with long kernels, but no step's kernels are all of one length.
    return saved > running / 2


class CudaGraph:
    """All the calls of CUDA that a replay needs."""

    def __init__(self) -> None:
        self._graph, self._stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()

    @staticmethod
    def is_available(device: TorchDevice) -> bool:
        return device.is_gpu and compiles()

    def free_bytes(self) -> int:
        return torch.cuda.mem_get_info()[0]

    def warm_up(self, step: Callable[[], Tensors]) -> Tensors:
        """Run on the stream of the capture, so that libraries set up what they keep for each stream."""
        self._stream.wait_stream(torch.cuda.current_stream())
        try:
            with torch.cuda.stream(self._stream):
                return step()
        finally:
            torch.cuda.current_stream().wait_stream(self._stream)

    def capture(self, step: Callable[[], Tensors]) -> Tensors:
        """Record the step without running it. Each replay fills the tensors that this returns."""
        # A capture that fails doesn't restore the stream. A dataset's threads may call CUDA meanwhile.
        with (
            torch.cuda.stream(torch.cuda.current_stream()),
            torch.cuda.graph(self._graph, stream=self._stream, capture_error_mode="thread_local"),
        ):
            return step()

    def replay(self) -> None:
        self._graph.replay()


class Replay:
    """A step that is captured once it has settled. It must launch the same kernels each time, and never wait."""

    def __init__(self, nbytes: int) -> None:
        """`nbytes` bounds the memory that a captured step keeps for itself."""
        self._nbytes, self._lock = nbytes, threading.Lock()
        self._has_failed = False
        self._start_over(None)

    def _start_over(self, setting: Hashable) -> None:
        self._setting, self._steps = setting, 0
        self._graph: CudaGraph | None = None
        self._inputs: Tensors = ()
        self._outputs: Tensors = ()

    def run(
        self, step: Callable[[Tensors], Tensors], inputs: Tensors, setting: Hashable
    ) -> list[torch.Tensor]:
        """`setting` stands for all else that the step depends on, such as the addresses of its state."""
        with self._lock:
            if setting != self._setting:
                self._start_over(setting)
            self._steps += 1
            if self._steps == _PLAIN_STEPS and not self._has_failed:
                self._graph = CudaGraph()
                return list(self._graph.warm_up(lambda: step(inputs)))
            if self._graph and self._steps == _PLAIN_STEPS + 1:
                self._capture(self._graph, step, inputs)
            if not self._graph:
                return list(step(inputs))
            for buffer, given in zip(self._inputs, inputs, strict=True):
                buffer.copy_(given)
            self._graph.replay()
            return [output.clone() for output in self._outputs]  # The next replay overwrites them.

    @collector_paused  # Destroying another graph would end the capture.
    def _capture(self, graph: CudaGraph, step: Callable[[Tensors], Tensors], inputs: Tensors) -> None:
        self._graph = None
        if 2 * self._nbytes > graph.free_bytes():  # Other steps couldn't use that memory any more.
            return
        try:
            buffers = [x.clone(memory_format=torch.contiguous_format) for x in inputs]
            outputs = graph.capture(lambda: step(buffers))
        except RuntimeError as error:
            self._has_failed = True
            warnings.warn(f"this step runs kernel by kernel, since its capture failed: {error}", stacklevel=1)
        else:
            self._graph, self._inputs, self._outputs = graph, buffers, outputs


def replay_for(device: TorchDevice, calls: Sequence[Call], copied: Sequence[Value]) -> Replay | None:
    """None if a step of these calls, with these inputs and outputs, can't be replayed or wouldn't gain by it."""
    if not CudaGraph.is_available(device) or os.environ.get("AUTOPAR_CUDA_GRAPHS") == "0":
        return None
    if not calls or any(call.on_host or call.collectives for call in calls):
        return None
    work = Work(*map(sum, zip(*(work_of(call.region.graph) for call in calls), strict=True)))
    sizes = [value.type.nbytes for value in copied]
    return Replay(work.bytes_made + sum(sizes)) if pays(work, sizes) else None
