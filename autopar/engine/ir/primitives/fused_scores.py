"""Attention's kernel: matmuls into the scores, row-wise work on them, and the sums that reduce them."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ..builder import bind, trace
from ..factors import FactorRule, broadcast_factors
from ..graph import Value
from ..primitive import Primitive
from ..types import Shape, TensorType
from .composite import Composite

Axes = tuple[int | None, ...]
"""For each dimension of a tensor: its axis of the scores, WIDTH, or None if it is broadcast."""

WIDTH = -1
"""The head dimension, along which one query, key or value lies."""

FEWEST_QUERIES, FEWEST_KEYS = 16, 64
"""Smaller scores take little more memory than their operands, and aren't worth computing twice."""


@dataclass(frozen=True)
class FusedAttention(Composite):
    """A pass over attention's scores that a back end runs as one kernel, without storing them."""

    def visible_share(self, operands: Sequence[TensorType], slices: Sequence[Shape]) -> float:
        """The share of its scores that the busiest rank can't skip, if each operand is split into its `slices`."""
        return 1.0


class Line(NamedTuple):
    """One node of a body. Values are numbered: first the operands, then the result of each line."""

    primitive: Primitive
    operands: tuple[int, ...]


@dataclass(frozen=True)
class FusedScores(FusedAttention):
    """Any such pass, as a list of primitives: the body of `Attention`, or what `passes/match_attention.py` gathered.

    A result is a matmul of the scores, a sum of them, or a number for each query. No line holds a shape, so the
    body also serves any shard of the batch and the queries.
    """

    lines: tuple[Line, ...]
    returned: tuple[int, ...]
    operand_axes: tuple[Axes, ...] = field(repr=False)
    result_axes: tuple[Axes, ...] = field(repr=False)
    queries: int = field(repr=False)
    keys: int = field(repr=False)

    @property
    def attributes(self) -> dict[str, Any]:
        return {"of": " ".join(line.primitive.name for line in self.lines if line.operands)}

    def decompose(self, *operands: Value) -> Sequence[Value]:
        values = list(operands)
        for line in self.lines:
            values += bind(line.primitive, [values[number] for number in line.operands])
        return [values[number] for number in self.returned]

    def factors(self, *operands: TensorType) -> FactorRule:
        def splittable(tensors: Sequence[Axes]) -> list[Axes]:
            return [tuple(None if axis in (WIDTH, self.keys) else axis for axis in axes) for axes in tensors]

        return FactorRule(splittable(self.operand_axes), splittable(self.result_axes))

    def score_count(self, *operands: TensorType) -> int:
        return math.prod(self.score_sizes(*(x.shape for x in operands)).values())

    def score_sizes(self, *shapes: Shape) -> dict[int, int]:
        """The size of each axis of the scores for operands of these shapes, in the order batch, queries, keys."""
        sizes = {
            axis: size
            for shape, axes in zip(shapes, self.operand_axes, strict=True)
            for size, axis in zip(shape, axes, strict=True)
            if axis is not None and axis != WIDTH
        }
        batch = sorted(sizes.keys() - {self.queries, self.keys})
        return {axis: sizes[axis] for axis in (*batch, self.queries, self.keys)}


def broadcast_axes(shape: Shape, scores: Shape) -> Axes:
    return tuple(None if factor is None else int(factor) for factor in broadcast_factors(shape, scores))


def traced_lines(
    function: Callable[..., Sequence[Value]], types: Sequence[TensorType]
) -> tuple[tuple[Line, ...], tuple[int, ...]]:
    """The `lines` and `returned` of a FusedScores that computes `function`."""
    graph = trace(function, types)
    values = (*graph.inputs, *(node.outputs[0] for node in graph.nodes))
    number = {value: number for number, value in enumerate(values)}.__getitem__
    lines = tuple(Line(node.primitive, tuple(map(number, node.inputs))) for node in graph.nodes)
    return lines, tuple(map(number, graph.outputs))
