"""Reading matched scores as the Attention primitive, which has a log-sum-exp and runs on PyTorch's kernels.

The forward pass must be `softmax(mask(scale * q @ k + bias)) @ v`. The backward pass is checked against its
gradient op by op, since the user may have stopped or replaced a part of it.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from ..ir.attribution import Attribution
from ..ir.builder import bind, trace
from ..ir.graph import Node, Value
from ..ir.primitives.attention import Attention, AttentionGrad
from ..ir.primitives.attention_body import Band, Role
from ..ir.primitives.composite import MaskedSoftmax
from ..ir.primitives.contraction import Contract
from ..ir.primitives.creation import Constant
from ..ir.primitives.elementwise import Cast, cast, equal, select
from ..ir.primitives.fused_scores import WIDTH, Axes
from ..ir.primitives.markers import ShardingConstraint
from ..ir.primitives.shape import reshape, transpose
from ..ir.types import is_float
from .match_attention import Rows, Scores
from .static_masks import StaticMasks

_HIDING = -1e9
"""A score that is set to this or less has no weight beside any that float32 can tell from its neighbours."""


class _Differs(Exception):
    """The ops compute something else than Attention and its gradient."""


def _require(condition: object) -> None:
    if not condition:
        raise _Differs


@dataclass
class _Chain:
    """What the elementwise ops after `source` do to it."""

    source: Node
    scale: float = 1.0
    bands: set[Band] = field(default_factory=set)
    terms: list[tuple[Role, Value]] = field(default_factory=list)
    has_finite_fill: bool = False
    """Whether a band hides scores with a number such as -1e9."""


def declared(scores: Scores, masks: StaticMasks) -> dict[Node, Sequence[Node]] | None:
    """The nodes that take each sink's place, or None if the scores aren't Attention's."""
    try:
        return _Reader(scores, masks).replacements()
    except _Differs:
        return None


