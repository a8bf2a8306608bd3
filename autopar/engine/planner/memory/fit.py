"""The fastest plan that fits in a device's memory, or else the least memory that a plan needs."""

import contextlib
import functools
import time
from collections.abc import Callable, Hashable, Sequence

from ...ir.graph import Graph
from ...sharding.cluster import Cluster
from ...sharding.mesh_candidates import FREE_AXES
from ...sharding.sharding import Sharding
from ...util.gc import collector_paused
from ..search.presets import STRATEGIES, StrategyError
from ..search.search import Search
from .fitted_plan import DoesNotFit, FittedPlan
from .lagrangian import MultiplierSearch

_MODEL_ERROR = 1.1
"""A plan that is predicted to exceed the limit by more than this isn't measured to make sure."""

_HEADROOM = 1.005
"""For the holes in an arena, so that the first plan to be measured usually fits."""

_MOST_CORRECTIONS = 4

_Given = tuple[Sharding | None, ...] | None


@functools.lru_cache(maxsize=1)
def _problem(
    graph: Graph, devices: int, cluster: Cluster, inputs: _Given, state: _Given
) -> tuple[Callable[[str], MultiplierSearch], dict[Hashable, int]]:
    """The MultiplierSearch of each strategy, and the bytes of the plans that have been measured.

    The hand-made plans that are shown beside a plan are for the same graph, so they reuse both.
    """
    search = Search(graph, devices, cluster, inputs, state)
    whole = tuple(place for place in range(len(graph.inputs)) if not (inputs and inputs[place]))
    return functools.cache(lambda strategy: MultiplierSearch(search, strategy, whole)), {}


@collector_paused
def fit(
    graph: Graph,
    devices: int,
    cluster: Cluster | None = None,
    input_shardings: Sequence[Sharding | None] | None = None,
    state_shardings: Sequence[Sharding | None] | None = None,
    strategy: str = "auto",
    limit: int | None = None,
    measure: Callable[[FittedPlan], int] | None = None,
    is_baseline: bool = False,
) -> FittedPlan:
    """As `search`, within `limit` bytes a device. Raises DoesNotFit.

    `measure` gives what a plan really needs, and has the last word. Without it the prediction does.
    A plan that `is_baseline`, and so only for comparison, gets no bound of its own for the limit; and if its state
    alone exceeds that, it fails at once, with the fastest plan in place of the leanest.
    """
    start = time.perf_counter()
    given = (tuple(each) if each and any(each) else None for each in (input_shardings, state_shardings))
    pricing, measured = _problem(graph, devices, cluster or Cluster(), *given)
    own = pricing(strategy)

    @functools.cache
    def finished(plan: FittedPlan) -> FittedPlan:
        nonlocal start
        spent, key = time.perf_counter() - start, (plan.seconds, plan.held_bytes, plan.recomputed)
        lowered_bytes = measured.get(key) if is_baseline else None
        if measure and limit:
            lowered_bytes = measured[key] = measure(plan)
        start = time.perf_counter() - spent  # Lowering is no part of the search.
        findings = {"lower_bound": own.fastest.lower_bound, "search_seconds": spent, "memory_price": 0.0}
        return plan.but(**findings, memory_limit=limit, lowered_bytes=lowered_bytes)

    if limit is None:
        return finished(own.fastest)
    if is_baseline and own.least_state > limit:
        raise DoesNotFit(finished(own.fastest))
    reach = limit * _MODEL_ERROR if measure else limit
    is_hopeful = _all_bytes(graph) <= limit or own.fastest.peak_bytes <= reach
    if is_hopeful and finished(own.fastest).peak_bytes <= limit:
        return finished(own.fastest)

    def leanest(each: MultiplierSearch) -> list[FittedPlan]:
        """Those worth measuring, the fastest first.

        They don't depend on the limit, so the least of them is there again when it is given as the limit.
        """
        plans = sorted(each.leanest(), key=lambda plan: plan.seconds)
        most = max(reach, min(plan.peak_bytes for plan in plans))
        return [plan for plan in plans if plan.peak_bytes <= most]

    def first_fitting(plans: list[FittedPlan], best: FittedPlan | None) -> FittedPlan | None:
        faster = (plan for plan in plans if best is None or plan.seconds < best.seconds)
        return next((plan for plan in faster if finished(plan).peak_bytes <= limit), best)

    def within(each: MultiplierSearch, target: float, best: FittedPlan | None) -> FittedPlan | None:
        """Its fastest plan that fits, if that beats `best`. Where the prediction was too low, it aims lower."""
        for attempt in range(_MOST_CORRECTIONS):
            plan = each.best(target, best)
            if plan is None or plan is best:
                return first_fitting(leanest(each), best) if attempt else best
            if (excess := finished(plan).peak_bytes - limit) <= 0:
                return plan
            target = plan.peak_bytes - excess * 2**attempt
        return best

    # A price for what is held misses plans whose peak is a passing one, and a hand-made plan may be among them.
    entrants = [own]
    if strategy == "auto" and devices > 1 and len(own.fastest.mesh.shape) <= FREE_AXES:
        for name in STRATEGIES[1:]:
            with contextlib.suppress(StrategyError):
                entrants.append(pricing(name))
    best = within(own, limit / _HEADROOM if measure else limit, None)
    for rival in entrants[1:]:
        best = within(rival, limit, best)

    if (best := best or first_fitting(leanest(own), None)) is None:
        raise DoesNotFit(min(map(finished, leanest(own)), key=lambda plan: plan.peak_bytes))
    if is_baseline:
        return finished(best)
    bound = own.lower_bound(max(limit, best.peak_bytes))
    return finished(best).but(lower_bound=bound, search_seconds=time.perf_counter() - start)


def _all_bytes(graph: Graph) -> int:
    return sum(value.type.nbytes for value in (*graph.inputs, *graph.state, *graph.producers))
