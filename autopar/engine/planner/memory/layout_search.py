"""The search for the layout that is fastest within a memory limit, each rematerializing as much as it must."""

import functools
import math
from collections.abc import Callable, Sequence

from ...sharding.plan import ShardingPlan
from ..search.mesh_layout import MeshLayout
from ..search.search import Search
from .fitted_plan import FittedPlan
from .trade_off import Candidate, Curve

_NEARLY_LEAST = 1.25
"""The factor over the least state within which a layout may have the least memory."""
_LEANEST = 2


class LayoutSearch:
    """It has the methods of MultiplierSearch. Layouts are few, so it needs no multiplier."""

    def __init__(
        self, search: Search, layouts: Sequence[MeshLayout], curve_of: Callable[[ShardingPlan], Curve]
    ) -> None:
        self._search, self._layouts, self._curve_of = search, layouts, curve_of

    @functools.cached_property
    def fastest(self) -> FittedPlan:
        return self._fastest_curve.fastest

    @property
    def known(self) -> list[FittedPlan]:
        return [self._fastest_curve.base]

    @property
    def least_state(self) -> float:
        return min(self._state.values())

    def min_memory(self) -> list[FittedPlan]:
        """The minimum-memory plans of the fastest layout, and of those that hold the least."""
        lean = [layout for layout in self._layouts if self._state[layout] <= _NEARLY_LEAST * self.least_state]
        plans = sorted(self._search.fastest_first(lean, lambda: math.inf), key=lambda plan: plan.held_bytes)
        curves = [self._fastest_curve, *map(self._curve_of, plans[:_LEANEST])]
        return [curve.min_memory for curve in dict.fromkeys(curves)]

    def best(self, target: float, incumbent: FittedPlan | None = None) -> FittedPlan | None:
        """The fastest plan within `target` bytes. The `incumbent` is known to fit, and wins unless one is faster."""
        best, pending, seen = incumbent, list[Candidate](), set[Curve]()

        def to_beat() -> float:
            return best.seconds if best else math.inf

        def settle(seconds: float) -> None:
            """Make the candidates that are expected within `seconds`. No layout that is yet to come beats them."""
            nonlocal best
            pending.sort(key=lambda candidate: candidate.seconds)
            while pending and pending[0].seconds <= seconds and pending[0].seconds < to_beat():
                if (plan := pending.pop(0).make()) and plan.seconds < to_beat():
                    best = plan

        hopeful = [layout for layout in self._layouts if self._state[layout] <= target]
        for plan in self._search.fastest_first(hopeful, to_beat):
            settle(plan.seconds)
            if plan.seconds < to_beat() and (curve := self._curve_of(plan)) not in seen:
                seen.add(curve)
                if candidate := curve.candidate(target)[0]:
                    pending.append(candidate)
                settle(plan.seconds)
        settle(math.inf)
        return best

    @functools.cached_property
    def _fastest_curve(self) -> Curve:
        return self._curve_of(next(self._search.fastest_first(self._layouts, lambda: math.inf)))

    @functools.cached_property
    def _state(self) -> dict[MeshLayout, float]:
        return {layout: self._search.least_state(layout) for layout in self._layouts}
