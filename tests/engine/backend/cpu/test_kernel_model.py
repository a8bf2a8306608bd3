import math
import re
import subprocess
import sys

import numpy as np
import pytest

import autopar
from autopar import Tensor, nn, ops
from autopar.common.api import compile_only
from autopar.engine.backend.cpu.codegen import host
from autopar.engine.backend.cpu.codegen.jit import generate
from autopar.engine.backend.cpu.kernel_model import CpuKernelModel, runs_in_numpy
from autopar.engine.backend.cpu.lowering import lower
from autopar.engine.backend.cpu.lowering.program import KernelCall
from autopar.engine.backend.cpu.lowering.statements import GENERATED_FUNCTIONS
from autopar.engine.ir.builder import Builder, trace
from autopar.engine.ir.primitives import elementwise
from autopar.engine.ir.primitives.contraction import contract
from autopar.engine.ir.primitives.reduction import Argsort
from autopar.engine.ir.primitives.windows import Convolution, Fold, Window
from autopar.engine.ir.types import BFLOAT16, FLOAT32, FLOAT64, TensorType
from autopar.engine.planner.cost.cost_model import CostModel
from autopar.engine.planner.memory.fit import Problem, fit
from autopar.engine.planner.search.search import search
from autopar.engine.report.text import Report
from autopar.engine.sharding.cluster import Cluster, Device, Link, NumPy
from autopar.engine.sharding.sharding import Mesh, Sharding, batch_sharding
from autopar.engine.sharding.strategies import Strategy, replicated_strategy
from autopar.models import GPT

DEVICE = Device(gflops=100, memory_gb_per_second=10, vector_gflops=50, numpy=NumPy(7, 2))


def graph_of(function, *shapes, dtype=FLOAT32):
    return trace(lambda *values: [function(*values)], [TensorType(shape, dtype) for shape in shapes])


def seconds(graph, device=DEVICE):
    model = CostModel(graph, Cluster(device))
    return sum(model.seconds(node, replicated_strategy(node, Mesh((1,)))) for node in graph.nodes)


def kernel_seconds(flops=0, operations=0, elements=0):
    return pytest.approx(math.hypot(flops / 100e9 + operations / 50e9, 4 * elements / 10e9), rel=1e-4)


def matmul(a, b):
    return contract("ik,kj->ij", a, b)


def test_a_chain_moves_only_its_ends():
    graph = graph_of(lambda a, b: (a + b) * a - b, (1000, 1000), (1000, 1000))
    assert seconds(graph) == kernel_seconds(operations=3e6, elements=3e6)


def test_a_matmul_shares_its_kernel_with_what_follows():
    graph = graph_of(lambda a, b, c: matmul(a, b) * c + c, (1000, 50), (50, 1000), (1000, 1000))
    assert seconds(graph) == kernel_seconds(flops=1e8, operations=2e6, elements=1e5 + 2e6)


def test_a_matmul_with_few_rows_costs_its_weight():
    one, four = (seconds(graph_of(matmul, (rows, 4000), (4000, 4000))) for rows in (1, 4))
    assert 4 * 4000**2 / 10e9 < one < four < 1.05 * one


def test_a_partial_matmul_is_stored_and_two_mesh_axes_both_divide_its_work():
    graph = graph_of(lambda a, b: -matmul(a, b), (600, 400), (400, 1000))
    whole = Sharding.replicated(Mesh((2, 4)), 2)
    a, b = whole.split((600, 400), 0, 0).split((600, 400), 1, 1), whole.split((400, 1000), 0, 1)
    strategy = Strategy((a, b), (whole.split((600, 1000), 0, 0).with_partial(axis=1),))
    found = CostModel(graph, Cluster(DEVICE)).seconds(graph.nodes[0], strategy)
    assert found == kernel_seconds(flops=2 * 300 * 100 * 1000, elements=300 * 100 + 100 * 1000 + 300 * 1000)


def test_a_convolution_costs_a_matmul_of_its_windows_and_reordering_its_weight():
    image, kernel, features = (2, 1, 5, 6, 6), (1, 7, 5, 3, 3), (2, 1, 7, 4, 4)
    graph = graph_of(Convolution((Window(6, 3),) * 2), image, kernel)
    elements = sum(map(math.prod, (image, kernel, features)))
    reordering = 3 * 4 * math.prod(kernel) / 10e9
    assert seconds(graph) - reordering == kernel_seconds(
        flops=2 * math.prod(features) * 5 * 3 * 3, elements=elements
    )


