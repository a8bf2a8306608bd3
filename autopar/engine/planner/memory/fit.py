"""The fastest plan that fits in a device's memory, or else the least memory that a plan needs."""

import functools
import time
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

from ...ir.graph import Graph
from ...sharding.cluster import Cluster
from ...sharding.layout import UNPINNED, Framework, ParallelLayout
from ...sharding.plan import ShardingPlan
from ...sharding.sharding import Sharding
from ...util.gc import collector_paused
from ..search.presets import SearchSpace, StrategyError
from ..search.search import Search
from .fitted_plan import DoesNotFit, FittedPlan
from .lagrangian import MultiplierSearch
from .layout_search import LayoutSearch
from .lower_bound import bound_within
from .remat_modes import has_layers, recomputed_in
from .trade_off import Curve, ModeCurve, TradeOffCurve

_MODEL_ERROR = 1.1
"""The margin over the limit beyond which a predicted peak isn't worth measuring."""

_HEADROOM = 1.005
"""An allowance for fragmentation, so that the first plan to be measured usually fits."""

_MOST_CORRECTIONS = 4

Measure = Callable[[FittedPlan], int]
"""Lowers a plan, and gives the bytes that its program needs."""

MemorySearch = MultiplierSearch | LayoutSearch


class Problem(NamedTuple):
    """A graph to plan for a cluster. The fields are the arguments of `Search`."""

    graph: Graph
    devices: int
    cluster: Cluster | None = None
    input_shardings: Sequence[Sharding | None] | None = None
    state_shardings: Sequence[Sharding | None] | None = None


@collector_paused
def fit(
    problem: Problem,
    strategy: str = "auto",
    limit: int | None = None,
    measure: Measure | None = None,
    layout: ParallelLayout = UNPINNED,
    framework: Framework | None = None,
) -> FittedPlan:
    """The fastest plan within `limit` bytes a device. Raises DoesNotFit or StrategyError.

    With `measure`, measured memory decides whether a plan fits. Without it, predicted memory does.
    """
    fitter = _Fitter(problem, SearchSpace(strategy, layout._replace(stages=None), framework), limit, measure)
    if limit is None or fitter.fastest_fits(limit):
        return fitter.measured(fitter.own.fastest)
    best = fitter.constrained(limit)
    bound = fitter.lower_bound(max(limit, best.peak_bytes))
    return fitter.measured(best).annotated(lower_bound=bound, search_seconds=fitter.seconds)


@collector_paused
def fit_baseline(
    problem: Problem,
    strategy: str,
    limit: int | None,
    layout: ParallelLayout = UNPINNED,
    framework: Framework | None = None,
) -> FittedPlan:
    """A quicker `fit`, for a plan that is only compared with. It lowers nothing, and its bound ignores the limit.

    If the state alone exceeds the limit, it raises DoesNotFit at once, with the fastest plan.
    """
    space = SearchSpace(strategy, layout._replace(stages=None), framework)
    fitter = _Fitter(problem, space, limit, None, reuses_measurements=True)
    if limit is not None and fitter.own.least_state > limit:
        raise DoesNotFit(fitter.measured(fitter.own.fastest))
    if limit is None or fitter.fastest_fits(limit):
        return fitter.measured(fitter.own.fastest)
    return fitter.measured(fitter.constrained(limit))


