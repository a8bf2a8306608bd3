"""Partitioning with buckets: their packing, and the starts and waits of their collectives, in one rank's graph."""

import itertools
from collections import Counter, defaultdict
from collections.abc import Generator, Hashable, Iterator, Sequence
from dataclasses import replace

from ..ir.attribution import attributed_to
from ..ir.builder import Builder
from ..ir.graph import Graph, Node, Value
from ..ir.primitives.collective import AllGather, AllReduce, AllToAll, Collective, ReduceScatter, Start, Wait
from ..ir.primitives.creation import Constant
from ..ir.primitives.elementwise import Cast
from ..ir.primitives.reduction import reduce
from ..ir.primitives.shape import concat, pad, reshape, slice_axis
from ..ir.types import accumulator
from ..ir.views import VIEWS, bases
from ..sharding.plan import ShardingPlan
from ..sharding.reshard import ReshardKind
from ..sharding.spmd_graph import Reshard, ShardedValue
from .overlap import Bucket, BucketEvent, Move, Transport, overlapped, payload_bytes
from .partition import AxisOrders, LocalReshard, Partitioner, partition

Steps = Generator[tuple[Collective, Value], Value, list[Value]]
"""Records a transfer: yields each collective with its operand, is sent its result, and returns the results."""


def partition_in_buckets(
    plan: ShardingPlan,
    rank: int,
    first_rank: int,
    spare_bytes: int,
    transport: Transport,
    orders: AxisOrders | None = None,
) -> tuple[Graph, int]:
    """Like `partition`, with buckets in flight while the rank computes. Also gives the most memory that they take.

    That is at most `spare_bytes`, which must be the same on all ranks of the mesh.
    """
    if plan.mesh.size == 1 or not spare_bytes:
        return partition(plan, rank, first_rank, orders), 0
    with Builder() as builder:
        partitioner = Partitioner(builder, plan, rank, first_rank, orders)
        events, peak_bytes = overlapped(partitioner.spmd_graph.events, spare_bytes, transport)
        transfers: dict[Bucket, list[_Transfer]] = {}
        for event in events:
            if not isinstance(event, BucketEvent):
                partitioner.emit(event)
                continue
            move, bucket = event
            with attributed_to(bucket.reshards[-1].attribution):
                if move is Move.START:
                    transfers[bucket] = list(_transfers(bucket, partitioner, transport))
                for transfer in transfers[bucket]:
                    transfer.advance(move)
                    if move is Move.WAIT:
                        partitioner.shards.update(transfer.results)
        return _with_ownership(partitioner.finish()), peak_bytes


class _Transfer:
    """The reshards of a bucket that share a buffer, or a large one alone."""

    def __init__(self, reshards: Sequence[Reshard], steps: Steps, overlaps: bool) -> None:
        self._reshards, self._steps, self._overlaps = reshards, steps, overlaps
        self._next: tuple[Collective, Value] | None = next(steps)
        self._in_flight: tuple[Wait, Value] | None = None
        self.results: list[tuple[ShardedValue, Value]] = []

    def advance(self, move: Move) -> None:
        if self._in_flight and (move is Move.WAIT or self._is_relayed()):
            (wait, handle), self._in_flight = self._in_flight, None
            self._arrived(wait(handle))
        while self._next:
            (collective, operand), self._next = self._next, None
            if self._overlaps and move is not Move.WAIT:
                members = collective.group, collective.rank, collective
                self._in_flight = Wait(*members), Start(*members)(operand)
            else:
                self._arrived(collective(operand))

    def _is_relayed(self) -> bool:
        assert self._in_flight
        is_all_reduce = self._reshards[0].step.kind is ReshardKind.ALL_REDUCE
        return is_all_reduce and isinstance(self._in_flight[0].collective, AllToAll)

    def _arrived(self, result: Value) -> None:
        try:
            self._next = self._steps.send(result)
        except StopIteration as end:
            self.results = list(zip([each.target for each in self._reshards], end.value, strict=True))


def _transfers(bucket: Bucket, partitioner: Partitioner, transport: Transport) -> Iterator[_Transfer]:
    """Packs the bucket. Only what all ranks of a group have in common decides which reshards share a buffer."""
    sharing: dict[Hashable, list[tuple[Reshard, LocalReshard]]] = defaultdict(list)
    for index, reshard in enumerate(bucket.reshards):
        local, is_large = partitioner.begin(reshard), payload_bytes(reshard) >= transport.alone_bytes
        kind = reshard.step.kind, reshard.step.axes, local.operand.dtype
        sharing[index if is_large else kind].append((reshard, local))
    for members in sharing.values():
        reshards, parts = zip(*members, strict=True)
        yield _Transfer(reshards, _steps(parts, transport), bucket.overlaps)