@pytest.mark.parametrize("dtype", [FLOAT32, FLOAT64])
def test_the_costly_functions_are_those_whose_generated_code_calls_the_c_library(dtype):
    fast_memory, costs = Device(memory_gb_per_second=1e6), {True: [], False: []}
    for name in sorted(GENERATED_FUNCTIONS["f"] - {"select"}):
        function = getattr(elementwise, name)
        arity = len(function.partials) or 2
        graph = graph_of(function, *[(1024,)] * arity, dtype=dtype)
        (call,) = lower(graph).calls
        source = str(generate(call.kernel, host())[0])
        # Vector code for a sine or a cosine leaves only huge angles to the library.
        calls_library = re.search(r"declare \S+ @(?!llvm)", source) and "fmuladd" not in source
        costs[bool(calls_library)].append(seconds(graph, fast_memory))
    assert 3 * max(costs[False]) < min(costs[True])


def test_the_model_loads_neither_the_lowering_nor_llvm():
    code = (
        "import sys; from autopar.engine.registry import load; before = set(sys.modules); "
        "load('cpu', 'kernel_model'); print(*set(sys.modules) - before)"
    )
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    assert "kernel_model" in loaded and not re.search("llvmlite|lowering", loaded)


def test_a_few_of_many_cost_far_less_than_a_sort():
    few, whole = (seconds(graph_of(Argsort(1, True, count), (8, 50_000))) for count in (50, None))
    assert 5 * few < whole


def test_numpy_is_costed_only_on_a_device_that_uses_it():
    graph = graph_of(Fold(0, Window(10**6, 1)), (10**6, 1))
    assert seconds(graph) == pytest.approx(7e-6 + 2e6 * 2e-9, rel=0.01)
    assert seconds(graph, Device(100, 10, vector_gflops=50)) == kernel_seconds(operations=1e6, elements=2e6)


@pytest.mark.parametrize("dtype", [autopar.float32, autopar.float16])
@pytest.mark.parametrize(
    "function", [ops.tanh, ops.softmax, lambda x: ops.cumsum(x, 0), ops.argsort, lambda x: ops.matmul(x, x)]
)
def test_the_model_knows_what_runs_in_numpy(function, dtype):
    step, _ = compile_only(lambda x: function(x), [Tensor(shape=(8, 8), dtype=dtype)])
    costs = CpuKernelModel(step.graph, DEVICE).costs
    assert all(not runs_in_numpy(node.primitive) for node in costs) == all(
        isinstance(call, KernelCall) for call in step.program.calls
    )


def stored_and_loaded(call):
    """The bytes of the different buffers that a call touches."""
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
def test_the_predicted_traffic_is_that_of_the_lowered_program(family):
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
    predicted = sum(sum(cost.traffic) for cost in CpuKernelModel(step.graph, DEVICE).costs.values())
    assert predicted == pytest.approx(sum(map(stored_and_loaded, step.program.calls)), rel=0.15)


@pytest.mark.parametrize("dtype", [FLOAT32, BFLOAT16])
def test_the_predicted_peak_of_a_matmul_is_that_of_its_program(dtype):
    graph = graph_of(matmul, (512, 1024), (1024, 64), dtype=dtype)
    assert fit(Problem(graph, 1)).peak_bytes == pytest.approx(lower(graph).memory_bytes, rel=0.05)


def test_a_sharded_weight_is_gathered_from_where_it_lies():
    with Builder() as builder:
        x, weight = (builder.input(TensorType((4000, 4000), FLOAT32)) for _ in range(2))
        graph = builder.finish([x], [matmul(x, weight)], [weight], [weight])
    rows = batch_sharding(x.shape, 2)
    plan = search(graph, 2, Cluster(DEVICE, Link(0, 4)), [rows], [rows], "zero3")
    half = weight.type.nbytes / 2
    assert plan.seconds - half / 4e9 == kernel_seconds(flops=4000**3, elements=2 * 4000**2)
    assert sum(Report(plan).event_seconds) == pytest.approx(plan.seconds)
