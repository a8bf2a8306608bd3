"""An outlined step as segments of FX graphs, ready to run."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from ...distributed.world import join
from ...ir.graph import Graph, Node, Value
from ...ir.primitives.creation import Constant
from ...ir.primitives.indexing import CheckIndices
from ...ir.types import TensorType
from ...spmd.outline import Outline, outline
from ...spmd.schedule import Action, Part
from ..base import ONE_ACTION, Channels, Executable, Timing
from . import profiler
from .device import TorchDevice, compiles
from .dtypes import stored_number, torch_dtype
from .fx_graph import FxGraph
from .host_calls import host_call, runs_on_host
from .index_errors import IndexChecks
from .process_groups import process_group
from .segments import segments

_FAULT = Value(IndexChecks.FAULT)


class _Segment:
    """One FX graph, compiled unless it has a node that runs on the host."""

    def __init__(
        self,
        graph: Graph,
        device: TorchDevice,
        checks: IndexChecks,
        channels: Channels | None,
        upload: Callable[[Constant], torch.Tensor],
    ) -> None:
        self.graph, self._device = graph, device
        host_node = next(filter(runs_on_host, graph.nodes), None)

        def load(body: Graph) -> Executable:
            return TorchExecutable(outline(body), device)

        call = host_call(host_node, device, channels, load) if host_node else None
        fx = FxGraph(graph, device.torch, checks, call)
        self.has_checks, self.collectives = fx.has_checks, fx.collectives
        self._arguments = (*graph.inputs, *graph.state, *[_FAULT] * bool(checks))
        self._constants = list(map(upload, fx.constants))
        groups = dict.fromkeys(collective.group for collective, _ in fx.collectives)
        for ranks in groups:  # Inductor looks them up
            process_group(ranks, device.torch)
        self._run: Callable[..., Any] = fx.module.forward
        if not host_node and compiles():
            from .inductor import compile_graph  # which takes seconds to import

            self._run = compile_graph(fx.module, fx.argument_types, device.torch)
        if groups:
            self._run = join().watched(sorted(set().union(*groups)), self._run)
        self.last_uses: list[Value] = []

    def run(self, tensors: dict[Value, torch.Tensor]) -> None:
        results = self._run(*map(tensors.__getitem__, self._arguments), *self._constants)
        tensors.update(zip(self.graph.outputs, results, strict=True))
        for value in self.last_uses:
            del tensors[value]


class TorchExecutable(Executable):
    """A step's tensors are in a table by their Values. PyTorch's allocator frees each as it leaves the table."""

    def __init__(self, outline: Outline, device: TorchDevice, channels: Channels | None = None) -> None:
        super().__init__()
        self._outline, self._device = outline, device
        nodes = [node for part in outline.parts.values() for node in part.nodes]
        found = dict.fromkeys(node.primitive for node in nodes if isinstance(node.primitive, CheckIndices))
        self._checks = IndexChecks((check, number) for number, check in enumerate(found, 1))
        upload = functools.cache(lambda constant: device.from_host(constant.value.read()))
        with device.running():
            self._parts = {
                part: [
                    _Segment(each, device, self._checks, channels, upload)
                    for each in segments(graph)
                    if each.outputs or each.state or each.has_effects
                ]
                for part, graph in outline.parts.items()
            }
        self._saved_values = outline.parts[Part.FORWARD].outputs if Part.BACKWARD in outline.parts else ()
        for part, own in self._parts.items():
            _note_last_uses(own, outline.parts[part].outputs, self._saved_values * (part is Part.BACKWARD))
        self._has_channels, self._has_run = bool(channels), False
        self._fault = self._full(IndexChecks.FAULT, 0) if self._checks else None
        """It outlasts a step, so that the steps queued behind a bad index update no state either."""
        self._communicates = bool(channels) or any(x.collectives for own in self._parts.values() for x in own)
        self._tensors: dict[Value, torch.Tensor] = {}
        self._saved: dict[int, list[torch.Tensor]] = {}
        """The activations of each micro-batch that awaits its backward part."""
        self._collectives_run: list[Node] = []
        self._profiled_step: contextlib.AbstractContextManager[None] = contextlib.nullcontext()

    def run(
        self,
        inputs: Sequence[torch.Tensor],
        state: Sequence[torch.Tensor],
        actions: Sequence[Action] = ONE_ACTION,
    ) -> list[torch.Tensor]:
        profiled, self._profiled_step = self._profiled_step, contextlib.nullcontext()
        if self._has_channels:
            self._device.is_first_step, self._has_run = not self._has_run, True
        with self._device.running(), profiled:
            return super().run(inputs, state, actions)

    @contextlib.contextmanager
    def timed(self) -> Iterator[list[Timing]]:
        self._collectives_run.clear()
        with (
            super().timed() as timings,
            profiler.recording(self._device, timings, self._collectives_run) as step,
        ):
            self._profiled_step = step
            yield timings

    def _begin(self, inputs: Sequence[torch.Tensor], state: Sequence[torch.Tensor]) -> None:
        device, outline, tensors = self._device, self._outline, self._tensors
        device.faults.raise_any()
        tensors.update(zip(outline.state, state, strict=True))
        state_memory = {tensor.untyped_storage().data_ptr() for tensor in state} if inputs else set()
        for index, (value, tensor) in enumerate(zip(outline.inputs, inputs, strict=True)):
            if tensor.shape != value.shape or tensor.dtype != torch_dtype(value.dtype):
                raise ValueError(f"input {index} is {tensor.dtype}{list(tensor.shape)}, not {value.type}")
            # The step would overwrite an input that lies in its state.
            if not tensor.is_contiguous() or tensor.untyped_storage().data_ptr() in state_memory:
                tensor = tensor.clone(memory_format=torch.contiguous_format)
            tensors[value] = tensor
        for value, number in outline.accumulators.items():
            tensors[value] = self._full(value.type, number)
        if self._fault is not None:
            tensors[_FAULT] = self._fault

    def _execute(self, action: Action) -> None:
        tensors = self._tensors
        if action.part is Part.BACKWARD:
            tensors.update(zip(self._saved_values, self._saved.pop(action.micro_batch), strict=True))
        for segment in self._parts[action.part]:
            segment.run(tensors)
            if segment.has_checks:
                self._device.faults.add(self._checks, tensors[_FAULT], self._communicates)
            if self._timings is not None:
                self._collectives_run += [node for _, node in segment.collectives]
        if action.part is Part.FORWARD and Part.BACKWARD in self._parts:
            self._saved[action.micro_batch] = list(map(tensors.pop, self._saved_values))

    def _outputs(self) -> list[torch.Tensor]:
        if self._timings is not None:
            self._device.synchronize()
        return [self._tensors[value] for value in self._outline.outputs]

    def _end(self) -> None:
        self._tensors.clear()
        self._saved.clear()

    def _full(self, type: TensorType, number: Any) -> torch.Tensor:
        return self._device.empty(type).fill_(stored_number(number, type.dtype))


def _note_last_uses(own: Sequence[_Segment], kept: Sequence[Value], consumed: Sequence[Value]) -> None:
    """Has each value that a part makes or consumes dropped after its last use, unless it is `kept`."""
    temporaries = {*consumed, *(value for segment in own for value in segment.graph.outputs)} - {*kept}
    for segment in reversed(own):
        segment.last_uses = list(temporaries.intersection((*segment.graph.inputs, *segment.graph.outputs)))
        temporaries.difference_update(segment.last_uses)
