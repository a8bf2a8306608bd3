import dataclasses
import math

import numpy as np
import pytest

import autopar
from autopar import Tensor, nn, ops
from autopar.common.api import compile_only
from autopar.engine.backend.cpu.lowering.program import KernelCall
from autopar.engine.ir.builder import Builder, trace
from autopar.engine.ir.primitive import Opaque, Work
from autopar.engine.ir.primitives.contraction import contract
from autopar.engine.ir.primitives.elementwise import exp, sin
from autopar.engine.ir.primitives.reduction import CumulativeSum
from autopar.engine.ir.primitives.windows import Convolution, Window
from autopar.engine.ir.types import FLOAT32, TensorType
from autopar.engine.planner.cost.op_costs import op_costs
from autopar.engine.planner.cost.roofline import CostModel
from autopar.engine.planner.memory.fit import fit
from autopar.engine.planner.search.search import search
from autopar.engine.report.text import Report
from autopar.engine.sharding.cluster import Cluster, Device, Link, NumPy
from autopar.engine.sharding.sharding import Mesh, Sharding, batch_sharding
from autopar.engine.sharding.strategies import Strategy, replicated_strategy
from autopar.models import GPT

DEVICE = Device(gflops=100, memory_gb_per_second=10, vector_gflops=50, numpy=NumPy(7, 2))


def graph_of(function, *shapes):
    return trace(lambda *values: [function(*values)], [TensorType(shape, FLOAT32) for shape in shapes])


def seconds(graph, device=DEVICE):
    model = CostModel(graph, Cluster(device))
    return sum(model.seconds(node, replicated_strategy(node, Mesh((1,)))) for node in graph.nodes)


def kernel_seconds(flops=0, operations=0, elements=0):
    return pytest.approx(math.hypot(flops / 100e9 + operations / 50e9, 4 * elements / 10e9), rel=1e-4)


def product(a, b):
    return contract("ik,kj->ij", a, b)


def test_a_chain_moves_only_its_ends():
    graph = graph_of(lambda a, b: (a + b) * a - b, (1000, 1000), (1000, 1000))
    assert seconds(graph) == kernel_seconds(operations=3e6, elements=3e6)


def test_a_product_shares_its_kernel_with_what_follows():
    graph = graph_of(lambda a, b, c: product(a, b) * c + c, (1000, 50), (50, 1000), (1000, 1000))
    assert seconds(graph) == kernel_seconds(flops=1e8, operations=2e6, elements=1e5 + 2e6)


def test_a_product_with_few_rows_costs_its_weight():
    one, four = (seconds(graph_of(product, (rows, 4000), (4000, 4000))) for rows in (1, 4))
    assert 4 * 4000**2 / 10e9 < one < four < 1.05 * one


def test_a_partial_product_is_stored_and_two_mesh_axes_both_divide_its_work():
    graph = graph_of(lambda a, b: -product(a, b), (600, 400), (400, 1000))
    whole = Sharding.replicated(Mesh((2, 4)), 2)
    a, b = whole.split((600, 400), 0, 0).split((600, 400), 1, 1), whole.split((400, 1000), 0, 1)
    strategy = Strategy((a, b), (whole.split((600, 1000), 0, 0).with_partial(axis=1),))
    found = CostModel(graph, Cluster(DEVICE)).seconds(graph.nodes[0], strategy)
    assert found == kernel_seconds(flops=2 * 300 * 100 * 1000, elements=300 * 100 + 100 * 1000 + 300 * 1000)


def test_a_convolution_costs_a_product_of_its_windows_and_reordering_its_weight():
    image, kernel, features = (2, 1, 5, 6, 6), (1, 7, 5, 3, 3), (2, 1, 7, 4, 4)
    graph = graph_of(Convolution((Window(6, 3),) * 2), image, kernel)
    elements = sum(map(math.prod, (image, kernel, features)))
    reordering = 3 * 4 * math.prod(kernel) / 10e9
    assert seconds(graph) - reordering == kernel_seconds(
        flops=2 * math.prod(features) * 5 * 3 * 3, elements=elements
    )


