"""The schedule that overlaps communication with compute, as PyTorch's DDP and FSDP do.

Collectives form buckets that follow the model's layers. A bucket of gradients starts when its last one is ready, and
is awaited when the memory for buckets is full or nothing else is left to do. A bucket of weights is prefetched while
the layers before it run. All is decided on the SPMD graph and the largest shards, so every rank decides alike.
"""

import bisect
import itertools
from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from typing import NamedTuple

from ..ir.order import hoisted
from ..ir.types import is_float
from ..sharding.reshard import ReshardKind
from ..sharding.spmd_graph import Reshard
from .tasks import Event, Task, tasks_by_part

_BUCKETS_AHEAD = 2
"""How far weights are prefetched. More buckets would only share the link with the one that is needed first."""
_ROUNDS = 3
"""The longest chain of collectives that overlap, such as a gradient's two reductions and its weight's all-gather."""
_REDUCTIONS = (ReshardKind.ALL_REDUCE, ReshardKind.REDUCE_SCATTER)


class Transport(NamedTuple):
    """What a back end's collectives want of buckets. Sizes are of the larger of a tensor's two shards."""

    least_bytes: int
    """Layers share a bucket until it has this much."""
    most_bytes: int
    alone_bytes: int
    """From this size, copying a tensor into a packed buffer costs more than a collective of its own."""
    has_reduce_scatter: bool = True
    """If not, it is an all-to-all and a local sum."""


class Move(IntEnum):
    START = 0
    RELAY = 1
    """Between the two collectives of an all-reduce of 16-bit floats."""
    WAIT = 2


@dataclass(eq=False)
class Bucket:
    """Reshards that start together, and are awaited together."""

    tasks: list[Task] = field(default_factory=list)
    payload: int = 0
    start: int = 0
    """The position of the task before which it starts."""
    wait: int = 0
    overlaps: bool = True
    """Whether the rank computes meanwhile. If not, its collectives simply block."""

    @property
    def reshards(self) -> list[Reshard]:
        return [task.event for task in self.tasks if isinstance(task.event, Reshard)]

    @property
    def nbytes(self) -> int:
        """Its memory. Of the operands, the send buffer, the receive buffer and the results, two are live at once."""
        return 2 * self.payload


class BucketEvent(NamedTuple):
    move: Move
    bucket: Bucket


def payload_bytes(reshard: Reshard) -> int:
    """The larger of a reshard's send and receive buffers, with every rank's part padded to the largest."""
    step, type = reshard.step, reshard.source.value.type
    smaller, larger = sorted((step.source.most_bytes(type), step.target.most_bytes(type)))
    return larger if step.kind is ReshardKind.ALL_REDUCE else max(larger, smaller * step.ranks)


def overlapped(
    events: Sequence[Event], spare_bytes: int, transport: Transport
) -> tuple[list[Event | BucketEvent], int]:
    """The events in a new order, with buckets in place of some reshards, and the most memory that those take."""
    parts = [_Scheduler(tasks, spare_bytes, transport) for tasks in tasks_by_part(events)]
    ordered = [event for part in parts for event in part.events()]
    return ordered, max((part.peak_bytes for part in parts), default=0)


