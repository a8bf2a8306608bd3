"""Buckets on a rank's graph: what they compute, where they start and end, and the memory that they take."""

import functools
import itertools
import random

import numpy as np
import pytest

from autopar import Tensor, context, nn, ops
from autopar.common.api import compile_only
from autopar.engine.backend.base import backend_for
from autopar.engine.ir.builder import evaluate
from autopar.engine.ir.check import check
from autopar.engine.ir.primitives.collective import AllGather, AllToAll, Collective, Start, Wait
from autopar.engine.ir.primitives.contraction import Contract
from autopar.engine.ir.types import BFLOAT16
from autopar.engine.ir.views import bases
from autopar.engine.options import DeviceChoice
from autopar.engine.spmd.buckets import partition_in_buckets
from autopar.engine.spmd.outline import outline
from autopar.engine.spmd.overlap import Transport
from tests.engine.backend.test_random_graphs import RandomGraph
from tests.engine.lockstep import assert_computes
from tests.engine.random_plans import random_plan

LAYERS, WIDTH, ROWS = 6, 12, 6
LAYER_SIZE = WIDTH * WIDTH + WIDTH
BY_LAYER = Transport(least_bytes=4 * LAYER_SIZE // 2, most_bytes=1 << 20, alone_bytes=1 << 20)
PLENTY = 1 << 30


class Layer(nn.Dense):
    def __init__(self, dtype):
        super().__init__(WIDTH, WIDTH)
        self.computes_in = dtype

    def construct(self, x):
        weight, bias = self.weight.astype(self.computes_in), self.bias.astype(self.computes_in)
        return ops.tanh(ops.matmul(x.astype(self.computes_in), weight) + bias).astype("float32")


@functools.cache
def compiled(strategy, ranks=3, dtype="float32", layers=LAYERS, **settings):
    context.reset_auto_parallel_context()
    context.set_auto_parallel_context(
        parallel_mode="auto_parallel", device_num=ranks, full_batch=True, strategy=strategy, **settings
    )
    net = nn.SequentialCell([Layer(dtype) for _ in range(layers)])
    step = nn.TrainOneStepCell(
        nn.WithLossCell(net, nn.MSELoss()), nn.Momentum(net.trainable_params(), 0.5, 0.9)
    )
    x = Tensor(np.ones((ROWS * ranks, WIDTH), np.float32))
    return compile_only(step, [x, x])[0]


def local(strategy, spare_bytes=PLENTY, transport=BY_LAYER, **settings):
    graph, _ = partition_in_buckets(compiled(strategy, **settings).stage_plan, 0, 0, spare_bytes, transport)
    check(graph)
    return graph


def letters(graph):
    """The order of the matmuls (m), the starts of gathers (G) and of sums (S), and their waits (g, s)."""

    def letter(primitive):
        if isinstance(primitive, Start | Wait):
            kind = "g" if isinstance(primitive.collective, AllGather) else "s"
            return kind.upper() if isinstance(primitive, Start) else kind
        return "m" * isinstance(primitive, Contract)

    return "".join(letter(node.primitive) for node in graph.nodes)


def starts(graph):
    return [node for node in graph.nodes if isinstance(node.primitive, Start)]


def operands_of(graph):
    generator = np.random.default_rng(0)
    return [np.asarray(generator.random(x.shape) / 4, x.dtype) for x in (*graph.inputs, *graph.state)]


def test_each_layers_gradients_start_when_ready_and_are_awaited_last():
    graph = local("data_parallel")
    assert letters(graph) == "m" * LAYERS + "mmS" * (LAYERS - 1) + "mS" + "s" * LAYERS
    # The first also carries the loss.
    assert [node.outputs[0].type.size for node in starts(graph)] == [LAYER_SIZE + 1] + [LAYER_SIZE] * (
        LAYERS - 1
    )
    assert all(node.primitive.is_donated for node in starts(graph))


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_the_next_layers_weights_are_fetched_while_this_one_runs(dtype):
    graph = local("zero3", dtype=dtype, transport=BY_LAYER._replace(least_bytes=64))
    matmuls, ahead = 0, {}
    for node in graph.nodes:
        matmuls += isinstance(node.primitive, Contract)
        if isinstance(node.primitive, Start):
            ahead[node.outputs[0]] = matmuls
        elif isinstance(node.primitive, Wait):
            ahead[node.inputs[0]] = matmuls - ahead[node.inputs[0]]
    gathers = [node for node in starts(graph) if isinstance(node.primitive.collective, AllGather)]
    assert all(ahead[node.outputs[0]] >= 1 for node in gathers)
    assert {node.outputs[0].dtype.name for node in gathers} == {dtype}
    assert sum(not node.tags.backward for node in gathers) == LAYERS - 1
    # The first layer needs no gradient for its input, and the last one's weight has just been read.
    assert sum(node.tags.backward for node in gathers) >= LAYERS - 2
    blocking = [node for node in graph.nodes if isinstance(node.primitive, AllGather)]
    assert len(blocking) == 1


def test_a_sharded_optimizer_reduces_in_the_backward_pass_and_gathers_during_the_updates():
    order = letters(local("zero2"))
    assert order.rindex("m") > order.index("S") and order.count("S") >= LAYERS
    assert order.index("G") < order.rindex("s") and order.count("G") >= LAYERS - 1


def test_a_large_tensor_is_sent_from_where_it_lies():
    graph = local("zero3", transport=BY_LAYER._replace(alone_bytes=4 * WIDTH * WIDTH))
    large = [node for node in starts(graph) if node.outputs[0].type.size == WIDTH * WIDTH]
    sent = [bases(graph).get(node.inputs[0], node.inputs[0]) for node in large]
    assert len(large) >= LAYERS and set(sent) <= set(graph.state)
    held = [x for node in graph.nodes if isinstance(node.primitive, Wait) for x in node.inputs[1:]]
    assert set(sent) <= set(held) and not any(node.primitive.is_donated for node in large)


def test_a_sum_of_bfloat16_overlaps_in_both_of_its_exchanges():
    step = compiled("data_parallel", gradient_compression="bfloat16")
    graph = local("data_parallel", gradient_compression="bfloat16")
    narrow = [node.primitive.collective for node in starts(graph) if node.outputs[0].dtype == BFLOAT16]
    assert {type(each) for each in narrow} == {AllToAll, AllGather}
    assert "G" in letters(graph).rpartition("m")[0]
    operands = operands_of(step.graph)
    assert_computes(step.stage_plan, operands, evaluate(step.graph, operands), PLENTY, BY_LAYER, 1e-2)


def test_a_result_that_is_needed_at_once_is_not_split_into_a_start_and_a_wait():
    context.set_auto_parallel_context(parallel_mode="semi_auto_parallel", device_num=2, full_batch=True)
    product = ops.MatMul().shard(((1, 2), (2, 1)))

    class Chain(nn.Cell):
        def construct(self, x, w):
            return ops.tanh(product(ops.tanh(product(x, w)), w))

    step, _ = compile_only(Chain(), [Tensor(np.ones((4, 4), np.float32))] * 2)
    graph, _ = partition_in_buckets(step.stage_plan, 0, 0, PLENTY, BY_LAYER)
    assert letters(graph) == "mm" and any(isinstance(node.primitive, Collective) for node in graph.nodes)


@pytest.mark.parametrize("strategy", ["data_parallel", "zero2", "zero3"])
def test_buckets_in_flight_stay_within_the_spare_memory(strategy):
    peaks = []
    for spare_bytes in (1000, 6000, 9000, 14000, PLENTY):
        transport = BY_LAYER._replace(has_reduce_scatter=False)
        graph, counted = partition_in_buckets(compiled(strategy).stage_plan, 0, 0, spare_bytes, transport)
        buffers = {
            node.outputs[0]: node.inputs[0].type.nbytes + node.outputs[0].type.nbytes
            for node in starts(graph)
        }
        changes = [
            buffers[node.outputs[0]] if isinstance(node.primitive, Start) else -buffers[node.inputs[0]]
            for node in graph.nodes
            if isinstance(node.primitive, Start | Wait)
        ]
        peaks.append(max(itertools.accumulate(changes, initial=0)))
        assert peaks[-1] <= counted <= spare_bytes
    assert peaks[0] < peaks[2] < peaks[-1]


def test_pytorchs_program_counts_its_buckets():
    backend, plan = backend_for(DeviceChoice("torch")), compiled("data_parallel").stage_plan
    plain, overlapping = (backend.lower(plan, 0, 0, spare_bytes).memory_bytes for spare_bytes in (0, 9000))
    assert plain + 4 * LAYER_SIZE <= overlapping <= plain + 9000


@pytest.mark.parametrize("settings", [{}, {"pipeline_stages": 2}], ids=["micro-batches", "pipeline"])
def test_a_bucket_ends_in_the_part_of_the_step_where_it_starts(settings):
    plan = compiled("zero3", ranks=4, grad_accumulation_step=2, **settings).plan
    for stage in range(plan.stage_count):
        ranks = plan.ranks(stage)
        graph, _ = partition_in_buckets(plan.stage_plan(stage).as_fed, 0, ranks.start, PLENTY, BY_LAYER)
        check(graph)
        assert {node.primitive.group for node in starts(graph)} == {tuple(ranks)}
        for part in outline(graph).parts.values():
            awaited = {node.inputs[0] for node in part.nodes if isinstance(node.primitive, Wait)}
            assert awaited == {node.outputs[0] for node in starts(part)}


@pytest.mark.parametrize("seed", range(24))
def test_random_plans_compute_the_same_in_buckets(seed):
    """On meshes with uneven and empty shards. The ranks are held to the same collectives in the same order."""
    chance = random.Random(seed)
    if seed % 4:
        case = RandomGraph(seed)
        graph, operands, tolerance = case.graph, [*case.inputs, *case.state], 1e-9
    else:
        graph = compiled("data_parallel", layers=2).graph
        operands, tolerance = operands_of(graph), 1e-5
    transport = Transport(chance.choice([1, 999]), chance.choice([999, 9999]), 500, chance.random() < 0.5)
    spare_bytes = chance.choice([4000, 20000, PLENTY])
    assert_computes(
        random_plan(graph, chance, shapes=[(3,), (5,), (13,), (2, 2)]),
        operands,
        evaluate(graph, operands),
        spare_bytes,
        transport,
        tolerance,
    )
