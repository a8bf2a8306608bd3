"""An outlined step as calls of compiled regions, ready to run."""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from ...ir.graph import Node, Value
from ...ir.primitives.indexing import CheckIndices
from ...ir.tags import PROLOGUE
from ...ir.types import TensorType
from ...spmd.outline import Outline
from ...spmd.outline import outline as outlined
from ...spmd.schedule import Action
from ..base import ONE_ACTION, Channels, Executable, Timing
from . import profiler
from .device import TorchDevice
from .dtypes import stored_number, torch_dtype
from .index_errors import IndexChecks
from .loader import FAULT, Call, Loader
from .replay import replay_for
from .segments import with_computed_outputs


class TorchExecutable(Executable):
    """A step's tensors are in a table by their Values. PyTorch's allocator frees each as it leaves the table."""

    def __init__(self, outline: Outline, device: TorchDevice, channels: Channels | None = None) -> None:
        super().__init__()
        self._outline, self._device = outline, device
        nodes = [node for part in outline.parts.values() for node in part.nodes]
        found = dict.fromkeys(node.primitive for node in nodes if isinstance(node.primitive, CheckIndices))
        self._checks = IndexChecks((check, number) for number, check in enumerate(found, 1))
        last = max(outline.parts)
        parts = {**outline.parts, last: with_computed_outputs(outline.parts[last])}
        self._results = parts[last].outputs
        loader = Loader(device, self._checks, channels, lambda body: TorchExecutable(outlined(body), device))
        with device.running():
            self._parts = loader.calls(parts, self._results)
        self._saves = {part: () if part in (PROLOGUE, last) else parts[part].outputs for part in parts}
        saved = {value for own in self._saves.values() for value in own}
        self._restores = {part: [x for x in graph.inputs if x in saved] for part, graph in parts.items()}
        self._last_reader = {value: part for part, own in self._restores.items() for value in own}
        for part, own in self._parts.items():
            _note_last_uses(own, parts[part].outputs, self._restores[part])
        self._has_channels, self._has_run = bool(channels), False
        self._fault = self._full(IndexChecks.FAULT, 0) if self._checks else None
        """It outlasts a step, so that the steps queued behind a bad index update no state either."""
        self._has_checked = False
        """Whether an index has been checked since the fault was last sent to the host."""
        calls = [call for own in self._parts.values() for call in own]
        self._communicates = bool(channels) or any(call.collectives for call in calls)
        self._replay = replay_for(device, calls, (*outline.inputs, *self._results))
        self._tensors: dict[Value, torch.Tensor] = {}
        self._saved: dict[tuple[Value, int], torch.Tensor] = {}
        """What each micro-batch has saved for its later parts."""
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
        for index, (value, tensor) in enumerate(zip(self._outline.inputs, inputs, strict=True)):
            if tensor.shape != value.shape or tensor.dtype != torch_dtype(value.dtype):
                raise ValueError(f"input {index} is {tensor.dtype}{list(tensor.shape)}, not {value.type}")
        step = functools.partial(super().run, state=state, actions=actions)
        with self._device.running(), profiled:
            self._device.faults.raise_any()
            if self._replay and self._timings is None:
                outputs = self._replay.run(step, inputs, (*actions, *map(torch.Tensor.data_ptr, state)))
                self._has_checked = bool(self._checks)
            else:
                outputs = step(inputs)
            self._report_fault()
            if self._timings is not None:
                self._device.synchronize()
            return outputs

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
        outline, tensors = self._outline, self._tensors
        tensors.update(zip(outline.state, state, strict=True))
        state_memory = {tensor.untyped_storage().data_ptr() for tensor in state} if inputs else set()
        for value, tensor in zip(outline.inputs, inputs, strict=True):
            # The step would overwrite an input that lies in its state.
            if not tensor.is_contiguous() or tensor.untyped_storage().data_ptr() in state_memory:
                tensor = tensor.clone(memory_format=torch.contiguous_format)
            tensors[value] = tensor
        for value, number in outline.accumulators.items():
            tensors[value] = self._full(value.type, number)
        if self._fault is not None:
            tensors[FAULT] = self._fault

    def _execute(self, action: Action) -> None:
        (part, micro_batch), tensors, saved = action, self._tensors, self._saved
        for value in self._restores[part]:
            key = value, micro_batch
            tensors[value] = saved.pop(key) if self._last_reader[value] == part else saved[key]
        for call in self._parts[part]:
            if call.on_host:
                self._report_fault()
            call.run(tensors)
            self._has_checked |= call.has_checks
            if self._timings is not None:
                self._collectives_run += call.collectives
        for value in self._saves[part]:
            saved[value, micro_batch] = tensors.pop(value)

    def _report_fault(self) -> None:
        if self._has_checked and self._fault is not None:
            self._has_checked = False
            self._device.faults.add(self._checks, self._fault, self._communicates)

    def _outputs(self) -> list[torch.Tensor]:
        return [self._tensors[value] for value in self._results]

    def _end(self) -> None:
        self._tensors.clear()
        self._saved.clear()

    def _full(self, type: TensorType, number: Any) -> torch.Tensor:
        return self._device.empty(type).fill_(stored_number(number, type.dtype))


def _note_last_uses(own: Sequence[Call], kept: Sequence[Value], consumed: Sequence[Value]) -> None:
    """Has each value that a part makes or consumes dropped at its last use, unless it is `kept`."""
    temporaries = {*consumed, *(value for call in own for value in call.results if value)} - {*kept}
    for call in reversed(own):
        call.last_uses = list(temporaries.intersection(call.arguments))
        temporaries.difference_update(call.last_uses)
