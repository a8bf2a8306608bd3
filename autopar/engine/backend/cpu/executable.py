"""A Program with its memory and machine code, ready to run."""

import bisect
import functools
import itertools
import operator
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np

from ...distributed.resources import own_cores
from ...ir.graph import Graph
from ...ir.primitives.collective import Collective
from ...ir.types import TensorType
from .allocator import address, allocate
from .codegen import Target, compile_kernel, host
from .control_flow import standing_in_for
from .lowering import lower
from .lowering.program import Call, KernelCall, Program
from .lowering.statements import PrimitiveCall
from .lowering.threads import PIECE_COST, share_out, with_scratch
from .lowering.views import Buffer, View
from .thread_pool import bind_kernels

__all__ = ["BindCollective", "Executable", "Timing", "allocate"]

Run = Callable[[], None]
BindCollective = Callable[[Collective, list[np.ndarray], list[np.ndarray]], Run]

_ARENA = 1


class Timing(NamedTuple):
    call: Call
    seconds: float
    start: float = 0.0

    @property
    def attributions(self) -> list[str]:
        return list(dict.fromkeys(filter(None, map(str, self.call.attributions))))

    def __str__(self) -> str:
        return f"{1e3 * self.seconds:9.3f} ms  {self.call.name}  {'; '.join(self.attributions)}"


