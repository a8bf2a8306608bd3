"""The collectives that a script asks for itself: among all ranks or a group, in a program or op by op."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from ..backend.cpu.collectives.mpi import Bound, bind_collective
from ..distributed import shutdown
from ..distributed.launch import LAUNCH
from ..distributed.world import fingerprint_of, join
from ..ir.builder import replay, trace
from ..ir.graph import Value
from ..ir.primitive import Opaque, Primitive
from ..ir.primitives.collective import Collective
from ..ir.types import TensorType


def described(primitive: Primitive, operands: Sequence[TensorType]) -> str:
    attributes = (f"{name}={item}" for name, item in primitive.attributes.items())
    return f"{primitive.name}({', '.join([*map(str, operands), *attributes])})"


def is_worldwide(primitive: Primitive) -> bool:
    return isinstance(primitive, Collective) and primitive.group == tuple(range(LAUNCH.ranks))


def bind_explicit(primitive: Collective, operands: list[np.ndarray], results: list[np.ndarray]) -> Bound:
    """`bind_collective`, for a rank's own graph. All ranks have agreed on those that take in all of them."""
    if is_worldwide(primitive):
        return bind_collective(primitive, operands, results)
    activity = _activity(primitive, operands)
    token = fingerprint_of(activity)
    # Binding communicates too, so it waits for the first meeting.
    bound = functools.cache(lambda: bind_collective(primitive, operands, results))

    def run() -> None:
        join().group_barrier(primitive.group, token, activity)
        bound()()

    return run


@dataclass(frozen=True)
class Immediate(Opaque):
    """A collective outside any program. It has a kernel, which communicates."""

    collective: Collective

    foldable = False

    def infer(self, x: TensorType) -> TensorType:
        return self.collective.infer(x)

    def evaluate(self, x: np.ndarray) -> np.ndarray:
        shutdown.install_exit_barrier()
        type = self.infer(TensorType(x.shape, x.dtype))
        operands, result = [np.asarray(x, order="C")], np.empty(type.shape, type.dtype)
        activity = _activity(self.collective, operands)
        if is_worldwide(self.collective) and not join().checked_barrier(fingerprint_of(activity)):
            join().all_gather_object(activity)
        bind_explicit(self.collective, operands, [result])()
        return result

    def gradient(self, *values: Value) -> Value:
        graph = trace(lambda *inputs: [self.collective.gradient(*inputs)], [value.type for value in values])
        nodes = tuple(
            replace(node, primitive=Immediate(node.primitive))
            if isinstance(node.primitive, Collective)
            else node
            for node in graph.nodes
        )
        return replay(replace(graph, nodes=nodes), values)[0]


def _activity(primitive: Collective, operands: Sequence[np.ndarray]) -> str:
    return f"began {described(primitive, [TensorType(each.shape, each.dtype) for each in operands])}"
