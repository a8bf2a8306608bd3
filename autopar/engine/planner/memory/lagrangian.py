"""Lagrangian relaxation of the memory limit (Everett, "Generalized Lagrange Multiplier Method", 1963).

The multiplier, `price`, is in seconds per byte. Memory is saved in two ways: the search shards more as the price
rises, and any of its plans can rematerialize. The best mix is near the price at which both have the same marginal
cost.
"""

import math
from collections.abc import Callable, Iterator

from ...sharding.plan import ShardingPlan
from ...sharding.sharding import Mesh
from ..search.presets import SearchSpace
from ..search.search import Search
from .fitted_plan import FittedPlan
from .interpolate import Interpolation
from .trade_off import NEGLIGIBLE, Candidate, Curve, TradeOffCurve, first_fitting, rematerializing

_PRICES = (1.0, 30.0, 1e4)
"""The multipliers tried until some plan fits. At 1, the fastest plan's memory costs as much as its time."""

_MOST_SOLVES = 4
"""The most solves between two multipliers that bracket the limit."""


class MultiplierSearch:
    """The search for the multiplier, among all plans. It caches each solve, so another target costs little."""

    def __init__(self, search: Search, curve_of: Callable[[ShardingPlan], Curve]) -> None:
        self._search, self._curve_of = search, curve_of
        self._curves: dict[tuple[float, Mesh | None], Curve] = {}
        self.fastest = self._curve(0.0).fastest
        self.least_state = search.least_state()

    @property
    def known(self) -> list[FittedPlan]:
        """The sharding plans that were found, the fastest first."""
        return [curve.base for curve in self._curves.values()]

    def min_memory(self) -> list[FittedPlan]:
        """The minimum-memory plan at each of a few multipliers, which don't depend on any target."""
        return [curve.min_memory for curve in dict.fromkeys(map(self._curve, (0.0, *self._rising_prices())))]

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

    def _candidates(self, target: float, too_slow: float) -> list[Candidate]:
        candidates: dict[Curve, Candidate] = {}

        def price_above(curve: Curve, price: float) -> float | None:
            """The marginal cost of the curve's rematerialization, if it exceeds `price`."""
            candidate, own_price = curve.candidate(target) if curve.base.seconds < too_slow else (None, 0.0)
            candidates.update({curve: candidate} if candidate else {})
            return own_price if own_price > price else None

        fast, small, price = self._curve(0.0), None, 0.0
        marginal, negligible = price_above(fast, price), NEGLIGIBLE * fast.base.seconds
        if candidates and candidates[fast].seconds <= fast.fastest.seconds + negligible:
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

    def _mixtures(self, fast: Curve, small: Curve, target: float) -> Iterator[Candidate]:
        """Interpolated candidates. Only plans on one mesh mix, so each is solved again at the other's price."""
        if not isinstance(fast, TradeOffCurve):
            return
        if fast.base.mesh == small.base.mesh:
            yield from _mixture(fast, small, target)
        else:
            yield from _mixture(fast, self._curve(small.base.memory_price, fast.base.mesh), target)
            yield from _mixture(self._curve(fast.base.memory_price, small.base.mesh), small, target)

    def _curve(self, price: float, mesh: Mesh | None = None) -> Curve:
        if (price, mesh) not in self._curves:
            self._curves[price, mesh] = self._curve_of(self._search.solve(price, SearchSpace(), mesh))
        return self._curves[price, mesh]

    def _rising_prices(self) -> Iterator[float]:
        if self._search.devices > 1:
            yield from (times * self.fastest.seconds / max(self.fastest.held_bytes, 1) for times in _PRICES)


def _mixture(fast: Curve, small: Curve, target: float) -> Iterator[Candidate]:
    """The candidate that rematerializes what is cheaper than sharding, and takes the fewest layers from `small`."""
    if not isinstance(fast, TradeOffCurve) or (saved := fast.base.peak_bytes - small.base.peak_bytes) <= 0:
        return
    price = (small.base.seconds - fast.base.seconds) / saved
    remats = [remat for remat in fast.remat_candidates if remat.price <= price]
    excess = fast.base.peak_bytes - sum(remat.nbytes for remat in remats) - target

    def make() -> FittedPlan | None:
        mixtures = Interpolation(fast.base, small.base)
        expected = math.ceil(len(mixtures.savings) * excess / saved)
        return first_fitting(
            mixtures.savings, lambda count: rematerializing(mixtures.plan(count), remats), target, expected
        )

    if 0 < excess < saved:
        yield Candidate(fast.base.seconds + sum(remat.seconds for remat in remats) + price * excess, make)
