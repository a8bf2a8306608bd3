"""What each factor of a graph runs over: the batch, the sequence, a weight or the experts."""

import itertools
import math
from collections.abc import Iterator, Mapping
from enum import Enum, auto
from typing import NamedTuple

from ...ir.graph import Graph, Node, Value
from ...ir.masters import masters
from ...ir.primitives.composite import LayerNorm
from ...ir.primitives.experts import WEIGHTS, Experts, ExpertsBase
from ...ir.primitives.fused_scores import FusedAttention
from ...ir.primitives.indexing import Gather, Scatter
from ...ir.primitives.pipeline import Accumulate, Receive, Send
from ...ir.uses import Pass
from ...sharding.strategies import Dimension, OpFactor, StrategySpace, StrategySpaces
from ..cost.fusion_model import MATMULS
from ..cost.micro_batches import SOURCES, batch_dimensions

PRODUCTS = (*MATMULS, ExpertsBase)
"""The primitives that multiply by a weight."""


class Holding(Enum):
    """The kind of a held value, by which the ZeRO stages differ."""

    PARAMETER = auto()
    OPTIMIZER_STATE = auto()
    WEIGHT = auto()
    """A Parameter as its consumers share it, or a value derived from Parameters alone, such as a cast of one."""
    GRADIENT = auto()


class Kind(Enum):
    MATMUL = auto()
    """Or an embedding, which is one with a one-hot operand."""
    ATTENTION = auto()
    ACCUMULATOR = auto()
    ACTIVATION = auto()
    """Any other node that depends on the inputs or the state, or a value that is kept for a later pass."""
    PASSING = auto()
    """A value on its way to the consumers of one pass."""
    CONSTANT = auto()


class FactorRoles(NamedTuple):
    """All that a layout's rules need to know of a node or a held value."""

    batch: tuple[OpFactor, ...] = ()
    sequence: tuple[OpFactor, ...] = ()
    weight: tuple[OpFactor, ...] = ()
    """For a matmul with a weight, the factors that run over the weight."""
    experts: tuple[OpFactor, ...] = ()
    width: tuple[OpFactor, ...] = ()
    """The factors that tensor parallelism leaves whole: the features of the residual stream, and a router's scores."""
    holding: Holding | None = None
    kind: Kind = Kind.ACTIVATION


class Extents(NamedTuple):
    """The sizes that a graph offers each kind of parallelism. One that it lacks is 1."""

    rows: int
    """Of a micro-batch."""
    length: int
    experts: int
    heads: int
    """Of keys and values. 0 without attention, so that any degree divides it."""
    has_weights: bool
    """Whether any matmul has a weight."""
    is_stage: bool
    """Whether the graph is one of a pipeline's stages."""


