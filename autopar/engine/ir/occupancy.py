"""Occupancy: how many micro-batches are between two parts of a stage, at each moment of its schedule."""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from .tags import EPILOGUE, FORWARD, PROLOGUE, Part


@dataclass(frozen=True, eq=False)
class Occupancy:
    """For each part of the loop, the micro-batches that have started and finished it while each action runs."""

    started: Mapping[Part, np.ndarray]
    finished: Mapping[Part, np.ndarray]

    @staticmethod
    def of(parts: Sequence[Part]) -> Occupancy:
        """That of a stage that runs these parts, in this order."""
        numbers = {part: number for number, part in enumerate(dict.fromkeys(parts))}
        running = np.array([numbers[part] for part in parts])
        runs = {part: running == numbers[part] for part in numbers if part not in (PROLOGUE, EPILOGUE)}
        started = {part: np.cumsum(own) for part, own in runs.items()}
        return Occupancy(started, {part: started[part] - own for part, own in runs.items()})

    @staticmethod
    def covering(stages: Sequence[Occupancy]) -> Occupancy:
        """One with the moments of all these stages, so that a plan that fits it fits each of them."""
        started, finished = (
            {part: np.concatenate([each[part] for each in side]) for part in side[0]}
            for side in ([each.started for each in stages], [each.finished for each in stages])
        )
        return Occupancy(started, finished)

    def between(self, first: Part, last: Part) -> np.ndarray:
        """At each moment, the micro-batches that have started `first` and not finished `last`."""
        return self.started[first] - self.finished[last]

    def at_fullest(self, nbytes: Mapping[tuple[Part, Part], float]) -> dict[tuple[Part, Part], int]:
        """The micro-batches between each pair of parts when they take the most memory, if one takes `nbytes`."""
        counts = {span: self.between(*span) for span in nbytes}
        moment = np.argmax(sum(float(nbytes[span]) * own for span, own in counts.items()))
        return {span: int(own[moment]) for span, own in counts.items()}

    @functools.cached_property
    def held(self) -> float:
        """The most activations that the stage holds, in micro-batches. A chunk's are its share of one."""
        parts = sorted(self.started)
        first, last = ({part.chunk: part for part in order} for order in (reversed(parts), parts))
        return float(np.mean([self.between(first[chunk], last[chunk]) for chunk in last], axis=0).max())

    @property
    def in_flight(self) -> int:
        return math.ceil(self.held)


ONE_AT_A_TIME = Occupancy.of([FORWARD])
