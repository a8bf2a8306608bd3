"""The dependence graph of an SPMD graph's events, which tells what may move to overlap communication."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from ..ir.attribution import Attribution
from ..ir.primitive import Primitive
from ..ir.primitives.contraction import Contract
from ..ir.primitives.creation import Constant
from ..ir.primitives.elementwise import Cast
from ..ir.primitives.experts import ExpertsBase
from ..ir.primitives.indexing import CheckIndices
from ..ir.primitives.windows import Convolution
from ..ir.tags import EPILOGUE, Part
from ..ir.views import VIEWS
from ..sharding.reshard import ReshardKind
from ..sharding.spmd_graph import Compute, Reshard, ShardedValue
from .outline import part_of

Event = Compute | Reshard


@dataclass(eq=False)
class Task:
    """An event with its predecessors. One without an event only marks a place in the order."""

    event: Event | None
    before: list[Task]
    is_update: bool = False
    """Whether it follows the backward pass."""
    is_urgent: bool = False
    """Whether the forward or backward pass, or a node with effects, needs it. If not, it may be deferred."""
    is_given: bool = False
    """Whether it only casts or rearranges what its part of the step starts with, such as a weight."""

    @property
    def primitive(self) -> Primitive | None:
        return self.event.node.primitive if isinstance(self.event, Compute) else None

    @property
    def attribution(self) -> Attribution:
        return _attribution(self.event) if self.event else Attribution()

    @property
    def kind(self) -> ReshardKind | None:
        return self.event.step.kind if isinstance(self.event, Reshard) else None

    @property
    def layer(self) -> tuple[str, ...]:
        """Its Cells, down to the first that is an item of a list. Empty if none is."""
        cells = self.attribution.origin.cells
        return cells[: next((depth for depth, name in enumerate(cells, 1) if name[:1].isdigit()), 0)]

    @property
    def is_matmul(self) -> bool:
        return isinstance(self.primitive, Contract | Convolution | ExpertsBase)

    @property
    def computes(self) -> bool:
        return self.primitive is not None and not isinstance(self.primitive, (Constant, *VIEWS))


def tasks_by_part(events: Sequence[Event]) -> Iterator[list[Task]]:
    """The tasks of each part of the step. Other micro-batches run between two parts, so nothing moves across."""
    runs: dict[Part, list[Event]] = {}
    for event in events:
        primitive = event.node.primitive if isinstance(event, Compute) else None
        runs.setdefault(part_of(primitive, _attribution(event).tags), []).append(event)
    for part in sorted(runs, key=Part.position):
        own = runs[part]
        backward = [position for position, event in enumerate(own) if _attribution(event).tags.backward]
        outside = 0 if part == EPILOGUE else len(own)
        yield _tasks(own, backward[-1] + 1 if backward else outside, backward[0] if backward else 0)


def _tasks(events: Sequence[Event], first_update: int, first_backward: int) -> list[Task]:
    tasks: list[Task] = []
    producers: dict[ShardedValue, Task] = {}
    earliest = 0
    """The position that updates follow: the start of the backward pass, or the last check of an index."""
    for position, event in enumerate(events):
        reads, writes = (
            (event.operands, event.results)
            if isinstance(event, Compute)
            else ([event.source], [event.target])
        )
        task = Task(event, [producers[x] for x in reads if x in producers], position >= first_update)
        is_free = task.kind is ReshardKind.SLICE or isinstance(task.primitive, (Cast, *VIEWS))
        task.is_given = is_free and all(each.is_given for each in task.before)
        if task.is_update and earliest and not task.is_given:
            task.before.append(tasks[earliest - 1])
        if primitive := task.primitive:
            # Deferring a node keeps its other operands alive, which is free only if they are scalars.
            is_work = not task.is_update and sum(x.value.type.size > 1 for x in reads) > 1
            task.is_urgent = is_work or primitive.has_effects
        if (task.is_urgent and position < first_backward) or isinstance(primitive, CheckIndices):
            earliest = position + 1
        producers.update(zip(writes, itertools.repeat(task)))
        tasks.append(task)
    for task in reversed(tasks):
        for earlier in task.before if task.is_urgent else ():
            earlier.is_urgent = True
    return tasks


def _attribution(event: Event) -> Attribution:
    return event.node.attribution if isinstance(event, Compute) else event.attribution
