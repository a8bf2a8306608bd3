"""The search against exhaustive ones, and the plans that it should find, with the closed forms of what they send."""

import itertools
import math

import pytest

import autopar
from autopar import Tensor, nn
from autopar.engine.capture.state import peek
from autopar.engine.capture.tracing import capture
from autopar.engine.ir.builder import Builder
from autopar.engine.ir.primitives.contraction import contract
from autopar.engine.ir.types import FLOAT32, TensorType
from autopar.engine.passes.simplify import simplify
from autopar.engine.planner.memory.fit import Problem, fit
from autopar.engine.planner.search.coordinate_descent import priced_network
from autopar.engine.planner.search.cost_tables import Objective
from autopar.engine.planner.search.presets import STRATEGIES, StrategyError
from autopar.engine.planner.search.search import Search, search
from autopar.engine.planner.search.solve_mesh import RelaxationSolver
from autopar.engine.planner.solver import symmetry
from autopar.engine.planner.solver.elimination import minimize, total_cost
from autopar.engine.planner.solver.trws import MessageSchedule
from autopar.engine.report.text import Report
from autopar.engine.sharding.cluster import Cluster, Device, Link
from autopar.engine.sharding.sharding import batch_sharding
from autopar.engine.sharding.spmd_graph import Reshard, SpmdGraph
from tests.engine.planner.solver.test_elimination import brute_force

GPUS = Cluster(Device(150_000, 1500), Link(10, 200), Link(30, 25), devices_per_host=8)
PAIRS = Cluster(link=Link(5, 10), network=Link(20, 1), devices_per_host=2)


def mlp_step(widths, rows, optimizer=nn.Adam):
    layers = [nn.Dense(*pair, has_bias=False, activation="relu") for pair in itertools.pairwise(widths)]
    net = nn.SequentialCell(layers)
    step = nn.TrainOneStepCell(nn.WithLossCell(net, nn.MSELoss()), optimizer(net.trainable_params()))
    batch = [Tensor(shape=(rows, width), dtype=autopar.float32) for width in (widths[0], widths[-1])]
    return simplify(capture(step, batch, {}, [peek(tensor).type for tensor in batch]).graph)


def networks(found, price):
    for tables in map(found.tables, found.meshes):
        yield priced_network(Objective(tables, price, None), list(map(tables.options, found.costs.decisions)))


@pytest.mark.parametrize(
    ("rows", "width", "devices"), list(itertools.product([2, 3000], [7, 2000], [3, 4, 6]))
)
def test_the_bound_and_the_plan_meet_at_the_optimum_of_brute_force(rows, width, devices):
    with Builder() as builder:
        x, weight = (builder.input(TensorType((size, width), FLOAT32)) for size in (rows, width))
        graph = builder.finish(
            [x], [], [weight], [contract("ij,ik->jk", x, contract("ij,jk->ik", x, weight))]
        )
    found = Search(graph, devices, PAIRS, [batch_sharding(x.shape, devices)])
    for price in (0, 1e-9):
        best, plan = min(map(brute_force, networks(found, price))), found.solve(price)
        assert 0.98 * best <= plan.lower_bound <= best <= plan.priced_seconds * (1 + 1e-12) <= 1.01 * best


@pytest.mark.parametrize("rows", [4, 256])
@pytest.mark.parametrize("radius", [1, 5])
def test_the_bound_of_symmetric_layers_holds_for_plans_that_treat_each_differently(monkeypatch, rows, radius):
    """Equal layers do best when they take turns, one split by its outputs and the next by its inputs."""
    monkeypatch.setattr(symmetry, "_FEW", 0)
    monkeypatch.setattr(symmetry, "_LEAST_RADIUS", radius)
    found = Search(mlp_step([1024] * 13, rows, nn.SGD), 3)
    (network,) = networks(found, 0)
    choices, is_exact = minimize(network)
    best, plan = total_cost(network, choices), found.solve()
    assert is_exact
    schedule = MessageSchedule(found.costs.reduction())
    solver = RelaxationSolver(Objective(found.tables(plan.mesh), 0, None), schedule, 0)
    while solver.advance():
        pass
    assert len(schedule.symmetry.classes) < len(schedule.symmetry.variables)
    assert 0.8 * best < solver.bound <= best * (1 + 1e-12)
    assert plan.is_exact and plan.seconds == pytest.approx(best, rel=1e-6)


def sent(plan, least=64):
    """The bytes that a device sends, but for those of the loss."""
    reshards = [event for event in SpmdGraph(plan).events if isinstance(event, Reshard)]
    sizes = [reshard.step.bytes_sent(reshard.source.value.type) for reshard in reshards]
    return sum(size for size in sizes if size >= least)


def slices(plan):
    """Into how many parts the matrices are sharded: the parameters, and the optimizer's."""
    found = {"weight": set(), "moment": set()}
    for value, sharding in zip(plan.graph.state, plan.state_shardings, strict=True):
        if value.ndim == 2:
            found["moment" if "moment" in value.name else "weight"].add(math.prod(sharding.slices))
    return tuple(found.values())


