"""The GPU kernel model, against closed forms."""

import functools

import pytest
from msgspec.structs import replace

import autopar
from autopar import Tensor, ops
from autopar.engine.capture.state import peek
from autopar.engine.capture.tracing import capture
from autopar.engine.ir.primitives.composite import Softmax
from autopar.engine.ir.types import BFLOAT16, FLOAT32, FLOAT64
from autopar.engine.passes.simplify import simplify
from autopar.engine.planner.memory.fit import Problem, fit
from autopar.engine.planner.search.search import search
from autopar.engine.report.text import Report
from autopar.engine.sharding.cluster import Cluster, Device, MatmulRates, load_cluster
from tests.engine.backend.cpu.test_kernel_model import graph_of, matmul, seconds
from tests.engine.planner.search.test_search import mlp_step

GPU = Device(
    1000, 100, vector_gflops=500, kernels="gpu", matmul_gflops=MatmulRates(16_000), launch_microseconds=5
)
LAUNCH, BYTE = 5e-6, 1e-11


@pytest.mark.parametrize(("dtype", "rate"), [(FLOAT32, 1e12), (BFLOAT16, 16e12), (FLOAT64, 0.5e12)])
def test_a_large_matmul_runs_at_the_rate_of_its_dtype(dtype, rate):
    graph = graph_of(matmul, (4000, 4000), (4000, 4000), dtype=dtype)
    assert seconds(graph, GPU) == pytest.approx(LAUNCH + 2 * 4000**3 / rate)


def test_traffic_that_is_exposed_slows_a_narrow_matmul():
    graph = graph_of(matmul, (4000, 100), (100, 4000))
    traffic = 4 * (4000**2 + 8e5) * BYTE
    assert seconds(graph, replace(GPU, exposed_traffic=0.5)) == pytest.approx(LAUNCH + 3.2e-3 + traffic / 2)


def test_a_matmul_has_no_epilogue():
    graph = graph_of(lambda a, b: -matmul(a, b), (1000, 2), (2, 1000))
    assert seconds(graph, GPU) == pytest.approx(2 * LAUNCH + 4 * (4000 + 3e6) * BYTE)


def test_pointwise_nodes_and_a_row_reduction_are_one_kernel():
    graph = graph_of(lambda a, b: Softmax((1,))(a * b) + a, (10, 10**6), (10, 10**6))
    assert seconds(graph, GPU) == pytest.approx(LAUNCH + 4 * 3e7 * BYTE)


def test_a_long_pointwise_chain_is_bound_by_its_arithmetic():
    graph = graph_of(lambda x: sum([x] * 100, x), (10**6,))
    assert seconds(graph, GPU) == pytest.approx(LAUNCH + 100e6 / 500e9)


def test_attention_is_one_kernel_that_stores_no_scores():
    qkv = [Tensor(shape=(1, 8, 4096, 128), dtype=autopar.bfloat16) for _ in range(3)]
    types = [peek(each).type for each in qkv]
    graph = simplify(capture(lambda *qkv: ops.scaled_dot_product_attention(*qkv), qkv, {}, types).graph)
    assert fit(Problem(graph, 1, Cluster(GPU))).peak_bytes == 4 * types[0].nbytes
    matmuls, softmax = 4 * 8 * 4096**2 * 128 / 16e12, 8 * 4096**2 * 12 / 500e9
    assert matmuls < seconds(graph, GPU) < matmuls + softmax


def attention_seconds(**options):
    qkv = [Tensor(shape=(1, 8, 4096, 128), dtype=autopar.bfloat16) for _ in range(3)]
    attend = functools.partial(ops.scaled_dot_product_attention, **options)
    graph = simplify(capture(lambda *qkv: attend(*qkv), qkv, {}, [peek(each).type for each in qkv]).graph)
    return seconds(graph, replace(GPU, vector_gflops=1e12, launch_microseconds=0))


def test_causal_attention_costs_half_unless_dropout_makes_it_store_its_scores():
    assert attention_seconds(is_causal=True) == pytest.approx(attention_seconds() / 2, rel=0.01)
    # The scores are written and read in float32, and the weights in bfloat16.
    assert attention_seconds(is_causal=True, dropout_p=0.1) == pytest.approx(
        8 * 4096**2 * 12 * BYTE, rel=0.03
    )


@pytest.mark.parametrize(("dtype", "data_sheet"), [(FLOAT32, 67e12), (BFLOAT16, 989e12)])
def test_an_h100_holds_only_a_matmuls_shards_and_nears_its_data_sheet(dtype, data_sheet):
    side = 16384
    plan = fit(
        Problem(graph_of(matmul, (side, side), (side, side), dtype=dtype), 2, load_cluster("h100-80gb"))
    )
    assert plan.peak_bytes == 2 * side**2 * dtype.itemsize
    assert 0.55 * data_sheet < side**3 / plan.seconds < data_sheet


@pytest.mark.parametrize("rows", [8, 1 << 16])
def test_the_report_agrees_with_the_search(rows):
    plan = search(mlp_step([1024, 8192, 1024], rows), 16, load_cluster("a100-80gb"))
    assert plan.lower_bound <= plan.seconds == pytest.approx(Report(plan).step_seconds, rel=0.01)
