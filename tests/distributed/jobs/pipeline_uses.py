"""Micro-batches and stages with the rest: hand-made plans, loss scales, checkpoints, saved plans and the search."""

import sys
from pathlib import Path

import numpy as np
from harness import RANK, alone, close, held, noise, run_checks, set_mode, trainer
from pipelines import (  # noqa: F401
    check_accumulation_is_the_whole_batch_with_tied_weights_a_mask_and_clipping,
    check_large_messages_between_unlike_layouts_and_rows_of_each_rank,
    check_stages_by_hand_with_a_skip_statistics_dropout_and_evaluation,
    stages_of,
    weights,
)

import autopar
from autopar import Tensor, nn, parallel

FOLDER = Path(sys.argv[1])


def check_ranks_that_share_one_stage_combine_their_gradients_once():
    def run():
        step = trainer(net := nn.SequentialCell(nn.Dense(6, 9), nn.Tanh(), nn.Dense(9, 6)), nn.SGD, 0.5)
        return step, (step(*batch), step(*batch), *weights(net))

    batch = noise(21, 6), noise(21, 6, seed=1)
    _, expected = alone(run)
    for strategy in ("zero3", "megatron", "data_parallel"):
        set_mode(full_batch=True, grad_accumulation_step=3, strategy=strategy)
        step, found = run()
        close(found, expected)
    collectives = parallel.plan(step, *batch).to_dict(baselines=False)["collectives"]
    assert sum(each["calls"] for each in collectives) == 5  # four gradients and the loss


def check_an_overflow_on_one_stage_skips_the_update_on_all():
    set_mode(full_batch=True, pipeline_stages=2)
    net = nn.SequentialCell([nn.Dense(3, 3) for _ in range(4)])
    loss = nn.PipelineCell(nn.WithLossCell(net, lambda x, y: (x * y).sum()), 2)
    step = nn.TrainOneStepWithLossScaleCell(
        loss, nn.SGD(net.trainable_params(), 0.1), nn.DynamicLossScaleUpdateCell(2.0**100, 2, 10)
    )
    before = weights(net)
    net[0].weight.set_data(0.0)  # so that only the first layer's gradient sees the huge input
    _, overflow, scale = step(np.full((4, 3), 1e30, np.float32), noise(4, 3))
    assert overflow.item() and scale.item() == 2.0**99
    close(weights(net)[1:], before[1:], 0)


def check_a_checkpoint_and_a_saved_plan_come_back():
    def network():
        return nn.SequentialCell([nn.Dense(6, 6, activation="tanh") for _ in range(4)])

    plan, checkpoint, batch = (
        FOLDER / "plan.json",
        FOLDER / "weights.ckpt",
        (noise(8, 6), noise(8, 6, seed=1)),
    )
    set_mode(
        full_batch=True,
        pipeline_stages=2,
        grad_accumulation_step=4,
        strategy_ckpt_save_file=plan,
    )
    step = trainer(net := network())
    step(*batch)
    autopar.save_checkpoint(step, str(checkpoint))
    blocks, expected = list(map(held, net.get_parameters())), (step(*batch), step(*batch))
    for settings in ({}, {"grad_accumulation_step": 4, "strategy_ckpt_load_file": plan}):
        set_mode(full_batch=True, **settings)
        step = trainer(net := network())
        autopar.load_param_into_net(step, autopar.load_checkpoint(str(checkpoint)))
        close((step(*batch), step(*batch)), expected)
    assert list(map(held, net.get_parameters())) == blocks


def check_the_search_chooses_stages_over_a_slow_link():
    cluster = FOLDER / f"slow{RANK}.toml"
    cluster.write_text(
        "version = 1\ndevices_per_host = 1\n[network]\ngb_per_second = 0.1\nlatency_microseconds = 0\n"
        "[device]\ngflops = 0.5"
    )
    batch = Tensor(noise(64, 32)), Tensor(noise(64, 32, seed=1))

    def run():
        step = trainer(nn.SequentialCell([nn.Dense(32, 32, activation="tanh") for _ in range(12)]))
        return step, (step(*batch), step(*batch))

    _, expected = alone(run)
    set_mode(full_batch=True, grad_accumulation_step=32, cluster=cluster)
    step, losses = run()
    close(losses, expected)
    assert stages_of(step.weights[0]) > 1


run_checks(globals())
