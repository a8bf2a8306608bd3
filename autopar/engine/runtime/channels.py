"""A pipeline on real ranks: where its tensors are, and the messages between its stages."""

import collections
import functools
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from ..backend.cpu.collectives.mpi import Bound, bind_collective
from ..backend.cpu.collectives.progress_thread import progress_thread
from ..backend.cpu.lowering import Program
from ..backend.cpu.lowering.views import Buffer
from ..distributed.launch import LAUNCH
from ..distributed.transfers import Message, Regions, Routes, finish, route, start_receiving, start_sending
from ..ir.graph import Value
from ..ir.primitives.collective import Collect, Collective, Dispatch
from ..ir.primitives.pipeline import Receive, Send
from ..ir.types import region_shape
from ..planner.pipeline.plan import ENDS, Pipeline
from ..planner.pipeline.stage_assignment import is_everywhere
from ..sharding.sharding import Mesh, Sharding
from .shards import Placement

_SPANS_HOSTS = LAUNCH.on_this_host < LAUNCH.ranks

_FIRST_TAG = 1000
"""Each channel has its own, so that a stage may collect in another order than it was sent to."""

_Parcel = tuple[dict[str, np.ndarray], list[Message]]
"""Copies of the parts of a block, and the messages that carry them."""


@dataclass(frozen=True)
class StagedPlacement(Placement):
    """`sharding` is that on the first stage that has the tensor. The ranks of the others have empty blocks."""

    by_stage: tuple[Sharding | None, ...]

    @functools.cached_property
    def regions(self) -> Regions:
        nothing, ranks = (range(0),) * self.type.ndim, range(self.sharding.mesh.size)
        return tuple(
            sharding.region(self.type.shape, rank) if sharding else nothing
            for sharding in self.by_stage
            for rank in ranks
        )

    @property
    def owner_stage(self) -> int:
        return self.by_stage.index(self.sharding)


def placements(pipeline: Pipeline, end: str, device: int) -> list[Placement]:
    """Those of the tensors at one of the whole graph's ENDS."""

    def placement(value: Value, shardings: Sequence[Sharding | None]) -> Placement:
        if is_everywhere(value) or not (first := next(filter(None, shardings), None)):
            return Placement(value.type, Sharding.replicated(Mesh((pipeline.devices,)), value.ndim), device)
        return StagedPlacement(value.type, first, device, tuple(shardings))

    return list(map(placement, getattr(pipeline.split.graph, end), pipeline.shardings(end)))


