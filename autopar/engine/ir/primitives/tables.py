"""Tables: the operands that a loop's body or a branch's arm only indexes, as in `x[i]` and `y[i] = v`."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field

import numpy as np

from ..graph import Graph, Node, Value
from ..types import TensorType, is_float
from .creation import Constant
from .elementwise import less_equal, select
from .indexing import Gather, Scatter
from .shape import Reshape, Transpose, reshape, transpose

SMALLEST_TABLE = 1 << 15
"""In bytes. Copying a smaller tensor at each trip costs less than cutting its window."""


@dataclass(frozen=True)
class Layout:
    """The reshapes and transposes that bring the indexed axes of a tensor to the front."""

    steps: tuple[tuple[Reshape | Transpose, TensorType], ...] = ()
    """Each with its operand's type."""

    def then(self, step: Reshape | Transpose, operand: TensorType) -> Layout:
        steps = self.steps
        if steps and type(last := steps[-1][0]) is type(step):
            steps, operand = steps[:-1], steps[-1][1]
            if isinstance(last, Transpose) and isinstance(step, Transpose):
                step = Transpose(tuple(last.order[axis] for axis in step.order))
        is_identity = step in (Reshape(operand.shape), Transpose(tuple(range(operand.ndim))))
        return Layout(steps if is_identity else (*steps, (step, operand)))

    def applied(self, x: Value) -> Value:
        for step, _ in self.steps:
            x = step(x)
        return x

    def undone(self, x: Value) -> Value:
        for step, operand in reversed(self.steps):
            is_reshape = isinstance(step, Reshape)
            x = reshape(x, operand.shape) if is_reshape else transpose(x, np.argsort(step.order).tolist())  # type: ignore[union-attr]
        return x


@dataclass
class Table:
    versions: dict[Value, Layout]
    """The operand, its rearrangements, and what it becomes by writes."""
    accesses: dict[Node, tuple[Node, Value]] = field(default_factory=dict)
    """For each read or write: the node that takes its indices, and the version that it indexes."""
    returned: tuple[int, ...] = ()
    """The places of its versions among the graph's outputs."""

    @property
    def indices(self) -> list[Value]:
        return [node.inputs[1] for node, _ in self.accesses.values()]

    @property
    def indexed(self) -> Value:
        return next(iter(self.accesses.values()))[1]

    @property
    def layout(self) -> Layout:
        return self.versions[self.indexed]

    @property
    def window(self) -> TensorType:
        return self.indexed.type.resized(0, sum(index.type.size for index in self.indices))


def as_table(body: Graph, place: int) -> Table | None:
    operand = body.inputs[place]
    if operand.type.nbytes < SMALLEST_TABLE or not (is_float(operand.dtype) or operand.dtype.kind == "i"):
        return None
    table = Table({operand: Layout()})
    for node in body.nodes:
        if not (used := [value for value in node.inputs if value in table.versions]):
            continue
        version, layout = used[0], table.versions[used[0]]
        if isinstance(node.primitive, Reshape | Transpose):
            table.versions[node.outputs[0]] = layout.then(node.primitive, version.type)
        elif node.primitive == Gather() and version is not node.inputs[1] and len(used) == 1:
            table.accesses[node] = node, version
        elif (scatter := _row_write(body, node)) and used == [node.inputs[2]]:
            table.accesses[node], table.versions[node.outputs[0]] = (scatter, version), layout
        else:
            return None
    returned = {index: table.versions[x] for index, x in enumerate(body.outputs) if x in table.versions}
    table.returned = tuple(returned)
    is_table = (
        set(returned.values()) <= {Layout()}
        and len({table.versions[version] for _, version in table.accesses.values()}) <= 1
        and not any(node.primitive.has_effects for node in needed_for(body, table.indices))
    )
    return table if is_table else None


def _row_write(body: Graph, node: Node) -> Node | None:
    """The Scatter in `select(last >= 0, gather(updates, last), table)`, which is how rows are replaced."""
    if node.primitive != select or not node.outputs[0].type == node.inputs[1].type == node.inputs[2].type:
        return None
    test, gather = map(body.producers.get, node.inputs[:2])
    if test and isinstance(test.primitive, Reshape) and test.outputs[0].shape[0] == test.inputs[0].type.size:
        test = body.producers.get(test.inputs[0])
    if not (test and gather and test.primitive == less_equal and gather.primitive == Gather()):
        return None
    zero, scatter = map(body.producers.get, test.inputs)
    is_write = (
        zero is not None
        and isinstance(zero.primitive, Constant)
        and zero.primitive.attributes == {"value": 0}
        and scatter is not None
        and scatter.primitive == Scatter(node.outputs[0].shape[0], 0, "max")
        and scatter.outputs[0] is gather.inputs[1]
        and scatter.outputs[0].ndim == 1
        and scatter.outputs[0].dtype.kind == "i"
        and node.inputs[0].ndim == node.outputs[0].ndim
    )
    return scatter if is_write else None


def needed_for(body: Graph, values: Iterable[Value]) -> tuple[Node, ...]:
    """The nodes that compute the values."""
    needed, kept = set(values), []
    for node in reversed(body.nodes):
        if not needed.isdisjoint(node.outputs):
            kept.append(node)
            needed.update(node.inputs)
    return tuple(reversed(kept))
