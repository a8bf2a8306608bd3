"""SPMD partitioning: from a plan to one rank's own graph, with local shapes, and collectives between the nodes."""

import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from ..ir.attribution import attributed_to
from ..ir.builder import Builder, bind
from ..ir.factors import LocalShard, Peers
from ..ir.graph import Graph, Value
from ..ir.primitive import Primitive
from ..ir.primitives.collective import AllGather, AllReduce, AllToAll, Collective, ReduceScatter
from ..ir.primitives.contraction import Contract
from ..ir.primitives.elementwise import cast
from ..ir.primitives.indexing import Scatter
from ..ir.primitives.markers import ShardingConstraint
from ..ir.primitives.reduction import Reduce
from ..ir.primitives.shape import concat, pad, reshape, slice_axis, transpose, zeros_like
from ..ir.primitives.windows import Convolution
from ..ir.types import FLOAT32, Shape, overlap, region_shape, with_headroom
from ..sharding.pairs import paired_axes
from ..sharding.plan import ShardingPlan
from ..sharding.reshard import ReshardKind, ReshardStep
from ..sharding.sharding import Sharding
from ..sharding.spmd_graph import Compute, Reshard, ShardedValue, SpmdGraph

AxisOrders = Mapping[Value, Sequence[int]]
"""The memory layout of some values: their axes from major to minor. Collectives move them in that order."""


class LocalReshard(NamedTuple):
    """A reshard on one rank: a collective if it needs one, its operand, and how to make a shard of its result."""

    collective: Collective | None
    operand: Value
    end: Callable[[Value], Value] = lambda shard: shard


def partition(plan: ShardingPlan, rank: int, first_rank: int = 0, orders: AxisOrders | None = None) -> Graph:
    """The graph of `rank` of the plan's mesh, whose rank 0 is `first_rank` of the job.

    Every rank's graph has the same collectives in the same order, even where its shards are empty.
    """
    graph = plan.graph
    if plan.mesh.size == 1 and not any(
        isinstance(node.primitive, ShardingConstraint) for node in graph.nodes
    ):
        return graph
    with Builder() as builder:
        partitioner = Partitioner(builder, plan, rank, first_rank, orders)
        for event in partitioner.spmd_graph.events:
            partitioner.emit(event)
        return partitioner.finish()


class Partitioner:
    """The SPMD partitioner: records one rank's share of each event of an SPMD graph."""

    def __init__(
        self, builder: Builder, plan: ShardingPlan, rank: int, first_rank: int, orders: AxisOrders | None
    ) -> None:
        self._builder, self._rank, self._first_rank, self._orders = builder, rank, first_rank, orders or {}
        self.spmd_graph = SpmdGraph(plan)
        self.shards = {
            each: builder.input(each.sharding.local_type(each.value.type, rank), each.value.name)
            for each in (*self.spmd_graph.inputs, *self.spmd_graph.state)
        }

    def emit(self, event: Compute | Reshard) -> None:
        if isinstance(event, Compute):
            with attributed_to(event.node.attribution):
                self.shards.update(zip(event.results, self._compute(event), strict=True))
        else:
            collective, operand, end = self.begin(event)
            with attributed_to(event.attribution):
                self.shards[event.target] = end(collective(operand) if collective else operand)

    def begin(self, reshard: Reshard) -> LocalReshard:
        """Record what comes before the reshard's collective."""
        value = reshard.source.value
        order = self._orders.get(value, range(value.ndim))
        with attributed_to(reshard.attribution):
            leaving = transpose(self.shards[reshard.source], order)
            collective, operand, end = _reshard(leaving, reshard.step, value.shape, order, self._rank)
        if collective and (first := self._first_rank):
            group = tuple(first + rank for rank in collective.group)
            collective = replace(collective, group=group, rank=first + self._rank)
        back = [order.index(axis) for axis in range(value.ndim)]
        dtype = _local_dtype(reshard.target)
        return LocalReshard(collective, operand, lambda arrived: cast(transpose(end(arrived), back), dtype))

    def finish(self) -> Graph:
        ends = self.spmd_graph.inputs, self.spmd_graph.outputs, self.spmd_graph.state, self.spmd_graph.updates
        return self._builder.finish(*([self.shards[each] for each in end] for end in ends))

    def _with_headroom(self, event: Compute) -> tuple[Primitive, list[Value]]:
        """The node's primitive and operands, in float32 if it makes or reads a partial sum that is kept in that."""
        primitive, operands = event.node.primitive, [self.shards[each] for each in event.operands]
        makes, reads = (
            any(_local_dtype(each) != each.value.dtype for each in side)
            for side in (event.results, event.operands)
        )
        if reads or (makes and isinstance(primitive, Convolution | Reduce | Scatter)):
            return primitive, [cast(x, with_headroom(x.dtype)) for x in operands]
        if makes and isinstance(primitive, Contract):
            return replace(primitive, dtype=FLOAT32), operands
        return primitive, operands

    def _compute(self, event: Compute) -> Sequence[Value]:
        (primitive, operands), sides = self._with_headroom(event), (event.operands, event.results)
        is_replicated = all(each.sharding.is_replicated for side in sides for each in side)
        if is_replicated and not isinstance(primitive, ShardingConstraint):
            return bind(primitive, operands)
        shard = _local_shard(event, self._rank)
        if axes := paired_axes(event.node, event.strategy):
            group, first = event.operands[0].sharding.mesh.group(self._rank, *axes), self._first_rank
            shards = tuple(_local_shard(event, rank) for rank in group)
            shard = replace(shard, peers=Peers(tuple(first + x for x in group), first + self._rank, shards))
        results = primitive.partition_rule(shard, *operands)
        return list(map(cast, results, map(_local_dtype, event.results)))


