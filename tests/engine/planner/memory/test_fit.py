import contextlib
from dataclasses import replace

import pytest

from autopar.engine.planner.memory.fit import Problem, fit, fit_baseline
from autopar.engine.planner.memory.fitted_plan import DoesNotFit
from autopar.engine.planner.search.presets import STRATEGIES, StrategyError
from autopar.engine.sharding.sharding import batch_sharding
from tests.engine.planner.search.test_search import PAIRS, mlp_step


@pytest.mark.parametrize(("widths", "rows"), [([30, 7, 90, 11], 9), ([5, 300, 5], 200), ([64] * 4, 3)])
def test_no_preset_wins_under_any_limit(widths, rows):
    graph = mlp_step(widths, rows)
    problem = Problem(graph, 4, PAIRS, [batch_sharding(value.shape, 4) for value in graph.inputs])
    for share in (0.9, 0.7, 0.5, 0.4):
        limit, times = int(fit(problem).peak_bytes * share), {}
        for name in STRATEGIES:
            with contextlib.suppress(DoesNotFit, StrategyError):
                times[name] = fit(problem, strategy=name, limit=limit).seconds
        assert not times or times["auto"] == pytest.approx(min(times.values()))


def test_a_baseline_whose_state_is_too_large_is_given_up_at_once():
    graph = mlp_step([256] * 9, 4096)
    state = sum(value.type.nbytes for value in graph.state)
    least = {}
    for function in (fit_baseline, fit):
        with pytest.raises(DoesNotFit) as caught:
            function(Problem(graph, 4), "data_parallel", state - 1)
        least[function] = caught.value.least
    assert least[fit].recomputed and not least[fit_baseline].recomputed


def test_plans_share_an_estimate_of_memory_only_while_their_shardings_agree():
    plan = fit(Problem(mlp_step([256] * 3, 4096), 4), "data_parallel")
    assert plan.annotated(memory_limit=1).peak_memory is plan.peak_memory
    sharded = tuple(batch_sharding(value.shape, 4) for value in plan.graph.state)
    assert replace(plan, state_shardings=sharded).peak_memory is not plan.peak_memory
