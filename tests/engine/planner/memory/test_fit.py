import contextlib

import pytest

from autopar.engine.planner.memory.fit import fit
from autopar.engine.planner.memory.fitted_plan import DoesNotFit
from autopar.engine.planner.search.presets import STRATEGIES, StrategyError
from autopar.engine.sharding.sharding import batch_sharding
from tests.engine.planner.search.test_search import PAIRS, mlp_step


@pytest.mark.parametrize(("widths", "rows"), [([30, 7, 90, 11], 9), ([5, 300, 5], 200), ([64] * 4, 3)])
def test_no_hand_made_plan_wins_under_any_limit(widths, rows):
    graph = mlp_step(widths, rows)
    problem = graph, 4, PAIRS, [batch_sharding(value.shape, 4) for value in graph.inputs]
    for share in (0.9, 0.7, 0.5, 0.4):
        limit, times = int(fit(*problem).peak_bytes * share), {}
        for name in STRATEGIES:
            with contextlib.suppress(DoesNotFit, StrategyError):
                times[name] = fit(*problem, strategy=name, limit=limit).seconds
        assert not times or times["auto"] == pytest.approx(min(times.values()))


def test_a_baseline_whose_state_is_too_large_is_given_up_at_once():
    graph = mlp_step([256] * 9, 4096)
    state = sum(value.type.nbytes for value in graph.state)
    least = {}
    for is_baseline in (True, False):
        with pytest.raises(DoesNotFit) as caught:
            fit(graph, 4, strategy="data_parallel", limit=state - 1, is_baseline=is_baseline)
        least[is_baseline] = caught.value.least
    assert least[False].recomputed and not least[True].recomputed
