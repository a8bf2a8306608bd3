"""The trade-off between the time and the memory of one sharding plan, as it rematerializes more and more."""

import bisect
import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from ...ir.views import bases
from ...sharding.layout import Recompute
from ...sharding.plan import ShardingPlan
from ..cost.cost_model import CostModel
from .fitted_plan import FittedPlan
from .remat_plan import rematerialized_plan
from .remat_policy import RematCandidate, remat_candidates

_GUESSES = 4
"""The interpolated guesses before bisection. Where the peak lies elsewhere, steps save less than expected."""

NEGLIGIBLE = 0.003
"""A share of a step's time, or of the target, that isn't worth another try."""

_NEEDED_AGAIN = 0.6
"""A low estimate of the share of a mode's nodes that do run again. A layer's last matmul needn't."""


class Candidate(NamedTuple):
    """A plan that is expected to fit. `make` builds and checks it, which takes a while."""

    seconds: float
    make: Callable[[], FittedPlan | None]


class TradeOffCurve:
    """The plans that rematerialize one activation after another."""

    def __init__(self, base: FittedPlan, model: CostModel) -> None:
        self.base, self._model = base, model
        self._plan = functools.cache(
            lambda count: rematerializing(base, self.remat_candidates[:count]) if count else base
        )
        self._failed_at = -math.inf

    @property
    def fastest(self) -> FittedPlan:
        return self.base

    @functools.cached_property
    def remat_candidates(self) -> list[RematCandidate]:
        return remat_candidates(self.base, self.base.peak_memory, self._model)

    @functools.cached_property
    def min_memory(self) -> FittedPlan:
        counts = sorted({len(self.remat_candidates) * quarters // 4 for quarters in (0, 3, 4)})
        return min(map(self._plan, counts), key=lambda plan: plan.peak_bytes)

    def candidate(self, target: float) -> tuple[Candidate | None, float]:
        """The plan with the least rematerialization that fits, and its marginal cost in seconds per byte."""
        if target <= self._failed_at or _state_bytes(self.base) > target:
            return None, math.inf
        if (excess := self.base.peak_bytes - target) <= 0:
            return Candidate(self.base.seconds, lambda: self.base), 0.0
        savings = [remat.nbytes for remat in self.remat_candidates]
        expected = bisect.bisect_left(_running(savings), excess)
        if expected > len(savings):
            return None, math.inf

        def make() -> FittedPlan | None:
            if (plan := first_fitting(savings, self._plan, target, expected)) is None:
                self._failed_at = target
            return plan

        remats = self.remat_candidates[:expected]
        return Candidate(self.base.seconds + sum(remat.seconds for remat in remats), make), remats[-1].price


class ModeCurve:
    """The plans that rematerialize as a framework does: all layers alike, in one of a few modes."""

    def __init__(self, base: FittedPlan, model: CostModel, modes: dict[Recompute, tuple[int, ...]]) -> None:
        """`modes` has the nodes that each mode recomputes, the fewest first."""
        self.base, self._model, self._modes = base, model, modes
        self._plans: dict[Recompute, FittedPlan] = {}

    @property
    def fastest(self) -> FittedPlan:
        return self._plan(next(iter(self._modes)))

    @property
    def min_memory(self) -> FittedPlan:
        return self._plan(next(reversed(self._modes)))

    def candidate(self, target: float) -> tuple[Candidate | None, float]:
        """The first mode that may fit. It has no marginal cost, since no other may stand in for it."""
        is_hopeless = _state_bytes(self.base) > target
        modes = [] if is_hopeless else [mode for mode in self._modes if self._least_bytes(mode) <= target]
        if not modes:
            return None, math.inf
        plans = (plan for plan in map(self._plan, modes) if plan.peak_bytes <= target)
        graph, strategies = self.base.graph, self.base.strategies
        again = sum(
            self._model.seconds(graph.nodes[each], strategies[each]) for each in self._modes[modes[0]]
        )
        return Candidate(self.base.seconds + _NEEDED_AGAIN * again, functools.partial(next, plans, None)), 0.0

    def _least_bytes(self, mode: Recompute) -> int:
        """The peak without the activations that the mode drops, and without room to recompute them."""
        if mode in self._plans:
            return self._plans[mode].peak_bytes
        graph, memory = self.base.graph, self.base.peak_memory
        dropped, base_of = (
            {value for each in self._modes[mode] for value in graph.nodes[each].outputs},
            bases(graph),
        )
        saved = (nbytes for value, nbytes in memory.saved().items() if base_of.get(value, value) in dropped)
        return memory.peak_bytes - sum(saved)

    def _plan(self, mode: Recompute) -> FittedPlan:
        if mode not in self._plans:
            self._plans[mode] = self._in_mode(mode)
        return self._plans[mode]

    def _in_mode(self, mode: Recompute) -> FittedPlan:
        if not (indices := self._modes[mode]):
            return self.base.annotated(recompute=mode)
        plan = FittedPlan.of(rematerialized_plan(self.base, indices), recomputed=indices, recompute=mode)
        seconds = sum(map(CostModel(plan.graph, plan.cluster).event_seconds, plan.peak_memory.events))
        return plan.annotated(seconds=max(seconds, self.base.seconds))


Curve = TradeOffCurve | ModeCurve


def _state_bytes(plan: ShardingPlan) -> int:
    state = zip(plan.graph.state, plan.state_shardings, strict=True)
    return sum(sharding.most_bytes(value.type) for value, sharding in state)


def rematerializing(plan: ShardingPlan, remats: Sequence[RematCandidate]) -> FittedPlan:
    indices = tuple(sorted(index for remat in remats for index in remat.indices))
    return FittedPlan.of(
        rematerialized_plan(plan, indices),
        recomputed=indices,
        seconds=plan.seconds + sum(remat.seconds for remat in remats),
        held_bytes=plan.held_bytes - sum(remat.nbytes for remat in remats),
    )


def _running(savings: Sequence[int]) -> list[int]:
    """The running maximum of the cumulative savings, from 0 steps on."""
    return list(itertools.accumulate(itertools.accumulate(savings, initial=0), max))


def first_fitting(
    savings: Sequence[int], plan_after: Callable[[int], FittedPlan], target: float, count: int
) -> FittedPlan | None:
    """The plan after the fewest steps that reach the target, trying `count` first. `savings` are only estimates."""
    saved, too_few, enough, found = _running(savings), 0, len(savings) + 1, None
    for tries in itertools.count(1):
        plan = plan_after(count)
        if (excess := plan.peak_bytes - target) <= 0:
            enough, found = count, plan
        else:
            too_few = count
        if enough - too_few <= 1 or (found and found.peak_bytes >= target * (1 - NEGLIGIBLE)):
            break
        count = bisect.bisect_left(saved, saved[count] + excess * (1 if found else 4 ** (tries - 1)))
        if count >= enough and excess <= 0:
            break
        if found and not (too_few < count < enough and tries < _GUESSES):
            count = (too_few + enough) // 2
        elif not found:
            count = min(max(count, too_few + 1), len(savings)) if tries < _GUESSES else len(savings)
    return found
