"""Fusion: statements that walk the same elements in the same order share one nest of loops.

Every action starts as a group of its own. Then each dependency, the shortest first, is offered a merge of
the groups at its ends. What one statement of a group hands to another stays in registers.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import networkx as nx

from ....ir.order import hastened
from ..constants import CACHED_ELEMENTS
from .schedule import MOMENT, Dependencies, find_dependencies, first_times, update_pass
from .statements import Operation, Statement
from .views import View, common_loops

_MOST_STATEMENTS = 96
"""Bounds the time to merge and to compile a group, and the registers that it needs."""

_FAR = 48
"""A group isn't brought forward by more statements than this if its results would then lie waiting.

A recomputation, whose whole purpose is to come late, never joins the forward pass at all.
"""

_WIDEST_VECTOR = 16


class Group:
    """Actions that run as one call: a PrimitiveCall alone, or statements.

    The statements have `size` elements each, or else one for each row of `row` elements.
    """

    def __init__(self, action: Operation, time: float) -> None:
        self.actions = [action]
        self.time = time
        """Never less than that of a group which must precede it."""
        self.before: set[Group] = set()
        self.after: set[Group] = set()
        self.size, self.row = 0, 1
        self.cuts: set[int] = set()
        self.has_product = self.has_reduction = self.has_scatter = False
        if isinstance(action, Statement):
            self.size, self.row = action.target.size, action.row
            self.cuts = self.cuts.union(*(view.cuts() for view in (action.target, *action.operands)))
            self.has_product = action.operation == "product"
            self.has_reduction = action.operation == "combine"
            self.has_scatter = self.has_reduction and action.table is not None

    @property
    def statements(self) -> list[Statement]:
        return [action for action in self.actions if isinstance(action, Statement)]


def spread(view: View, size: int) -> View:
    """A statement's view as a group of `size` elements walks it: one per row is repeated along the row."""
    repeats = size // view.size
    return view if repeats == 1 else view.with_axes(len(view.shape), (repeats,)).flattened()


def fuse(actions: Sequence[Operation]) -> list[Group]:
    """The groups, in the order in which to run them."""
    dependencies = find_dependencies(actions)
    times = first_times(dependencies)
    position = {action: index for index, action in enumerate(actions)}
    groups = {action: Group(action, times[action]) for action in actions}
    edges = [(earlier, action) for action, before in dependencies.items() for earlier in before]
    for earlier, later in edges:
        groups[earlier].after.add(groups[later])
        groups[later].before.add(groups[earlier])

    edges.sort(key=lambda edge: math.floor(times[edge[1]] - times[edge[0]]))
    # Products choose last, or one would take the first statements of a softmax away from the rest.
    # The sweep before them offers again what an earlier merge has made possible.
    for with_products in (False, False, True):
        for earlier, later in edges:
            first, second = groups[earlier], groups[later]
            if first is second or ((first.has_product or second.has_product) and not with_products):
                continue
            if second.after and times[later] - times[earlier] > _FAR:
                continue
            if later.attribution.tags.is_remat and not earlier.attribution.tags.backward:
                continue
            cuts = _shared_cuts(first, second)
            if cuts is None or (time := _shared_time(first, second)) is None:
                continue
            if _hands_over_in_step(first, second, dependencies):
                groups.update(dict.fromkeys(second.actions, first))
                _absorb(first, second, cuts, time)

    order = nx.DiGraph()
    order.add_nodes_from(groups.values())
    order.add_edges_from((group, later) for group in list(order) for later in group.after)
    for group in order:
        group.actions.sort(key=position.__getitem__)
        # A kernel that only writes results frees memory, and its operands may still be in the cache.
        if group.size and group.before and not group.after:
            group.time = max(earlier.time for earlier in group.before)
    ordered = list(nx.lexicographical_topological_sort(order, key=lambda group: group.time))
    updates = update_pass(actions)
    return hastened(ordered, lambda group: group.before, lambda group: updates.issuperset(group.actions))


def _shared_cuts(first: Group, second: Group) -> set[int] | None:
    """The cuts of a nest of loops that serves both groups, if a kernel can have one."""
    small, large = sorted((first, second), key=lambda group: group.size)
    if not small.size or len(first.actions) + len(second.actions) > _MOST_STATEMENTS:
        return None
    if small.size == large.size:
        if 1 < small.row != large.row > 1:
            return None
        cuts = small.cuts | large.cuts
    elif small.size * large.row == large.size and not (small.has_reduction or small.has_product):
        cuts = {cut * large.row for cut in small.cuts} | large.cuts
    else:
        return None
    for one, other in ((first, second), (second, first)):
        if one.has_scatter and other.row > 1:
            return None
        if one.has_product:
            # A product works tile by tile: it never has a whole row, and a cut must not split its vectors.
            splits_vectors = any(cut % _WIDEST_VECTOR for cut in cuts - one.cuts)
            if other.has_product or other.has_scatter or other.row > 1 or splits_vectors:
                return None
    return cuts if common_loops(large.size, cuts) is not None else None


def _shared_time(first: Group, second: Group) -> float | None:
    """The earliest time at which both can run, if nothing has to come between them.

    Times never fall along a path, so if all that `second` awaits is earlier than all that awaits `first`,
    no path leads from the one to the other through a third group.
    """
    ready = max((group.time for group in second.before if group is not first), default=-math.inf)
    due = min((group.time for group in first.after if group is not second), default=math.inf)
    return min(max(first.time, ready + MOMENT), due, second.time) if ready < due else None


def _hands_over_in_step(first: Group, second: Group, dependencies: Dependencies) -> bool:
    """Whether each element that one group writes and the other reads is met by both in the same step."""
    size, members = max(first.size, second.size), set(first.actions)
    for later in second.statements:
        for earlier in members.intersection(dependencies[later]):
            assert isinstance(earlier, Statement)
            if later.continues and later.target.buffer is earlier.target.buffer:
                return False
            for writer, reader in ((earlier, later), (later, earlier)):
                for view in reader.operands:
                    if view.buffer is writer.target.buffer and not _in_step(writer, reader, view, size):
                        return False
    return True


def _in_step(writer: Statement, reader: Statement, view: View, size: int) -> bool:
    from_afar = reader.operands[: len(reader.operands) - len(reader.elementwise_operands)]
    if writer.accumulates or view in from_afar or (writer.row > CACHED_ELEMENTS and view.size == size):
        return False
    return spread(view, size) == spread(writer.target, size)


def _absorb(first: Group, second: Group, cuts: set[int], time: float) -> None:
    first.actions += second.actions
    first.size, first.row = max(first.size, second.size), max(first.row, second.row)
    first.cuts, first.time = cuts, time
    first.has_product |= second.has_product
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
