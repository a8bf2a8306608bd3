"""The simplifier: drops markers, folds constants, applies identities and CSE, and fuses attention."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from ..ir.attribution import Attribution
from ..ir.builder import can_fold
from ..ir.graph import Graph, Node, Value, constant
from ..ir.primitive import Primitive
from ..ir.primitives.contraction import Contract
from ..ir.primitives.creation import Constant
from ..ir.primitives.elementwise import Cast, Elementwise, multiply, sqrt
from ..ir.primitives.markers import Marker, ShardingConstraint
from ..ir.primitives.shape import Broadcast, Reshape, Transpose
from ..ir.types import BOOL, TensorType
from .fuse_attention import with_attention

_FAR_SMALLER = 16

# The operand positions at which a number changes nothing.
_NEUTRAL = {"add": (0, (0, 1)), "subtract": (0, (1,)), "multiply": (1, (0, 1)), "divide": (1, (1,))}


def simplify(graph: Graph) -> Graph:
    """The canonical graph, with attention fused. It can't be differentiated again, since its markers are gone."""
    canonical = canonicalize(graph)
    fused = with_attention(canonical)
    return canonical if fused is canonical else canonicalize(fused)


def canonicalize(graph: Graph) -> Graph:
    """The graph after constant folding, algebraic identities, CSE and dead-code elimination."""
    rewriter = _Rewriter()
    values = {value: value for value in (*graph.inputs, *graph.state)}
    for node in prune(graph).nodes:
        rewriter.attribution = node.attribution
        results = rewriter.apply(
            node.primitive.with_bodies(simplify), [values[value] for value in node.inputs]
        )
        values.update(zip(node.outputs, results, strict=True))
    outputs, updates = (tuple(values[value] for value in group) for group in (graph.outputs, graph.updates))
    return prune(replace(graph, nodes=tuple(rewriter.nodes), outputs=outputs, updates=updates))


def prune(graph: Graph) -> Graph:
    """Dead-code elimination: the graph without the nodes that nothing needs."""
    needed = {*graph.outputs, *graph.updates}
    kept = []
    for node in reversed(graph.nodes):
        if node.primitive.has_effects or not needed.isdisjoint(node.outputs):
            kept.append(node)
            needed.update(node.inputs)
    return replace(graph, nodes=tuple(reversed(kept)))


