"""Ring attention on four ranks gives the one-rank numbers."""

import sys
from pathlib import Path
from unittest import mock

import numpy as np
from harness import RANK, alone, close, run_checks, set_mode

import autopar
from autopar import Tensor, context, nn, ops
from autopar.engine.backend.base import backend_for
from autopar.engine.backend.cpu.collectives import mpi
from autopar.engine.backend.cpu.collectives.progress_thread import progress_thread
from autopar.engine.ir.builder import evaluate
from autopar.engine.ir.primitives.attention import Attention, AttentionGrad
from autopar.engine.sharding.pairs import paired_axes
from autopar.models import Llama
from tests.backends import EXHAUSTIVE
from tests.engine.lockstep import blocks
from tests.engine.spmd.test_ring_attention import random_case

FOLDER = Path(sys.argv[1])
CLUSTER = FOLDER / f"slow-{RANK}.toml"
CLUSTER.write_text("version = 2\n[device]\ngflops = 0.1\n[link]\nlatency_microseconds = 0\n")
"""Arithmetic is all that counts here, so the search wants causal attention balanced."""


def run_case(seed, lengths):
    backend = backend_for(context._options().runs_on)
    plan, arrays = random_case(seed, [(4,), (2, 2)], lengths)
    inputs = [backend.from_host(x.copy()) for x in blocks(arrays, plan.input_shardings, RANK)]
    outputs = backend.load(backend.lower(plan, RANK)).run(inputs, [])
    for found, wanted in zip(
        outputs, blocks(evaluate(plan.graph, arrays), plan.output_shardings, RANK), strict=True
    ):
        np.testing.assert_allclose(backend.to_host(found, wanted.dtype), wanted, 1e-9, 1e-9, strict=True)


def check_random_cases():
    """Shards of 3 tokens leave a rank empty, and those of 530 are for the flash kernel."""
    for seed in range(24 * EXHAUSTIVE):
        run_case(seed, [530] if seed % 3 == 1 else [3])
    with (  # Messages stay in flight, as between hosts.
        mock.patch.object(mpi, "shared_memory_of", lambda group: None),
        mock.patch.object(progress_thread(), "overlaps", True),
    ):
        for seed in range(1, 9 if EXHAUSTIVE else 2):
            run_case(seed, [3 if seed % 2 else 13])


class Loss(nn.Cell):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def construct(self, ids, labels, *segments):
        logits = self.model(ids, segments=segments[0] if segments else None)
        return ops.cross_entropy(logits.astype(autopar.float32).swapaxes(1, 2), labels)


def train(batch=1, length=128, recompute=False, is_packed=False, **sizes):
    model = Llama(
        vocabulary=11, context=length, **{"layers": 1, "width": 12, "heads": 1, "mlp_width": 8} | sizes
    )
    if recompute:
        model.blocks[0].recompute()
    step = nn.TrainOneStepCell(Loss(model), nn.SGD(model.trainable_params(), 0.5)).set_train()
    ids, labels = np.random.default_rng(0).integers(11, size=(2, batch, length))
    inputs = list(map(Tensor, [ids, labels, *[np.sort(ids // 4)] * is_packed]))
    return step, np.array([float(step(*inputs)) for _ in range(3)])


def trains_in_a_ring(ranks, settings, tolerance=2e-5, **sizes):
    _, expected = alone(lambda: train(**sizes))
    set_mode(full_batch=True, cluster=str(CLUSTER), **settings)
    step, losses = train(**sizes)
    close(losses, expected, tolerance)
    plan = step._compiled().latest.stage_plan
    rings = [
        plan.mesh.extent(paired_axes(node, strategy))
        for node, strategy in zip(plan.graph.nodes, plan.strategies, strict=True)
        if isinstance(node.primitive, Attention | AttentionGrad)
    ]
    assert set(rings) == {ranks}, (rings, settings, sizes)
    assert len(rings) >= 2 + sizes.get("recompute", False)


def check_a_llama_trains_in_a_ring():
    trains_in_a_ring(4, {})
    if EXHAUSTIVE:
        trains_in_a_ring(4, {}, length=130, recompute=True, attention_dropout=0.2)
        four, two = {"context_parallel": 4}, {"context_parallel": 2}
        trains_in_a_ring(4, four, length=521, is_packed=True)
        trains_in_a_ring(4, four, window=20)
        trains_in_a_ring(4, four, 2e-2, dtype=autopar.bfloat16)
        trains_in_a_ring(4, four | {"grad_accumulation_step": 2, "recompute": "full"}, batch=2, layers=2)
        trains_in_a_ring(2, two | {"data_parallel": 2, "zero": 3}, batch=2)
        trains_in_a_ring(2, two | {"tensor_parallel": 2}, heads=6, kv_heads=2)
        trains_in_a_ring(2, two | {"pipeline_stages": 2, "grad_accumulation_step": 3}, batch=3, layers=2)


run_checks(globals())
