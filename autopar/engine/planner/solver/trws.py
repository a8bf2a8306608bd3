"""A lower bound on the core's cost, raised by passing messages (Kolmogorov's TRW-S).

Each end of an edge has a message: a cost for each option, which is moved from the edge to the variable. That
changes no plan's cost. So whatever the messages are, the least entries of all variables and edges add up to a lower
bound. Tied variables share their messages, which makes a sweep as quick for many layers as for a few. It
restricts only the messages: the bound holds for plans that treat every layer differently too.
"""

import functools
from collections.abc import Iterator

import numpy as np

from .min_plus import Instruction, Memory
from .series_parallel import SeriesParallelReduction, Term, Values
from .symmetry import SymmetryClasses


class MessageSchedule:
    """The programs that pass the messages and add up the bound. They serve every mesh and price."""

    def __init__(self, core: SeriesParallelReduction) -> None:
        self.core, self.tying = core, SymmetryClasses(core)
        ties, ends, sides = self.tying.ties, self.tying.ends, self.tying.sides
        self.terms = list(dict.fromkeys(tie.own for tie in ties))
        self.matrices: dict[tuple[Term, Term, Term], int] = {}
        """The block of each matrix, by its term and the own terms of its rows and columns."""
        blocks = {term: block for block, term in enumerate(self.terms)}
        self.own = [blocks[tie.own] for tie in ties]
        self.matrix = [
            self.matrices.setdefault(
                (ends[end].matrix, ties[ends[end].tie].own, ties[ends[far].tie].own),
                len(self.terms) + len(self.matrices),
            )
            for end, far, _ in sides
        ]
        self.scratch_ties = [*range(len(ties)), *range(len(ties)), *(end.tie for end in ends)]
        self.scratch_ties += [ends[side.end].tie for side in sides]
        """After the terms and the matrices come blocks as long as these ties' options, and then two numbers."""
        first = len(self.terms) + len(self.matrices)
        edges = np.cumsum([first, len(ties), len(ties), len(ends), len(sides)]).tolist()
        self._total, self._zeros, self._message, self.pulled = map(range, edges, edges[1:])
        self._zero, self.sum = edges[-1], edges[-1] + 1

        self._ends: list[dict[int, list[int]]] = [{} for _ in ties]
        """Those of each tie, each with its sides."""
        for number, side in enumerate(sides):
            self._ends[ends[side.end].tie].setdefault(side.end, []).append(number)
        back = [step for tie in reversed(range(len(ties))) for step in self._visit(tie, -1)]
        forth = [step for tie in range(len(ties)) for step in self._visit(tie, 1)]
        self.sweep = np.array([*back, *forth, Instruction(self.sum, self._zero, self._zero)], float)
        self.bound = np.array(list(self._adding_up()), float)

    @functools.cached_property
    def around(self) -> list[list[tuple[int, int]]]:
        """Each variable's neighbours, with the side of the edge to each."""
        found: list[list[tuple[int, int]]] = [[] for _ in self.tying.variables]
        for near, far, side in np.column_stack(
            [self.tying.near, self.tying.far, self.tying.side_of]
        ).tolist():
            found[near].append((far, side))
        return found

    def _visit(self, tie: int, direction: int) -> Iterator[Instruction]:
        """Take all that the edges behind have to give, and hand it on in equal parts to those ahead."""
        ends, sides = self.tying.ends, self.tying.sides
        ahead, behind = [], 0
        for end, own_sides in self._ends[tie].items():
            places = [direction * (ends[sides[side].far].tie - tie) for side in own_sides]
            ahead += [end] * (max(places) >= 0)
            if min(places) <= 0:
                behind += ends[end].each
                for index, side in enumerate(own_sides):
                    share = sides[side].edges / (ends[end].each * self.tying.ties[tie].members)
                    far = self._message[sides[side].far]
                    yield Instruction(self._message[end], self.matrix[side], far, min(index, 1), share)
        yield from self._totalling(tie)
        parts = max(behind, sum(ends[end].each for end in ahead))
        for end in ahead:
            yield Instruction(self._message[end], self._total[tie], self._zero, 1, -1 / parts)

    def _totalling(self, tie: int) -> Iterator[Instruction]:
        yield Instruction(self._total[tie], self.own[tie], self._zero)
        for end in self._ends[tie]:
            yield Instruction(self._total[tie], self._message[end], self._zero, 1, self.tying.ends[end].each)

    def _adding_up(self) -> Iterator[Instruction]:
        yield Instruction(self.sum, self._zero, self._zero)
        for tie, (_, members) in enumerate(self.tying.ties):
            yield from self._totalling(tie)
            yield Instruction(self.sum, self._total[tie], self._zeros[tie], 1, members)
        for side, (end, far, edges) in enumerate(self.tying.sides):
            yield Instruction(self.pulled[side], self.matrix[side], self._message[far])
            yield Instruction(self.sum, self.pulled[side], self._message[end], 1, edges / 2)


