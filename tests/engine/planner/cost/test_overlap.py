"""Overlap and the host's dispatch, against closed forms."""

import pytest
from msgspec.structs import replace

import autopar
from autopar import Tensor, context, nn, parallel
from autopar.engine.planner.search.search import search
from autopar.engine.report.text import Report
from autopar.engine.sharding.cluster import Cluster, Device, Link, Overlap
from tests.engine.planner.search.test_search import mlp_step

WIDTH, LAYERS, ROWS, RANKS = 1024, 4, 4096, 4
MATMUL = 2 * ROWS * WIDTH**2 / RANKS / 1e12
FORWARD, BACKWARD = LAYERS * MATMUL, (2 * LAYERS - 1) * MATMUL  # The input needs no gradient.
GATHERED = LAYERS * 4 * WIDTH**2 * (RANKS - 1) / RANKS
DEVICE = Device(1000, 1e9, vector_gflops=1e12, kernels="gpu")
"""Only its matmuls take time."""
MOSTLY = Overlap(0.75, 0.75, 0.75)


@pytest.fixture(scope="module")
def graph():
    return mlp_step([WIDTH] * (LAYERS + 1), ROWS)


def planned(graph, strategy, rate, overlap=MOSTLY):
    plan = search(graph, RANKS, Cluster(DEVICE, Link(0, rate), overlap=overlap), strategy=strategy)
    assert plan.lower_bound <= plan.seconds == pytest.approx(sum(Report(plan).event_seconds), rel=1e-4)
    return plan


@pytest.mark.parametrize(
    ("rate", "overlap", "hidden"),
    [
        (10, Overlap(), 0),
        (10, MOSTLY, 0.75 * 2 * GATHERED / 10e9),
        (0.1, MOSTLY, BACKWARD),
        (10, Overlap(0.9), 0),
    ],
)
def test_gradients_hide_their_share_but_no_more_than_the_backward_pass(graph, rate, overlap, hidden):
    expected = FORWARD + BACKWARD + 2 * GATHERED / (rate * 1e9) - hidden
    assert planned(graph, "data_parallel", rate, overlap).seconds == pytest.approx(expected, rel=1e-3)


def test_on_a_slow_link_no_plan_hides_more_than_it_computes(graph):
    plan = planned(graph, "zero3", 0.1)
    sending = Report(plan).comm_bytes / 0.1e9
    assert sending * 0.999 <= plan.seconds < sending + 0.1 * (FORWARD + BACKWARD)


@pytest.mark.parametrize(("share", "hidden"), [(0, 0), (0.75, 0.75)])
def test_zero_1_scatters_its_gradients_even_if_an_all_reduce_would_hide_better(graph, share, hidden):
    plan = planned(graph, "zero1", 10, Overlap(reduce_scatter=share, all_reduce=0.9))
    assert plan.seconds == pytest.approx(FORWARD + BACKWARD + (2 - hidden) * GATHERED / 10e9, rel=1e-3)


def test_activations_hide_nothing(graph):
    with_it, without = (planned(graph, "megatron", 10, each).seconds for each in (MOSTLY, Overlap()))
    assert with_it == pytest.approx(without, rel=1e-6)


@pytest.mark.parametrize("rate", [0.1, 2, 50])
def test_the_bound_holds_for_every_preset(graph, rate):
    best = planned(graph, "auto", rate)
    for name in ("data_parallel", "zero1", "zero3", "megatron", "megatron_zero3"):
        assert best.lower_bound <= best.seconds <= planned(graph, name, rate).seconds * (1 + 1e-6)


def looped(tmp_path, micro_batches, text):
    """The figures of a data-parallel step whose micro-batches have ROWS each."""
    (file := tmp_path / "c.toml").write_text(
        "version = 3\nlink = {latency_microseconds = 0, gb_per_second = 0.1}\ndevice.kernels = 'gpu'\n"
        f"device.gflops = 1000\ndevice.vector_gflops = 1e12\ndevice.memory_gb_per_second = 1e9\n{text}"
    )
    context.set_auto_parallel_context(
        parallel_mode="auto_parallel",
        device_num=RANKS,
        full_batch=True,
        strategy="data_parallel",
        pipeline_stages=1,
        grad_accumulation_step=micro_batches,
        cluster=str(file),
    )
    net = nn.SequentialCell([nn.Dense(WIDTH, WIDTH, has_bias=False) for _ in range(LAYERS)])
    step = nn.TrainOneStepCell(nn.WithLossCell(net, nn.MSELoss()), nn.Adam(net.trainable_params()))
    batch = Tensor(shape=(micro_batches * ROWS, WIDTH), dtype=autopar.float32)
    return parallel.plan(step, batch, batch).to_dict(baselines=False)


@pytest.mark.parametrize(("outside_loop", "hidden"), [("false", 0), ("true", BACKWARD)])
def test_a_reduction_after_a_loop_hides_behind_one_micro_batch_at_most(tmp_path, outside_loop, hidden):
    found = looped(tmp_path, 3, f"overlap = {{all_reduce = 0.9, outside_loop = {outside_loop}}}")
    expected = 3 * (FORWARD + BACKWARD) + 2 * GATHERED / 0.1e9 - hidden
    assert found["step_seconds"] == pytest.approx(expected, rel=1e-3)


def test_a_slow_host_paces_the_micro_batches_and_the_reduction_follows(tmp_path):
    quick, slow, slower = (looped(tmp_path, 3, f"device.dispatch_microseconds = {x}") for x in (10, 1e5, 2e5))
    reducing = 2 * GATHERED / 0.1e9
    assert quick["step_seconds"] == pytest.approx(3 * (FORWARD + BACKWARD) + reducing, rel=1e-3)
    kernels = (slow["step_seconds"] - reducing) / 3 / 0.1
    assert kernels == pytest.approx(round(kernels), abs=0.01) and 3 * LAYERS - 1 < kernels < 4 * LAYERS + 4
    assert slower["step_seconds"] == pytest.approx(3 * kernels * 0.2 + reducing, rel=1e-3)
    assert slow["lower_bound_seconds"] <= slow["step_seconds"]


def test_without_a_loop_a_step_takes_the_longer_of_the_hosts_time_and_the_devices(graph):
    def seconds(dispatch):
        cluster = Cluster(replace(DEVICE, dispatch_microseconds=dispatch), Link(0, 10))
        return Report(search(graph, RANKS, cluster, strategy="data_parallel")).step_seconds

    assert seconds(100) == seconds(0) and seconds(2e5) == pytest.approx(2 * seconds(1e5))
