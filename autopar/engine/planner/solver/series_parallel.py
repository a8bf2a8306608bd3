"""Series-parallel reduction: exact elimination of every variable with at most two neighbours, leaving the core.

These are the reductions of PBQP (Scholz and Eckstein, "Register Allocation for Irregular Architectures", 2002). They
are worked out once, as formulas in which equal terms are shared. So their arithmetic, which each set of costs
repeats, is that of one layer however many the model has.
"""

from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any

import numpy as np

Term = int
"""The number of a formula, whose value is a vector or a matrix. `~term` is the matrix transposed."""

Values = dict[Term, np.ndarray]

Neighbours = dict[int, tuple[Term, ...]]
"""The matrices, yet to be added up, between a variable's options and those of each neighbour."""


class SeriesParallelReduction:
    """The reduction of a graph's structure. Variables of equal kinds have equal costs, and so do edges."""

    def __init__(
        self, kinds: Sequence[Hashable], edges: Iterable[tuple[int, int, Hashable]], fixed: Iterable[int]
    ) -> None:
        """`kinds` has each variable's kind, `edges` two variables and a kind, and `fixed` have one option."""
        self._formulas: dict[tuple[Any, ...], Term] = {}
        self._constants: Counter[Term] = Counter()
        """The vectors of which only the minimum counts, each with its multiplicity."""
        self._eliminated: list[tuple[int, Term, tuple[tuple[int, Term], ...]]] = []
        self._own = {variable: [self._term("own", kind)] for variable, kind in enumerate(kinds)}
        self._around: dict[int, Neighbours] = {variable: {} for variable in self._own}
        for source, target, kind in edges:
            self._join(source, target, self._term("between", kind))
        for variable in fixed:
            for other, matrix in self._detach(variable):
                self._own[other].append(self._term("row", matrix))
        while reducible := [variable for variable, around in self._around.items() if len(around) <= 2]:
            for variable in reducible:
                self._eliminate(variable)
        self.own = {variable: self._sum(terms) for variable, terms in self._own.items()}
        """The cost of each variable of the core."""
        self.between = {
            variable: {other: self._sum(terms) for other, terms in around.items()}
            for variable, around in self._around.items()
        }

    def evaluate(self, own: Callable[[Any], np.ndarray], between: Callable[[Any], np.ndarray]) -> Values:
        """The value of every formula, given the cost vector of a variable's kind and the matrix of an edge's."""
        values: Values = {}
        for (operation, *terms), term in self._formulas.items():
            if operation in ("own", "between"):
                value = own(terms[0]) if operation == "own" else between(terms[0])
            else:
                value = _OPERATIONS[operation](*map(values.__getitem__, terms))
            values[term], values[~term] = value, value.T
        return values

    def constant(self, values: Values) -> float:
        """The cost of the components that were eliminated entirely."""
        return float(sum(count * values[term].min() for term, count in self._constants.items()))

    def back_substitute(self, values: Values, core: dict[int, int]) -> list[int]:
        """Every variable's best option, given those of the core."""
        chosen = dict(core)
        known: dict[Hashable, int] = {}
        for variable, own, around in reversed(self._eliminated):
            key = own, *((matrix, chosen[other]) for other, matrix in around)
            if key not in known:
                columns = (values[matrix][:, chosen[other]] for other, matrix in around)
                known[key] = int(np.argmin(sum(columns, values[own])))
            chosen[variable] = known[key]
        return [chosen[variable] for variable in range(len(chosen))]

    def _term(self, *formula: Any) -> Term:
        return self._formulas.setdefault(formula, len(self._formulas))

    def _sum(self, terms: Iterable[Term]) -> Term:
        ordered = sorted(terms)
        return ordered[0] if len(ordered) == 1 else self._term("sum", *ordered)

    def _join(self, a: int, b: int, matrix: Term) -> None:
        if a == b:  # A self-loop.
            self._own[a].append(self._term("diagonal", matrix))
            return
        self._around[a][b] = (*self._around[a].get(b, ()), matrix)
        self._around[b][a] = (*self._around[b].get(a, ()), ~matrix)

    def _detach(self, variable: int) -> tuple[tuple[int, Term], ...]:
        around, self._around[variable] = self._around[variable], {}
        for other in around:
            del self._around[other][variable]
        return tuple((other, self._sum(terms)) for other, terms in around.items())

    def _eliminate(self, variable: int) -> None:
        own, around = self._sum(self._own.pop(variable)), self._detach(variable)
        del self._around[variable]
        self._eliminated.append((variable, own, around))
        match sorted(around, key=lambda pair: pair[1]):
            case []:
                self._constants[own] += 1
            case [(other, matrix)]:
                self._own[other].append(self._term("end", own, matrix))
            case [(a, to_a), (b, to_b)]:
                self._join(a, b, self._term("through", own, to_a, to_b))


def _through(own: np.ndarray, to_a: np.ndarray, to_b: np.ndarray) -> np.ndarray:
    (allowed,) = np.nonzero(own < np.inf)
    return ((own[allowed, None] + to_a[allowed])[:, :, None] + to_b[allowed, None, :]).min(axis=0)


_OPERATIONS: dict[str, Callable[..., np.ndarray]] = {
    "sum": lambda first, *others: sum(others, first),
    "row": lambda matrix: matrix[0],
    "diagonal": np.diagonal,
    "end": lambda own, matrix: (own[:, None] + matrix).min(axis=0),
    "through": _through,
}