class TRWS:
    """A variable goes by its place in the SymmetryClasses, and an option by its place among those of finite cost."""

    def __init__(self, schedule: MessageSchedule, values: Values) -> None:
        self._schedule, self._constant = schedule, schedule.core.constant(values)
        self._tie_of = schedule.tying.tie_of.tolist()
        self._allowed = allowed = {term: np.flatnonzero(values[term] < np.inf) for term in schedule.terms}
        self._tables = [values[term][allowed[term]] for term in schedule.terms]
        self._tables += [
            values[term].take(allowed[rows], 0).take(allowed[columns], 1)
            for term, rows, columns in schedule.matrices
        ]
        sizes = np.array([len(allowed[tie.own]) for tie in schedule.tying.ties], np.int64)
        self._memory = Memory(self._tables, np.append(sizes[schedule.scratch_ties], [1, 1]))
        self.sweep, self._add_up = map(self._memory.bind, (schedule.sweep, schedule.bound))

    def bound(self) -> float:
        """`regrets` and `rounded` go by the messages as they were at the last call of this."""
        self._add_up()
        return self._constant + self._memory[self._schedule.sum].item()

    def regrets(self) -> list[np.ndarray]:
        """For each option of each variable, by at least how much a plan that takes it exceeds the bound."""

        @functools.cache
        def of(tie: int, *sides: int) -> np.ndarray:
            total = sum((self._memory[self._schedule.pulled[side]] for side in sides), self._own(tie))
            return total - total.min()

        pairs = zip(self._tie_of, self._schedule.around, strict=True)
        return [of(tie, *[side for _, side in around]) for tie, around in pairs]

    def rounded(self) -> list[int]:
        """An option for each variable, last first, to suit those already chosen and the others' messages."""

        @functools.cache
        def best(tie: int, *edges: tuple[int, int]) -> int:
            total = self._own(tie)
            for side, option in edges:
                is_open = option < 0
                total = total + (
                    self._memory[self._schedule.pulled[side]] if is_open else self.between(side)[:, option]
                )
            return int(total.argmin())

        chosen, around = [-1] * len(self._tie_of), self._schedule.around
        for variable in reversed(range(len(chosen))):
            chosen[variable] = best(
                self._tie_of[variable], *[(side, chosen[far]) for far, side in around[variable]]
            )
        return chosen

    def own(self, variable: int) -> np.ndarray:
        return self._own(self._tie_of[variable])

    def between(self, side: int) -> np.ndarray:
        return self._tables[self._schedule.matrix[side]]

    def cost(self, chosen: list[int]) -> float:
        schedule, tying, options = self._schedule, self._schedule.tying, np.array(chosen, np.int64)
        widths = np.array([table.shape[-1] for table in self._tables], np.int64)
        owns, matrices = (
            np.array(schedule.own, np.int64)[tying.tie_of],
            np.array(schedule.matrix, np.int64)[tying.side_of],
        )
        edges = self._memory.entries(matrices, options[tying.near] * widths[matrices] + options[tying.far])
        return self._constant + float(self._memory.entries(owns, options).sum() + edges.sum() / 2)

    def in_core(self, chosen: list[int]) -> dict[int, int]:
        """The same choices, numbered as in the SeriesParallelReduction."""
        own = self._schedule.core.own
        pairs = zip(self._schedule.tying.variables, chosen, strict=True)
        return {variable: self._allowed[own[variable]].item(option) for variable, option in pairs}

    def _own(self, tie: int) -> np.ndarray:
        return self._tables[self._schedule.own[tie]]
