"""A Program with its memory and machine code, ready to run."""

import bisect
import functools
import itertools
import operator
import time
from collections.abc import Callable, Sequence

import numpy as np

from ...distributed.resources import own_cores
from ...ir.primitives.collective import Collective
from ...ir.primitives.control import ControlFlow
from ...ir.primitives.expert_kernels import NumpyLibrary
from ...ir.primitives.experts import ExpertsBase
from ...ir.primitives.pipeline import Receive, Send
from ...ir.tags import Part
from ...ir.types import TensorType
from ...spmd.schedule import Action
from ..base import Channels, Executable, Timing
from .allocator import address, allocate
from .codegen import Target, compile_kernel, host
from .lowering import lower
from .lowering.program import Call, CpuProgram, KernelCall
from .lowering.statements import PrimitiveCall
from .lowering.threads import TASK_COST, parallelize, with_scratch
from .lowering.views import Buffer, View
from .thread_pool import bind_kernels

Run = Callable[[], None]
BindCollective = Callable[[Collective, list[np.ndarray], list[np.ndarray]], Run]

_ARENA = 1
_COMMUNICATING = (Collective, Receive, Send)


class CpuExecutable(Executable):
    """A loaded CPU program, whose data lies in a few blocks: scratch, the arena, constants and callers' arrays.

    Kernels find these through a table of base addresses, which is all that a step has to update.
    """

    def __init__(
        self,
        program: CpuProgram,
        bind_collective: BindCollective,
        target: Target | None = None,
        threads: int | None = None,
        task_cost: int = TASK_COST,
        channels: Channels | None = None,
    ) -> None:
        super().__init__()
        self._target, threads = target or host(), threads or own_cores()
        self._regions = {
            call: parallelize(call, threads, task_cost)
            for call in program.calls
            if isinstance(call, KernelCall)
        }
        self.program = program = with_scratch(program, self._regions.values())
        tasks = [task for regions in self._regions.values() for region in regions for task in region]
        self._code = {task.kernel: compile_kernel(task.kernel, self._target) for task in tasks}

        used = dict.fromkeys(buffer for call in (*program.calls, *tasks) for buffer in call.buffers)
        constants = {buffer: _in_c_order(buffer.constant.read()) for buffer in used if buffer.constant}
        scratch_bytes = max((each.scratch_bytes for each in self._code.values()), default=0)
        self._scratches = [_bytes(scratch_bytes) for _ in range(threads)]
        own = [self._scratches[0], _bytes(program.arena_bytes)]
        self._blocks = [*own, *constants.values()]
        others = (*constants, *program.state, *program.inputs, *program.outputs)
        self._block_of = {buffer: block for block, buffer in enumerate(others, len(own))}
        self._bases = np.zeros((threads, len(own) + len(others)), np.int64)
        self._addresses = self._bases[0]
        self._addresses[: len(self._blocks)] = list(map(address, self._blocks))
        self._bases[:, 0] = list(map(address, self._scratches))
        self._first_state = len(self._blocks)
        self._first_input = self._first_state + len(program.state)
        self._state: list[np.ndarray] = []
        self._state_edges: list[int] = []
        self._staging: dict[int, np.ndarray] = {}

        self._bind_collective, self._channels = bind_collective, channels
        self._sending_state: dict[PrimitiveCall, Run] = {}
        """The collectives that read the state where it lies, and are bound again when that changes."""
        self._primitives = {
            call: self._collective(call)
            if isinstance(call.primitive, _COMMUNICATING)
            else self._in_numpy(call)
            for call in program.calls
            if isinstance(call, PrimitiveCall)
        }
        self._steps = self._scheduled(self._joined_steps)

    def _begin(self, inputs: Sequence[np.ndarray], state: Sequence[np.ndarray]) -> None:
        if len(self._state) != len(state) or not all(map(operator.is_, self._state, state)):
            self._adopt(state)
        for array, buffer in zip(inputs, self.program.inputs, strict=True):
            self._take(array, buffer.type)
        for buffer in self.program.outputs:
            array = np.empty(buffer.type.shape, buffer.type.dtype)
            self._addresses[len(self._blocks)] = address(array)
            self._blocks.append(array)

    def _execute(self, action: Action) -> None:
        slots = (self._steps if self._timings is None else self._timed_steps)[action.part]
        for step in slots[action.micro_batch % len(slots)]:
            step()

    def _outputs(self) -> list[np.ndarray]:
        return self._blocks[self._first_input + len(self.program.inputs) :]

    def _end(self) -> None:
        del self._blocks[self._first_input :]

    @functools.cached_property
    def _timed_steps(self) -> dict[Part, list[list[Run]]]:
        def timed(call: Call) -> Run:
            step, origins = self._step(call), list(dict.fromkeys(filter(None, map(str, call.attributions))))
            name, communicates = (
                call.name,
                isinstance(call, PrimitiveCall) and isinstance(call.primitive, _COMMUNICATING),
            )

            def run() -> None:
                start = time.perf_counter()
                step()
                if self._timings is not None:
                    self._timings.append(
                        Timing(name, origins, communicates, start, time.perf_counter() - start)
                    )

            return run

        return self._scheduled(lambda calls: list(map(timed, calls)))

    def _scheduled(self, steps_of: Callable[[Sequence[Call]], list[Run]]) -> dict[Part, list[list[Run]]]:
        return {part: list(map(steps_of, slots)) for part, slots in self.program.parts.items()}

    def _joined_steps(self, calls: Sequence[Call]) -> list[Run]:
        """The calls, with successive kernels joined so that one call from Python runs them all."""
        runs = itertools.groupby(calls, lambda call: isinstance(call, KernelCall) or call)
        return [self._step(*run) for _, run in runs]

    def _take(self, array: np.ndarray, type: TensorType) -> None:
        """Append an input to the blocks."""
        block = len(self._blocks)
        if array.shape != type.shape or array.dtype != type.dtype:
            raise _mismatch(f"input {block - self._first_input}", array, type)
        # The step would overwrite an input that lies in its state.
        if not _is_plain(array) or bisect.bisect(self._state_edges, start := address(array)) % 2:
            array = self._staged(block, array)
            start = address(array)
        self._addresses[block] = start
        self._blocks.append(array)

    def _staged(self, block: int, array: np.ndarray) -> np.ndarray:
        """A staging copy of an input. The buffer is reused, since fresh pages cost more than the copy."""
        if block not in self._staging:
            self._staging[block] = allocate(TensorType(array.shape, array.dtype))
        self._staging[block][...] = array
        return self._staging[block]

    def _adopt(self, state: Sequence[np.ndarray]) -> None:
        for index, (array, buffer) in enumerate(zip(state, self.program.state, strict=True)):
            if TensorType(array.shape, array.dtype) != buffer.type:
                raise _mismatch(f"state {index}", array, buffer.type)
        if not all(array.flags.c_contiguous and array.flags.writeable for array in state):
            raise ValueError("state is updated in place, so it must be C-contiguous and writeable")
        self._blocks[self._first_state :] = self._state = list(state)
        starts = list(map(address, state))
        self._addresses[self._first_state : self._first_input] = starts
        self._state_edges = sorted(
            [*starts, *(start + x.nbytes for start, x in zip(starts, state, strict=True))]
        )
        self._sending_state.update({call: self._bound(call) for call in self._sending_state})

    def _locate(self, buffer: Buffer, offset: int) -> tuple[int, int]:
        """An element's block, and its byte offset in it."""
        distance = self.program.offsets.get(buffer, 0) + offset * buffer.type.dtype.itemsize
        return self._block_of.get(buffer, _ARENA), distance

    def _array(self, view: View) -> np.ndarray:
        if not view.size:
            return np.empty(view.shape, view.dtype)
        block, distance = self._locate(view.buffer, view.offset)
        strides = [stride * view.dtype.itemsize for stride in view.strides]
        return np.ndarray(view.shape, view.dtype, self._blocks[block], distance, strides)

    def _step(self, *calls: Call) -> Run:
        if isinstance(calls[0], PrimitiveCall):
            return self._primitives[calls[0]]

        def bound(task: KernelCall) -> tuple[int, np.ndarray]:
            arguments = np.array([self._locate(*argument) for argument in task.arguments], np.int64)
            return self._code[task.kernel].address, arguments

        regions = [region for call in calls if isinstance(call, KernelCall) for region in self._regions[call]]
        return bind_kernels([list(map(bound, region)) for region in regions], self._bases)

    def _collective(self, call: PrimitiveCall) -> Run:
        """Bind a collective. The ranks do so together, since the first binding may communicate."""
        if all(view.buffer.home == "arena" for view in call.operands):
            return self._bound(call)
        current = self._sending_state
        current[call] = self._bound(call)
        return lambda: current[call]()

    def _bound(self, call: PrimitiveCall) -> Run:
        """Bind a call to its arrays. Until there is state, untouched memory stands in for it."""
        operands = [
            self._array(view) if self._state or view.buffer.home == "arena" else allocate(view.type)
            for view in call.operands
        ]
        results = list(map(self._array, call.targets))
        if isinstance(call.primitive, Collective):
            return self._bind_collective(call.primitive, operands, results)
        assert self._channels and isinstance(call.primitive, Receive | Send)
        carry_out = self._channels.send if isinstance(call.primitive, Send) else self._channels.receive
        return functools.partial(carry_out, call.primitive.channel, *operands, *results)

    def _in_numpy(self, call: PrimitiveCall) -> Run:
        targets = list(map(self._array, call.targets))
        compute = (
            self._steered(call.primitive)
            if isinstance(call.primitive, ControlFlow)
            else call.primitive.results
        )
        fixed = [
            self._array(view) if view.buffer.home in ("arena", "constant") else None for view in call.operands
        ]

        def run_reference_kernel() -> None:
            operands = [
                self._array(view) if array is None else array
                for view, array in zip(call.operands, fixed, strict=True)
            ]
            if isinstance(call.primitive, ExpertsBase):  # whose results are too large to have twice
                call.primitive.fill(NumpyLibrary(), operands, targets)
                return
            for target, result in zip(targets, compute(*operands), strict=True):
                target[...] = result

        return run_reference_kernel

    def _steered(self, control: ControlFlow) -> Callable[..., Sequence[np.ndarray]]:
        bodies = {
            body: CpuExecutable(lower(body), self._bind_collective, self._target)
            for body in control.bodies.values()
        }
        return functools.partial(control.interpret, lambda body, operands: bodies[body].run(operands, ()))


def _bytes(count: int) -> np.ndarray:
    return allocate(TensorType((count,), np.dtype(np.uint8)))


def _is_plain(array: np.ndarray) -> bool:
    return isinstance(array, np.ndarray) and (flags := array.flags).c_contiguous and flags.aligned


def _in_c_order(array: np.ndarray) -> np.ndarray:
    return array if _is_plain(array) else np.array(array, order="C")


def _mismatch(what: str, array: np.ndarray, type: TensorType) -> ValueError:
    """The error for an array of the wrong type, past whose end machine code might read."""
    return ValueError(f"{what} is {TensorType(array.shape, array.dtype)}, not {type}")
