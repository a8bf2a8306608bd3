"""The fastest plan that fits in a device's memory, or else the least memory that a plan needs."""

import contextlib
import functools
import time
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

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
"""The margin over the limit beyond which a predicted peak isn't worth measuring."""

_HEADROOM = 1.005
"""An allowance for fragmentation, so that the first plan to be measured usually fits."""

_MOST_CORRECTIONS = 4

Measure = Callable[[FittedPlan], int]
"""Lowers a plan, and gives the bytes that its program needs."""


class Problem(NamedTuple):
    """A graph to plan for a cluster. The fields are the arguments of `Search`."""

    graph: Graph
    devices: int
    cluster: Cluster | None = None
    input_shardings: Sequence[Sharding | None] | None = None
    state_shardings: Sequence[Sharding | None] | None = None


@collector_paused
def fit(
    problem: Problem, strategy: str = "auto", limit: int | None = None, measure: Measure | None = None
) -> FittedPlan:
    """The fastest plan within `limit` bytes a device. Raises DoesNotFit.

    With `measure`, measured memory decides whether a plan fits. Without it, predicted memory does.
    """
    fitter = _Fitter(problem, strategy, limit, measure)
    if limit is None or fitter.fastest_fits(limit):
        return fitter.measured(fitter.own.fastest)
    best = fitter.constrained(limit)
    bound = fitter.own.lower_bound(max(limit, best.peak_bytes))
    return fitter.measured(best).annotated(lower_bound=bound, search_seconds=fitter.seconds)


@collector_paused
def fit_baseline(problem: Problem, strategy: str, limit: int | None) -> FittedPlan:
    """A quicker `fit`, for a plan that is only compared with. It lowers nothing, and its bound ignores the limit.

    If the state alone exceeds the limit, it raises DoesNotFit at once, with the fastest plan.
    """
    fitter = _Fitter(problem, strategy, limit, None, reuses_measurements=True)
    if limit is not None and fitter.own.least_state > limit:
        raise DoesNotFit(fitter.measured(fitter.own.fastest))
    if limit is None or fitter.fastest_fits(limit):
        return fitter.measured(fitter.own.fastest)
    return fitter.measured(fitter.constrained(limit))


@functools.lru_cache(maxsize=1)
def _shared(problem: Problem) -> tuple[Callable[[str], MultiplierSearch], dict[Hashable, int]]:
    """The MultiplierSearch of each strategy, and the bytes of each measured plan. The baselines reuse both."""
    search, inputs = Search(*problem), problem.input_shardings
    whole = tuple(index for index in range(len(problem.graph.inputs)) if not (inputs and inputs[index]))
    return functools.cache(lambda strategy: MultiplierSearch(search, strategy, whole)), {}


def _hashable(problem: Problem) -> Problem:
    inputs, state = (tuple(each) if each and any(each) else None for each in problem[3:])
    return Problem(problem.graph, problem.devices, problem.cluster or Cluster(), inputs, state)


class _Fitter:
    """One call of `fit`: proposes plans by their predicted memory, and accepts them by their measured memory."""

    def __init__(
        self,
        problem: Problem,
        strategy: str,
        limit: int | None,
        measure: Measure | None,
        reuses_measurements: bool = False,
    ) -> None:
        self._start = time.perf_counter()
        self._problem, self._strategy, self._limit, self._measure = problem, strategy, limit, measure
        self._reuses_measurements = reuses_measurements
        self._search_of, self._measurements = _shared(_hashable(problem))
        self._plans: dict[FittedPlan, FittedPlan] = {}
        self._worth_measuring = (limit or 0) * (_MODEL_ERROR if measure else 1)
        self.own = self._search_of(strategy)

    @property
    def seconds(self) -> float:
        """The time spent so far, without that of lowering."""
        return time.perf_counter() - self._start

    def measured(self, plan: FittedPlan) -> FittedPlan:
        """The plan with the limit, the search's figures and, if it can be had, its measured memory."""
        if plan not in self._plans:
            seconds, key = self.seconds, (plan.seconds, plan.held_bytes, plan.recomputed)
            nbytes = self._measurements.get(key) if self._reuses_measurements else None
            if self._measure and self._limit:
                nbytes = self._measurements[key] = self._measure(plan)
            self._start = time.perf_counter() - seconds
            self._plans[plan] = plan.annotated(
                lower_bound=self.own.fastest.lower_bound,
                search_seconds=seconds,
                memory_price=0.0,
                memory_limit=self._limit,
                lowered_bytes=nbytes,
            )
        return self._plans[plan]

    def fastest_fits(self, limit: int) -> bool:
        fastest = self.own.fastest
        may_fit = _all_bytes(self._problem.graph) <= limit or fastest.peak_bytes <= self._worth_measuring
        return may_fit and self.measured(fastest).peak_bytes <= limit

    def constrained(self, limit: int) -> FittedPlan:
        """The fastest plan that fits, given that the unconstrained optimum doesn't. Raises DoesNotFit."""
        presets = self._presets()
        best = self._improve(self.own, limit / _HEADROOM if self._measure else limit, limit, None)
        for preset in presets:
            best = self._improve(preset, limit, limit, best)
        if best := best or self._first_fitting(self.own, limit, None):
            return best
        smallest = map(self.measured, self._min_memory_plans(self.own))
        raise DoesNotFit(min(smallest, key=lambda plan: plan.peak_bytes))

    def _presets(self) -> list[MultiplierSearch]:
        """The presets that might beat "auto", whose multiplier sees only held bytes and misses transient peaks."""
        found = []
        is_free = self._strategy == "auto" and len(self.own.fastest.mesh.shape) <= FREE_AXES
        for name in STRATEGIES[1:] if is_free and self._problem.devices > 1 else ():
            with contextlib.suppress(StrategyError):
                found.append(self._search_of(name))
        return found

    def _improve(
        self, search: MultiplierSearch, target: float, limit: int, best: FittedPlan | None
    ) -> FittedPlan | None:
        """The search's fastest plan that fits, if it beats `best`. An underestimate lowers the target."""
        for attempt in range(_MOST_CORRECTIONS):
            plan = search.best(target, best)
            if plan is None or plan is best:
                return self._first_fitting(search, limit, best) if attempt else best
            if (excess := self.measured(plan).peak_bytes - limit) <= 0:
                return plan
            target = plan.peak_bytes - excess * 2**attempt
        return best

    def _first_fitting(
        self, search: MultiplierSearch, limit: int, best: FittedPlan | None
    ) -> FittedPlan | None:
        faster = (
            plan for plan in self._min_memory_plans(search) if best is None or plan.seconds < best.seconds
        )
        return next((plan for plan in faster if self.measured(plan).peak_bytes <= limit), best)

    def _min_memory_plans(self, search: MultiplierSearch) -> list[FittedPlan]:
        """The minimum-memory plans that are worth measuring, fastest first.

        They don't depend on the limit, so the figure that DoesNotFit reports works as a limit.
        """
        plans = sorted(search.min_memory(), key=lambda plan: plan.seconds)
        most = max(self._worth_measuring, min(plan.peak_bytes for plan in plans))
        return [plan for plan in plans if plan.peak_bytes <= most]


def _all_bytes(graph: Graph) -> int:
    return sum(value.type.nbytes for value in (*graph.inputs, *graph.state, *graph.producers))
