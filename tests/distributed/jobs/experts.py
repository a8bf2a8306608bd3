"""A mixture of experts on four ranks gives the one-rank numbers."""

import sys
from pathlib import Path

import numpy as np
from harness import RANK, RANKS, alone, close, held, run_checks, set_mode

from autopar import Tensor, context
from autopar.cli.config import load_job
from autopar.cli.training.build import build, use_devices
from autopar.engine.backend.base import backend_for
from autopar.engine.ir.builder import evaluate
from autopar.engine.ir.primitives.experts import ExpertsBase
from autopar.engine.sharding.pairs import paired_axes
from tests.backends import EXHAUSTIVE
from tests.engine.lockstep import blocks
from tests.engine.spmd.test_expert_parallelism import cases

CONFIG = Path(sys.argv[1]) / f"mixtral-{RANK}.toml"
CONFIG.write_text("""
version = 2
train = { batch = 8, steps = 3, warmup = 0, learning_rate = 0.02, balancing_weight = 0.5 }
[model]
family = "mixtral"
layers = 1
width = 8
heads = 2
mlp_width = 96
experts = 4
context = 6
vocabulary = 16
""")
CLUSTER = CONFIG.with_name(f"slow-{RANK}.toml")
CLUSTER.write_text(
    "version = 2\ndevice.gflops = 10\nlink = { latency_microseconds = 0, gb_per_second = 0.01 }"
)
BATCH = list(map(Tensor, np.random.default_rng(0).integers(16, size=(2, 8, 6), dtype=np.int32)))
QUICK = {("batch and experts",), ("length and experts", "experts"), ("hidden", "batch and experts")}


def check_every_strategy():
    backend = backend_for(context._options().runs_on)
    for uses, plan, operands in cases():
        if EXHAUSTIVE or uses in QUICK:
            inputs = [backend.from_host(x.copy()) for x in blocks(operands, plan.input_shardings, RANK)]
            outputs = backend.load(backend.lower(plan, RANK)).run(inputs, [])
            expected = blocks(evaluate(plan.graph, operands), plan.output_shardings, RANK)
            for found, wanted in zip(outputs, expected, strict=True):
                found = backend.to_host(found, wanted.dtype)
                np.testing.assert_allclose(found, wanted, 1e-9, 1e-9, err_msg=str(uses), strict=True)


def train(job, is_skewed):
    model, _, step = build(job)
    if is_skewed:  # All tokens start by choosing the first experts.
        model.blocks[0].mlp.router.weight.set_data(0.0)
    results = [step(*BATCH) for _ in range(job.train.steps)]
    return model, step, np.array([[float(each["loss"]), float(each["balancing_loss"])] for each in results])


def trains_as_one_rank(*changes, is_skewed=False, tolerance=1e-4):
    """Returns the model, and the numbers of ranks among which this stage's experts exchange tokens."""
    job = load_job(CONFIG, changes)
    *_, expected = alone(train, job, is_skewed)
    set_mode()
    use_devices(job.parallel, RANKS, job.train.accumulate)
    model, step, losses = train(job, is_skewed)
    close(losses, expected, tolerance)
    plan = step._compiled().latest.stage_plan
    return model, {
        plan.mesh.extent(paired_axes(node, strategy))
        for node, strategy in zip(plan.graph.nodes, plan.strategies, strict=True)
        if isinstance(node.primitive, ExpertsBase)
    }


def check_the_search_gives_each_rank_an_expert():
    model, ranks = trains_as_one_rank(
        f"parallel.cluster={CLUSTER}",
        "model.top_k=1",
        "parallel.stages=1",
        "train.accumulate=2",
        is_skewed=True,
    )
    assert ranks == {4} and held(model.blocks[0].mlp.gate) == (1, 96, 8), ranks


def check_expert_parallelism_combines_with_the_rest():
    others = [
        ["model.layers=2", "parallel.stages=2", "train.accumulate=4", "parallel.recompute=full"],
        ["parallel.tensor=2", "parallel.recompute=selective"],
        ["parallel.context=2"],
        ["parallel.data=4", "parallel.zero=1", "train.clip_norm=0.1"],
        ["parallel.data=4", "parallel.zero=3", "train.accumulate=2", "train.balancing_batch=1"],
        ["model.dtype=bfloat16"],
        ["model.dtype=float16"],
    ]
    for changes in others if EXHAUSTIVE else ():
        tolerance = 2e-2 if "dtype" in changes[0] else 1e-4
        assert trains_as_one_rank("parallel.expert=2", *changes, tolerance=tolerance)[1] == {2}, changes


run_checks(globals())
