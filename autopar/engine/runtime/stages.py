"""A pipeline on real ranks: where its tensors are, and the messages between its stages."""

import collections
import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from ..ir.graph import Graph, Value
from ..ir.primitives.collective import Collect, Collective, Dispatch
from ..ir.primitives.pipeline import Receive, Send
from ..ir.types import region_shape
from ..lowering import Program
from ..lowering.views import Buffer
from ..pipeline.plan import ENDS, Pipeline
from ..pipeline.staging import is_everywhere
from ..planner import Layout, Mesh
from .collectives import Bound, bind_collective
from .shards import Placement
from .transfers import Message, Regions, _route, finish, start_receiving, start_sending

_FIRST_TAG = 1000
"""Each channel has its own, so that a stage may collect in another order than it was sent to."""


@dataclass(frozen=True)
class StagedPlacement(Placement):
    """`layout` is that on the first stage that has the tensor. The ranks of the others have empty blocks."""

    by_stage: tuple[Layout | None, ...]

    @functools.cached_property
    def regions(self) -> Regions:
        nothing, ranks = (range(0),) * self.type.ndim, range(self.layout.mesh.size)
        return tuple(
            layout.region(self.type.shape, rank) if layout else nothing
            for layout in self.by_stage
            for rank in ranks
        )

    @property
    def home(self) -> int:
        return self.by_stage.index(self.layout)


def placements(pipeline: Pipeline, end: str, device: int) -> list[Placement]:
    """Those of the tensors at one of the whole graph's ENDS."""

    def placement(value: Value, layouts: Sequence[Layout | None]) -> Placement:
        if is_everywhere(value) or not (first := next(filter(None, layouts), None)):
            return Placement(value.type, Layout.replicated(Mesh((pipeline.devices,)), value.ndim), device)
        return StagedPlacement(value.type, first, device, tuple(layouts))

    return list(map(placement, getattr(pipeline.split.graph, end), pipeline.layouts(end)))


def with_all_ends(program: Program, pipeline: Pipeline, *placed: Sequence[Placement], device: int) -> Program:
    """A stage's program, as one that takes and gives this rank's block of each tensor of the whole graph."""
    stage, ends = pipeline.split.stages[device // pipeline.width], {}
    for end, blocks in zip(ENDS, placed, strict=True):
        own = dict(zip(getattr(stage, end), getattr(program, end), strict=True))
        ends[end] = tuple(
            own.get(place) or Buffer(each.type.with_shape(region_shape(each.mine)))
            for place, each in enumerate(blocks)
        )
    return replace(program, inputs=ends["inputs"], state=ends["state"], outputs=ends["outputs"])


class Post:
    """Binds one rank's collectives, which count ranks from its stage's first, and its messages.

    A message leaves from a copy, so the sender goes on at once, whatever its size. A channel's oldest message is
    awaited only when there are more than stages, and by then the schedule has had it collected.
    """

    def __init__(self, pipeline: Pipeline, device: int) -> None:
        self._pipeline, self._device = pipeline, device
        self._under_way: dict[int, collections.deque[tuple[list[np.ndarray], list[Message]]]] = {}
        self._layouts = functools.cache(self._channel_layouts)

    def bind(self, primitive: Collective, operands: list[np.ndarray], results: list[np.ndarray]) -> Bound:
        if isinstance(primitive, Dispatch):
            return self._dispatching(primitive.channel, *operands)
        if isinstance(primitive, Collect):
            return self._collecting(primitive.channel, *results)
        first = self._device - self._device % self._pipeline.width
        group = tuple(first + rank for rank in primitive.group)
        return bind_collective(replace(primitive, group=group, rank=self._device), operands, results)

    def flush(self) -> None:
        """MPI may move a message only while its sender is in an MPI call."""
        for queue in self._under_way.values():
            for _, messages in queue:
                finish(messages)
                messages.clear()

    def _dispatching(self, channel: int, block: np.ndarray) -> Callable[[], None]:
        routes, _ = self._routes(channel)
        queue = self._under_way.setdefault(channel, collections.deque())
        parts = [(peer, block[index]) for peer, index in routes]

        def dispatch() -> None:
            if len(queue) < len(self._pipeline.leaders) and (not queue or queue[0][1]):
                copies = [np.empty(part.shape, part.dtype) for _, part in parts]
            else:
                copies, messages = queue.popleft()
                finish(messages)
            messages = []
            for (peer, part), copy in zip(parts, copies, strict=True):
                copy[...] = part
                messages.append(start_sending(copy, peer, _FIRST_TAG + channel))
            queue.append((copies, messages))

        return dispatch

    def _collecting(self, channel: int, block: np.ndarray) -> Callable[[], None]:
        parts = [(peer, block[index]) for peer, index in self._routes(channel)[1]]
        buffers = [part if part.flags.c_contiguous else np.empty(part.shape, part.dtype) for _, part in parts]

        def collect() -> None:
            pairs = list(zip(parts, buffers, strict=True))
            finish([start_receiving(buffer, peer, _FIRST_TAG + channel) for (peer, _), buffer in pairs])
            for (_, part), buffer in pairs:
                if buffer is not part:
                    part[...] = buffer

        return collect

    def _routes(self, channel: int) -> tuple[list[tuple[int, tuple[slice, ...]]], ...]:
        """What this rank sends and receives: each peer, with an index into this rank's block."""
        value, *stages = self._pipeline.split.channels[channel]
        width, shape = self._pipeline.width, value.shape
        held, wanted = (
            tuple(self._layouts(stage)[channel].region(shape, rank) for rank in range(width))
            for stage in stages
        )
        routes = _route(held, wanted, self._device % width)
        return tuple(
            [(stage * width + peer, index) for peer, index in side]
            for stage, side in zip(reversed(stages), routes, strict=True)
        )

    def _channel_layouts(self, stage: int) -> dict[int, Layout]:
        plan = self._pipeline.plan(stage)
        graph: Graph = plan.graph
        return {
            node.primitive.channel: (*strategy.inputs, *strategy.outputs)[0]
            for node, strategy in zip(graph.nodes, plan.strategies, strict=True)
            if isinstance(node.primitive, Receive | Send)
        }
