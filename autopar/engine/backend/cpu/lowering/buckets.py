"""Bucketing and overlap of communication between hosts, as in PyTorch's DDP and FSDP.

A gradient's reduction starts where the gradient is produced and ends where it is first read. A weight's all-gather is
prefetched a few layers ahead. It is all decided on the SPMD graph, which is the same on every rank.
"""

from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ....ir.attribution import attributed_to
from ....ir.builder import Builder, bind
from ....ir.graph import Graph, Value
from ....ir.types import accumulator
from ....sharding.plan import ShardingPlan
from ....sharding.reshard import ReshardKind
from ....sharding.spmd_graph import Compute, Reshard, ShardedValue, SpmdGraph
from ....spmd.partition import AxisOrders, LocalReshard, Partitioner
from .bucket_primitives import FinishBucket, StartBucket

_BUCKET_CAP_BYTES = 1 << 20
"""The bucket cap, of bytes sent plus received. This much takes far longer than its latency."""
_GATHERS_AHEAD = 2
_REDUCTIONS = (ReshardKind.ALL_REDUCE, ReshardKind.REDUCE_SCATTER)

Event = Compute | Reshard


@dataclass(eq=False)
class Bucket:
    reshards: list[Reshard]
    start: int
    """The index of the event before which it starts."""
    due: int
    """The index of the first event that reads one of its results."""
    nbytes: int


class Start(NamedTuple):
    bucket: Bucket


class Finish(NamedTuple):
    bucket: Bucket


def partition_in_buckets(
    plan: ShardingPlan, rank: int, spare_bytes: int, orders: AxisOrders | None = None
) -> Graph:
    """Like `partition`, with up to `spare_bytes` of buckets in flight while the rank computes."""
    with Builder() as builder:
        partitioner = Partitioner(builder, plan, rank, 0, orders)
        finishers: dict[Bucket, Callable[[], list[Value]]] = {}
        for event in _in_buckets(partitioner.spmd_graph, spare_bytes):
            if not isinstance(event, Start | Finish):
                partitioner.emit(event)
                continue
            reshards = event.bucket.reshards
            with attributed_to(reshards[-1].attribution):
                if isinstance(event, Start):
                    finishers[event.bucket] = _start(list(map(partitioner.begin, reshards)), len(finishers))
                else:
                    targets = [each.target for each in reshards]
                    partitioner.shards.update(zip(targets, finishers[event.bucket](), strict=True))
        return partitioner.finish()


def _start(reshards: Sequence[LocalReshard], number: int) -> Callable[[], list[Value]]:
    """Start some reshards as one bucket. Returns the function that finishes them."""
    parts, operands, ends = zip(*reshards, strict=True)
    bucket = parts[0].group, parts[0].rank, number, parts
    buffer = StartBucket(*bucket)(*operands)
    types = tuple(part.infer(operand.type) for part, operand in zip(parts, operands, strict=True))
    return lambda: [end(x) for end, x in zip(ends, bind(FinishBucket(*bucket, types), [buffer]), strict=True)]


