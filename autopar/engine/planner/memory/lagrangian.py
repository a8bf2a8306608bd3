"""Lagrangian relaxation of the memory limit (Everett, "Generalized Lagrange Multiplier Method", 1963).

The multiplier, `price`, is in seconds per byte. Memory is saved in two ways: the search shards more as the price
rises, and any of its plans can rematerialize. The best mix is near the price at which both have the same marginal
cost.
"""

import bisect
import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from ...sharding.plan import ShardingPlan
from ...sharding.sharding import Mesh
from ..cost.cost_model import CostModel
from ..search.search import Search
from .fitted_plan import FittedPlan
from .interpolate import Interpolation
from .lower_bound import bound_within
from .remat_plan import rematerialized_plan
from .remat_policy import RematCandidate, remat_candidates

_PRICES = (1.0, 30.0, 1e4)
"""The multipliers tried until some plan fits. At 1, the fastest plan's memory costs as much as its time."""

_MOST_SOLVES = 4
"""The most solves between two multipliers that bracket the limit."""

_GUESSES = 4
"""The interpolated guesses before bisection. Where the peak lies elsewhere, steps save less than expected."""

_NEGLIGIBLE = 0.003
"""A share of a step's time, or of the target, that isn't worth another try."""


class _Candidate(NamedTuple):
    """A plan that is expected to fit. `make` builds and checks it, which takes a while."""

    seconds: float
    make: Callable[[], FittedPlan | None]


