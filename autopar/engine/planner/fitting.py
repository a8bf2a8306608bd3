"""The fastest plan that fits in a device's memory, or else the least memory that a plan needs."""

import contextlib
import functools
import time
from collections.abc import Callable, Sequence

from ..collector import collector_paused
from ..ir.graph import Graph
from .cluster import Cluster
from .fitted import DoesNotFit, FittedPlan
from .hand_made import STRATEGIES, StrategyError
from .layout import Layout
from .meshes import FREE_AXES
from .pricing import Pricing
from .search import Search

__all__ = ["DoesNotFit", "FittedPlan", "fit"]

_MODEL_ERROR = 1.15
"""A plan that is predicted to exceed the limit by more than this isn't measured to make sure."""

_HEADROOM = 1.005
"""For the holes in an arena, so that the first plan to be measured usually fits."""

_MOST_CORRECTIONS = 4

_Given = tuple[Layout | None, ...] | None


@functools.lru_cache(maxsize=1)
def _pricings(
    graph: Graph, devices: int, cluster: Cluster, inputs: _Given, state: _Given
) -> Callable[[str], Pricing]:
    """By strategy. The hand-made plans that are shown beside a plan are for the same graph, so they reuse all."""
    search = Search(graph, devices, cluster, inputs, state)
    whole = tuple(place for place in range(len(graph.inputs)) if not (inputs and inputs[place]))
    return functools.cache(lambda strategy: Pricing(search, strategy, whole))


@collector_paused
def fit(
    graph: Graph,
    devices: int,
    cluster: Cluster | None = None,
    input_layouts: Sequence[Layout | None] | None = None,
    state_layouts: Sequence[Layout | None] | None = None,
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
    given = (tuple(each) if each and any(each) else None for each in (input_layouts, state_layouts))
    pricing = _pricings(graph, devices, cluster or Cluster(), *given)
    fastest = pricing(strategy).fastest
    has_rivals = strategy == "auto" and devices > 1 and len(fastest.mesh.shape) <= FREE_AXES

    def best(target: float) -> FittedPlan | None:
        plan = pricing(strategy).best(target)
        for name in STRATEGIES[1:] if has_rivals else ():
            with contextlib.suppress(StrategyError):
                if plan and pricing(name).fastest.seconds < plan.seconds:
                    plan = pricing(name).best(target, plan)
        return plan

    @functools.cache
    def finished(plan: FittedPlan) -> FittedPlan:
        nonlocal start
        spent = time.perf_counter() - start
        lowered_bytes = measure(plan) if measure and limit else None
        start = time.perf_counter() - spent  # Lowering is no part of the search.
        return plan.but(
            memory_price=0.0,
            lower_bound=fastest.lower_bound,
            search_seconds=spent,
            memory_limit=limit,
            lowered_bytes=lowered_bytes,
        )

    def bounded(plan: FittedPlan) -> FittedPlan:
        if is_baseline or limit is None or plan.seconds <= fastest.seconds:
            return plan
        bound = pricing(strategy).lower_bound(max(limit, plan.footprint.peak_bytes))
        return plan.but(lower_bound=bound, search_seconds=time.perf_counter() - start)

    if limit is None:
        return finished(fastest)
    if is_baseline and pricing(strategy).least_state > limit:
        raise DoesNotFit(finished(fastest))
    reach, headroom = (limit * _MODEL_ERROR, _HEADROOM) if measure else (limit, 1.0)
    plan = fastest if _all_bytes(graph) <= limit or fastest.peak_bytes <= reach else best(limit / headroom)
    for attempt in range(_MOST_CORRECTIONS):
        if plan is None:
            break
        if (excess := finished(plan).peak_bytes - limit) <= 0:
            return bounded(finished(plan))
        plan = best(plan.peak_bytes - excess * 2**attempt)

    # These don't depend on the limit, so the least of them is there again when it is given as the limit.
    leanest = sorted(pricing(strategy).leanest(), key=lambda plan: plan.seconds)
    reach = max(reach, min(plan.peak_bytes for plan in leanest))
    leanest = [plan for plan in leanest if plan.peak_bytes <= reach]
    for plan in map(finished, leanest):
        if plan.peak_bytes <= limit:
            return bounded(plan)
    raise DoesNotFit(min(map(finished, leanest), key=lambda plan: plan.peak_bytes))


def _all_bytes(graph: Graph) -> int:
    return sum(value.type.nbytes for value in (*graph.inputs, *graph.state, *graph.producers))
