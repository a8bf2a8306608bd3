"""Compiled bodies for primitives such as Branch and Loop, whose own reference kernels still steer."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from ...ir.attribution import Attribution
from ...ir.graph import Graph, Node, Value
from ...ir.primitive import Opaque

Run = Callable[[Sequence[np.ndarray]], Sequence[np.ndarray]]


@dataclass(frozen=True)
class _Compiled(Opaque):
    run: Run

    def evaluate(self, *operands: np.ndarray) -> tuple[np.ndarray, ...]:
        return tuple(self.run(operands))


def standing_in_for(body: Graph, run: Run) -> Graph:
    """A graph with the body's signature, and one node that calls `run`."""
    outputs = tuple(Value(value.type) for value in body.outputs)
    return Graph(body.inputs, (Node(_Compiled(run), body.inputs, outputs, *Attribution()),), outputs)