class GraphRoles:
    """The FactorRoles of a graph.

    The batch is the inputs' first dimension, and a weight derives from state alone. The sequence is their second, if
    matmuls with a weight run over it and no weight does.
    """

    def __init__(self, graph: Graph, spaces: StrategySpaces, in_pass: Mapping[Node, Pass]) -> None:
        self._spaces, self._in_pass = spaces, in_pass
        batches = list(batch_dimensions(graph))
        self._batch = _Dimensions(spaces.tied_to(batches))
        from_inputs, self._weights = set(graph.inputs), set(graph.state)
        self._gradients: set[Value] = set()
        self._parameters: set[Value] = set()
        for node in graph.nodes:
            if in_pass[node] is Pass.BACKWARD:
                self._gradients.update(node.outputs)
            if in_pass[node] is Pass.FORWARD:
                self._parameters.update(node.inputs)
            if isinstance(node.primitive, SOURCES) or not from_inputs.isdisjoint(node.inputs):
                from_inputs.update(node.outputs)
            elif in_pass[node] is not Pass.UPDATE and not self._weights.isdisjoint(node.inputs):
                self._weights.update(value for value in node.outputs if value not in self._batch.values)
        self._parameters -= masters(graph)
        self._weights -= set(graph.state) - self._parameters
        products = [node for node in graph.nodes if self._has_weight(node)]
        self._sequence, length = self._find_sequence(graph, products)
        stacked = [node.inputs[WEIGHTS.start] for node in products if isinstance(node.primitive, ExpertsBase)]
        self._experts = _Dimensions(spaces.tied_to((value, 0) for value in stacked))
        self._width = _Dimensions(spaces.tied_to(self._widths(graph, products) if length > 1 else ()))
        experts = math.gcd(*(value.shape[0] for value in stacked)) or 1
        heads = (self._heads(node) for node in graph.nodes if isinstance(node.primitive, FusedAttention))
        rows = max((value.shape[axis] for value, axis in batches), default=1)
        is_stage = any(isinstance(node.primitive, Receive | Send) for node in graph.nodes)
        self.extents = Extents(rows, length, experts, math.gcd(*heads), bool(products), is_stage)

    def of_node(self, node: Node, space: StrategySpace, is_constant: bool) -> FactorRoles:
        values = node.inputs + node.outputs
        experts, weight = self._experts.factors(values, space), tuple[OpFactor, ...]()
        if self._has_weight(node):
            indices = [index for index, value in enumerate(node.inputs) if value in self._weights]
            weight = tuple(
                factor
                for factor in space.factors
                if factor not in experts and any(factor.dimensions[index] is not None for index in indices)
            )
        kind = Kind.CONSTANT if is_constant else Kind.ACTIVATION
        if isinstance(node.primitive, FusedAttention):
            kind = Kind.ATTENTION
        elif isinstance(node.primitive, PRODUCTS) or self._is_embedding(node):
            kind = Kind.MATMUL
        elif isinstance(node.primitive, Accumulate):
            kind = Kind.ACCUMULATOR
        sequence = () if self._in_pass[node] is Pass.UPDATE else self._sequence.factors(values, space)
        batch, width = self._batch.factors(values, space), self._width.factors(values, space)
        return FactorRoles(batch, sequence, weight, experts, width, None, kind)

    def of_state(self, value: Value, space: StrategySpace) -> FactorRoles:
        holding = Holding.PARAMETER if value in self._parameters else Holding.OPTIMIZER_STATE
        experts, width = (each.factors((value,), space) for each in (self._experts, self._width))
        return FactorRoles(experts=experts, width=width, holding=holding)

    def of_reshard_point(self, value: Value, space: StrategySpace, last_read: Pass | None) -> FactorRoles:
        """The roles at a reshard point. `last_read` is the last pass until which it holds the value, if it does."""
        batch, sequence, experts, width = (
            each.factors((value,), space)
            for each in (self._batch, self._sequence, self._experts, self._width)
        )
        holding = None
        if value in self._weights and last_read is not None:
            holding = Holding.WEIGHT
        elif value in self._gradients and last_read is Pass.UPDATE and not batch:
            holding = Holding.GRADIENT
        kind = Kind.PASSING if last_read is None else Kind.ACTIVATION
        return FactorRoles(batch, sequence, (), experts, width, holding, kind)

    def _has_weight(self, node: Node) -> bool:
        return (
            isinstance(node.primitive, PRODUCTS)
            and self._in_pass[node] is not Pass.UPDATE
            and not self._weights.isdisjoint(node.inputs)
        )

    def _is_embedding(self, node: Node) -> bool:
        """Whether the node looks up rows of a weight, or adds up their gradients."""
        if isinstance(node.primitive, Scatter):
            return node.tags.backward and node.outputs[0] in self._width.values
        return isinstance(node.primitive, Gather) and node.inputs[0] in self._weights

    def _find_sequence(self, graph: Graph, products: list[Node]) -> tuple["_Dimensions", int]:
        """The dimensions that run over the sequence, and its length."""
        operands = {value for node in products for value in node.inputs}
        found, seen, length = set[Dimension](), set(self._batch.all), 1
        for value, axis in _second_dimensions(graph):
            if (value, axis) not in seen and value.shape[axis] > 1:
                seen |= (tied := self._spaces.tied_to([(value, axis)]))
                reached = operands.intersection(other for other, _ in tied)
                if reached and self._weights.isdisjoint(reached):
                    found, length = found | tied, max(length, value.shape[axis])
        return _Dimensions(found), length

    def _widths(self, graph: Graph, products: list[Node]) -> Iterator[Dimension]:
        """The dimensions that norms take whole, and those of the scores that a router gives the experts' tokens."""
        for node in graph.nodes:
            if isinstance(node.primitive, LayerNorm):
                yield from itertools.product((node.inputs[0], node.outputs[0]), node.primitive.axes)
        routed = {node.inputs[0]: node for node in products if isinstance(node.primitive, Experts)}
        for node in products:
            scores, experts = node.outputs[0], routed.get(node.inputs[0], node)
            if experts is not node and scores.shape[-1:] == experts.inputs[WEIGHTS.start].shape[:1]:
                yield scores, scores.ndim - 1

    def _heads(self, attention: Node) -> int:
        space, values = self._spaces.of_node(attention), attention.inputs + attention.outputs
        tokens = self._batch.factors(values, space) + self._sequence.factors(values, space)
        return next((each.size for each in space.factors if each not in tokens and each.size > 1), 1)


class _Dimensions:
    def __init__(self, dimensions: set[Dimension]) -> None:
        self.all, self.values = dimensions, {value for value, _ in dimensions}

    def factors(self, values: tuple[Value, ...], space: StrategySpace) -> tuple[OpFactor, ...]:
        """The factors of a space, whose operands and results are `values`, that run over one of the dimensions."""
        if self.values.isdisjoint(values):
            return ()
        return tuple(
            factor
            for factor in space.factors
            if not self.all.isdisjoint(zip(values, factor.dimensions, strict=True))
        )


def _second_dimensions(graph: Graph) -> Iterator[Dimension]:
    """Where a sequence may enter the graph: after the batch's dimension, in an input or from another stage."""
    yield from ((value, 1) for value in graph.inputs if value.ndim > 1)
    for node in graph.nodes:
        if isinstance(node.primitive, Receive):
            axis = max(node.primitive.batch, default=0) + 1
            yield from ((value, axis) for value in node.outputs if axis < value.ndim)
