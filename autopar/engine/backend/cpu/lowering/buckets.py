"""Between hosts, small tensors travel together, and a rank computes while they do.

A gradient's reduction starts where the gradient is made and ends where it is first read. A weight's gather
starts a few layers ahead. It is all decided on the itinerary, which is the same on every rank.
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

_FULL_BYTES = 1 << 20
"""Of what is sent and what arrives. So much takes far longer than its latency, so it needn't wait for more."""
_GATHERS_AHEAD = 2
_REDUCTIONS = (ReshardKind.ALL_REDUCE, ReshardKind.REDUCE_SCATTER)

Event = Compute | Reshard


@dataclass(eq=False)
class Bucket:
    moves: list[Reshard]
    start: int
    """The place of the event ahead of which it starts."""
    due: int
    """That of the first event that reads one of its results."""
    room: int


class Start(NamedTuple):
    bucket: Bucket


class Finish(NamedTuple):
    bucket: Bucket


def partition_in_buckets(
    plan: ShardingPlan, rank: int, spare_bytes: int, orders: AxisOrders | None = None
) -> Graph:
    """As `partition`, with up to `spare_bytes` of buckets under way while the rank computes."""
    with Builder() as builder:
        partitioner = Partitioner(builder, plan, rank, 0, orders)
        endings: dict[Bucket, Callable[[], list[Value]]] = {}
        for event in _in_buckets(partitioner.spmd_graph, spare_bytes):
            if not isinstance(event, Start | Finish):
                partitioner.emit(event)
                continue
            reshards = event.bucket.moves
            with attributed_to(reshards[-1].attribution):
                if isinstance(event, Start):
                    endings[event.bucket] = _start(list(map(partitioner.begin, reshards)), len(endings))
                else:
                    targets = [each.target for each in reshards]
                    partitioner.shards.update(zip(targets, endings[event.bucket](), strict=True))
        return partitioner.finish()


def _start(reshards: Sequence[LocalReshard], number: int) -> Callable[[], list[Value]]:
    """Begin some reshards as one bucket. Gives the function that ends them."""
    parts, operands, ends = zip(*reshards, strict=True)
    bucket = parts[0].group, parts[0].rank, number, parts
    buffer = StartBucket(*bucket)(*operands)
    types = tuple(part.infer(operand.type) for part, operand in zip(parts, operands, strict=True))
    return lambda: [end(x) for end, x in zip(ends, bind(FinishBucket(*bucket, types), [buffer]), strict=True)]


def _in_buckets(spmd_graph: SpmdGraph, spare_bytes: int) -> Iterator[Event | Start | Finish]:
    """The itinerary's events, with buckets in place of some moves. They take about `spare_bytes` at most."""
    events = list(_gradients_read_late(spmd_graph.events, spare_bytes // 2))
    starting: dict[int, list[Bucket]] = {}
    carried: set[ShardedValue] = set()
    for bucket in _buckets(events, {*spmd_graph.inputs, *spmd_graph.state}, spare_bytes // 4):
        starting.setdefault(bucket.start, []).append(bucket)
        carried.update(move.target for move in bucket.moves)
    under_way: list[Bucket] = []
    for place, event in enumerate(events):
        yield from (Finish(bucket) for bucket in under_way if bucket.due == place)
        under_way = [bucket for bucket in under_way if bucket.due > place]
        for bucket in starting.get(place, ()):
            while bucket.room + sum(other.room for other in under_way) > spare_bytes // 2:
                yield Finish(under_way.pop(0))
            under_way.append(bucket)
            yield Start(bucket)
        if not (isinstance(event, Reshard) and event.target in carried):
            yield event
    yield from map(Finish, under_way)


def _gradients_read_late(events: Sequence[Event], most_bytes: int) -> Iterator[Event]:
    """Put off what reads a summed gradient, unless the backward pass needs it, until so many bytes lie waiting."""
    urgent: set[ShardedValue] = set()
    for event in reversed(events):
        has_effects = isinstance(event, Compute) and event.node.primitive.has_effects
        if has_effects or _sums_gradient(event) or not urgent.isdisjoint(_written(event)):
            urgent.update(_read(event))
    put_off: list[Event] = []
    waiting: set[ShardedValue] = set()
    waiting_bytes = 0
    for event in events:
        if not waiting.isdisjoint(_read(event)):
            put_off.append(event)
            waiting.update(_written(event))
            continue
        yield event
        if isinstance(event, Reshard) and _sums_gradient(event) and event.target not in urgent:
            waiting.add(event.target)
            waiting_bytes += event.step.target.most_bytes(event.source.value.type)
        if waiting_bytes > most_bytes:
            yield from put_off
            put_off, waiting, waiting_bytes = [], set(), 0
    yield from put_off


def _buckets(events: Sequence[Event], given: set[ShardedValue], most_bytes: int) -> list[Bucket]:
    first_read: dict[ShardedValue, int] = {}
    for place, event in enumerate(events):
        for copy in _read(event):
            first_read.setdefault(copy, place)

    buckets: list[Bucket] = []
    ahead: list[Bucket] = []
    latest: dict[Hashable, Bucket] = {}
    for place, move in enumerate(events):
        if not isinstance(move, Reshard) or not _can_join(move):
            continue
        type, step, is_given = move.source.value.type, move.step, move.source in given
        room = step.source.most_bytes(type) + step.target.most_bytes(type)
        if room > most_bytes:
            continue
        kind = step.kind, step.axes, step.source.combine, type.dtype, is_given
        bucket, due = latest.get(kind), first_read.get(move.target, len(events))
        if bucket and bucket.room + room <= min(_FULL_BYTES, most_bytes) and (is_given or place < bucket.due):
            bucket.moves.append(move)
            bucket.room, bucket.due = bucket.room + room, min(bucket.due, due)
            bucket.start = bucket.start if is_given else place
        else:
            latest[kind] = bucket = Bucket([move], place, due, room)
            buckets.append(bucket)
            if is_given:
                ahead.append(bucket)
    for index, bucket in enumerate(ahead):
        bucket.start = min(bucket.start, ahead[index - _GATHERS_AHEAD].due) if index >= _GATHERS_AHEAD else 0
    return [bucket for bucket in buckets if len(bucket.moves) > 1 or bucket.due > bucket.start + 1]


def _can_join(move: Reshard) -> bool:
    """16-bit floats are summed in float32, which takes more than one exchange."""
    dtype = move.source.value.dtype
    return move.step.kind is ReshardKind.ALL_GATHER or (
        move.step.kind in _REDUCTIONS and accumulator(dtype) == dtype
    )


def _sums_gradient(event: Event) -> bool:
    return isinstance(event, Reshard) and event.tags.backward and event.step.kind in _REDUCTIONS


def _read(event: Event) -> Sequence[ShardedValue]:
    return event.operands if isinstance(event, Compute) else [event.source]


def _written(event: Event) -> Sequence[ShardedValue]:
    return event.results if isinstance(event, Compute) else [event.target]
