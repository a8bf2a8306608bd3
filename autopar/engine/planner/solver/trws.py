"""TRW-S: a lower bound on the core's cost, raised by sequential tree-reweighted message passing.

See Kolmogorov, "Convergent Tree-Reweighted Message Passing for Energy Minimization", 2006.

Each end of an edge has a message: a cost for each option, which is moved from the edge to the variable. This
reparameterization changes no solution's cost. So whatever the messages are, the minima of all variables and edges
add up to a lower bound. The variables of a symmetry class share their messages, which makes a sweep as quick for
many layers as for a few. That restricts only the messages: the bound also holds for asymmetric solutions.
"""

import functools
from collections.abc import Iterator

import numpy as np

from .min_plus import MinPlusOp, Workspace
from .series_parallel import SeriesParallelReduction, Term, Values
from .symmetry import SymmetryClasses


class MessageSchedule:
    """The programs that pass the messages and add up the bound. They serve every set of costs on one graph."""

    def __init__(self, core: SeriesParallelReduction) -> None:
        self.core, self.symmetry = core, SymmetryClasses(core)
        classes, ends, sides = self.symmetry.classes, self.symmetry.ends, self.symmetry.sides
        self.terms = list(dict.fromkeys(class_id.own for class_id in classes))
        self.matrices: dict[tuple[Term, Term, Term], int] = {}
        """The block of each matrix, by its term and the own terms of its rows and columns."""
        blocks = {term: block for block, term in enumerate(self.terms)}
        self.own = [blocks[class_id.own] for class_id in classes]
        self.matrix = [
            self.matrices.setdefault(
                (ends[end].matrix, classes[ends[end].class_id].own, classes[ends[far].class_id].own),
                len(self.terms) + len(self.matrices),
            )
            for end, far, _ in sides
        ]
        self.scratch_classes = [*range(len(classes)), *range(len(classes)), *(end.class_id for end in ends)]
        self.scratch_classes += [ends[side.end].class_id for side in sides]
        """The class whose options give each scratch block's length. These follow the terms and the matrices."""
        first = len(self.terms) + len(self.matrices)
        edges = np.cumsum([first, len(classes), len(classes), len(ends), len(sides)]).tolist()
        self._total, self._zeros, self._message, self.pulled = map(range, edges, edges[1:])
        self._zero, self.sum = edges[-1], edges[-1] + 1

        self._ends: list[dict[int, list[int]]] = [{} for _ in classes]
        """The edge ends of each class, each with its sides."""
        for number, side in enumerate(sides):
            self._ends[ends[side.end].class_id].setdefault(side.end, []).append(number)
        back = [step for class_id in reversed(range(len(classes))) for step in self._visit(class_id, -1)]
        forth = [step for class_id in range(len(classes)) for step in self._visit(class_id, 1)]
        self.sweep = np.array([*back, *forth, MinPlusOp(self.sum, self._zero, self._zero)], float)
        self.bound = np.array(list(self._adding_up()), float)

    @functools.cached_property
    def around(self) -> list[list[tuple[int, int]]]:
        """Each variable's neighbours, with the side of the edge to each."""
        found: list[list[tuple[int, int]]] = [[] for _ in self.symmetry.variables]
        for near, far, side in np.column_stack(
            [self.symmetry.near, self.symmetry.far, self.symmetry.side_of]
        ).tolist():
            found[near].append((far, side))
        return found

    def _visit(self, class_id: int, direction: int) -> Iterator[MinPlusOp]:
        """Update a class: collect the messages of the edges behind, and share the total among those ahead."""
        ends, sides = self.symmetry.ends, self.symmetry.sides
        ahead, behind = [], 0
        for end, own_sides in self._ends[class_id].items():
            indices = [direction * (ends[sides[side].far].class_id - class_id) for side in own_sides]
            ahead += [end] * (max(indices) >= 0)
            if min(indices) <= 0:
                behind += ends[end].each
                for index, side in enumerate(own_sides):
                    share = sides[side].edges / (ends[end].each * self.symmetry.classes[class_id].members)
                    far = self._message[sides[side].far]
                    yield MinPlusOp(self._message[end], self.matrix[side], far, min(index, 1), share)
        yield from self._totalling(class_id)
        parts = max(behind, sum(ends[end].each for end in ahead))
        for end in ahead:
            yield MinPlusOp(self._message[end], self._total[class_id], self._zero, 1, -1 / parts)

    def _totalling(self, class_id: int) -> Iterator[MinPlusOp]:
        yield MinPlusOp(self._total[class_id], self.own[class_id], self._zero)
        for end in self._ends[class_id]:
            yield MinPlusOp(
                self._total[class_id], self._message[end], self._zero, 1, self.symmetry.ends[end].each
            )

    def _adding_up(self) -> Iterator[MinPlusOp]:
        yield MinPlusOp(self.sum, self._zero, self._zero)
        for class_id, (_, members) in enumerate(self.symmetry.classes):
            yield from self._totalling(class_id)
            yield MinPlusOp(self.sum, self._total[class_id], self._zeros[class_id], 1, members)
        for side, (end, far, edges) in enumerate(self.symmetry.sides):
            yield MinPlusOp(self.pulled[side], self.matrix[side], self._message[far])
            yield MinPlusOp(self.sum, self.pulled[side], self._message[end], 1, edges / 2)