class _Scheduler:
    """Schedules one part of a step, in rounds. Each round adds buckets, in memory that the others have left."""

    def __init__(self, tasks: list[Task], spare_bytes: int, transport: Transport) -> None:
        self._tasks, self._transport = _with_early_reductions(tasks), transport
        self._moves: dict[Task, BucketEvent] = {}
        self._carried: set[Task] = set()
        """The reshards that are in buckets. Each stays in the order, right after its bucket's wait."""
        self.peak_bytes = 0
        for round in range(_ROUNDS):
            if not self._await_late((spare_bytes - self.peak_bytes) // 2, with_urgent=round == 0):
                break
        self._prefetch(spare_bytes - self.peak_bytes)

    def events(self) -> Iterator[Event | BucketEvent]:
        started: dict[Bucket, int] = {}
        for position, task in enumerate(self._tasks):
            if task in self._moves:
                bucket = self._moves[task].bucket
                between = self._tasks[started.setdefault(bucket, position) : position]
                # It isn't worth splitting a fused kernel to hide an activation's collective behind a part of it.
                is_urgent = bucket.tasks[0].is_urgent
                bucket.overlaps = any(x.is_matmul if is_urgent else x.computes for x in between)
        for task in self._tasks:
            if task in self._moves:
                yield self._moves[task]
            elif task.event and task not in self._carried:
                yield task.event

    def _await_late(self, budget: int, with_urgent: bool) -> bool:
        """Bucket the reshards that follow their producers, and defer what reads them. False if there are none."""
        tasks, end = self._tasks, len(self._tasks)
        position = {task: index for index, task in enumerate(tasks)}
        due = _first_reads(tasks, [task.is_urgent for task in tasks])
        chosen: dict[Task, None] = {}
        deferred: dict[Task, None] = {}
        for index, task in enumerate(tasks):
            if not task.is_urgent and any(x in chosen or x in deferred for x in task.before):
                deferred[task] = None
            elif not self._can_join(task, budget) or _is_prefetchable(task):
                continue
            elif not task.is_urgent or (with_urgent and _has_slack(task, tasks[index + 1 : due[task]])):
                chosen[task] = None
        if not chosen:
            return False

        buckets: list[Bucket] = []
        for is_urgent in (False, True):
            own = [task for task in chosen if task.is_urgent == is_urgent]
            buckets += self._grouped(own, budget, position, due)
        for bucket in buckets:
            bucket.start = position[bucket.tasks[-1]] + 1
            bucket.wait = min(due.get(task, end) for task in bucket.tasks)
        opened = {bucket: position[bucket.tasks[0]] for bucket in buckets}
        _wait_for_memory(opened, budget)
        self.peak_bytes += _peak({bucket: range(first, bucket.wait) for bucket, first in opened.items()})

        order = [*self._with_moves(buckets, {*deferred}), *deferred]
        fixed = {*self._moves, *self._carried}
        self._tasks = hoisted(
            order,
            lambda task: task.before,
            lambda task: task in deferred or (task.is_update and not task.is_urgent and task not in fixed),
        )
        return True

    def _prefetch(self, budget: int) -> None:
        """Bucket the all-gathers of what is there from the start, and start each ahead of its first consumer."""
        tasks = self._tasks
        position = {task: index for index, task in enumerate(tasks)}
        due = position | _first_reads(tasks, [True] * len(tasks))
        gathers = [task for task in tasks if self._can_join(task, budget) and _is_prefetchable(task)]
        held: dict[Bucket, range] = {}
        dues, start = [0] * _BUCKETS_AHEAD, 0
        live: list[Bucket] = []
        for bucket in self._grouped(sorted(gathers, key=due.__getitem__), budget, position, {}):
            bucket.wait = due[bucket.tasks[0]]
            dues.append(bucket.wait)
            for earliest in dues[-_BUCKETS_AHEAD - 1 :]:
                start = max(start, earliest)
                live = [other for other in live if held[other].stop > start]
                if bucket.nbytes + sum(other.nbytes for other in live) <= budget:
                    bucket.start, held[bucket] = start, range(start, due[bucket.tasks[-1]] + 1)
                    live.append(bucket)
                    break
        self.peak_bytes += _peak(held)

        # A weight's cast moves with its all-gather.
        needed = {earlier for bucket in held for task in bucket.tasks for earlier in task.before}
        for task in reversed(tasks):
            needed.update(task.before if task in needed else ())
        order = [*(task for task in tasks if task in needed), *self._with_moves(list(held), needed)]
        self._tasks = hoisted(order, lambda task: task.before, needed.__contains__)

    def _can_join(self, task: Task, budget: int) -> bool:
        if not isinstance(reshard := task.event, Reshard) or task in self._carried:
            return False
        step = reshard.step
        is_sum = step.source.combine == "sum" and is_float(reshard.source.value.dtype)
        is_suitable = step.kind is ReshardKind.ALL_GATHER or (step.kind in _REDUCTIONS and is_sum)
        return is_suitable and 0 < payload_bytes(reshard) <= _most_payload(budget)

    def _grouped(
        self, tasks: Sequence[Task], budget: int, position: Mapping[Task, int], due: Mapping[Task, int]
    ) -> list[Bucket]:
        """Buckets of successive reshards. They start anew at a layer, so that equal layers get equal buckets."""
        most = min(self._transport.most_bytes, _most_payload(budget))
        layers = self._layers()
        buckets: list[Bucket] = []
        last: Hashable = None
        in_layers, deadline = 0, -1
        for task in tasks:
            assert isinstance(task.event, Reshard)
            layer, nbytes = layers[task], payload_bytes(task.event)
            is_next_layer = layer != last and in_layers >= self._transport.least_bytes
            if is_next_layer or position[task] >= deadline or buckets[-1].payload + nbytes > most:
                buckets.append(Bucket())
                deadline = len(position)
            buckets[-1].tasks.append(task)
            buckets[-1].payload += nbytes
            last, in_layers = layer, nbytes + (0 if is_next_layer else in_layers)
            deadline = min(deadline, due.get(task, deadline))
        return buckets

    def _layers(self) -> dict[Task, Hashable]:
        """The layer of each task. The optimizer has none, so an update goes with the gradient or wait before it."""
        layers: dict[Task, Hashable] = {}
        latest: Hashable = None
        for task in self._tasks:
            if task in self._moves:
                latest = task if self._moves[task].move is Move.WAIT else latest
            elif task.event and task not in self._carried and (task.layer or not task.is_update):
                latest = task.layer, task.attribution.tags.backward
            layers[task] = latest
        return layers

    def _with_moves(self, buckets: Sequence[Bucket], left_out: set[Task]) -> Iterator[Task]:
        """The tasks with the buckets' starts and waits. At one place starts come first, which keeps the link busy."""
        placed: dict[int, list[BucketEvent]] = defaultdict(list)
        starts = sorted(bucket.start for bucket in buckets)
        for bucket in sorted(buckets, key=lambda bucket: bucket.start):
            placed[bucket.start].append(BucketEvent(Move.START, bucket))
            placed[bucket.wait].append(BucketEvent(Move.WAIT, bucket))
            for following in starts[bisect.bisect(starts, bucket.start) :][:1]:
                if following < bucket.wait and any(map(_is_relayed, bucket.reshards)):
                    placed[following].append(BucketEvent(Move.RELAY, bucket))
        members = {task for bucket in buckets for task in bucket.tasks}
        self._carried |= members
        for index, task in enumerate([*self._tasks, None]):
            for event in sorted(placed.get(index, ()), key=lambda event: event.move):
                own = event.bucket.tasks
                marker = Task(None, [x for each in own for x in each.before] * (event.move is Move.START))
                self._moves[marker] = event
                yield marker
                for member in own if event.move is Move.WAIT else ():
                    member.before = [marker]
                    yield member
            if task and task not in members and task not in left_out:
                yield task


def _with_early_reductions(tasks: Sequence[Task]) -> list[Task]:
    """Hoists the updates, and with them the reductions that the plan leaves to the optimizer."""
    order: list[Task] = []
    for task in tasks:
        order.append(task)
        if task.is_update and task.kind in _REDUCTIONS:
            # A successor with none of its own pulls the reduction up to its operand.
            order.append(Task(None, [task], is_update=True))
    return hoisted(order, lambda task: task.before, lambda task: task.is_update and not task.is_urgent)


def _most_payload(budget: int) -> int:
    """A bucket takes at most half the memory, so that one can fill while another is in flight."""
    return budget // 4


def _first_reads(tasks: Sequence[Task], counts: Sequence[bool]) -> dict[Task, int]:
    """The position of each task's first successor, among those that count."""
    found: dict[Task, int] = {}
    for position, task in itertools.compress(enumerate(tasks), counts):
        for earlier in task.before:
            found.setdefault(earlier, position)
    return found


def _is_prefetchable(task: Task) -> bool:
    return task.kind is ReshardKind.ALL_GATHER and all(earlier.is_given for earlier in task.before)


def _has_slack(task: Task, between: Sequence[Task]) -> bool:
    """Whether a matmul to overlap with, or a reshard to share a bucket with, comes before the task's consumer."""
    return any(other.is_matmul or other.kind is task.kind for other in between)


def _is_relayed(reshard: Reshard) -> bool:
    return reshard.step.kind is ReshardKind.ALL_REDUCE and reshard.source.value.dtype.itemsize < 4


def _wait_for_memory(opened: Mapping[Bucket, int], budget: int) -> None:
    """Await the oldest buckets early enough to keep within the budget. Each takes memory from where it `opened`."""
    live: list[Bucket] = []
    for bucket, first in sorted(opened.items(), key=lambda pair: pair[1]):
        live = [other for other in live if other.wait > first]
        started = sorted((other for other in live if other.start <= first), key=lambda other: other.start)
        for oldest in started:
            if bucket.nbytes + sum(other.nbytes for other in live) <= budget:
                break
            # At a later bucket's start, the compute is interrupted anyway.
            oldest.wait = first if oldest is started[-1] else started[-1].start
            live.remove(oldest)
        live.append(bucket)


def _peak(held: Mapping[Bucket, range]) -> int:
    changes = [(span.start, bucket.nbytes) for bucket, span in held.items()]
    changes += [(span.stop, -bucket.nbytes) for bucket, span in held.items()]
    return max(itertools.accumulate(change for _, change in sorted(changes)), default=0)