def _steps(parts: Sequence[LocalReshard], transport: Transport) -> Steps:
    first, operands = parts[0].collective, [part.operand for part in parts]
    if isinstance(first, AllReduce):
        results = yield from _all_reduce(first, operands, transport)
    else:
        sizes = [part.collective.attributes["sizes"] for part in parts if part.collective]
        assert isinstance(first, AllGather | ReduceScatter)
        if isinstance(first, AllGather):
            results = yield from _all_gather(first, operands, sizes)
        else:
            rows = concat(list(map(_padded, operands, sizes)), 1)
            (own,) = yield from _sum_of_own_rows(first, rows, transport)
            blocks = _split(own, 0, list(map(max, sizes)))
            results = [
                slice_axis(x, 0, range(each[first.position])) for x, each in zip(blocks, sizes, strict=True)
            ]
    return [part.end(result) for part, result in zip(parts, results, strict=True)]


def _all_gather(gather: AllGather, operands: Sequence[Value], sizes: Sequence[Sequence[int]]) -> Steps:
    ranks, widths = len(gather.group), list(map(max, sizes))
    sent = concat(
        [pad(x, 0, range(x.type.size), width) for x, width in zip(operands, widths, strict=True)], 0
    )
    arrived = yield replace(gather, sizes=(sum(widths),) * ranks), sent
    blocks = _split(reshape(arrived, (ranks, sum(widths))), 1, widths)
    # Copies, since one weight that is kept for the backward pass would keep the whole buffer.
    blocks = [Cast(x.dtype)(x) for x in blocks] if len(blocks) > 1 else blocks
    return list(map(_unpadded, blocks, sizes))


def _all_reduce(all_reduce: AllReduce, operands: Sequence[Value], transport: Transport) -> Steps:
    counts, ranks = [x.type.size for x in operands], len(all_reduce.group)
    flat = concat([reshape(x, [x.type.size]) for x in operands], 0)
    if accumulator(flat.dtype) == flat.dtype:
        total = yield all_reduce, flat
    else:
        width = -(-sum(counts) // ranks)
        rows = reshape(pad(flat, 0, range(sum(counts)), ranks * width), (ranks, width))
        (own,) = yield from _sum_of_own_rows(all_reduce, rows, transport)
        total = yield AllGather(all_reduce.group, all_reduce.rank, (width,) * ranks), own
    return [reshape(x, operand.shape) for x, operand in zip(_split(total, 0, counts), operands, strict=True)]


def _sum_of_own_rows(among: Collective, rows: Value, transport: Transport) -> Steps:
    """Reduce-scatter a row to each rank. A transport would round 16-bit floats at every hop, so we sum those."""
    ranks, width = rows.shape
    flat, sizes = reshape(rows, [ranks * width]), (width,) * ranks
    if transport.has_reduce_scatter and accumulator(rows.dtype) == rows.dtype:
        return [(yield ReduceScatter(among.group, among.rank, sizes), flat)]
    terms = yield AllToAll(among.group, among.rank, sizes, sizes), flat
    return [reduce("sum", reshape(terms, rows.shape), [0], keep_dims=False)]


def _split(x: Value, axis: int, sizes: Sequence[int]) -> list[Value]:
    edges = itertools.pairwise(itertools.accumulate(sizes, initial=0))
    return [slice_axis(x, axis, range(*edge)) for edge in edges]


def _runs(sizes: Sequence[int]) -> list[tuple[int, int]]:
    """The count and the size of each run of equal blocks. There are few, however many ranks there are."""
    return [(len(list(equals)), size) for size, equals in itertools.groupby(sizes)]


def _padded(flat: Value, sizes: Sequence[int]) -> Value:
    """The blocks of `sizes` as the rows of a matrix."""
    runs = _runs(sizes)
    blocks = map(reshape, _split(flat, 0, [count * size for count, size in runs]), runs)
    return concat([pad(x, 1, range(x.shape[1]), max(sizes)) for x in blocks], 0)


def _unpadded(rows: Value, sizes: Sequence[int]) -> Value:
    """The inverse of `_padded`."""
    runs = _runs(sizes)
    blocks = zip(_split(rows, 0, [count for count, _ in runs]), runs, strict=True)
    return concat([reshape(slice_axis(x, 1, range(size)), [count * size]) for x, (count, size) in blocks], 0)


def _with_ownership(graph: Graph) -> Graph:
    """Donates to each start the operand that nothing else reads, and has its wait hold the state that it sends."""
    base, state = bases(graph), set(graph.state)
    read = [x for node in graph.nodes if not isinstance(node.primitive, VIEWS) for x in node.inputs]
    readers = Counter(base.get(x, x) for x in (*read, *graph.outputs, *graph.updates))

    def owning(node: Node) -> Node:
        if isinstance(node.primitive, Start):
            sent = base.get(node.inputs[0], node.inputs[0])
            producer = graph.producers.get(sent)
            is_fresh = producer and producer.tags.phase is node.tags.phase
            if producer and is_fresh and readers[sent] == 1 and not isinstance(producer.primitive, Constant):
                return replace(node, primitive=replace(node.primitive, is_donated=True))
        elif isinstance(node.primitive, Wait):
            (operand,) = graph.producers[node.inputs[0]].inputs
            if (sent := base.get(operand, operand)) in state:
                return replace(node, inputs=(*node.inputs, sent))
        return node

    return replace(graph, nodes=tuple(map(owning, graph.nodes)))
