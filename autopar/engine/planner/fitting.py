"""The fastest plan that fits in a device's memory.

Memory can be bought in two ways: the search shards more when bytes have a price, and any of its plans can
recompute. The best mix is near the price at which both cost the same for a byte.
"""

import bisect
import functools
import itertools
import math
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from ..ir.graph import Graph
from .checkpoints import Drop, drops
from .cluster import Cluster
from .costs import CostModel
from .fitted import DoesNotFit, FittedPlan
from .layout import Layout
from .mixing import Mixtures
from .plan import Plan
from .recomputation import recomputing
from .search import Search

__all__ = ["DoesNotFit", "FittedPlan", "fit"]

_PRICES = (1.0, 30.0, 1e4)
"""Those tried until some plan fits. At 1, the memory of the fastest plan is worth as much as its time."""

_MOST_SOLVES = 4
"""Between two prices that bracket the limit."""

_CLOSE_ENOUGH = 1.005
_MODEL_ERROR = 1.15
"""A plan that is predicted to exceed the limit by more than this isn't lowered to make sure."""

_MOST_LOWERINGS = 4

# The hand-made plans that are shown beside a plan are for the same graph, so they reuse its tables.
_search = functools.lru_cache(maxsize=1)(Search)


def fit(
    graph: Graph,
    devices: int,
    cluster: Cluster | None = None,
    input_layouts: Sequence[Layout | None] | None = None,
    state_layouts: Sequence[Layout | None] | None = None,
    strategy: str = "auto",
    limit: int | None = None,
    measure: Callable[[FittedPlan], int] | None = None,
) -> FittedPlan:
    """As `search`, within `limit` bytes a device. Raises DoesNotFit.

    `measure` gives what a plan really needs, and has the last word. Without it the prediction does.
    """
    start = time.perf_counter()
    given = (tuple(each) if each and any(each) else None for each in (input_layouts, state_layouts))
    whole = tuple(place for place in range(len(graph.inputs)) if not (input_layouts and input_layouts[place]))
    fitting = _Fitting(_search(graph, devices, cluster or Cluster(), *given), strategy, whole)
    fastest = fitting.family(0.0).plan(0)
    measuring = 0.0

    def finished(plan: FittedPlan, lowered_bytes: int | None = None) -> FittedPlan:
        found = replace(
            plan,
            memory_price=0.0,
            lower_bound=fastest.lower_bound,
            search_seconds=time.perf_counter() - start - measuring,
            memory_limit=limit,
            lowered_bytes=lowered_bytes,
        )
        if "footprint" in vars(plan):
            vars(found)["footprint"] = plan.footprint
        return found

    @functools.cache
    def measured(plan: FittedPlan) -> FittedPlan:
        nonlocal measuring
        began, lowered_bytes = time.perf_counter(), measure(plan) if measure else None
        measuring += time.perf_counter() - began
        return finished(plan, lowered_bytes)

    if limit is None:
        return finished(fastest)
    error = _MODEL_ERROR if measure else 1.0
    target = float(limit)
    is_near = _all_bytes(graph) <= limit or fastest.peak_bytes <= limit * error
    plan = fastest if is_near else fitting.best(target)
    for attempt in range(_MOST_LOWERINGS):
        if plan is None:
            break
        if (excess := measured(plan).peak_bytes - limit) <= 0:
            return measured(plan)
        target = plan.peak_bytes - excess * 2**attempt
        plan = fitting.best(target)

    # These don't depend on the limit, so the least of them is there again when it is given as the limit.
    leanest = sorted((family.leanest for family in fitting.ladder()), key=lambda plan: plan.seconds)
    reach = max(limit * error, min(plan.peak_bytes for plan in leanest))
    leanest = [plan for plan in leanest if plan.peak_bytes <= reach]
    for plan in leanest:
        if measured(plan).peak_bytes <= limit:
            return measured(plan)
    raise DoesNotFit(min(map(measured, leanest), key=lambda plan: plan.peak_bytes))


def _all_bytes(graph: Graph) -> int:
    return sum(value.type.nbytes for value in (*graph.inputs, *graph.state, *graph.producers))


