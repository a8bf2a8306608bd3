"""Translation of a graph's nodes to statements: composites are decomposed, and rearrangements become views."""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from ....ir.attribution import Attribution
from ....ir.factors import Combine
from ....ir.graph import Graph, Node, Value
from ....ir.primitive import Primitive
from ....ir.primitives.collective import Collective
from ....ir.primitives.composite import Composite, body_graph
from ....ir.primitives.contraction import Contract
from ....ir.primitives.creation import Constant, Iota
from ....ir.primitives.elementwise import Cast, Elementwise
from ....ir.primitives.fused_scores import FusedAttention
from ....ir.primitives.indexing import Gather, Scatter
from ....ir.primitives.markers import Marker
from ....ir.primitives.pipeline import Send
from ....ir.primitives.reduction import Argsort, CumulativeSum, Reduce, neutral
from ....ir.primitives.shape import Broadcast, Concat, Pad, Reshape, Slice, Transpose
from ....ir.primitives.windows import Convolution, Unfold
from ....ir.types import FLOAT32, FLOAT64, Shape, TensorType, accumulator
from ..constants import SHORT_SUM
from .attention import attend, has_kernel
from .convolution import convolve
from .indexing import gather, scatter
from .lazy_concat import LazyConcat
from .matmul import contract
from .matmul_sums import joined_matmuls
from .orders import assembly_order, memory_order, shared_order
from .outputs import computed_in_outputs
from .small_matmul import is_small_batch, unrolled
from .statements import Operation, PrimitiveCall, Statement, is_generated, is_native
from .views import Buffer, View, contiguous_strides, merge_axes

Tensor = View | LazyConcat

_SHORT_ROW = 32


class Translation(NamedTuple):
    operations: list[Operation]
    inputs: tuple[Buffer, ...]
    state: tuple[Buffer, ...]
    outputs: tuple[Buffer, ...]