def _local_shard(event: Compute, rank: int) -> LocalShard:
    inputs, outputs = (
        tuple(each.sharding.region(each.value.shape, rank) for each in side)
        for side in (event.operands, event.results)
    )
    return LocalShard(inputs, outputs)


def _local_dtype(each: ShardedValue) -> np.dtype:
    return each.sharding.local_dtype(each.value.dtype)


def _reshard(
    x: Value, step: ReshardStep, global_shape: Shape, order: Sequence[int], rank: int
) -> LocalReshard:
    """Lower a reshard step on this rank, from `x`, its shard in the source sharding, to that in the target.

    Both shards have the global tensor's axes in `order`, which is their memory layout.
    """
    kind, source, target, axes = step
    group = source.mesh.group(rank, *axes)
    had, has = (
        tuple(sharding.region(global_shape, rank)[axis] for axis in order) for sharding in (source, target)
    )
    dimensions = source.dimension(axes[0]), target.dimension(axes[0])
    joined, split = (None if axis is None else order.index(axis) for axis in dimensions)

    def shared(sharding: Sharding, dimension: int, span: range) -> list[int]:
        """How much of `span` each rank of the group holds in `sharding`."""
        axis = order[dimension]
        return [
            len(overlap(span, sharding.dims[axis].span(global_shape[axis], sharding.mesh, other)))
            for other in group
        ]

    if kind is ReshardKind.ALL_REDUCE:
        return LocalReshard(AllReduce(group, rank, source.combine), x)
    if kind is ReshardKind.TO_PARTIAL:
        if joined is None:
            return LocalReshard(None, x if rank == group[0] else zeros_like(x))
        return LocalReshard(None, pad(x, joined, _within(had[joined], has[joined]), len(has[joined])))
    shape = region_shape(has)
    if split is None:
        flat = reshape(x, [x.type.size])
    elif kind is ReshardKind.SLICE:
        return LocalReshard(None, slice_axis(x, split, _within(has[split], had[split])))
    else:
        leaving = shared(target, split, had[split])
        flat, send = _pack(x, split, leaving), _counts(x.shape, split, leaving)
    if joined is None:
        return LocalReshard(
            ReduceScatter(group, rank, send, source.combine), flat, lambda own: reshape(own, shape)
        )
    arriving = shared(source, joined, has[joined])
    receive = _counts(shape, joined, arriving)
    collective = AllGather(group, rank, receive) if split is None else AllToAll(group, rank, send, receive)
    return LocalReshard(collective, flat, lambda arrived: _unpack(arrived, shape, joined, arriving))


def _within(span: range, outer: range) -> range:
    return range(span.start - outer.start, span.stop - outer.start)


def _counts(shape: Shape, dimension: int, sizes: Sequence[int]) -> tuple[int, ...]:
    """The element count of each block, when `dimension` is split into `sizes`."""
    others = math.prod(shape[:dimension]) * math.prod(shape[dimension + 1 :])
    return tuple(size * others for size in sizes)


def _runs(sizes: Sequence[int]) -> Iterator[tuple[range, int, int]]:
    """The runs of adjacent blocks of equal size: each run's span, block count and block size.

    There are few runs however many ranks there are, and each is moved by one transpose.
    """
    start = 0
    for size, equals in itertools.groupby(filter(None, sizes)):
        count = len(list(equals))
        yield range(start, start + count * size), count, size
        start += count * size


def _pack(x: Value, dimension: int, sizes: Sequence[int]) -> Value:
    """Pack the blocks of `sizes` along `dimension` into one flat send buffer."""
    before, after = x.shape[:dimension], x.shape[dimension + 1 :]
    if math.prod(before) == 1 or not x.type.size:
        return reshape(x, [x.type.size])
    order = (dimension, *range(dimension), *range(dimension + 1, x.ndim + 1))
    parts = [
        transpose(reshape(slice_axis(x, dimension, span), (*before, count, size, *after)), order)
        for span, count, size in _runs(sizes)
    ]
    return concat([reshape(part, [part.type.size]) for part in parts], 0)


def _unpack(flat: Value, shape: Shape, dimension: int, sizes: Sequence[int]) -> Value:
    """The inverse of `_pack`."""
    before, after = shape[:dimension], shape[dimension + 1 :]
    if math.prod(before) == 1 or not flat.type.size:
        return reshape(flat, shape)
    others = math.prod(before) * math.prod(after)
    order = (*range(1, dimension + 1), 0, *range(dimension + 1, len(shape) + 1))
    parts = []
    for span, count, size in _runs(sizes):
        blocks = reshape(
            slice_axis(flat, 0, range(span.start * others, span.stop * others)),
            (count, *before, size, *after),
        )
        parts.append(reshape(transpose(blocks, order), (*before, len(span), *after)))
    return concat(parts, dimension)
