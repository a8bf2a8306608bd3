"""From a graph and its plan to one rank's own graph: local shapes, with collectives between the nodes."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from ..backend.cpu.lowering.orders import image_orders
from ..ir.attribution import attributed_to
from ..ir.builder import Builder, bind
from ..ir.factors import LocalShard
from ..ir.graph import Graph, Value
from ..ir.primitives.background import FinishBucket, StartBucket
from ..ir.primitives.collective import AllGather, AllReduce, AllToAll, Collective, ReduceScatter
from ..ir.primitives.markers import ShardingConstraint
from ..ir.primitives.shape import concat, pad, reshape, slice_axis, transpose, zeros_like
from ..ir.types import Shape, region_shape
from ..sharding.plan import ShardingPlan
from ..sharding.reshard import ReshardKind, ReshardStep, overlap
from ..sharding.sharding import Sharding
from ..sharding.spmd_graph import Compute, Reshard, ShardedValue, SpmdGraph
from .buckets import Bucket, Start, in_buckets


class _Halves(NamedTuple):
    """A move on one rank: a collective if it needs one, its operand, and how to make a block of its result."""

    collective: Collective | None
    operand: Value
    end: Callable[[Value], Value] = lambda block: block


def partition(graph: Graph, plan: ShardingPlan, rank: int, bucket_bytes: int = 0) -> Graph:
    """Every rank's graph has the same collectives in the same order, even where its shards are empty.

    `bucket_bytes` is the memory for collectives that go on in the background. With none, each is awaited at once.
    """
    if plan.mesh.size == 1 and not any(
        isinstance(node.primitive, ShardingConstraint) for node in graph.nodes
    ):
        return graph
    spmd_graph, orders = SpmdGraph(plan), image_orders(graph)
    with Builder() as builder:
        local = {
            copy: builder.input(copy.sharding.local_type(copy.value.type, rank), copy.value.name)
            for copy in (*spmd_graph.inputs, *spmd_graph.state)
        }

        def blocks(copies: Sequence[ShardedValue]) -> list[Value]:
            return [local[copy] for copy in copies]

        def begin(move: Reshard) -> _Halves:
            whole = move.source.value
            order = orders.get(whole, range(whole.ndim))
            with attributed_to(move.attribution):
                leaving = transpose(local[move.source], order)
                collective, operand, end = _reshard(leaving, move.step, whole.shape, order, rank)
            back = [order.index(axis) for axis in range(whole.ndim)]
            return _Halves(collective, operand, lambda arrived: transpose(end(arrived), back))

        endings: dict[Bucket, Callable[[], list[Value]]] = {}
        for event in in_buckets(spmd_graph, bucket_bytes):
            if isinstance(event, Compute):
                with attributed_to(event.node.attribution):
                    local.update(
                        zip(event.results, _compute(event, blocks(event.operands), rank), strict=True)
                    )
            elif isinstance(event, Reshard):
                collective, operand, end = begin(event)
                with attributed_to(event.attribution):
                    local[event.target] = end(collective(operand) if collective else operand)
            else:
                moves = event.bucket.moves
                with attributed_to(moves[-1].attribution):
                    if isinstance(event, Start):
                        endings[event.bucket] = _start(list(map(begin, moves)), len(endings))
                    else:
                        local.update(
                            zip((move.target for move in moves), endings[event.bucket](), strict=True)
                        )
        return builder.finish(
            *map(blocks, (spmd_graph.inputs, spmd_graph.outputs, spmd_graph.state, spmd_graph.updates))
        )


def _compute(event: Compute, operands: Sequence[Value], rank: int) -> Sequence[Value]:
    primitive, sides = event.node.primitive, (event.operands, event.results)
    if not isinstance(primitive, ShardingConstraint) and all(
        copy.sharding.is_replicated for side in sides for copy in side
    ):
        return bind(primitive, operands)
    shard = LocalShard(
        *(tuple(copy.sharding.region(copy.value.shape, rank) for copy in side) for side in sides)
    )
    return primitive.partition_rule(shard, *operands)


def _start(halves: Sequence[_Halves], number: int) -> Callable[[], list[Value]]:
    """Begin some moves as one bucket. Gives the function that ends them."""
    parts, operands, ends = zip(*halves, strict=True)
    bucket = parts[0].group, parts[0].rank, number, parts
    room = StartBucket(*bucket)(*operands)
    types = tuple(part.infer(operand.type) for part, operand in zip(parts, operands, strict=True))
    return lambda: [end(x) for end, x in zip(ends, bind(FinishBucket(*bucket, types), [room]), strict=True)]


def _reshard(x: Value, step: ReshardStep, whole: Shape, order: Sequence[int], rank: int) -> _Halves:
    """The way to this rank's block in the step's target sharding, from `x`, its block in the source sharding.

    Both blocks have the whole's axes in `order`, which is that of their memory.
    """
    kind, source, target, axes = step
    group = source.mesh.group(rank, *axes)
    had, has = (tuple(sharding.region(whole, rank)[axis] for axis in order) for sharding in (source, target))
    dimensions = source.dimension(axes[0]), target.dimension(axes[0])
    joined, cut = (None if axis is None else order.index(axis) for axis in dimensions)

    def shared(sharding: Sharding, dimension: int, span: range) -> list[int]:
        """How much of `span` each rank of the group holds in `sharding`."""
        axis = order[dimension]
        return [overlap(span, sharding.dims[axis].span(whole[axis], sharding.mesh, other)) for other in group]

    if kind is ReshardKind.ALL_REDUCE:
        return _Halves(AllReduce(group, rank, source.combine), x)
    if kind is ReshardKind.TO_PARTIAL:
        if joined is None:
            return _Halves(None, x if rank == group[0] else zeros_like(x))
        return _Halves(None, pad(x, joined, _within(had[joined], has[joined]), len(has[joined])))
    shape = region_shape(has)
    if cut is None:
        flat = reshape(x, [x.type.size])
    elif kind is ReshardKind.SLICE:
        return _Halves(None, slice_axis(x, cut, _within(has[cut], had[cut])))
    else:
        leaving = shared(target, cut, had[cut])
        flat, send = _pack(x, cut, leaving), _counts(x.shape, cut, leaving)
    if joined is None:
        return _Halves(
            ReduceScatter(group, rank, send, source.combine), flat, lambda own: reshape(own, shape)
        )
    arriving = shared(source, joined, has[joined])
    receive = _counts(shape, joined, arriving)
    collective = AllGather(group, rank, receive) if cut is None else AllToAll(group, rank, send, receive)
    return _Halves(collective, flat, lambda arrived: _unpack(arrived, shape, joined, arriving))


def _within(span: range, outer: range) -> range:
    return range(span.start - outer.start, span.stop - outer.start)


def _counts(shape: Shape, dimension: int, sizes: Sequence[int]) -> tuple[int, ...]:
    """The elements in each block, when `dimension` is cut into `sizes`."""
    others = math.prod(shape[:dimension]) * math.prod(shape[dimension + 1 :])
    return tuple(size * others for size in sizes)


def _runs(sizes: Sequence[int]) -> Iterator[tuple[range, int, int]]:
    """Neighbouring blocks of one size: their span, their number and that size.

    There are few runs however many ranks there are, and each is moved by one transposition.
    """
    start = 0
    for size, equals in itertools.groupby(filter(None, sizes)):
        count = len(list(equals))
        yield range(start, start + count * size), count, size
        start += count * size


def _pack(x: Value, dimension: int, sizes: Sequence[int]) -> Value:
    """The blocks of `sizes` along `dimension`, flat and one after the other."""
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
