"""The fastest plan that is predicted to need no more than so many bytes.

Memory can be bought in two ways: the search shards more when bytes have a price, and any of its plans can
recompute. The best mix is near the price at which both cost the same for a byte.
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
from .remat_policy import RematCandidate, drops

_PRICES = (1.0, 30.0, 1e4)
"""Those tried until some plan fits. At 1, the memory of the fastest plan is worth as much as its time."""

_MOST_SOLVES = 4
"""Between two prices that bracket the limit."""

_GUESSES = 4
"""Then it bisects: where the peak lies elsewhere, steps don't save what they are expected to."""

_NEGLIGIBLE = 0.003
"""A share of a step's time, or of the target, that isn't worth another try."""


class _Candidate(NamedTuple):
    """A plan that is expected to fit. It takes a while to make one and to make sure."""

    seconds: float
    make: Callable[[], FittedPlan | None]


class _TradeOffCurve:
    """A plan of the search's, with more and more recomputation."""

    def __init__(self, base: FittedPlan, model: CostModel) -> None:
        self.base, self._model = base, model
        self._plan = functools.cache(lambda count: _dropping(base, self.drops[:count]) if count else base)
        self._failed_at = -math.inf

    @functools.cached_property
    def drops(self) -> list[RematCandidate]:
        return drops(self.base, self.base.peak_memory, self._model)

    @functools.cached_property
    def leanest(self) -> FittedPlan:
        counts = sorted({len(self.drops) * quarters // 4 for quarters in (0, 3, 4)})
        return min(map(self._plan, counts), key=lambda plan: plan.peak_bytes)

    def offer(self, target: float) -> tuple[_Candidate | None, float]:
        """Its plan with the least recomputation that fits, and the price of the last byte that this saves."""
        state = zip(self.base.graph.state, self.base.state_shardings, strict=True)
        if (
            target <= self._failed_at
            or sum(sharding.most_bytes(value.type) for value, sharding in state) > target
        ):
            return None, math.inf
        if (excess := self.base.peak_bytes - target) <= 0:
            return _Candidate(self.base.seconds, lambda: self.base), 0.0
        savings = [drop.nbytes for drop in self.drops]
        expected = bisect.bisect_left(_running(savings), excess)
        if expected > len(savings):
            return None, math.inf

        def make() -> FittedPlan | None:
            if (plan := _first_fitting(savings, self._plan, target, expected)) is None:
                self._failed_at = target
            return plan

        dropped = self.drops[:expected]
        return _Candidate(self.base.seconds + sum(drop.seconds for drop in dropped), make), dropped[-1].price


class MultiplierSearch:
    """For one strategy. It remembers each solve, so another target costs little."""

    def __init__(self, search: Search, strategy: str, whole_inputs: tuple[int, ...]) -> None:
        self._search, self._strategy, self._whole_inputs = search, strategy, whole_inputs
        self._families: dict[tuple[float, Mesh | None], _TradeOffCurve] = {}
        self.fastest = self._family(0.0).base
        self.least_state = search.least_state(strategy)

    def leanest(self) -> list[FittedPlan]:
        """The plan that needs the least memory at each of a few prices, which no target has a say in."""
        return [family.leanest for family in dict.fromkeys(map(self._family, (0.0, *self._rising_prices())))]

    def lower_bound(self, limit: int) -> float:
        """On the seconds of the plans that are predicted to fit."""
        if self._search.devices == 1 or not self._search.graph.has_backward_pass:
            return self.fastest.lower_bound
        known = [family.base for family in self._families.values()]
        return bound_within(limit, self._search, self._strategy, known)

    def best(self, target: float, rival: FittedPlan | None = None) -> FittedPlan | None:
        """`rival` is a plan that is known to fit, and is the answer unless a faster one is found."""
        if self.least_state > target or (rival and rival.seconds <= self.fastest.seconds):
            return rival
        best, too_slow = rival, rival.seconds if rival else math.inf
        for _ in range(1 + len(_PRICES)):
            offers = [offer for offer in self._offers(target, too_slow) if offer.seconds < too_slow]
            for offer in sorted(offers, key=lambda offer: offer.seconds):
                if best and offer.seconds >= best.seconds:
                    break
                if (plan := offer.make()) and not (best and best.seconds <= plan.seconds):
                    best = plan
            if (
                best is not rival or not offers
            ):  # Else every offer fell through, which sends the price higher.
                break
        return best

    def _offers(self, target: float, too_slow: float) -> list[_Candidate]:
        offers: dict[_TradeOffCurve, _Candidate] = {}

        def asks_more(family: _TradeOffCurve, price: float) -> float | None:
            """The price of its recomputation, if that is dearer than sharding is at `price`."""
            offer, own_price = family.offer(target) if family.base.seconds < too_slow else (None, 0.0)
            offers.update({family: offer} if offer else {})
            return own_price if own_price > price else None

        fast, lean, price = self._family(0.0), None, 0.0
        asked, negligible = asks_more(fast, price), _NEGLIGIBLE * fast.base.seconds
        if offers and offers[fast].seconds <= fast.base.seconds + negligible:
            return [offers[fast]]
        for ceiling in self._rising_prices():
            if asked is None:
                break
            price = min(asked, ceiling)
            if (asked := asks_more(family := self._family(price), price)) is None:
                lean = family
            else:
                fast = family

        for _ in range(_MOST_SOLVES):
            if (
                lean is None
                or fast.base.seconds >= too_slow
                or (saved := fast.base.held_bytes - lean.base.held_bytes) <= 0
            ):
                return list(offers.values())
            # Where the two plans' lines cross. If no other plan is cheaper there, none lies between them.
            price = max(lean.base.seconds - fast.base.seconds, 0) / saved
            family = self._family(price)
            cost, line = (each.base.seconds + price * each.base.held_bytes for each in (family, fast))
            if line - cost <= negligible:
                break
            fast, lean = (family, lean) if asks_more(family, price) else (fast, family)
        return [*offers.values(), *self._mixtures(fast, lean, target)] if lean else list(offers.values())

    def _mixtures(self, fast: _TradeOffCurve, lean: _TradeOffCurve, target: float) -> Iterator[_Candidate]:
        """Only plans on one mesh mix, so each meets the best at the other's price on its own."""
        if fast.base.mesh == lean.base.mesh:
            yield from _mixture(fast, lean, target)
        else:
            yield from _mixture(fast, self._family(lean.base.memory_price, fast.base.mesh), target)
            yield from _mixture(self._family(fast.base.memory_price, lean.base.mesh), lean, target)

    def _family(self, price: float, mesh: Mesh | None = None) -> _TradeOffCurve:
        if (price, mesh) not in self._families:
            found = self._search.solve(price, self._strategy, mesh)
            plan = FittedPlan.of(found, whole_inputs=self._whole_inputs)
            same = (each for each in self._families.values() if each.base.shardings == plan.shardings)
            self._families[price, mesh] = next(same, None) or _TradeOffCurve(plan, self._search.model)
        return self._families[price, mesh]

    def _rising_prices(self) -> Iterator[float]:
        if self._search.devices > 1:
            yield from (times * self.fastest.seconds / max(self.fastest.held_bytes, 1) for times in _PRICES)


def _mixture(fast: _TradeOffCurve, lean: _TradeOffCurve, target: float) -> Iterator[_Candidate]:
    """What is cheaper to recompute than to shard is recomputed, and as few layers as will do take the lean plan."""
    if (saved := fast.base.peak_bytes - lean.base.peak_bytes) <= 0:
        return
    price = (lean.base.seconds - fast.base.seconds) / saved
    dropped = [drop for drop in fast.drops if drop.price <= price]
    excess = fast.base.peak_bytes - sum(drop.nbytes for drop in dropped) - target

    def make() -> FittedPlan | None:
        mixtures = Interpolation(fast.base, lean.base)
        expected = math.ceil(len(mixtures.savings) * excess / saved)
        return _first_fitting(
            mixtures.savings, lambda count: _dropping(mixtures.plan(count), dropped), target, expected
        )

    if 0 < excess < saved:
        yield _Candidate(fast.base.seconds + sum(drop.seconds for drop in dropped) + price * excess, make)


def _dropping(plan: ShardingPlan, dropped: Sequence[RematCandidate]) -> FittedPlan:
    places = tuple(sorted(place for drop in dropped for place in drop.places))
    return FittedPlan.of(
        rematerialized_plan(plan, places),
        recomputed=places,
        seconds=plan.seconds + sum(drop.seconds for drop in dropped),
        held_bytes=plan.held_bytes - sum(drop.nbytes for drop in dropped),
    )


def _running(savings: Sequence[int]) -> list[int]:
    """The most that the first 0, 1, 2 and more of them save."""
    return list(itertools.accumulate(itertools.accumulate(savings, initial=0), max))


def _first_fitting(
    savings: Sequence[int], plan_after: Callable[[int], FittedPlan], target: float, count: int
) -> FittedPlan | None:
    """The plan after the fewest steps that reach the target, trying `count` first. Each should save so much."""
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