def with_all_ends(program: Program, pipeline: Pipeline, *placed: Sequence[Placement], device: int) -> Program:
    """A stage's program, as one that takes and gives this rank's block of each tensor of the whole graph."""
    stage, ends = pipeline.split.stages[device // pipeline.ranks_per_stage], {}
    for end, blocks in zip(ENDS, placed, strict=True):
        own = dict(zip(getattr(stage, end), getattr(program, end), strict=True))
        ends[end] = tuple(
            own.get(place) or Buffer(each.type.with_shape(region_shape(each.mine)))
            for place, each in enumerate(blocks)
        )
    return replace(program, inputs=ends["inputs"], state=ends["state"], outputs=ends["outputs"])


class Channels:
    """Binds one rank's collectives, which count ranks from its stage's first, and its messages.

    A message leaves from a copy, so the sender goes on at once, whatever its size. A channel's oldest message is
    awaited only when there are more than can be in flight, and by then the schedule has had it collected. The
    receiver asks for the next one as soon as it has one, so that it travels while both compute.
    """

    def __init__(self, pipeline: Pipeline, device: int) -> None:
        self._pipeline, self._device = pipeline, device
        self._under_way: list[collections.deque[_Parcel]] = []
        self._ends = functools.cache(self._channel_ends)
        # A channel has a call for each micro-batch in flight, and they share its buffers.
        self._dispatch, self._collect = functools.cache(self._dispatching), functools.cache(self._collecting)

    def bind(self, primitive: Collective, operands: list[np.ndarray], results: list[np.ndarray]) -> Bound:
        if isinstance(primitive, Dispatch):
            return functools.partial(self._dispatch(primitive.channel, primitive.copies), *operands)
        if isinstance(primitive, Collect):
            return functools.partial(self._collect(primitive.channel), *results)
        first = self._device - self._device % self._pipeline.ranks_per_stage
        group = tuple(first + rank for rank in primitive.group)
        return bind_collective(replace(primitive, group=group, rank=self._device), operands, results)

    def flush(self) -> None:
        """Ends a step. The script may not call MPI again for a long time."""
        for _, messages in itertools.chain(*self._under_way):
            _finish(messages)

    def _dispatching(self, channel: int, most: int) -> Callable[[np.ndarray], None]:
        routes, queue = self._routes(channel)[0], collections.deque[_Parcel]()
        self._under_way.append(queue)
        parts = {str(index): index for _, index in routes}  # Ranks that want the same part share its copy.

        def dispatch(block: np.ndarray) -> None:
            if len(queue) < most:
                copies = {key: np.empty(block[index].shape, block.dtype) for key, index in parts.items()}
            else:
                copies, messages = queue.popleft()
                _finish(messages)
            for key, index in parts.items():
                copies[key][...] = block[index]
            arrays = [copies[str(index)] for _, index in routes]
            queue.append((copies, _start(start_sending, arrays, routes, channel)))

        return dispatch

    def _collecting(self, channel: int) -> Callable[[np.ndarray], None]:
        routes, buffers, messages = self._routes(channel)[1], list[np.ndarray](), list[Message]()
        runs, _ = self._ends(self._device // self._pipeline.ranks_per_stage)[channel]
        still_to_come = itertools.cycle(reversed(range(runs)))

        def collect(block: np.ndarray) -> None:
            buffers[:] = buffers or [np.empty(block[index].shape, block.dtype) for _, index in routes]
            _finish(messages or _start(start_receiving, buffers, routes, channel))
            for (_, index), buffer in zip(routes, buffers, strict=True):
                block[index] = buffer
            if next(still_to_come):
                messages.extend(_start(start_receiving, buffers, routes, channel))

        return collect

    def _routes(self, channel: int) -> tuple[Routes, ...]:
        """What this rank sends and what it receives."""
        value, *stages = self._pipeline.split.channels[channel]
        ranks_per_stage = self._pipeline.ranks_per_stage
        held, wanted = (
            tuple(self._ends(stage)[channel][1].region(value.shape, rank) for rank in range(ranks_per_stage))
            for stage in stages
        )
        return tuple(
            [(stage * ranks_per_stage + peer, index) for peer, index in side]
            for stage, side in zip(
                reversed(stages), route(held, wanted, self._device % ranks_per_stage), strict=True
            )
        )

    def _channel_ends(self, stage: int) -> dict[int, tuple[int, Sharding]]:
        """How many messages each of a stage's channels has in a step, and their sharding there."""
        plan = self._pipeline.plan(stage)
        return {
            node.primitive.channel: (node.tags.trip_count, (*strategy.inputs, *strategy.outputs)[0])
            for node, strategy in zip(plan.graph.nodes, plan.strategies, strict=True)
            if isinstance(node.primitive, Receive | Send)
        }


def _start(
    start: Callable[[np.ndarray, int, int], Message],
    arrays: Sequence[np.ndarray],
    routes: Routes,
    channel: int,
) -> list[Message]:
    """Between hosts, MPI moves a message only during its own calls, so the background has to make some."""
    messages = [
        start(array, peer, _FIRST_TAG + channel) for array, (peer, _) in zip(arrays, routes, strict=True)
    ]
    for message in messages if _SPANS_HOSTS else ():
        for request in message.requests:
            progress_thread().add(id(request), request)
    return messages


def _finish(messages: list[Message]) -> None:
    for peer, requests in messages if _SPANS_HOSTS else ():
        for request in requests:
            progress_thread().finish(id(request), (peer,))
    finish(() if _SPANS_HOSTS else messages)
    messages.clear()