class _Searches:
    """What all fits of one problem share: the baselines reuse the search, its plans and their measurements."""

    def __init__(self, problem: Problem) -> None:
        self.search, inputs = Search(*problem), problem.input_shardings
        self._whole_inputs = tuple(
            index for index in range(len(problem.graph.inputs)) if not (inputs and inputs[index])
        )
        self.measurements: dict[Hashable, int] = {}
        self._curves: dict[Hashable, list[Curve]] = {}
        self._recomputed = functools.cache(functools.partial(recomputed_in, problem.graph))
        self.own, self.of_layouts = functools.cache(self._own), functools.cache(self._of_layouts)

    def _own(self, space: SearchSpace) -> MemorySearch:
        if self.search.devices == 1:
            space.require_one_device()
        elif not space.is_free:
            return self.of_layouts(space)
        return MultiplierSearch(self.search, functools.partial(self._curve, space))

    def _of_layouts(self, space: SearchSpace) -> LayoutSearch:
        return LayoutSearch(self.search, self.search.layouts(space), functools.partial(self._curve, space))

    def _curve(self, space: SearchSpace, found: ShardingPlan) -> Curve:
        """The curve of a sharding plan. Equal plans share one, unless they go by different layouts' names."""
        has_buffer = bool(space.framework) and (found.zero or 0) < 2
        plan = FittedPlan.of(found, whole_inputs=self._whole_inputs, has_gradient_buffer=has_buffer)
        key = space.recompute_modes, space.framework, plan.mesh, plan.held_bytes, plan.axes, plan.zero
        curves = self._curves.setdefault(key, [])
        if same := next((curve for curve in curves if curve.base.shardings == plan.shardings), None):
            return same
        modes = {mode: self._recomputed(mode, space.framework) for mode in space.recompute_modes}
        curves.append(
            ModeCurve(plan, self.search.model, modes) if modes else TradeOffCurve(plan, self.search.model)
        )
        return curves[-1]


_shared = functools.lru_cache(maxsize=1)(_Searches)


def _hashable(problem: Problem) -> Problem:
    inputs, state = (tuple(each) if each and any(each) else None for each in problem[3:])
    return Problem(problem.graph, problem.devices, problem.cluster or Cluster(), inputs, state)


class _Fitter:
    """One call of `fit`: proposes plans by their predicted memory, and accepts them by their measured memory."""

    def __init__(
        self,
        problem: Problem,
        space: SearchSpace,
        limit: int | None,
        measure: Measure | None,
        reuses_measurements: bool = False,
    ) -> None:
        self._start = time.perf_counter()
        self._problem, self._space, self._limit, self._measure = problem, space, limit, measure
        self._reuses_measurements = reuses_measurements
        mode, graph = space.layout.recompute, problem.graph
        if mode not in (None, "none") and graph.has_backward_pass and not has_layers(graph):
            raise StrategyError(
                f"recompute={mode!r} acts on layers, but the model has no Cells in a CellList or SequentialCell. "
                "Mark Cells with recompute() instead"
            )
        self._shared = _shared(_hashable(problem))
        self._measurements = self._shared.measurements
        self._plans: dict[FittedPlan, FittedPlan] = {}
        self._worth_measuring = (limit or 0) * (_MODEL_ERROR if measure else 1)
        self.own = self._shared.own(space)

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
        best = self._improve(self.own, limit / _HEADROOM if self._measure else limit, limit, None)
        if self._space.is_free and self._problem.devices > 1:
            # The multiplier sees only held bytes and misses transient peaks, so a layout might do better.
            best = self._improve(self._shared.of_layouts(self._space), limit, limit, best)
        if best := best or self._first_fitting(self.own, limit, None):
            return best
        smallest = map(self.measured, self._min_memory_plans(self.own))
        raise DoesNotFit(min(smallest, key=lambda plan: plan.peak_bytes))

    def lower_bound(self, limit: int) -> float:
        """A lower bound on the seconds of the plans that are predicted to fit."""
        if self._problem.devices == 1 or not self._problem.graph.has_backward_pass:
            return self.own.fastest.lower_bound
        return bound_within(limit, self._shared.search, self._space, self.own.known)

    def _improve(
        self, search: MemorySearch, target: float, limit: int, best: FittedPlan | None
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

    def _first_fitting(self, search: MemorySearch, limit: int, best: FittedPlan | None) -> FittedPlan | None:
        faster = (
            plan for plan in self._min_memory_plans(search) if best is None or plan.seconds < best.seconds
        )
        return next((plan for plan in faster if self.measured(plan).peak_bytes <= limit), best)

    def _min_memory_plans(self, search: MemorySearch) -> list[FittedPlan]:
        """The minimum-memory plans that are worth measuring, fastest first.

        They don't depend on the limit, so the figure that DoesNotFit reports works as a limit.
        """
        plans = sorted(search.min_memory(), key=lambda plan: plan.seconds)
        most = max(self._worth_measuring, min(plan.peak_bytes for plan in plans))
        return [plan for plan in plans if plan.peak_bytes <= most]


def _all_bytes(graph: Graph) -> int:
    return sum(value.type.nbytes for value in (*graph.inputs, *graph.state, *graph.producers))
