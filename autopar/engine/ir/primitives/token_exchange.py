"""The two all-to-alls of expert parallelism: tokens travel to the ranks of their experts, and results travel back.

Their shapes are those of an all-gather and a reduce-scatter, so there is room even if every token chooses one rank.
But a row travels only to the ranks that hold one of its choices, and once to each. The second operand of both is the
choices of all the group's tokens, from which every rank works out the size of each message.
"""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from ..types import TensorType
from .collective import Collective
from .expert_kernels import Array, ArrayLibrary

AllToAllRows = Callable[[Array, Sequence[int], Sequence[int]], Array]
"""`(rows, how many go to each rank, how many come from each)`: those that came."""


@dataclass(frozen=True)
class TokenExchange(Collective):
    sizes: tuple[int, ...]
    """The number of each rank's tokens."""
    experts: tuple[range, ...]
    """Each rank's experts."""

    def most_rows_in_flight(self, top_k: int) -> int:
        """The rows of its messages under the worst routing, and those of one rank's as they are added."""
        return sum(self.sizes) + (min(top_k, len(self.group)) + 1) * self.sizes[self.position]

    def routes(self, choices: np.ndarray) -> tuple[list[np.ndarray], list[np.ndarray]]:
        """For each rank: this one's tokens that chose its experts, and its tokens that chose this one's.

        The first count from this rank's first token, and the second from the group's.
        """

        def choosing(tokens: range, experts: range) -> np.ndarray:
            chosen = choices[tokens.start : tokens.stop]
            return np.flatnonzero(((chosen >= experts.start) & (chosen < experts.stop)).any(1))

        tokens = list(itertools.starmap(range, itertools.pairwise([0, *itertools.accumulate(self.sizes)])))
        return (
            [choosing(tokens[self.position], experts) for experts in self.experts],
            [each.start + choosing(each, self.experts[self.position]) for each in tokens],
        )

    def fill(
        self, library: ArrayLibrary, all_to_all: AllToAllRows, x: Array, choices: Array, result: Array
    ) -> None:
        """Carry it out, with a back end's arrays and transport."""
        raise NotImplementedError


@dataclass(frozen=True)
class DispatchTokens(TokenExchange):
    """An all-gather of the rows whose tokens chose one of this rank's experts. The others are left undefined."""

    def infer(self, x: TensorType, choices: TensorType) -> TensorType:
        return self.resized(x, self.sizes[self.position], sum(self.sizes))

    def fill(
        self, library: ArrayLibrary, all_to_all: AllToAllRows, x: Array, choices: Array, result: Array
    ) -> None:
        own, others = self.routes(library.to_host(choices))
        result[_joined(library, others)] = all_to_all(x[_joined(library, own)], _counts(own), _counts(others))


@dataclass(frozen=True)
class CombineTokens(TokenExchange):
    """A reduce-scatter of the rows whose tokens chose one of this rank's experts. The others count as zeros."""

    def infer(self, x: TensorType, choices: TensorType) -> TensorType:
        return self.resized(x, sum(self.sizes), self.sizes[self.position])

    def fill(
        self, library: ArrayLibrary, all_to_all: AllToAllRows, x: Array, choices: Array, result: Array
    ) -> None:
        own, others = self.routes(library.to_host(choices))
        terms = all_to_all(x[_joined(library, others)], _counts(others), _counts(own))
        tokens, result[...] = _joined(library, own), 0
        # Rank by rank, since one assignment can't add to a row twice.
        for start, stop in itertools.pairwise([0, *itertools.accumulate(_counts(own))]):
            with np.errstate(all="ignore"):
                result[tokens[start:stop]] += terms[start:stop]


def _joined(library: ArrayLibrary, rows: Sequence[np.ndarray]) -> Array:
    return library.from_host(np.concatenate(rows))


def _counts(rows: Sequence[np.ndarray]) -> list[int]:
    return list(map(len, rows))