def test_functions_differ_in_cost():
    fast_memory = Device(memory_gb_per_second=1e6)
    costs = [seconds(graph_of(function, (1000,)), fast_memory) for function in (lambda x: -x, exp, sin)]
    assert 10 * costs[0] < costs[1] < costs[2] / 5


def test_numpy_is_priced_only_on_a_device_that_uses_it():
    graph = graph_of(CumulativeSum(0), (10**6,))
    assert seconds(graph) == pytest.approx(7e-6 + 2e6 * 2e-9, rel=0.01)
    assert seconds(graph, Device(100, 10, vector_gflops=50)) == kernel_seconds(operations=1e6, elements=2e6)


@pytest.mark.parametrize("dtype", [autopar.float32, autopar.float16])
@pytest.mark.parametrize(
    "function", [ops.tanh, ops.softmax, lambda x: ops.cumsum(x, 0), ops.argsort, lambda x: ops.matmul(x, x)]
)
def test_the_forecast_knows_what_runs_in_numpy(function, dtype):
    step, _ = compile_only(lambda x: function(x), [Tensor(shape=(8, 8), dtype=dtype)])
    assert all(task.is_generated for task in op_costs(step.graph).values()) == all(
        isinstance(call, KernelCall) for call in step.program.calls
    )


def stored_and_loaded(call):
    """The bytes of the different places that a call touches."""
    if not isinstance(call, KernelCall):
        return sum(buffer.type.nbytes for buffer in call.buffers)
    sizes = {}
    for step in call.kernel.steps:
        for access in step.accesses:
            if access.argument >= 0:
                whole = call.arguments[access.argument].buffer.type
                walked = math.prod(n for n, s in zip(call.kernel.loops, access.strides, strict=True) if s)
                walked *= step.depth.size if step.depth else 1
                sizes[access.argument] = min(walked, whole.size) * whole.dtype.itemsize
    return sum(sizes.values())


@pytest.mark.parametrize("family", ["mlp", "gpt"])
def test_the_forecast_moves_what_the_lowered_program_does(family):
    if family == "mlp":
        net = nn.SequentialCell(nn.Dense(300, 700), nn.GELU(), nn.Dense(700, 100))
        loss, batch = nn.MSELoss(), [np.zeros((48, width), np.float32) for width in (300, 100)]
    else:
        net = GPT(vocabulary=96, context=48, layers=2, width=96, heads=3, dropout=0.0)
        loss, batch = (
            lambda x, y: ops.cross_entropy(x.reshape(-1, 96), y.reshape(-1)),
            [np.zeros((6, 48), int)] * 2,
        )
    cell = nn.TrainOneStepCell(nn.WithLossCell(net, loss), nn.Adam(net.trainable_params()))
    step, _ = compile_only(cell, list(map(Tensor, batch)))
    forecast = sum(sum(task.moved) for task in op_costs(step.graph).values())
    assert forecast == pytest.approx(sum(map(stored_and_loaded, step.program.calls)), rel=0.15)


@dataclasses.dataclass(frozen=True)
class Stated(Opaque):
    def infer(self, x):
        return x

    def work(self, x):
        return Work(flops=500 * x.size, additions=30 * x.size, scratch_bytes=7 * x.nbytes)


def test_a_primitive_states_its_own_arithmetic_and_scratch():
    graph = graph_of(Stated(), (1000, 100))
    assert seconds(graph) == kernel_seconds(flops=5e7, operations=3e6, elements=2e5)
    assert fit(graph, 1).peak_bytes == (2 + 7) * 4e5


def test_a_sharded_weight_is_gathered_from_where_it_lies():
    with Builder() as builder:
        x, weight = (builder.input(TensorType((4000, 4000), FLOAT32)) for _ in range(2))
        graph = builder.finish([x], [product(x, weight)], [weight], [weight])
    rows = batch_sharding(x.shape, 2)
    plan = search(graph, 2, Cluster(DEVICE, Link(0, 4)), [rows], [rows], "zero3")
    half = weight.type.nbytes / 2
    assert plan.seconds - half / 4e9 == kernel_seconds(flops=4000**3, elements=2 * 4000**2)
    assert sum(Report(plan).event_seconds) == pytest.approx(plan.seconds)
