"""A FusedScores node as one Kernel, whose loops are those of its scores: the batch, the queries and the keys."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from ....ir.graph import Graph, Node, Value
from ....ir.primitives.composite import Composite, body_graph
from ....ir.primitives.contraction import Contract
from ....ir.primitives.creation import Constant
from ....ir.primitives.elementwise import Cast, Elementwise
from ....ir.primitives.fused_scores import (
    FEWEST_KEYS,
    FEWEST_QUERIES,
    WIDTH,
    Axes,
    FusedAttention,
    FusedScores,
)
from ....ir.primitives.reduction import Reduce
from ....ir.primitives.shape import Transpose
from ....ir.types import FLOAT32, FLOAT64, TensorType, accumulator
from ..constants import SHORT_SUM
from .kernel import Access, Argument, Instructions, Kernel
from .statements import KLoop, PrimitiveCall, is_generated, is_native
from .views import Buffer, View

if TYPE_CHECKING:
    from .translation import Tensor, Translator


def has_kernel(node: Node) -> bool:
    """Whether the flash kernel runs the node. If not, it is decomposed like any composite."""
    primitive = node.primitive
    assert isinstance(primitive, FusedAttention)
    body = body_graph(primitive, node.input_types)
    if not isinstance(primitive, FusedScores):
        return has_kernel(_fused_node(body))
    *_, queries, keys = primitive.score_sizes(*(value.shape for value in node.inputs)).values()
    if queries < FEWEST_QUERIES or keys < FEWEST_KEYS or not all(x.type.size for x in node.inputs):
        return False
    sums = {accumulator(x.outputs[0].dtype) for x in body.nodes if isinstance(x.primitive, Contract)}
    return sums in ({FLOAT32}, {FLOAT64}) and all(map(_is_step, body.nodes))


def _fused_node(body: Graph) -> Node:
    return next(node for node in body.nodes if isinstance(node.primitive, FusedScores))


def _is_step(node: Node) -> bool:
    if isinstance(node.primitive, Elementwise):
        return is_generated(node.primitive.function, node.inputs[-1].dtype)
    return all(is_native(value.dtype) for value in (*node.inputs, *node.outputs))


def attend(translator: Translator, node: Node, operands: list[View]) -> Sequence[Tensor]:
    """Translate a node that `has_kernel`. Its results lie in memory as their consumers want them."""
    primitive = node.primitive
    assert isinstance(primitive, FusedAttention)
    orders = [_wanted_order(translator, value) for value in node.outputs]
    if not isinstance(primitive, FusedScores):
        body = body_graph(primitive, node.input_types)
        fused = _fused_node(body)
        assert isinstance(fused.primitive, FusedScores)
        for result, axes, order in zip(fused.outputs, fused.primitive.result_axes, orders, strict=False):
            if WIDTH in axes:  # It lacks the leading axes that the node's result is broadcast along.
                kept = [*axes[:-2], len(order) - 2, len(order) - 1]
                translator.consumers[result] = [Transpose(tuple(kept.index(x) for x in order if x in kept))]
        return translator.graph(body, operands, translator.attribution)

    scores = primitive.score_count(*node.input_types)
    targets = []
    for value, axes, order in zip(node.outputs, primitive.result_axes, orders, strict=True):
        if WIDTH in axes:
            by_rows = sorted(order, key=lambda axis: axes[axis] == WIDTH)
            targets.append(Buffer.in_order(TensorType(value.shape, accumulator(value.dtype)), by_rows))
        else:
            is_long = _is_sum(primitive, axes) and scores > SHORT_SUM * value.type.size
            targets.append(
                Buffer(TensorType(value.shape, FLOAT64 if is_long else accumulator(value.dtype))).view
            )
    translator.operations.append(
        PrimitiveCall(primitive, tuple(targets), tuple(operands), translator.attribution)
    )
    return [translator.converted(sums, x.dtype) for sums, x in zip(targets, node.outputs, strict=True)]


def _wanted_order(translator: Translator, result: Value) -> Sequence[int]:
    """The order of a consumer that transposes the result. The backward pass reads it too, but in any order."""
    orders = (each.order for each in translator.consumers[result] if isinstance(each, Transpose))
    return next(orders, range(result.ndim))


def _is_sum(primitive: FusedScores, axes: Axes) -> bool:
    """Whether a result that isn't a matmul's has terms from several rows of the scores."""
    return None in (axis for place, axis in enumerate(axes) if place != primitive.keys)


def attention_kernel(call: PrimitiveCall) -> tuple[Kernel, tuple[Argument, ...]]:
    builder = _AttentionBuilder(call)
    kernel = Kernel(tuple(builder.score_sizes.values()), 1, tuple(builder.steps), is_attention=True)
    return kernel, tuple(builder.arguments)


class _AttentionBuilder(Instructions):
    def __init__(self, call: PrimitiveCall) -> None:
        super().__init__()
        attention = call.primitive
        assert isinstance(attention, FusedScores)
        self.queries, self.keys = attention.queries, attention.keys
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
        for result in body.outputs:
            if WIDTH not in (axes := self.views[result][1]):
                self.write(result, _is_sum(attention, axes))

    def write(self, result: Value, is_sum: bool) -> None:
        view, accesses = self.views[result][0], (self.access(result),)
        value = self.converted(self.computed[result], result.dtype, view.dtype)
        if is_sum:
            self.step("accumulate", view.dtype, value, accesses=accesses, combine="sum", extent=view.size)
        else:
            self.step("store", view.dtype, value, accesses=accesses)

    def add_all(self, graph: Graph) -> None:
        for node in graph.nodes:
            self.computed[node.outputs[0]] = self.add(node, node.outputs[0].dtype)

    def add(self, node: Node, dtype: np.dtype) -> int:
        match node.primitive:
            case Contract() if node.outputs[0] in self.views:
                scores, other = sorted(node.inputs, key=self.views.__contains__)
                weights = self.converted(self.computed[scores], scores.dtype, accumulator(dtype))
                return self.step("pv_matmul", other.dtype, weights, **self.rows(node.outputs[0], other))
            case Contract():
                factors = sorted(node.inputs, key=lambda value: self.queries not in self.views[value][1])
                matmul = self.step("matmul", node.inputs[0].dtype, **self.rows(*factors))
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
            case Reduce(combine, axes):  # A sum over other axes is a result, whose terms `write` adds up.
                return self.reduced(combine, operands[0], dtype) if self.keys in axes else operands[0]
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