class _Reader:
    def __init__(self, scores: Scores, masks: StaticMasks) -> None:
        self.scores, self.masks, self.producers = scores, masks, scores.index.producers
        self.softmax, self.ndim = scores.softmax, len(scores.shape)
        self.order = [
            *(x for x in range(self.ndim) if x not in (scores.queries, scores.keys)),
            scores.queries,
            scores.keys,
        ]
        _require(all(isinstance(sink.primitive, Contract) for sink in scores.sinks))
        self.forward = self._chain(self.softmax.inputs[0], lambda fill: fill <= _HIDING)
        _require(isinstance(self.forward.source.primitive, Contract) and len(self.forward.bands) < 2)
        self.first, *self.later = scores.sinks
        (self.q, self.k), (self.out, self.v) = scores.rows(self.forward.source), scores.rows(self.first)
        _require(self.out[0] is self.first.outputs[0] and self._weights_of(self.first) is self.softmax)
        _require(len(self.q[1]) == len(self.out[1]) == self.ndim)
        self.gives_zeros = isinstance(self.softmax.primitive, MaskedSoftmax)
        # Where a plain softmax sees no key, a mask would keep NaN out of some gradients, and a bias out of none.
        roles = {role for role, _ in self.forward.terms}
        _require(self.gives_zeros or not roles or roles == {"bias"})
        # If a term hides all of a query's band, as left padding does, the filled scores get the weight.
        _require(not roles or not self.forward.has_finite_fill)
        _require(not roles or self.order == sorted(self.order))

    def _made_by(self, value: Value) -> Node:
        """The node that makes a score, past casts and constraints."""
        while (node := self.producers.get(value)) in self.scores.inside:
            assert node
            if not isinstance(node.primitive, Cast | ShardingConstraint):
                return node
            _require(is_float(value.dtype) and is_float(node.inputs[0].dtype))
            value = node.inputs[0]
        raise _Differs

    def _is_score(self, value: Value) -> bool:
        return self.producers.get(value) in self.scores.inside

    def _weights_of(self, sink: Node) -> Node:
        return self._made_by(next(filter(self._is_score, sink.inputs)))

    def _number(self, value: Value) -> float:
        """The value of a constant scalar, or else NaN."""
        node = self.producers.get(value)
        is_number = node and isinstance(node.primitive, Constant) and not value.ndim
        return float(node.primitive.results()[0]) if node and is_number else math.nan

    def _chain(self, value: Value, is_fill: Callable[[float], bool]) -> _Chain:
        """Walk back from `value` over scalings, masks and biases."""
        chain = _Chain(self._made_by(value))
        while sum(are_scores := list(map(self._is_score, (node := chain.source).inputs))) == 1:
            place, name = are_scores.index(True), node.primitive.name
            other = node.inputs[(3 if name == "select" else 1) - place] if len(node.inputs) > 1 else value
            number = self._number(other)
            if (name == "multiply" or (name, place) == ("divide", 0)) and 0 < number < math.inf:
                chain.scale *= number if name == "multiply" else 1 / number
            elif name == "add" and chain.scale == 1:
                self._add_term(chain, "bias", other)
            elif name == "select" and place and is_fill(number * chain.scale):
                self._add_term(chain, "mask", node.inputs[0], place == 2, is_exact=number in (0, -math.inf))
            else:
                raise _Differs
            chain.source = self._made_by(node.inputs[place])
        return chain

    def _add_term(
        self, chain: _Chain, role: Role, term: Value, hides: bool = False, is_exact: bool = True
    ) -> None:
        is_whole = (
            self.order[-2:] == [self.ndim - 2, self.ndim - 1] and term.shape[-2:] == self.scores.shape[-2:]
        )
        if role == "mask" and is_whole and (band := self.masks.band(term, hides)) is not None:
            chain.bands.add(band)
            chain.has_finite_fill |= not is_exact
            return
        # One that the kernel would otherwise make of small tensors must not be stored.
        is_made = term in self.producers and self.scores.is_computed_inside(self.producers[term])
        _require(is_exact and not hides and not is_made)
        chain.terms.insert(0, (role, term))

    def _gradient_of(self, sink: Node) -> tuple[int, Rows, Rows]:
        """Which of q, k and v the sink gives the cotangent of; that cotangent; and the result's."""
        of_queries, of_keys = self.scores.rows(sink)
        is_of_keys = of_keys[0] is sink.outputs[0]
        if self._weights_of(sink) is self.softmax:
            _require(is_of_keys and {*of_keys[1]} == {*self.v[1]})
            return 2, of_keys, of_queries
        result, other = (of_keys, of_queries) if is_of_keys else (of_queries, of_keys)
        _require(other == (self.k, self.q)[is_of_keys] and {*result[1]} == {*(self.q, self.k)[is_of_keys][1]})
        chain = self._chain(next(filter(self._is_score, sink.inputs)), lambda fill: fill == 0)
        _require(math.isclose(chain.scale, self.forward.scale) and chain.bands <= self.forward.bands)
        _require(all(role == "mask" and (role, x) in self.forward.terms for role, x in chain.terms))
        # The softmax's gradient: weights * (d_weights - sum(d_weights * weights)).
        weights, difference = self._operands(chain.source, "multiply")
        d_weights, total = self._operands(difference, "subtract")
        (terms,) = self._operands(total, "reduce")
        _require(weights is self.softmax and self._operands(terms, "multiply") == [d_weights, weights])
        _require(isinstance(d_weights.primitive, Contract))
        d_out, v = self.scores.rows(d_weights)
        _require(v == self.v)
        return int(is_of_keys), result, d_out

    def _operands(self, node: Node, name: str) -> list[Node]:
        _require(node.primitive.name == name)
        return list(map(self._made_by, node.inputs))

    def replacements(self) -> dict[Node, Sequence[Node]]:
        dtype, (band,) = self.v[0].dtype, self.forward.bands or {Band()}
        operands = [self._narrow(x, dtype) for x, _ in (self.q, self.k, self.v)] + [
            x for _, x in self.forward.terms
        ]
        attention = Attention(self.forward.scale, band, tuple(role for role, _ in self.forward.terms))

        def arranged(given: Sequence[Value]) -> list[Value]:
            rows = zip(given, (self.q, self.k, self.v), strict=False)
            return [*(self._arranged(x, axes) for x, (_, axes) in rows), *given[3 : len(operands)]]

        def or_nan(x: Value, lse: Value) -> Value:
            may_see_nothing = attention.roles and not self.gives_zeros
            return select(equal(lse, -math.inf), math.nan, x) if may_see_nothing else x

        def forward(*given: Value) -> Sequence[Value]:
            out, lse = bind(attention, arranged(given))
            return [self._like(or_nan(out, lse), self.out), out, lse]

        nodes, saved = _spliced(forward, operands, self.first.outputs, self.scores.attribution(self.first))
        found: dict[Node, Sequence[Node]] = dict.fromkeys(self.later, ()) | {self.first: nodes}
        if not self.later:
            return found
        wanted, results, (d_out, *others) = zip(
            *sorted(map(self._gradient_of, self.later), key=lambda x: x[0]), strict=True
        )
        _require(len({*wanted}) == len(wanted) and {*others} <= {d_out} and len(d_out[1]) == self.ndim)
        _require(d_out[0].dtype == dtype and d_out[0].type.size == self.out[0].type.size)

        def backward(*given: Value) -> Sequence[Value]:
            out, lse, cotangent = given[-3:]
            extra = out, lse, or_nan(self._arranged(cotangent, d_out[1]), lse)
            return list(
                map(self._like, bind(AttentionGrad(attention, wanted), [*arranged(given), *extra]), results)
            )

        given, attribution = [*operands, *saved[1:], d_out[0]], self.scores.attribution(self.later[0])
        return found | {self.later[0]: _spliced(backward, given, [x for x, _ in results], attribution)[0]}

    def _narrow(self, x: Value, dtype: object) -> Value:
        """Queries or keys in the values' dtype, from which they may have been widened."""
        if x.dtype != dtype and (node := self.producers.get(x)) and isinstance(node.primitive, Cast):
            _require(x.dtype.itemsize > node.inputs[0].dtype.itemsize)
            x = node.inputs[0]
        _require(x.dtype == dtype and is_float(x.dtype))
        return x

    def _own_order(self, axes: Axes) -> list[int]:
        return [axis for axis in (*self.order, WIDTH) if axis in axes]

    def _arranged(self, x: Value, axes: Axes) -> Value:
        """Rows with their axes as Attention takes them."""
        ordered = transpose(x, list(map(axes.index, self._own_order(axes))))
        batch = [self.scores.shape[axis] if axis in axes else 1 for axis in self.order[:-2]]
        return reshape(ordered, [*batch, *ordered.shape[-2:]])

    def _like(self, x: Value, rows: Rows) -> Value:
        """The inverse of `_arranged`."""
        like, axes = rows
        order = self._own_order(axes)
        squeezed = reshape(x, [like.shape[axes.index(axis)] for axis in order])
        return cast(transpose(squeezed, [order.index(axis or 0) for axis in axes]), like.dtype)


def _spliced(
    function: Callable[..., Sequence[Value]],
    operands: Sequence[Value],
    results: Sequence[Value],
    attribution: Attribution,
) -> tuple[list[Node], list[Value]]:
    """The nodes of `function` between values of the graph, and all its results, of which `results` are the first."""
    graph = trace(function, [x.type for x in operands])
    names = dict(zip((*graph.inputs, *graph.outputs), (*operands, *results), strict=False))

    def named(values: Sequence[Value]) -> tuple[Value, ...]:
        return tuple(map(names.get, values, values))

    nodes = [
        Node(node.primitive, named(node.inputs), named(node.outputs), *attribution) for node in graph.nodes
    ]
    return nodes, list(named(graph.outputs))
