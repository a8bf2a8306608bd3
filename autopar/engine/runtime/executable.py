"""A Program with its memory, ready to run."""

import contextlib
import mmap
from collections.abc import Callable, Sequence

import numpy as np

from ..ir.primitives.collective import Collective
from ..ir.types import TensorType
from ..lowering import Program

BindCollective = Callable[[Collective, list[np.ndarray], list[np.ndarray]], Callable[[], None]]

_CACHE_LINE = 64
_HUGE_PAGE = 2 << 20


def allocate(type: TensorType) -> np.ndarray:
    """A C-contiguous array of zeros that starts on a cache line and, if it is large, lies on huge pages."""
    if type.nbytes < _HUGE_PAGE:
        memory, alignment = np.zeros(type.nbytes + _CACHE_LINE, np.uint8), _CACHE_LINE
    else:
        pages = mmap.mmap(-1, type.nbytes + _HUGE_PAGE, mmap.MAP_PRIVATE)
        with contextlib.suppress(AttributeError, OSError):
            pages.madvise(mmap.MADV_HUGEPAGE)
        memory, alignment = np.frombuffer(pages, np.uint8), _HUGE_PAGE
    return np.ndarray(type.shape, type.dtype, memory, -memory.ctypes.data % alignment)


class Executable:
    def __init__(self, program: Program, bind_collective: BindCollective) -> None:
        self.program = program
        self._collectives = {}
        for node in program.calls:
            if isinstance(node.primitive, Collective):
                sent, received = ([allocate(v.type) for v in group] for group in (node.inputs, node.outputs))
                self._collectives[node] = sent, received, bind_collective(node.primitive, sent, received)

    def run(self, inputs: Sequence[np.ndarray], state: Sequence[np.ndarray]) -> list[np.ndarray]:
        """One step: updates `state` in place, and returns the outputs."""
        graph = self.program.graph
        arrays = dict(zip((*graph.inputs, *graph.state), (*inputs, *state), strict=True))
        for node in self.program.calls:
            operands = [arrays[value] for value in node.inputs]
            if node in self._collectives:
                sent, received, call = self._collectives[node]
                for buffer, operand in zip(sent, operands, strict=True):
                    buffer[...] = operand
                call()
                arrays.update(zip(node.outputs, received, strict=True))
            else:
                arrays.update(zip(node.outputs, node.primitive.results(*operands), strict=True))
        outputs, updates = ([arrays[v].copy() for v in group] for group in (graph.outputs, graph.updates))
        for array, update in zip(state, updates, strict=True):
            array[...] = update
        return outputs
