import pytest

from autopar.engine.backend.torch.calibration import ON_GPU, device_of
from autopar.engine.ir.builder import bind, trace
from autopar.engine.ir.primitives.attention import Attention, AttentionGrad
from autopar.engine.ir.types import BFLOAT16, FLOAT16, FLOAT32, FLOAT64, TensorType
from autopar.engine.sharding.cluster import Device, MatmulRates
from tests.engine.backend.cpu.test_kernel_model import graph_of, matmul, seconds


def test_the_rates_found_are_those_with_which_the_model_gives_the_probes_times():
    rates = MatmulRates(bfloat16=700_000, float16=650_000, float64=40_000, tfloat32=300_000)
    device = Device(
        50_000,
        2800,
        vector_gflops=20_000,
        kernels="gpu",
        matmul_gflops=rates,
        launch_microseconds=2,
        dispatch_microseconds=9,
        exposed_traffic=0.6,
    )
    side, rows = ON_GPU.side, TensorType((1, 16, ON_GPU.side, 128), FLOAT16)

    def product(dtype, rows=side, width=side):
        return graph_of(matmul, (rows, width), (width, width), dtype=dtype)

    def attend(q, k, v, d_out):
        return bind(
            AttentionGrad(Attention(1.0), (0, 1, 2)), [q, k, v, *bind(Attention(1.0), [q, k, v]), d_out]
        )

    graphs = {each.name: product(each) for each in (BFLOAT16, FLOAT16, FLOAT32, FLOAT64)}
    graphs["narrow"] = product(FLOAT16, 8 * side, side // 8)
    graphs["stream"] = graph_of(lambda a, b: a + b, *[(ON_GPU.streamed,)] * 2)
    graphs["attention"] = trace(attend, [rows] * 4)
    times = {name: seconds(graph, device) for name, graph in graphs.items()}
    times |= {"tfloat32": seconds(graphs["float32"], device.with_tf32()), "launch": 2e-6, "dispatch": 9e-6}
    found = device_of(times, ON_GPU)
    assert found.vector_gflops == pytest.approx(20_000, rel=0.05)
    assert (found.matmul_gflops, found.gflops, found.memory_gb_per_second) == (rates, 50_000, 2800)
    assert (found.exposed_traffic, found.launch_microseconds, found.dispatch_microseconds) == (0.6, 2, 9)
