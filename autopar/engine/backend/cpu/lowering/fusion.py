"""Loop fusion: statements that walk the same elements in the same order share one loop nest.

It is greedy. Every operation starts as a group of its own. Then each dependency, the shortest first, tries to merge the
groups at its ends. What one statement of a group passes to another stays in registers.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence

import networkx as nx

from ....ir.order import hoisted
from ....ir.primitives.collective import CollectivePermute, Wait
from ..constants import CACHED_ELEMENTS
from .schedule import MOMENT, Dependencies, find_dependencies, first_times, update_pass
from .statements import Operation, PrimitiveCall, Statement
from .views import View, common_loops

_MAX_STATEMENTS = 96
"""Bounds the time to merge and to compile a group, and the registers that it needs."""

_FAR = 48
"""A group isn't hoisted by more statements than this if that would lengthen its results' live ranges.

A rematerialized statement, whose whole purpose is to come late, never joins the forward pass at all.
"""

_WIDEST_VECTOR = 16


class Group:
    """A fusion group, whose operations run as one call: a PrimitiveCall alone, or statements.

    The statements have `size` elements each, or else one for each row of `row` elements.
    """

    def __init__(self, operation: Operation, time: float) -> None:
        self.operations = [operation]
        self.time = time
        """The position in the schedule: never less than that of a group which must precede it."""
        self.before: set[Group] = set()
        self.after: set[Group] = set()
        self.size, self.row = 0, 1
        self.splits: set[int] = set()
        self.has_matmul = self.has_reduction = self.has_scatter = False
        if isinstance(operation, Statement):
            self.size, self.row = operation.target.size, operation.row
            self.splits = self.splits.union(
                *(view.splits() for view in (operation.target, *operation.operands))
            )
            self.has_matmul = operation.operation == "matmul"
            self.has_reduction = operation.operation == "combine"
            self.has_scatter = self.has_reduction and operation.table is not None

    @property
    def statements(self) -> list[Statement]:
        return [operation for operation in self.operations if isinstance(operation, Statement)]


def spread(view: View, size: int) -> View:
    """A statement's view as a group of `size` elements walks it: one per row is repeated along the row."""
    repeats = size // view.size
    return view if repeats == 1 else view.with_axes(len(view.shape), (repeats,)).flattened()


def fuse(operations: Sequence[Operation]) -> list[Group]:
    """The groups, in the order in which to run them."""
    dependencies = find_dependencies(operations)
    times = first_times(dependencies)
    position = {operation: index for index, operation in enumerate(operations)}
    groups = {operation: Group(operation, times[operation]) for operation in operations}
    edges = [(earlier, operation) for operation, before in dependencies.items() for earlier in before]
    for earlier, later in edges:
        groups[earlier].after.add(groups[later])
        groups[later].before.add(groups[earlier])

    # Fused across a ring's steps, the merges would keep every step's results until the last.
    ring_step = dict(zip(operations, itertools.accumulate(map(_ends_ring_step, operations)), strict=True))
    edges = [(earlier, later) for earlier, later in edges if ring_step[earlier] == ring_step[later]]
    edges.sort(key=lambda edge: math.floor(times[edge[1]] - times[edge[0]]))
    # Matmuls take their epilogues last, or one would take the first statements of a softmax away from the rest. The
    # second sweep retries what the first one's merges have made possible. Only a matmul's rounding comes before all,
    # so that its float32 sums aren't stored.
    roundings = [edge for edge in edges if _is_rounding(*edge)]
    for swept, with_matmuls in ((roundings, True), (edges, False), (edges, False), (edges, True)):
        for earlier, later in swept:
            first, second = groups[earlier], groups[later]
            if first is second or ((first.has_matmul or second.has_matmul) and not with_matmuls):
                continue
            if second.after and times[later] - times[earlier] > _FAR:
                continue
            if later.attribution.tags.is_remat and not earlier.attribution.tags.backward:
                continue
            splits = _shared_splits(first, second)
            if splits is None or (time := _shared_time(first, second)) is None:
                continue
            if _is_elementwise_dependence(first, second, dependencies):
                groups.update(dict.fromkeys(second.operations, first))
                _absorb(first, second, splits, time)

    order = nx.DiGraph()
    order.add_nodes_from(groups.values())
    order.add_edges_from((group, later) for group in list(order) for later in group.after)
    for group in order:
        group.operations.sort(key=position.__getitem__)
        # A kernel that only writes results frees memory, and its operands may still be in the cache.
        if group.size and group.before and not group.after:
            group.time = max(earlier.time for earlier in group.before)
    ordered = list(nx.lexicographical_topological_sort(order, key=lambda group: group.time))
    updates = update_pass(operations)
    return hoisted(ordered, lambda group: group.before, lambda group: updates.issuperset(group.operations))


