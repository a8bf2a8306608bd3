"""The search for the number of micro-batches, around that for stages and shardings."""

import functools
import math
from collections.abc import Callable

from ..ir.graph import Graph
from ..ir.primitives.pipeline import CannotLoop
from ..options import Options
from ..passes.grad_accumulation import accumulating
from ..passes.loop_phases import phased
from ..planner.memory.fitted_plan import DoesNotFit
from ..planner.pipeline.stage_assignment import StageError
from ..planner.pipeline.timing import step_seconds
from ..planner.search.presets import StrategyError
from ..sharding.constraints import ConstraintError
from ..sharding.layout import divisors
from .planning import Planning

_LEAST_RATIO = 1.4
"""Between one count and the next that is tried."""

_PATIENCE = 2
"""The search ends once so many plans in a row fit, and gain nothing."""

_WORTH_IT = 0.999

_UNSUITED = (CannotLoop, ConstraintError, StageError, StrategyError)


def in_micro_batches(graph: Graph, count: int) -> Graph:
    """Raises CannotLoop."""
    return phased(accumulating(graph, count)) if count > 1 else graph


def best_count(graph: Graph, options: Options, planning_of: Callable[[Graph], Planning]) -> int:
    """The number of micro-batches whose plan is fastest; if none fits, that whose plan needs the least memory.

    Without a pipeline more of them only save memory, so the fewest come first. With one they go by an estimate.
    """
    planning = functools.cache(lambda count: planning_of(in_micro_batches(graph, count)))

    def estimate(count: int) -> float:
        try:
            return 0.0 if options.stages == 1 else planning(count).estimate()
        except _UNSUITED:
            return math.inf

    estimates = {count: estimate(count) for count in _counts(graph, options)}
    best, seconds, misses, needs = None, math.inf, 0, dict[int, int]()
    for count in sorted(estimates, key=estimates.__getitem__):
        if estimates[count] >= seconds or misses == _PATIENCE:
            break
        try:
            own = step_seconds(planning(count).find([]))
        except DoesNotFit as error:
            needs[count] = error.least.peak_bytes
        except _UNSUITED:
            continue
        else:
            best, seconds, misses = (
                (count, own, 0) if own < _WORTH_IT * seconds else (best, seconds, misses + 1)
            )
    return best or min(needs, key=needs.__getitem__, default=1)


def _counts(graph: Graph, options: Options) -> list[int]:
    """Counts that divide the rows of each data-parallel rank, if their number is pinned, or else of the batch."""
    rows = next((value.shape[0] for value in graph.inputs if value.ndim and value.shape[0] > 1), 1)
    data = (options.layout.data or 1) if options.devices > 1 else 1
    found: list[int] = []
    for count in reversed(divisors(rows // math.gcd(rows, data))):
        if not found or count * _LEAST_RATIO <= found[-1]:
            found.append(count)
    return found[::-1]
