"""An FusedScores node as one Kernel, whose loops are those of its scores: the batch, the queries and the keys."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from ....ir.graph import Graph, Node, Value
from ....ir.primitives.composite import Composite, body_graph
from ....ir.primitives.contraction import Contract
from ....ir.primitives.creation import Constant
from ....ir.primitives.elementwise import Cast, Elementwise
from ....ir.primitives.fused_scores import WIDTH, Axes, FusedScores
from ....ir.primitives.reduction import Reduce
from ....ir.types import FLOAT32, FLOAT64, TensorType, accumulator
from .kernel import Access, Argument, Instructions, Kernel
from .statements import KLoop, PrimitiveCall, is_generated, is_native
from .views import Buffer, View

if TYPE_CHECKING:
    from .translation import Translator


def attend(translator: Translator, node: Node, operands: list[View]) -> list[View]:
    assert isinstance(node.primitive, FusedScores)
    targets = [
        Buffer.in_order(
            TensorType(x.shape, accumulator(x.dtype)), result_order(axes, translator.wanted_order(x))
        )
        for x, axes in zip(node.outputs, node.primitive.result_axes, strict=True)
    ]
    translator.operations.append(
        PrimitiveCall(node.primitive, tuple(targets), tuple(operands), translator.attribution)
    )
    return [translator.converted(sums, x.dtype) for sums, x in zip(targets, node.outputs, strict=True)]


def has_kernel(node: Node) -> bool:
    """Whether the flash kernel can run the node. If not, it is decomposed like any composite."""
    assert isinstance(node.primitive, FusedScores)
    body = body_graph(node.primitive, node.input_types)
    sums = {accumulator(x.outputs[0].dtype) for x in body.nodes if isinstance(x.primitive, Contract)}
    is_empty = not all(value.type.size for value in node.inputs)
    return sums in ({FLOAT32}, {FLOAT64}) and not is_empty and all(map(_is_step, body.nodes))


def _is_step(node: Node) -> bool:
    if isinstance(node.primitive, Elementwise):
        return is_generated(node.primitive.function, node.inputs[-1].dtype)
    return all(is_native(value.dtype) for value in (*node.inputs, *node.outputs))


def result_order(axes: Axes, wanted: Sequence[int]) -> list[int]:
    """The layout that a result's consumer wants, but with each row contiguous."""
    return sorted(wanted, key=lambda axis: axes[axis] == WIDTH)


def attention_kernel(call: PrimitiveCall) -> tuple[Kernel, tuple[Argument, ...]]:
    builder = _AttentionBuilder(call)
    return Kernel(tuple(builder.score_sizes.values()), 1, tuple(builder.steps)), tuple(builder.arguments)


class _AttentionBuilder(Instructions):
    def __init__(self, call: PrimitiveCall) -> None:
        super().__init__()
        attention = call.primitive
        assert isinstance(attention, FusedScores)
        self.queries = attention.queries
        self.score_sizes = attention.score_sizes(*(view.shape for view in call.operands))
        body = body_graph(attention, tuple(view.type for view in call.operands))
        views = zip(
            (*call.operands, *call.targets), (*attention.operand_axes, *attention.result_axes), strict=True
        )
        self.views: dict[Value, tuple[View, Axes]] = dict(
            zip((*body.inputs, *body.outputs), views, strict=True)
        )
        self.computed: dict[Value, int] = {}
        self.add_all(body)

    def add_all(self, graph: Graph) -> None:
        for node in graph.nodes:
            self.computed[node.outputs[0]] = self.add(node, node.outputs[0].dtype)

    def add(self, node: Node, dtype: np.dtype) -> int:
        match node.primitive:
            case Contract() if node.outputs[0] in self.views:
                scores, other = sorted(node.inputs, key=self.views.__contains__)
                weights = self.converted(self.computed[scores], dtype, accumulator(dtype))
                return self.step("pv_matmul", dtype, weights, **self.rows(node.outputs[0], other))
            case Contract():
                factors = sorted(node.inputs, key=lambda value: self.queries not in self.views[value][1])
                matmul = self.step("matmul", dtype, **self.rows(*factors))
                return self.converted(matmul, accumulator(dtype), dtype)
            case Constant(value):
                return self.step("literal", dtype, literal=value.read().tobytes())
        operands = list(map(self.read, node.inputs))
        match node.primitive:
            case Composite() as softmax:
                body = body_graph(softmax, node.input_types)
                self.computed.update(zip(body.inputs, operands, strict=True))
                self.add_all(body)
                return self.computed[body.outputs[0]]
            case Reduce(combine):
                return self.reduced(combine, operands[0], dtype)
            case Cast():
                return self.converted(operands[0], node.inputs[0].dtype, dtype)
        return self.step(node.primitive.name, dtype, *operands)

    def read(self, value: Value) -> int:
        if value in self.computed:
            return self.computed[value]
        return self.step("load", value.dtype, accesses=(self.access(value),))

    def access(self, value: Value) -> Access:
        view, axes = self.views[value]
        strides = {axis: stride for axis, size, stride in zip(axes, *view[2:], strict=True) if size > 1}
        return Access(self.argument(view), tuple(strides.get(axis, 0) for axis in self.score_sizes))

    def rows(self, *values: Value) -> dict[str, Any]:
        """The details of a step that walks along the rows of two tensors."""
        views: Sequence[tuple[View, Axes]] = [self.views[value] for value in values]
        (width, first), (_, second) = (
            (view.shape[axes.index(WIDTH)], view.strides[axes.index(WIDTH)]) for view, axes in views
        )
        return {"accesses": tuple(map(self.access, values)), "depth": KLoop(width, (first, second))}
