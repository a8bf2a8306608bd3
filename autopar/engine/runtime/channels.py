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
    """The part of this rank's block of a channel's tensor that goes to a peer, or comes from it."""

    peer: int
    slices: tuple[Any, ...]
    type: TensorType


class _Outbox:
    """One channel's sends. Each leaves from a copy, so the sender goes on at once.

    The oldest is awaited only when more are under way than can be in flight, and by then the schedule has had it
    received.
    """

    def __init__(self, backend: Backend, routes: list[_Route], copies: int) -> None:
        self._backend, self._routes, self._copies = backend, routes, copies
        self._parts = {str(each.slices): each for each in routes}  # Peers that want one part share its copy.
        self._under_way: collections.deque[tuple[dict[str, DeviceArray], list[Wait]]] = collections.deque()

    def send(self, block: DeviceArray) -> None:
        if len(self._under_way) < self._copies:
            buffers = {key: self._backend.empty(each.type) for key, each in self._parts.items()}
        else:
            buffers, waits = self._under_way.popleft()
            _finish(waits)
        for key, each in self._parts.items():
            buffers[key][...] = block[each.slices]
        waits = [self._backend.send(buffers[str(each.slices)], each.peer) for each in self._routes]
        self._under_way.append((buffers, waits))

    def flush(self) -> None:
        for _, waits in self._under_way:
            _finish(waits)


class _Inbox:
    """The messages from one peer. NCCL has no tags, so they are received in the order in which the peer sends."""

    def __init__(self, backend: Backend, routes: dict[int, _Route], order: list[int]) -> None:
        """`order` has the channel of each message of a step."""
        self._backend, self._routes, self._order = backend, routes, order
        self._to_come: collections.deque[int] = collections.deque()
        self._started = {channel: collections.deque[tuple[DeviceArray, Wait]]() for channel in routes}
        self._spare: dict[int, list[DeviceArray]] = {channel: [] for channel in routes}

    def receive(self, channel: int, block: DeviceArray) -> None:
        while not self._started[channel]:
            self._start_next()
        buffer, wait = self._started[channel].popleft()
        wait()
        block[self._routes[channel].slices] = buffer
        self._spare[channel].append(buffer)
        # The next messages then travel while both ranks compute.
        while self._backend.prefetches and self._to_come and not self._started[self._to_come[0]]:
            self._start_next()

    def _start_next(self) -> None:
        self._to_come = self._to_come or collections.deque(self._order)
        channel = self._to_come.popleft()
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
        self._outboxes: dict[int, _Outbox] = {}
        incoming: dict[int, dict[int, _Route]] = collections.defaultdict(dict)
        links: set[tuple[int, int]] = set()
        for channel in own:
            end, routes = self._ends[stage][channel][0], self._routes(channel)
            if isinstance(end, Send):
                self._outboxes[channel] = _Outbox(backend, routes, end.copies)
                links.update((rank, each.peer) for each in routes)
            else:
                for each in routes:
                    incoming[each.peer][channel] = each
                    links.add((each.peer, rank))
        self._inboxes: dict[int, list[_Inbox]] = collections.defaultdict(list)
        for peer, sources in incoming.items():
            order = [channel for channel in _sending_order(plan, plan.stage_of(peer)) if channel in sources]
            inbox = _Inbox(backend, sources, order)
            for channel in sources:
                self._inboxes[channel].append(inbox)
        backend.connect(sorted(links))

    def send(self, channel: int, block: DeviceArray) -> None:
        self._outboxes[channel].send(block)

    def receive(self, channel: int, block: DeviceArray) -> None:
        for inbox in self._inboxes[channel]:
            inbox.receive(channel, block)

    def flush(self) -> None:
        """Ends a step. The script may not communicate again for a long time."""
        for outbox in self._outboxes.values():
            outbox.flush()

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
    for action in plan.schedule[stage]:
        yield from sends.get(action.part, ())


def _finish(waits: list[Wait]) -> None:
    while waits:
        waits.pop()()
