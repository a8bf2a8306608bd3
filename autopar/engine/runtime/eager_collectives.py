"""The explicit collectives of a script: over all ranks or a subgroup, in a program or in eager mode."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from .. import registry
from ..distributed import shutdown
from ..distributed.launch import LAUNCH
from ..distributed.world import fingerprint_of, join
from ..ir.builder import replay, trace
from ..ir.graph import Graph, Node, Value
from ..ir.primitive import Opaque, Primitive
from ..ir.primitives.collective import Collective
from ..ir.primitives.host import Callback
from ..ir.types import TensorType


def described(primitive: Primitive, operands: Sequence[TensorType]) -> str:
    attributes = (f"{name}={item}" for name, item in primitive.attributes.items())
    return f"{primitive.name}({', '.join([*map(str, operands), *attributes])})"


def is_worldwide(primitive: Primitive) -> bool:
    return isinstance(primitive, Collective) and primitive.group == tuple(range(LAUNCH.ranks))


def with_group_barriers(graph: Graph) -> Graph:
    """The graph with a checked barrier before each collective of a subgroup.

    The collectives over all ranks are checked before a step begins.
    """
    nodes: list[Node] = []
    for node in graph.nodes:
        primitive = node.primitive
        if primitive.has_effects:
            primitive = primitive.with_bodies(with_group_barriers)
        if isinstance(primitive, Collective) and not is_worldwide(primitive):
            nodes.append(
                replace(
                    node, primitive=Callback(_barrier(primitive, node.input_types)), inputs=(), outputs=()
                )
            )
        nodes.append(node if primitive is node.primitive else replace(node, primitive=primitive))
    return graph if tuple(nodes) == graph.nodes else replace(graph, nodes=tuple(nodes))


def _barrier(collective: Collective, operands: Sequence[TensorType]) -> Callable[[], None]:
    """A call that aborts the job unless the whole group has arrived at this collective."""
    activity = f"began {described(collective, operands)}"
    fingerprint = fingerprint_of(activity)

    def barrier() -> None:
        if not is_worldwide(collective):
            join().group_barrier(collective.group, fingerprint, activity)
        elif not join().checked_barrier(fingerprint):
            join().all_gather_object(activity)

    return barrier


@dataclass(frozen=True)
class Immediate(Opaque):
    """A collective in eager mode, whose reference kernel communicates."""

    collective: Collective

    foldable = False

    def infer(self, x: TensorType) -> TensorType:
        return self.collective.infer(x)

    def evaluate(self, x: np.ndarray) -> np.ndarray:
        shutdown.install_exit_barrier()
        operand = TensorType(x.shape, x.dtype)
        result = np.empty(self.infer(operand).shape, x.dtype)
        _barrier(self.collective, [operand])()
        # Eager mode computes on the host, whatever the back end.
        registry.load("cpu", "collectives.mpi").bind_collective(
            self.collective, [np.asarray(x, order="C")], [result]
        )()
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