class TRWS:
    """The messages for one set of costs.

    A variable goes by its index in the SymmetryClasses, and an option by its index among those of finite cost.
    """

    def __init__(self, schedule: MessageSchedule, values: Values) -> None:
        self._schedule, self._constant = schedule, schedule.core.constant(values)
        self._class_of = schedule.symmetry.class_of.tolist()
        self._allowed = allowed = {term: np.flatnonzero(values[term] < np.inf) for term in schedule.terms}
        self._tables = [values[term][allowed[term]] for term in schedule.terms]
        self._tables += [
            values[term].take(allowed[rows], 0).take(allowed[columns], 1)
            for term, rows, columns in schedule.matrices
        ]
        sizes = np.array([len(allowed[class_id.own]) for class_id in schedule.symmetry.classes], np.int64)
        self._workspace = Workspace(self._tables, np.append(sizes[schedule.scratch_classes], [1, 1]))
        self.sweep, self._add_up = map(self._workspace.bind, (schedule.sweep, schedule.bound))

    def bound(self) -> float:
        """The lower bound. `reduced_costs` and `rounded` use the messages as they were at the last call of this."""
        self._add_up()
        return self._constant + self._workspace[self._schedule.sum].item()

    def reduced_costs(self) -> list[np.ndarray]:
        """For each option of each variable, the least by which a solution that takes it exceeds the bound."""

        @functools.cache
        def of(class_id: int, *sides: int) -> np.ndarray:
            total = sum((self._workspace[self._schedule.pulled[side]] for side in sides), self._own(class_id))
            return total - total.min()

        pairs = zip(self._class_of, self._schedule.around, strict=True)
        return [of(class_id, *[side for _, side in around]) for class_id, around in pairs]

    def rounded(self) -> list[int]:
        """An option for each variable, last first, to suit those already chosen and the others' messages."""

        @functools.cache
        def best(class_id: int, *edges: tuple[int, int]) -> int:
            total = self._own(class_id)
            for side, option in edges:
                is_open = option < 0
                total = total + (
                    self._workspace[self._schedule.pulled[side]] if is_open else self.between(side)[:, option]
                )
            return int(total.argmin())

        chosen, around = [-1] * len(self._class_of), self._schedule.around
        for variable in reversed(range(len(chosen))):
            chosen[variable] = best(
                self._class_of[variable], *[(side, chosen[far]) for far, side in around[variable]]
            )
        return chosen

    def own(self, variable: int) -> np.ndarray:
        return self._own(self._class_of[variable])

    def between(self, side: int) -> np.ndarray:
        return self._tables[self._schedule.matrix[side]]

    def cost(self, chosen: list[int]) -> float:
        schedule, symmetry, options = self._schedule, self._schedule.symmetry, np.array(chosen, np.int64)
        widths = np.array([table.shape[-1] for table in self._tables], np.int64)
        owns, matrices = (
            np.array(schedule.own, np.int64)[symmetry.class_of],
            np.array(schedule.matrix, np.int64)[symmetry.side_of],
        )
        edges = self._workspace.entries(
            matrices, options[symmetry.near] * widths[matrices] + options[symmetry.far]
        )
        return self._constant + float(self._workspace.entries(owns, options).sum() + edges.sum() / 2)

    def in_core(self, chosen: list[int]) -> dict[int, int]:
        """The chosen options, numbered as in the SeriesParallelReduction."""
        own = self._schedule.core.own
        pairs = zip(self._schedule.symmetry.variables, chosen, strict=True)
        return {variable: self._allowed[own[variable]].item(option) for variable, option in pairs}

    def _own(self, class_id: int) -> np.ndarray:
        return self._tables[self._schedule.own[class_id]]