def _in_buckets(spmd_graph: SpmdGraph, spare_bytes: int) -> Iterator[Event | Start | Finish]:
    """The SPMD graph's events, with buckets in place of some reshards. They take about `spare_bytes` at most."""
    events = list(_gradients_read_late(spmd_graph.events, spare_bytes // 2))
    starting: dict[int, list[Bucket]] = {}
    carried: set[ShardedValue] = set()
    for bucket in _buckets(events, {*spmd_graph.inputs, *spmd_graph.state}, spare_bytes // 4):
        starting.setdefault(bucket.start, []).append(bucket)
        carried.update(reshard.target for reshard in bucket.reshards)
    in_flight: list[Bucket] = []
    for position, event in enumerate(events):
        yield from (Finish(bucket) for bucket in in_flight if bucket.due == position)
        in_flight = [bucket for bucket in in_flight if bucket.due > position]
        for bucket in starting.get(position, ()):
            while bucket.nbytes + sum(other.nbytes for other in in_flight) > spare_bytes // 2:
                yield Finish(in_flight.pop(0))
            in_flight.append(bucket)
            yield Start(bucket)
        if not (isinstance(event, Reshard) and event.target in carried):
            yield event
    yield from map(Finish, in_flight)


def _gradients_read_late(events: Sequence[Event], most_bytes: int) -> Iterator[Event]:
    """Defer the consumers of reduced gradients that the backward pass doesn't need, up to `most_bytes` of those."""
    urgent: set[ShardedValue] = set()
    for event in reversed(events):
        has_effects = isinstance(event, Compute) and event.node.primitive.has_effects
        if has_effects or _sums_gradient(event) or not urgent.isdisjoint(_written(event)):
            urgent.update(_read(event))
    deferred: list[Event] = []
    waiting: set[ShardedValue] = set()
    waiting_bytes = 0
    for event in events:
        if not waiting.isdisjoint(_read(event)):
            deferred.append(event)
            waiting.update(_written(event))
            continue
        yield event
        if isinstance(event, Reshard) and _sums_gradient(event) and event.target not in urgent:
            waiting.add(event.target)
            waiting_bytes += event.step.target.most_bytes(event.source.value.type)
        if waiting_bytes > most_bytes:
            yield from deferred
            deferred, waiting, waiting_bytes = [], set(), 0
    yield from deferred


def _buckets(events: Sequence[Event], given: set[ShardedValue], most_bytes: int) -> list[Bucket]:
    first_read: dict[ShardedValue, int] = {}
    for position, event in enumerate(events):
        for value in _read(event):
            first_read.setdefault(value, position)

    buckets: list[Bucket] = []
    ahead: list[Bucket] = []
    latest: dict[Hashable, Bucket] = {}
    for position, reshard in enumerate(events):
        if not isinstance(reshard, Reshard) or not _can_join(reshard):
            continue
        type, step, is_given = reshard.source.value.type, reshard.step, reshard.source in given
        nbytes = step.source.most_bytes(type) + step.target.most_bytes(type)
        if nbytes > most_bytes:
            continue
        kind = step.kind, step.axes, step.source.combine, type.dtype, is_given
        bucket, due = latest.get(kind), first_read.get(reshard.target, len(events))
        if (
            bucket
            and bucket.nbytes + nbytes <= min(_BUCKET_CAP_BYTES, most_bytes)
            and (is_given or position < bucket.due)
        ):
            bucket.reshards.append(reshard)
            bucket.nbytes, bucket.due = bucket.nbytes + nbytes, min(bucket.due, due)
            bucket.start = bucket.start if is_given else position
        else:
            latest[kind] = bucket = Bucket([reshard], position, due, nbytes)
            buckets.append(bucket)
            if is_given:
                ahead.append(bucket)
    for index, bucket in enumerate(ahead):
        bucket.start = min(bucket.start, ahead[index - _GATHERS_AHEAD].due) if index >= _GATHERS_AHEAD else 0
    return [bucket for bucket in buckets if len(bucket.reshards) > 1 or bucket.due > bucket.start + 1]


def _can_join(reshard: Reshard) -> bool:
    """Whether a reshard can go in a bucket. Partial 16-bit floats can't: they are reduced in several exchanges."""
    dtype = reshard.source.value.dtype
    if reshard.source.sharding.partial and accumulator(dtype) != dtype:
        return False
    return reshard.step.kind is ReshardKind.ALL_GATHER or reshard.step.kind in _REDUCTIONS


def _sums_gradient(event: Event) -> bool:
    return isinstance(event, Reshard) and event.tags.backward and event.step.kind in _REDUCTIONS


def _read(event: Event) -> Sequence[ShardedValue]:
    return event.operands if isinstance(event, Compute) else [event.source]


def _written(event: Event) -> Sequence[ShardedValue]:
    return event.results if isinstance(event, Compute) else [event.target]