class Translator:
    def __init__(self) -> None:
        self.operations: list[Operation] = []
        self.attribution = Attribution()
        self.consumers: dict[Value, list[Primitive]] = defaultdict(list)
        self.assembled: dict[LazyConcat, View] = {}
        self.relaid: dict[tuple[View, tuple[int, ...]], View] = {}

    def graph(
        self, graph: Graph, operands: Sequence[Tensor], attribution: Attribution | None = None
    ) -> list[Tensor]:
        tensors = dict(zip((*graph.inputs, *graph.state), operands, strict=True))
        for node in graph.nodes:
            for value in node.inputs:
                self.consumers[value].append(node.primitive)
        joined = joined_matmuls(graph)
        for node in graph.nodes:
            self.attribution = attribution or node.attribution
            if node in joined:  # The terms that it replaces are then dead code.
                body, factors = joined[node]
                results: Sequence[Tensor] = self.graph(body, [tensors[x] for x in factors], self.attribution)
            else:
                results = self.node(node, [tensors[value] for value in node.inputs])
            tensors.update(zip(node.outputs, results, strict=True))
        return [tensors[value] for value in (*graph.outputs, *graph.updates)]

    def write(self, targets: Sequence[Buffer], results: Sequence[Tensor]) -> None:
        """Store the results. Each element is written once at most, and state only after its last consumer."""
        writes, views = [], computed_in_outputs(self.operations, targets, list(map(self.view, results)))
        for buffer, result in zip(targets, views, strict=True):
            if result.flattened() != buffer.view.flattened():
                # An old value is set aside first, for its own update may overwrite it.
                writes.append((buffer.view, self.copy(result) if result.buffer.home == "state" else result))
        for target, source in writes:
            self.assign(target, source)

    def node(self, node: Node, operands: list[Tensor]) -> Sequence[Tensor]:
        match node.primitive, operands:
            case Marker() as marker, _:
                return marker.passed(operands)
            case FusedAttention(), _ if has_kernel(node):
                return attend(self, node, list(map(self.view, operands)))
            case Composite() as composite, _:
                return self.graph(body_graph(composite, node.input_types), operands, self.attribution)
            case Transpose(order), [x]:
                return [x.transposed(order)]
            case Elementwise("add"), [LazyConcat() as a, LazyConcat() as b] if both := a.joined(b):
                return [both]
            case Pad(axis, indices, size), [x]:
                return [LazyConcat(x.type.resized(axis, size), axis, ((indices, x),))]
        views = [self.view(operand) for operand in operands]
        if result := self.rearrange(node.primitive, views) or self.compute(node, views):
            return [result]
        if isinstance(node.primitive, Collective | Send):
            # It is bound to addresses beforehand, and an input's differs from step to step.
            homes = ("arena", "state")
            views = [x if x.is_contiguous and x.buffer.home in homes else self.copy(x) for x in views]
        targets = tuple(Buffer(value.type).view for value in node.outputs)
        self.operations.append(PrimitiveCall(node.primitive, targets, tuple(views), self.attribution))
        return targets

    def rearrange(self, primitive: Primitive, operands: list[View]) -> Tensor | None:
        match primitive, operands:
            case Constant(value), []:
                return Buffer(value.type, "constant", value).view
            case Broadcast(shape), [x]:
                return x.broadcast(shape)
            case Slice(axis, indices), [x]:
                return x.sliced(axis, indices)
            case Reshape(shape), [x]:
                return x.reshaped(shape) or self.copy(x).reshaped(shape)
            case Unfold(axis, window), [x]:
                return x.unfolded(axis, window)
            case Concat(axis), parts:
                return LazyConcat.end_to_end(parts, axis)
        return None

    def compute(self, node: Node, operands: list[View]) -> View | None:
        """The node's result, or None if no statement can compute it."""
        if len(node.outputs) != 1 or not all(is_native(x.dtype) for x in (*node.inputs, *node.outputs)):
            return None
        result = node.outputs[0].type
        wide = _for_sums(result)
        if isinstance(node.primitive, Contract) and wide.dtype.kind == "f":
            a, b = operands
            if is_small_batch(node.primitive, a, b):
                return self.converted(unrolled(self, node.primitive, a, b), result.dtype)
            return self.converted(contract(self, node.primitive, a, b, node.outputs[0]), result.dtype)
        is_sum = isinstance(node.primitive, Reduce | Convolution | Scatter)
        if is_sum and operands[0].dtype != wide.dtype:
            widened = [self.converted(x, accumulator(x.dtype)) for x in operands]
            sums = self._compute(node, widened, wide)
            return sums and self.converted(sums, result.dtype)
        return self._compute(node, operands, result)

    def converted(self, x: View, dtype: np.dtype) -> View:
        return x if x.dtype == dtype else self.elementwise("convert", TensorType(x.shape, dtype), x)

    def _compute(self, node: Node, operands: list[View], result: TensorType) -> View | None:
        match node.primitive, operands:
            case Elementwise(function), _ if is_generated(function, operands[-1].dtype):
                return self.elementwise(function, result, *operands)
            case Cast(), [x]:
                return self.elementwise("convert", result, x)
            case Iota(), []:
                return self.apply("position", result)
            case Reduce(combine), [x]:
                order = shared_order([x])
                totals = self.reduce(
                    combine, x.transposed(order), tuple(result.shape[axis] for axis in order)
                )
                return totals.transposed([order.index(axis) for axis in range(result.ndim)])
            case Convolution() as convolution, [a, b] if result.dtype.kind == "f":
                return (
                    convolve(self, convolution, a, b, result) if a.size and b.size else View.filled(result, 0)
                )
            case (((Argsort() | CumulativeSum()) as along), [x]):
                return self.along_axis(along, x, result)
            case Gather(batch), [table, indices]:
                return gather(self, batch, table, indices, result)
            case Scatter() as primitive, [updates, indices]:
                return scatter(self, primitive, updates, indices, result)
        return None

    def emit(self, operation: str, target: View, *operands: View, **details: Any) -> None:
        if target.size:
            flat = tuple(operand.flattened() for operand in operands)
            self.operations.append(
                Statement(operation, target.flattened(), flat, self.attribution, **details)
            )

    def apply(self, operation: str, result: TensorType, *operands: View, **details: Any) -> View:
        target = Buffer(result).view
        self.emit(operation, target, *(operand.broadcast(result.shape) for operand in operands), **details)
        return target

    def elementwise(self, operation: str, result: TensorType, *operands: View) -> View:
        if all(not x.shape or x.strides == contiguous_strides(result.shape) for x in operands):
            return self.apply(operation, result, *operands)  # The usual case, with no order to choose.
        wide = [operand.broadcast(result.shape) for operand in operands]
        order = shared_order(wide)
        target = Buffer.in_order(result, order)
        self.emit(operation, *(view.transposed(order) for view in (target, *wide)))
        return target

    def assign(self, target: View, source: Tensor) -> None:
        if isinstance(source, LazyConcat):
            for indices, patch in source.patches:
                self.assign(target.sliced(source.axis, indices), patch)
            for gap in source.gaps(target):
                self.assign(gap, View.filled(gap.type, 0))
            return
        # Walking the source in the order in which it was written lets the copy fuse with its producer.
        follows_source = source.buffer.home == "arena" and 0 not in source.flattened().strides
        order = memory_order(source if follows_source else target)
        self.emit("convert", target.transposed(order), source.transposed(order))

    def copy(self, source: View) -> View:
        target = Buffer(source.type).view
        self.assign(target, source)
        return target

    def laid_out(self, x: View, order: Sequence[int]) -> View:
        """`x`, or a copy of it, whose axes lie one inside another in `order`, the last without gaps."""
        ordered = x.transposed(order).flattened().strides
        if list(ordered) == sorted(ordered, reverse=True) and ordered[-1:] in ((), (1,)):
            return x
        if (x, tuple(order)) not in self.relaid:
            self.assign(self.relaid.setdefault((x, tuple(order)), Buffer.in_order(x.type, order)), x)
        return self.relaid[x, tuple(order)]

    def view(self, tensor: Tensor) -> View:
        if isinstance(tensor, View):
            return tensor
        if tensor not in self.assembled:
            order = assembly_order(tensor)
            self.assembled[tensor] = Buffer.in_order(tensor.type, order)
            self.assign(self.assembled[tensor], tensor)
        return self.assembled[tensor]

    def reduce(self, combine: Combine, x: View, shape: Shape) -> View:
        result = x.type.with_shape(shape)
        if x.shape == shape:
            return x
        if not x.size:
            return View.filled(result, neutral(combine, x.dtype))
        sizes, strides = merge_axes(x.shape, Buffer(result).view.broadcast(x.shape).strides)
        visits = math.prod(size for size, stride in zip(sizes[:-1], strides, strict=False) if not stride)
        if not strides[-1] and sizes[-1] <= _SHORT_ROW <= visits:
            # Summing a vector's lanes is slow, so that waits until the outer loops have been reduced.
            first = max(axis for axis, size in enumerate(shape) if size > 1) + 1
            return self.reduce(combine, self.reduce(combine, x, shape[:first] + x.shape[first:]), shape)
        widen = combine == "sum" and x.dtype == FLOAT32 and visits > SHORT_SUM
        totals = Buffer(TensorType(shape, FLOAT64) if widen else result).view
        self.emit("combine", totals.broadcast(x.shape), x, combine=combine)
        return self.apply("convert", result, totals) if widen else totals

    def along_axis(self, primitive: Argsort | CumulativeSum, x: View, result: TensorType) -> View:
        target, axis = Buffer.in_order(result, shared_order([x])), primitive.axis
        if x.strides[axis] < 0:  # A sum's gradient reverses its operand and its result, which is then dense.
            target = target.sliced(axis, range(result.shape[axis])[::-1])
        if result.size:
            self.operations.append(PrimitiveCall(primitive, (target,), (x,), self.attribution))
        return target

    def wanted_order(self, result: Value) -> Sequence[int]:
        match self.consumers[result]:
            case [Transpose(order)]:
                return order
        return range(result.ndim)


def _for_sums(result: TensorType) -> TensorType:
    """The type in which a result is accumulated: 16-bit floats are summed in float32, and rounded once."""
    return TensorType(result.shape, accumulator(result.dtype))