class _TradeOffCurve:
    """The trade-off between time and memory of one sharding plan, as it rematerializes more and more."""

    def __init__(self, base: FittedPlan, model: CostModel) -> None:
        self.base, self._model = base, model
        self._plan = functools.cache(
            lambda count: _rematerializing(base, self.remat_candidates[:count]) if count else base
        )
        self._failed_at = -math.inf

    @functools.cached_property
    def remat_candidates(self) -> list[RematCandidate]:
        return remat_candidates(self.base, self.base.peak_memory, self._model)

    @functools.cached_property
    def min_memory(self) -> FittedPlan:
        counts = sorted({len(self.remat_candidates) * quarters // 4 for quarters in (0, 3, 4)})
        return min(map(self._plan, counts), key=lambda plan: plan.peak_bytes)

    def candidate(self, target: float) -> tuple[_Candidate | None, float]:
        """The plan with the least rematerialization that fits, and its marginal cost in seconds per byte."""
        state = zip(self.base.graph.state, self.base.state_shardings, strict=True)
        if (
            target <= self._failed_at
            or sum(sharding.most_bytes(value.type) for value, sharding in state) > target
        ):
            return None, math.inf
        if (excess := self.base.peak_bytes - target) <= 0:
            return _Candidate(self.base.seconds, lambda: self.base), 0.0
        savings = [remat.nbytes for remat in self.remat_candidates]
        expected = bisect.bisect_left(_running(savings), excess)
        if expected > len(savings):
            return None, math.inf

        def make() -> FittedPlan | None:
            if (plan := _first_fitting(savings, self._plan, target, expected)) is None:
                self._failed_at = target
            return plan

        remats = self.remat_candidates[:expected]
        return _Candidate(self.base.seconds + sum(remat.seconds for remat in remats), make), remats[-1].price


class MultiplierSearch:
    """The search for the multiplier, under one strategy. It caches each solve, so another target costs little."""

    def __init__(self, search: Search, strategy: str, whole_inputs: tuple[int, ...]) -> None:
        self._search, self._strategy, self._whole_inputs = search, strategy, whole_inputs
        self._curves: dict[tuple[float, Mesh | None], _TradeOffCurve] = {}
        self.fastest = self._curve(0.0).base
        self.least_state = search.least_state(strategy)

    def min_memory(self) -> list[FittedPlan]:
        """The minimum-memory plan at each of a few multipliers, which don't depend on any target."""
        return [curve.min_memory for curve in dict.fromkeys(map(self._curve, (0.0, *self._rising_prices())))]

    def lower_bound(self, limit: int) -> float:
        """A lower bound on the seconds of the plans that are predicted to fit."""
        if self._search.devices == 1 or not self._search.graph.has_backward_pass:
            return self.fastest.lower_bound
        known = [curve.base for curve in self._curves.values()]
        return bound_within(limit, self._search, self._strategy, known)

    def best(self, target: float, incumbent: FittedPlan | None = None) -> FittedPlan | None:
        """The fastest plan within `target` bytes. The `incumbent` is known to fit, and wins unless one is faster."""
        if self.least_state > target or (incumbent and incumbent.seconds <= self.fastest.seconds):
            return incumbent
        best, too_slow = incumbent, incumbent.seconds if incumbent else math.inf
        for _ in range(1 + len(_PRICES)):
            candidates = [
                candidate for candidate in self._candidates(target, too_slow) if candidate.seconds < too_slow
            ]
            for candidate in sorted(candidates, key=lambda candidate: candidate.seconds):
                if best and candidate.seconds >= best.seconds:
                    break
                if (plan := candidate.make()) and not (best and best.seconds <= plan.seconds):
                    best = plan
            if (
                best is not incumbent or not candidates
            ):  # Otherwise every candidate failed, which raises the price.
                break
        return best

    def _candidates(self, target: float, too_slow: float) -> list[_Candidate]:
        candidates: dict[_TradeOffCurve, _Candidate] = {}

        def price_above(curve: _TradeOffCurve, price: float) -> float | None:
            """The marginal cost of the curve's rematerialization, if it exceeds `price`."""
            candidate, own_price = curve.candidate(target) if curve.base.seconds < too_slow else (None, 0.0)
            candidates.update({curve: candidate} if candidate else {})
            return own_price if own_price > price else None

        fast, small, price = self._curve(0.0), None, 0.0
        marginal, negligible = price_above(fast, price), _NEGLIGIBLE * fast.base.seconds
        if candidates and candidates[fast].seconds <= fast.base.seconds + negligible:
            return [candidates[fast]]
        for ceiling in self._rising_prices():
            if marginal is None:
                break
            price = min(marginal, ceiling)
            if (marginal := price_above(curve := self._curve(price), price)) is None:
                small = curve
            else:
                fast = curve

        for _ in range(_MOST_SOLVES):
            if (
                small is None
                or fast.base.seconds >= too_slow
                or (saved := fast.base.held_bytes - small.base.held_bytes) <= 0
            ):
                return list(candidates.values())
            # Try the price where the two plans' lines cross. If no plan is cheaper there, none lies between.
            price = max(small.base.seconds - fast.base.seconds, 0) / saved
            curve = self._curve(price)
            cost, line = (each.base.seconds + price * each.base.held_bytes for each in (curve, fast))
            if line - cost <= negligible:
                break
            fast, small = (curve, small) if price_above(curve, price) else (fast, curve)
        return (
            [*candidates.values(), *self._mixtures(fast, small, target)]
            if small
            else list(candidates.values())
        )

    def _mixtures(self, fast: _TradeOffCurve, small: _TradeOffCurve, target: float) -> Iterator[_Candidate]:
        """Interpolated candidates. Only plans on one mesh mix, so each is solved again at the other's price."""
        if fast.base.mesh == small.base.mesh:
            yield from _mixture(fast, small, target)
        else:
            yield from _mixture(fast, self._curve(small.base.memory_price, fast.base.mesh), target)
            yield from _mixture(self._curve(fast.base.memory_price, small.base.mesh), small, target)

    def _curve(self, price: float, mesh: Mesh | None = None) -> _TradeOffCurve:
        if (price, mesh) not in self._curves:
            found = self._search.solve(price, self._strategy, mesh)
            plan = FittedPlan.of(found, whole_inputs=self._whole_inputs)
            same = (each for each in self._curves.values() if each.base.shardings == plan.shardings)
            self._curves[price, mesh] = next(same, None) or _TradeOffCurve(plan, self._search.model)
        return self._curves[price, mesh]

    def _rising_prices(self) -> Iterator[float]:
        if self._search.devices > 1:
            yield from (times * self.fastest.seconds / max(self.fastest.held_bytes, 1) for times in _PRICES)


def _mixture(fast: _TradeOffCurve, small: _TradeOffCurve, target: float) -> Iterator[_Candidate]:
    """The candidate that rematerializes what is cheaper than sharding, and takes the fewest layers from `small`."""
    if (saved := fast.base.peak_bytes - small.base.peak_bytes) <= 0:
        return
    price = (small.base.seconds - fast.base.seconds) / saved
    remats = [remat for remat in fast.remat_candidates if remat.price <= price]
    excess = fast.base.peak_bytes - sum(remat.nbytes for remat in remats) - target

    def make() -> FittedPlan | None:
        mixtures = Interpolation(fast.base, small.base)
        expected = math.ceil(len(mixtures.savings) * excess / saved)
        return _first_fitting(
            mixtures.savings, lambda count: _rematerializing(mixtures.plan(count), remats), target, expected
        )

    if 0 < excess < saved:
        yield _Candidate(fast.base.seconds + sum(remat.seconds for remat in remats) + price * excess, make)


def _rematerializing(plan: ShardingPlan, remats: Sequence[RematCandidate]) -> FittedPlan:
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


def _first_fitting(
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
        if enough - too_few <= 1 or (found and found.peak_bytes >= target * (1 - _NEGLIGIBLE)):
            break
        count = bisect.bisect_left(saved, saved[count] + excess * (1 if found else 4 ** (tries - 1)))
        if count >= enough and excess <= 0:
            break
        if found and not (too_few < count < enough and tries < _GUESSES):
            count = (too_few + enough) // 2
        elif not found:
            count = min(max(count, too_few + 1), len(savings)) if tries < _GUESSES else len(savings)
    return found