class _Rewriter:
    """Builds the new graph node by node, each in its simplest form. `seen` is the table for CSE."""

    def __init__(self) -> None:
        self.attribution = Attribution()
        self.nodes: list[Node] = []
        self.producers: dict[Value, Node] = {}
        self.seen: dict[tuple[Primitive, tuple[Value, ...]], Node] = {}
        self.remats: dict[Value, Value] = {}

    def apply(self, primitive: Primitive, operands: Sequence[Value]) -> Sequence[Value]:
        if isinstance(primitive, Marker) and not isinstance(primitive, ShardingConstraint):
            return primitive.passed(operands)
        if self.attribution.tags.backward and isinstance(primitive, Elementwise):
            operands = list(map(self.rematerialized, operands))
        types = primitive.result_types(*(value.type for value in operands))
        known = [self.known(value) for value in operands]
        # Broadcasts and iotas are cheaper to make than to load.
        if operands and not isinstance(primitive, Broadcast) and can_fold(primitive, known, types):
            arrays = primitive.results(*(value.read() for value in known))
            return [self.one(Constant.of(constant(array))) for array in arrays]
        simpler = self.rewrite(primitive, operands)
        if simpler is not None:
            return [simpler]
        key = (primitive, tuple(operands))
        if primitive.has_effects or key not in self.seen:
            node = self.seen[key] = Node(primitive, key[1], tuple(map(Value, types)), *self.attribution)
            self.nodes.append(node)
            self.producers.update(dict.fromkeys(node.outputs, node))
        return self.seen[key].outputs

    def rematerialized(self, value: Value) -> Value:
        """The value, recomputed if it is a large mask of small operands, such as a one-hot, so that it isn't saved."""
        node = self.producers.get(value) if value.dtype == BOOL else None
        if not node or node.tags.backward or not isinstance(node.primitive, Elementwise):
            return value
        if sum(operand.type.size for operand in node.inputs) * _FAR_SMALLER > value.type.size:
            return value
        if value not in self.remats:
            self.remats[value] = again = Value(value.type)
            self.nodes.append(Node(node.primitive, node.inputs, (again,), *self.attribution))
            self.producers[again] = self.nodes[-1]
        return self.remats[value]

    def one(self, primitive: Primitive, *operands: Value) -> Value:
        return self.apply(primitive, operands)[0]

    def made_by(self, value: Value) -> Primitive | None:
        return self.producers[value].primitive if value in self.producers else None

    def before(self, value: Value, kind: type[Primitive]) -> Value:
        """The operand of `value`'s producer if that is a `kind`, or else `value`."""
        return self.producers[value].inputs[0] if isinstance(self.made_by(value), kind) else value

    def known(self, value: Value) -> Value:
        producer = self.made_by(value)
        return producer.value if isinstance(producer, Constant) else value

    def equals(self, value: Value, number: float) -> bool:
        data = self.known(value).data
        return isinstance(data, np.ndarray) and data.size == 1 and data.item() == number

    def rewrite(self, primitive: Primitive, operands: Sequence[Value]) -> Value | None:
        match primitive, operands:
            case ((Reshape(shape) | Broadcast(shape)), [x]) if x.shape == shape:
                return x
            case ((Reshape() | Broadcast()), [x]) if (earlier := self.before(x, type(primitive))) is not x:
                return self.one(primitive, earlier)
            case Reshape(shape), [x] if (scalar := self.before(x, Broadcast)).ndim == 0 and scalar is not x:
                return self.one(Broadcast(shape), scalar)
            case Transpose(order), [x] if order == tuple(range(x.ndim)):
                return x
            case Transpose(order), [x] if isinstance(first := self.made_by(x), Transpose):
                return self.one(
                    Transpose(tuple(first.order[axis] for axis in order)), self.before(x, Transpose)
                )
            case Contract(), [a, b]:
                return self.absorb_transposes(primitive, a, b)
            case ((Elementwise() | Cast()), _):
                return self.broadcast_last(primitive, operands) or self.arithmetic(primitive.name, operands)
        return None

    def absorb_transposes(self, matmul: Contract, a: Value, b: Value) -> Value | None:
        def letters(value: Value, after: str) -> str:
            producer = self.made_by(value)
            if not isinstance(producer, Transpose):
                return after
            return "".join(after[producer.order.index(axis)] for axis in range(value.ndim))

        direct = replace(matmul, left=letters(a, matmul.left), right=letters(b, matmul.right))
        if direct == matmul:
            return None
        return self.one(direct, self.before(a, Transpose), self.before(b, Transpose))

    def broadcast_last(self, primitive: Primitive, operands: Sequence[Value]) -> Value | None:
        narrow = [self.before(value, Broadcast) for value in operands]
        if narrow == list(operands):
            return None
        shape = primitive.infer(*(value.type for value in operands)).shape
        return self.one(Broadcast(shape), self.one(primitive, *narrow))

    def arithmetic(self, function: str, operands: Sequence[Value]) -> Value | None:
        neutral, positions = _NEUTRAL.get(function, (0, ()))
        for position in positions:
            number, other = operands[position], operands[1 - position]
            if self.equals(number, neutral) and number.ndim <= other.ndim:
                return other
        if function == "select" and operands[1].type == operands[2].type == TensorType((), BOOL):
            return operands[0] if self.equals(operands[1], True) and self.equals(operands[2], False) else None
        if function == "power" and operands[1].ndim == 0:
            base, exponent = operands
            if self.equals(exponent, 0.5):
                return self.one(sqrt, base)
            for times in range(1, 5):
                if self.equals(exponent, times):
                    return self.power(base, times)
        return None

    def power(self, base: Value, times: int) -> Value:
        return base if times == 1 else self.one(multiply, self.power(base, times - 1), base)
