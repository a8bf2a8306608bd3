"""The bound under a memory limit, against exhaustive searches."""

import itertools

import pytest

from autopar import nn
from autopar.engine.ir.uses import Pass, passes
from autopar.engine.passes.remat import can_rematerialize
from autopar.engine.planner.cost.peak_memory import PeakMemory
from autopar.engine.planner.memory.fit import Problem, fit
from autopar.engine.planner.memory.lower_bound import bound_within
from autopar.engine.planner.memory.remat_plan import rematerialized_plan
from autopar.engine.planner.search.coordinate_descent import priced_network
from autopar.engine.planner.search.cost_tables import StateObjective
from autopar.engine.planner.search.presets import SearchSpace
from autopar.engine.planner.search.search import Search
from autopar.engine.planner.solver.elimination import minimize, total_cost
from tests.engine.planner.search.test_search import GPUS, mlp_step


def with_every_recomputation(search, plan):
    """The peak and the seconds of each."""
    graph, model = plan.graph, search.model
    during, kernels = passes(graph), model.kernels.fusion.kernels
    seconds = {
        place: model.seconds(node, plan.strategies[place])
        for place, node in enumerate(graph.nodes)
        if during[node] is Pass.FORWARD
        and can_rematerialize(node)
        and node in kernels
        and node.outputs[0].ndim > 1
    }
    for count in range(len(seconds) + 1):
        for places in itertools.combinations(seconds, count):
            yield (
                PeakMemory(rematerialized_plan(plan, places)).peak_bytes,
                plan.seconds + sum(map(seconds.get, places)),
            )


@pytest.mark.parametrize(("rows", "width"), [(1 << 15, 4096), (1 << 17, 512), (64, 4096)])
def test_no_plan_that_fits_is_below_the_bound(rows, width):
    search = Search(mlp_step([width] * 3, rows), 3, GPUS)
    plans = [search.solve(price, name) for price in (0, 1e-8) for name in ("auto", "zero3", "megatron")]
    distinct = {(plan.seconds, plan.held_bytes): plan for plan in plans}.values()
    points = sorted(point for plan in distinct for point in with_every_recomputation(search, plan))
    fastest = float("inf")
    for peak, seconds in points:
        if seconds < fastest:
            fastest = seconds
            assert plans[0].lower_bound <= bound_within(peak, search, SearchSpace(), plans) <= seconds


@pytest.mark.parametrize("price", [1e-13, 1e-11, 1e-9])
def test_the_bound_with_the_state_priced_meets_the_exact_optimum(price):
    search = Search(mlp_step([2048] * 3, 1 << 16, nn.SGD), 3, GPUS)
    tables = search.tables(*search.meshes)
    network = priced_network(
        StateObjective(tables, price, None), list(map(tables.options, search.costs.decisions))
    )
    choices, is_exact = minimize(network)
    best = total_cost(network, choices)
    assert is_exact and 0.99 * best <= search.bound_with_state(price, SearchSpace()) <= best


@pytest.mark.parametrize(("rows", "width", "share"), [(1 << 18, 512, 0.7), (1 << 15, 4096, 0.5)])
def test_the_bound_accounts_for_much_of_what_a_limit_costs(rows, width, share):
    graph = mlp_step([width] * 25, rows)
    free = fit(Problem(graph, 8, GPUS))
    tight = fit(Problem(graph, 8, GPUS), limit=int(free.peak_bytes * share))
    assert free.seconds + (tight.seconds - free.seconds) / 3 < tight.lower_bound <= tight.seconds