def _ends_ring_step(operation: Operation) -> int:
    match operation:
        case PrimitiveCall(Wait(collective=CollectivePermute())):
            return 1
    return 0


def _is_rounding(earlier: Operation, later: Operation) -> bool:
    if not (isinstance(earlier, Statement) and isinstance(later, Statement)):
        return False
    is_narrower = later.target.dtype.itemsize < earlier.target.dtype.itemsize
    return (earlier.operation, later.operation) == ("matmul", "convert") and is_narrower


def _shared_splits(first: Group, second: Group) -> set[int] | None:
    """The split points of a loop nest that serves both groups, if a kernel can have one."""
    small, large = sorted((first, second), key=lambda group: group.size)
    if not small.size or len(first.operations) + len(second.operations) > _MAX_STATEMENTS:
        return None
    if small.size == large.size:
        if 1 < small.row != large.row > 1:
            return None
        splits = small.splits | large.splits
    elif small.size * large.row == large.size and not (small.has_reduction or small.has_matmul):
        splits = {split * large.row for split in small.splits} | large.splits
    else:
        return None
    for one, other in ((first, second), (second, first)):
        if one.has_scatter and other.row > 1:
            return None
        if one.has_matmul:
            # A matmul works tile by tile: it never has a whole row, and no loop may split its vectors.
            splits_vectors = any(split % _WIDEST_VECTOR for split in splits - one.splits)
            if other.has_matmul or other.has_scatter or other.row > 1 or splits_vectors:
                return None
            if _transposes_convolution(one, other):
                return None
    return splits if common_loops(large.size, splits) is not None else None


def _transposes_convolution(matmul: Group, epilogue: Group) -> bool:
    """Whether the epilogue would scatter or gather a convolution's vectors. On its own it transposes whole tiles."""
    is_convolution = any(each.depth and each.depth.outer for each in matmul.statements)
    views = (view for each in epilogue.statements for view in (each.target, *each.elementwise_operands))
    return is_convolution and any(1 in view.strides[:-1] and view.strides[-1] > 1 for view in views)


def _shared_time(first: Group, second: Group) -> float | None:
    """The earliest time at which both can run, if merging them would create no cycle.

    Times never fall along a path, so if all predecessors of `second` are earlier than all successors of `first`, no
    path leads from the one to the other through a third group.
    """
    ready = max((group.time for group in second.before if group is not first), default=-math.inf)
    due = min((group.time for group in first.after if group is not second), default=math.inf)
    return min(max(first.time, ready + MOMENT), due, second.time) if ready < due else None


def _is_elementwise_dependence(first: Group, second: Group, dependencies: Dependencies) -> bool:
    """Whether each element that one group writes and the other reads is accessed by both in the same iteration."""
    size, members = max(first.size, second.size), set(first.operations)
    for later in second.statements:
        for earlier in members.intersection(dependencies[later]):
            assert isinstance(earlier, Statement)
            if later.continues and later.target.buffer is earlier.target.buffer:
                return False
            for producer, consumer in ((earlier, later), (later, earlier)):
                for view in consumer.operands:
                    if view.buffer is producer.target.buffer and not _in_step(producer, consumer, view, size):
                        return False
    return True


def _in_step(producer: Statement, consumer: Statement, view: View, size: int) -> bool:
    from_afar = consumer.operands[: len(consumer.operands) - len(consumer.elementwise_operands)]
    if producer.accumulates or view in from_afar or (producer.row > CACHED_ELEMENTS and view.size == size):
        return False
    return spread(view, size) == spread(producer.target, size)


def _absorb(first: Group, second: Group, splits: set[int], time: float) -> None:
    first.operations += second.operations
    first.size, first.row = max(first.size, second.size), max(first.row, second.row)
    first.splits, first.time = splits, time
    first.has_matmul |= second.has_matmul
    first.has_reduction |= second.has_reduction
    first.has_scatter |= second.has_scatter
    for group in second.before:
        group.after.remove(second)
        group.after.add(first)
    for group in second.after:
        group.before.remove(second)
        group.before.add(first)
    first.before = (first.before | second.before) - {first}
    first.after = (first.after | second.after) - {first}