class _Family:
    """A plan of the search's, with more and more recomputation."""

    def __init__(self, base: Plan, model: Callable[[], CostModel]) -> None:
        self.base, self._model = base, model
        self.plan = functools.cache(self._plan)

    @functools.cached_property
    def drops(self) -> list[Drop]:
        return drops(self.base, self.plan(0).footprint, self._model())

    @functools.cached_property
    def leanest(self) -> FittedPlan:
        counts = sorted({len(self.drops) * quarters // 4 for quarters in (0, 3, 4)})
        return min(map(self.plan, counts), key=lambda plan: plan.peak_bytes)

    def fitting(self, target: float) -> tuple[FittedPlan | None, float]:
        """Its plan with the least recomputation that fits, and the price of the last byte that this saves."""
        if self.plan(0).peak_bytes <= target:
            return self.plan(0), 0.0
        count = _fewest([drop.nbytes for drop in self.drops], self.plan, target)
        return (None, math.inf) if count is None else (self.plan(count), self.drops[count - 1].price)

    def _plan(self, count: int) -> FittedPlan:
        return _dropping(self.base, self.drops[:count] if count else ())


def _dropping(plan: Plan, dropped: Sequence[Drop]) -> FittedPlan:
    places = tuple(sorted(place for drop in dropped for place in drop.places))
    return FittedPlan.of(
        recomputing(plan, places),
        original=plan.graph,
        recomputed=places,
        seconds=plan.seconds + sum(drop.seconds for drop in dropped),
        held_bytes=plan.held_bytes - sum(drop.nbytes for drop in dropped),
    )


def _fewest(savings: Sequence[int], plan: Callable[[int], FittedPlan], target: float) -> int | None:
    """How many of the steps, each of which is expected to save so many bytes, it takes to reach the target."""
    saved = list(itertools.accumulate(itertools.accumulate(savings, initial=0), max))
    count, too_few, enough, boldness = 0, 0, None, 1
    while True:
        excess = plan(count).peak_bytes - target
        if excess <= 0:
            enough = count
        else:
            too_few = count
        if enough is None and count == len(savings):
            return None
        count = min(
            max(bisect.bisect_left(saved, saved[count] + excess * boldness), too_few + 1), len(savings)
        )
        if enough is not None and count >= enough:
            if excess <= 0 or enough - too_few == 1:
                return enough
            count = (too_few + enough) // 2
        boldness *= 2 if boldness > 1 or too_few else 1


class _Fitting:
    def __init__(self, search: Search, strategy: str, whole_inputs: tuple[int, ...]) -> None:
        self._search, self._strategy, self._whole_inputs = search, strategy, whole_inputs
        self._model = functools.cache(lambda: CostModel(search.graph, search.cluster))
        self._families: dict[float, _Family] = {}

    def family(self, price: float) -> _Family:
        if price not in self._families:
            plan = FittedPlan.of(self._search.solve(price, self._strategy), whole_inputs=self._whole_inputs)
            same = (each for each in self._families.values() if _are_alike(each.base, plan))
            self._families[price] = next(same, None) or _Family(plan, self._model)
        return self._families[price]

    def ladder(self) -> list[_Family]:
        return list(dict.fromkeys(map(self.family, (0.0, *self._rising_prices()))))

    def best(self, target: float) -> FittedPlan | None:
        """The fastest plan that is predicted to need no more than `target`, if one is found."""
        found: list[FittedPlan] = []

        def asks_more(family: _Family, price: float) -> float | None:
            """The price of its recomputation, if that is dearer than sharding is at `price`."""
            plan, own_price = family.fitting(target)
            found.extend([plan] if plan else [])
            return own_price if own_price > price else None

        fast, lean, price = self.family(0.0), None, 0.0
        asked = asks_more(fast, price)
        for ceiling in self._rising_prices():
            if asked is None:
                break
            price = min(asked, ceiling)
            if (asked := asks_more(family := self.family(price), price)) is None:
                lean = family
            else:
                fast = family

        for _ in range(_MOST_SOLVES):
            if lean is None or (saved := fast.base.held_bytes - lean.base.held_bytes) <= 0:
                break
            price = max(lean.base.seconds - fast.base.seconds, 0) / saved
            family = self.family(price)
            cost, line = (each.base.seconds + price * each.base.held_bytes for each in (family, fast))
            is_fast = asks_more(family, price) is not None
            if line - cost <= fast.base.seconds * (_CLOSE_ENOUGH - 1):
                break
            fast, lean = (family, lean) if is_fast else (fast, family)
        if lean and lean is not fast and (mixture := _mixture(fast, lean, price, target)):
            found.append(mixture)
        return min(found, key=lambda plan: (plan.seconds, len(plan.recomputed)), default=None)

    def _rising_prices(self) -> Iterator[float]:
        fastest = self.family(0.0).base
        if self._search.devices > 1:
            yield from (times * fastest.seconds / max(fastest.held_bytes, 1) for times in _PRICES)


def _are_alike(one: Plan, other: Plan) -> bool:
    return (one.mesh, one.held_bytes, one.state_layouts, one.strategies, one.stops) == (
        (other.mesh, other.held_bytes, other.state_layouts, other.strategies, other.stops)
    )


def _mixture(fast: _Family, lean: _Family, price: float, target: float) -> FittedPlan | None:
    """All that is worth recomputing at `price` is, and as few layers as will do take the lean plan."""
    if fast.base.mesh != lean.base.mesh:
        return None
    mixtures, dropped = Mixtures(fast.base, lean.base), [drop for drop in fast.drops if drop.price <= price]
    plan = functools.cache(lambda count: _dropping(mixtures.plan(count), dropped))
    count = _fewest(mixtures.savings, plan, target)
    return None if count is None else plan(count)