WIDTH, WEIGHT = 4096, 4096 * 4096 * 4


def test_a_rising_price_of_memory_leads_from_zero2_to_zero3():
    found = Search(mlp_step([WIDTH] * 5, 1 << 18), 8, GPUS)
    fast, lean = found.solve(), found.solve(1e-9)
    assert slices(fast)[1] == {8}
    assert sent(fast) == 2 * 4 * WEIGHT * 7 // 8 == sent(found.solve(0, "zero2"))
    assert slices(lean) == ({8}, {8})
    # The backward pass never reads the first layer's weight.
    assert sent(lean) == (3 * 4 - 1) * WEIGHT * 7 // 8 == sent(found.solve(0, "zero3"))
    assert lean.held_bytes < fast.held_bytes and lean.seconds > fast.seconds


def test_each_stage_of_zero_holds_less_by_its_closed_form():
    found = Search(mlp_step([WIDTH] * 5, 1 << 18), 8, GPUS)
    plans = [found.solve(0, name) for name in ("data_parallel", "zero1", "zero2", "zero3")]
    assert list(map(slices, plans)) == [({1}, {1}), ({1}, {8}), ({1}, {8}), ({8}, {8})]
    assert [sent(plan) for plan in plans[:3]] == [2 * 4 * WEIGHT * 7 // 8] * 3
    saved = [one.held_bytes - other.held_bytes for one, other in itertools.pairwise(plans)]
    assert saved == [copies * 4 * WEIGHT * 7 // 8 for copies in (2, 1, 1)]


def test_megatron_emerges_for_wide_layers_and_few_rows():
    rows = 256
    found = Search(mlp_step([WIDTH, 16 * WIDTH] * 3 + [WIDTH], rows), 8, GPUS)
    plan = found.solve()
    assert plan.mesh.shape == (8,) and slices(plan) == ({8}, {8})
    # An all-reduce a pair of layers and a pass, but the first has no gradient by its input.
    assert sent(plan) == 5 * 2 * (rows * WIDTH * 4) * 7 // 8 == sent(found.solve(0, "tensor_parallel"))


def test_a_hybrid_emerges_with_tensors_split_within_hosts():
    """The first and last layers may choose differently, so this is the volume of one more pair of layers."""
    rows, cluster = 1 << 16, Cluster(GPUS.device, Link(10, 600), GPUS.network, devices_per_host=4)
    short, long = (
        search(mlp_step([WIDTH, 16 * WIDTH] * pairs + [WIDTH], rows), 8, cluster) for pairs in (2, 3)
    )
    assert short.mesh.shape == long.mesh.shape == (2, 4)
    by_tensor, by_batch = 2 * 2 * (rows // 2 * WIDTH * 4) * 3 // 4, 2 * (2 * 16 * WEIGHT // 4) // 2
    assert sent(long) - sent(short) == by_tensor + by_batch


@pytest.mark.parametrize(("rows", "devices"), [(8, 6), (500, 12), (1 << 16, 16)])
def test_no_preset_is_better_and_the_report_agrees(rows, devices):
    found = Search(mlp_step([300, 4000, 300, 1000], rows), devices, PAIRS)
    for price in (0, 1e-8):
        auto, *presets = (found.solve(price, name) for name in STRATEGIES)
        assert (
            auto.lower_bound
            <= auto.priced_seconds
            <= min(plan.priced_seconds for plan in presets) * (1 + 1e-6)
        )
        assert [len(plan.mesh.shape) for plan in presets] == [1] * 5 + [2] * 4
        assert Report(auto).step_seconds == pytest.approx(auto.seconds, rel=0.01)


@pytest.mark.parametrize(
    ("rows", "devices", "name", "reason"),
    [(1, 4, "zero3", "no input has more than one row"), (8, 7, "megatron_zero1", "a mesh of two axes")],
)
def test_a_strategy_that_cannot_apply_says_why(rows, devices, name, reason):
    with pytest.raises(StrategyError, match=f"'{name}' can't apply: .*{reason}"):
        search(mlp_step([8, 8], rows), devices, strategy=name)


@pytest.mark.parametrize("devices", [4093, 4096])
def test_any_number_of_devices_gets_the_same_plan_every_time(devices):
    graph = mlp_step([1000, 3000], 5000, nn.SGD)
    one, other = (search(graph, devices, GPUS) for _ in range(2))
    assert one.mesh.size == devices
    assert (one.mesh, one.strategies, one.reshard_points) == (
        other.mesh,
        other.strategies,
        other.reshard_points,
    )


def test_a_thousand_layers_need_no_recursion():
    with Builder() as builder:
        x = last = builder.input(TensorType((4096, 64), FLOAT32))
        weights = [builder.input(TensorType((64, 64), FLOAT32)) for _ in range(1000)]
        for weight in weights:
            last = last + contract("ij,jk->ik", last, weight)
        graph = builder.finish([x], [last], weights, weights)
    plan = fit(Problem(graph, 4, GPUS))
    assert sent(plan) == 0
    assert plan.peak_bytes == pytest.approx(1000 * 64 * 64 * 4, abs=5 * x.type.nbytes / 4)