class Executable:
    """Everything lies in one of a few blocks of memory: scratch, the arena, a constant, or a caller's array.

    Kernels find these through a table of addresses, which is all that a step has to bring up to date.
    """

    def __init__(
        self,
        program: Program,
        bind_collective: BindCollective,
        target: Target | None = None,
        threads: int | None = None,
        piece_cost: int = PIECE_COST,
    ) -> None:
        self._target, threads = target or host(), threads or own_cores()
        self._phases = {
            call: share_out(call, threads, piece_cost)
            for call in program.calls
            if isinstance(call, KernelCall)
        }
        self.program = program = with_scratch(program, self._phases.values())
        self._timings: list[Timing] | None = None
        pieces = [piece for phases in self._phases.values() for phase in phases for piece in phase]
        self._code = {piece.kernel: compile_kernel(piece.kernel, self._target) for piece in pieces}

        used = dict.fromkeys(buffer for call in (*program.calls, *pieces) for buffer in call.buffers)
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
        self._stages: dict[int, np.ndarray] = {}
        self._turn = threading.Lock()  # there is one arena, and one table of addresses

        self._bind_collective = bind_collective
        self._sending_state: dict[PrimitiveCall, Run] = {}
        """The collectives that read the state where it lies, and are bound again when that changes."""
        self._primitives = {
            call: self._collective(call) if isinstance(call.primitive, Collective) else self._in_numpy(call)
            for call in program.calls
            if isinstance(call, PrimitiveCall)
        }
        self._steps = self._scheduled(self._joined_steps)

    def run(self, inputs: Sequence[np.ndarray], state: Sequence[np.ndarray]) -> list[np.ndarray]:
        """One step: updates `state` in place, and returns the outputs."""
        with self._turn:
            if len(self._state) != len(state) or not all(map(operator.is_, self._state, state)):
                self._adopt(state)
            blocks, first = self._blocks, self._first_input
            try:
                for array, buffer in zip(inputs, self.program.inputs, strict=True):
                    self._take(array, buffer.type)
                for buffer in self.program.outputs:
                    array = np.empty(buffer.type.shape, buffer.type.dtype)
                    self._addresses[len(blocks)] = address(array)
                    blocks.append(array)
                for step in self._steps if self._timings is None else self._timed_steps:
                    step()
                return blocks[first + len(inputs) :]
            finally:
                del blocks[first:]

    def profile(self, inputs: Sequence[np.ndarray], state: Sequence[np.ndarray]) -> list[Timing]:
        """One step, as `run` makes it, but that it times each call and drops the outputs."""
        with self.timed() as timings:
            self.run(inputs, state)
        return timings

    @contextmanager
    def timed(self) -> Iterator[list[Timing]]:
        """Gives a list, to which each call that runs inside the `with` adds its time."""
        self._timings = timings = list[Timing]()
        try:
            yield timings
        finally:
            self._timings = None

    @functools.cached_property
    def _timed_steps(self) -> list[Run]:
        def timed(call: Call, step: Run) -> None:
            start = time.perf_counter()
            step()
            if self._timings is not None:
                self._timings.append(Timing(call, time.perf_counter() - start, start))

        return self._scheduled(
            lambda calls: [functools.partial(timed, call, self._step(call)) for call in calls]
        )

    def _scheduled(self, steps_of: Callable[[Sequence[Call]], list[Run]]) -> list[Run]:
        spans, calls = self.program.spans, self.program.calls
        steps = {span: steps_of(calls[span.start : span.stop]) for span in dict.fromkeys(spans)}
        return [step for span in spans for step in steps[span]]

    def _joined_steps(self, calls: Sequence[Call]) -> list[Run]:
        """Successive kernels are one step, so Python is left once for all of them."""
        runs = itertools.groupby(calls, lambda call: isinstance(call, KernelCall) or call)
        return [self._step(*run) for _, run in runs]

    def _take(self, array: np.ndarray, type: TensorType) -> None:
        """Makes an input the next block."""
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
        """A copy of an input, in memory that is kept, since fresh pages cost more than the copying."""
        if block not in self._stages:
            self._stages[block] = allocate(TensorType(array.shape, array.dtype))
        self._stages[block][...] = array
        return self._stages[block]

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
        """An element's block, and its distance in bytes from the start of that."""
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

        def bound(piece: KernelCall) -> tuple[int, np.ndarray]:
            arguments = np.array([self._locate(*argument) for argument in piece.arguments], np.int64)
            return self._code[piece.kernel].address, arguments

        phases = [phase for call in calls if isinstance(call, KernelCall) for phase in self._phases[call]]
        return bind_kernels([list(map(bound, phase)) for phase in phases], self._bases)

    def _collective(self, call: PrimitiveCall) -> Run:
        """The ranks bind it together, since the first time may communicate."""
        if all(view.buffer.home == "arena" for view in call.operands):
            return self._bound(call)
        current = self._sending_state
        current[call] = self._bound(call)
        return lambda: current[call]()

    def _bound(self, call: PrimitiveCall) -> Run:
        """Until there is state, untouched memory stands in for it."""
        assert isinstance(call.primitive, Collective)
        operands = [
            self._array(view) if self._state or view.buffer.home == "arena" else allocate(view.type)
            for view in call.operands
        ]
        return self._bind_collective(call.primitive, operands, list(map(self._array, call.targets)))

    def _in_numpy(self, call: PrimitiveCall) -> Run:
        targets = list(map(self._array, call.targets))

        def compiled(body: Graph) -> Graph:
            nested = Executable(lower(body), self._bind_collective, self._target)
            return standing_in_for(body, functools.partial(nested.run, state=()))

        primitive = call.primitive.with_bodies(compiled)
        fixed = [
            self._array(view) if view.buffer.home in ("arena", "constant") else None for view in call.operands
        ]

        def run_reference_kernel() -> None:
            operands = [
                self._array(view) if array is None else array
                for view, array in zip(call.operands, fixed, strict=True)
            ]
            for target, result in zip(targets, primitive.results(*operands), strict=True):
                target[...] = result

        return run_reference_kernel


def _bytes(count: int) -> np.ndarray:
    return allocate(TensorType((count,), np.dtype(np.uint8)))


def _is_plain(array: np.ndarray) -> bool:
    return isinstance(array, np.ndarray) and (flags := array.flags).c_contiguous and flags.aligned


def _in_c_order(array: np.ndarray) -> np.ndarray:
    return array if _is_plain(array) else np.array(array, order="C")


def _mismatch(what: str, array: np.ndarray, type: TensorType) -> ValueError:
    """Machine code would read past the end of an array that is too small."""
    return ValueError(f"{what} is {TensorType(array.shape, array.dtype)}, not {type}")
