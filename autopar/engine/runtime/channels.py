"""The point-to-point channels between the stages of a pipeline, on any back end."""

import collections
from collections.abc import Iterator
from typing import Any, NamedTuple

from ..backend.base import Backend, DeviceArray, Wait
from ..distributed.transfers import route
from ..ir.primitives.pipeline import Receive, Send
from ..ir.types import TensorType
from ..planner.pipeline.plan import Plan
from ..sharding.sharding import Sharding
from ..spmd.outline import parts_of


class _Route(NamedTuple):
    """The slice of this rank's shard of a channel's tensor that goes to a peer, or comes from it."""

    peer: int
    slices: tuple[Any, ...]
    type: TensorType


class _SendQueue:
    """One channel's asynchronous sends. Each leaves from a send buffer, so the sender continues at once.

    The oldest is awaited only when all buffers are in flight, and by then the schedule has had it received.
    """

    def __init__(self, backend: Backend, routes: list[_Route], copies: int) -> None:
        self._backend, self._routes, self._copies = backend, routes, copies
        self._parts = {
            str(each.slices): each for each in routes
        }  # Peers that want the same slice share its buffer.
        self._in_flight: collections.deque[tuple[dict[str, DeviceArray], list[Wait]]] = collections.deque()

    def send(self, shard: DeviceArray) -> None:
        if len(self._in_flight) < self._copies:
            buffers = {key: self._backend.empty(each.type) for key, each in self._parts.items()}
        else:
            buffers, waits = self._in_flight.popleft()
            _finish(waits)
        for key, each in self._parts.items():
            buffers[key][...] = shard[each.slices]
        waits = [self._backend.send(buffers[str(each.slices)], each.peer) for each in self._routes]
        self._in_flight.append((buffers, waits))

    def flush(self) -> None:
        for _, waits in self._in_flight:
            _finish(waits)


class _ReceiveQueue:
    """The messages from one peer. NCCL has no tags, so they are received in the order in which the peer sends."""

    def __init__(self, backend: Backend, routes: dict[int, _Route], order: list[int]) -> None:
        """`order` has the channel of each message of a step."""
        self._backend, self._routes, self._order = backend, routes, order
        self._expected: collections.deque[int] = collections.deque()
        self._started = {channel: collections.deque[tuple[DeviceArray, Wait]]() for channel in routes}
        self._spare: dict[int, list[DeviceArray]] = {channel: [] for channel in routes}

    def receive(self, channel: int, shard: DeviceArray) -> None:
        while not self._started[channel]:
            self._start_next()
        buffer, wait = self._started[channel].popleft()
        wait()
        shard[self._routes[channel].slices] = buffer
        self._spare[channel].append(buffer)
        # Prefetch, so that the next messages travel while both ranks compute.
        while self._backend.prefetches and self._expected and not self._started[self._expected[0]]:
            self._start_next()

    def _start_next(self) -> None:
        self._expected = self._expected or collections.deque(self._order)
        channel = self._expected.popleft()
        spare, source = self._spare[channel], self._routes[channel]
        buffer = spare.pop() if spare else self._backend.empty(source.type)
        self._started[channel].append((buffer, self._backend.receive(buffer, source.peer)))


class PipelineChannels:
    """One rank's ends of the channels. A tensor is resharded on its way to the other stage."""

    def __init__(self, plan: Plan, rank: int, backend: Backend) -> None:
        self._plan, self._rank = plan, rank
        stage = plan.stage_of(rank)
        own = {
            channel: each
            for channel, each in enumerate(plan.split.channels)
            if stage in (each.sender, each.receiver)
        }
        stages = {end for each in own.values() for end in (each.sender, each.receiver)}
        self._ends = {each: _channel_ends(plan, each) for each in stages}
        self._send_queues: dict[int, _SendQueue] = {}
        incoming: dict[int, dict[int, _Route]] = collections.defaultdict(dict)
        links: set[tuple[int, int]] = set()
        for channel in own:
            end, routes = self._ends[stage][channel][0], self._routes(channel)
            if isinstance(end, Send):
                self._send_queues[channel] = _SendQueue(backend, routes, end.copies)
                links.update((rank, each.peer) for each in routes)
            else:
                for each in routes:
                    incoming[each.peer][channel] = each
                    links.add((each.peer, rank))
        self._receive_queues: dict[int, list[_ReceiveQueue]] = collections.defaultdict(list)
        for peer, sources in incoming.items():
            order = [channel for channel in _sending_order(plan, plan.stage_of(peer)) if channel in sources]
            queue = _ReceiveQueue(backend, sources, order)
            for channel in sources:
                self._receive_queues[channel].append(queue)
        backend.connect(sorted(links))

    def send(self, channel: int, shard: DeviceArray) -> None:
        self._send_queues[channel].send(shard)

    def receive(self, channel: int, shard: DeviceArray) -> None:
        for queue in self._receive_queues[channel]:
            queue.receive(channel, shard)

    def flush(self) -> None:
        """Wait for all sends at the end of a step, since the script may not communicate again for a long time."""
        for queue in self._send_queues.values():
            queue.flush()

    def _routes(self, channel: int) -> list[_Route]:
        plan, (value, sender, receiver) = self._plan, self._plan.split.channels[channel]
        held, wanted = (
            tuple(
                self._ends[stage][channel][1].region(value.shape, rank)
                for rank in range(plan.ranks_per_stage)
            )
            for stage in (sender, receiver)
        )
        sends, receives = route(held, wanted, self._rank % plan.ranks_per_stage)
        side, other = (sends, receiver) if plan.stage_of(self._rank) == sender else (receives, sender)
        return [
            _Route(
                plan.ranks(other)[peer],
                slices,
                value.type.with_shape([x.stop - x.start for x in slices[:-1]]),
            )
            for peer, slices in side
        ]


def _channel_ends(plan: Plan, stage: int) -> dict[int, tuple[Send | Receive, Sharding]]:
    """A stage's end of each of its channels, and the tensor's sharding there."""
    own = plan.stage_plan(stage)
    return {
        node.primitive.channel: (node.primitive, (*strategy.inputs, *strategy.outputs)[0])
        for node, strategy in zip(own.graph.nodes, own.strategies, strict=True)
        if isinstance(node.primitive, Receive | Send)
    }


def _sending_order(plan: Plan, stage: int) -> Iterator[int]:
    """The channel of each message that a stage sends in a step."""
    sends = {
        part: [node.primitive.channel for node in nodes if isinstance(node.primitive, Send)]
        for part, nodes in parts_of(plan.split.stages[stage].graph).items()
    }
    for action in plan.actions[stage]:
        yield from sends.get(action.part, ())


def _finish(waits: list[Wait]) -> None:
    while waits:
        waits.pop()()
