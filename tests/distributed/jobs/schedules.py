"""Each pipeline schedule gives the numbers of one rank."""

import json
import os
import sys
from pathlib import Path

import numpy as np
from harness import RANK, RANKS, alone, close, held, noise, run_checks, set_mode, trainer
from pipelines import Clipping, masked_loss, weights

import autopar
from autopar import nn
from autopar.models import GPT

FOLDER = Path(sys.argv[1])
EXHAUSTIVE = bool(os.environ.get("AUTOPAR_TEST_ALL"))

# The stages, the schedule and its chunks, and other settings.
CASES = [
    (4, "interleaved", 2, {}),
    (4, "zero_bubble", 1, {}),
]
if EXHAUSTIVE:
    CASES.append((2, "zero_bubble", 2, {"strategy": "zero3"}))
    CASES += [
        (stages, name, chunks, more)
        for name, chunks in (("1f1b", 1), ("interleaved", 3), ("zero_bubble", 1), ("zero_bubble", 2))
        for stages, more in (
            (4, {"recompute": "full"}),
            (2, {"strategy": "megatron"}),
            (2, {"strategy": "zero2"}),
        )
    ]


def schedule_of(step):
    return step._compiled().latest.plan.schedule[:2]


def pin(stages, name, chunks, **settings):
    config = {"pipeline_scheduler": name, "pipeline_chunks": chunks}
    set_mode(full_batch=True, pipeline_stages=stages, pipeline_config=config, **settings)


def check_a_transformer_with_tied_weights_dropout_a_mask_and_clipping():
    ids, labels = np.random.default_rng(0).integers(0, 11, (2, 18, 4), np.int32)
    labels[2:4] = labels[0, 1:] = -1

    def run():
        net = GPT(
            vocabulary=11,
            context=4,
            layers=3 if EXHAUSTIVE else 2,
            width=8,
            heads=2,
            dropout=0.1,
            tie_embeddings=True,
        )
        step = Clipping(
            nn.WithLossCell(net, masked_loss), nn.Momentum(net.trainable_params(), 1.0, 0.9)
        ).set_train()
        losses = [step(ids, labels) for _ in range(3)]
        # Together, since the keys' biases have no gradient but rounding.
        return step, (*losses, np.concatenate(weights(net), axis=None))

    _, expected = alone(run)
    for stages, name, chunks, settings in CASES:
        # 9 micro-batches make groups of unequal sizes.
        pin(stages, name, chunks, grad_accumulation_step=9, **settings)
        step, found = run()
        assert schedule_of(step) == (name, chunks)
        close(found, expected, 1e-4)


class Twice(nn.Cell):
    """Goes through 2 stages twice, with statistics, and skips to its own stage's other chunk and to the last."""

    def __init__(self):
        super().__init__()
        self.layers = nn.CellList(
            [
                nn.SequentialCell(nn.Dense(6, 6, has_bias=False), nn.BatchNorm1d(6), nn.Tanh())
                for _ in range(4)
            ]
        )
        for index, layer in enumerate(self.layers):
            layer.pipeline_stage = index % 2

    def construct(self, x):
        first = self.layers[0](x)
        return self.layers[3](self.layers[2](self.layers[1](first)) * first) * first


def check_chunks_by_hand_with_skips_statistics_and_evaluation():
    def run():
        net = Twice()
        micro_batches = nn.PipelineCell(nn.WithLossCell(net, nn.MSELoss()), 5)
        step = nn.TrainOneStepCell(micro_batches, nn.Momentum(net.trainable_params(), 0.02, 0.9)).set_train()
        losses = [step(noise(40, 6, seed=seed), noise(40, 6, seed=9)) for seed in range(2)]
        evaluated = micro_batches.set_train(False)(noise(10, 6), noise(10, 6, seed=1)), net(noise(3, 6))
        return step, net, (*losses, *evaluated, *weights(net))

    *_, expected = alone(run)
    for name in ("1f1b", "zero_bubble") if EXHAUSTIVE else ("zero_bubble",):
        set_mode(
            full_batch=True,
            pipeline_stages=2,
            pipeline_config={"pipeline_interleave": True, "pipeline_scheduler": name},
        )
        step, net, found = run()
        close(found, expected, 1e-4)
        assert schedule_of(step) == (name.replace("1f1b", "interleaved"), 2)
        is_mine = [index % 2 == RANK * 2 // RANKS for index in range(4)]
        assert [0 not in held(layer[0].weight) for layer in net.layers] == is_mine


def check_a_checkpoint_and_a_saved_plan_come_back():
    def network():
        return nn.SequentialCell([nn.Dense(6, 6, activation="tanh") for _ in range(8)])

    plan, checkpoint = FOLDER / "plan.json", FOLDER / "weights.ckpt"
    batch = noise(8, 6), noise(8, 6, seed=1)
    pin(4, "zero_bubble", 2, grad_accumulation_step=4, strategy_ckpt_save_file=plan)
    step = trainer(net := network())
    step(*batch)
    autopar.save_checkpoint(step, str(checkpoint))
    blocks, expected = list(map(held, net.get_parameters())), (step(*batch), step(*batch))
    assert json.loads(plan.read_text())["schedule"] == "zero_bubble"
    for settings in ({"pipeline_stages": 2, "pipeline_scheduler": "1f1b"}, {"strategy_ckpt_load_file": plan}):
        set_mode(full_batch=True, grad_accumulation_step=4, **settings)
        step = trainer(net := network())
        autopar.load_param_into_net(step, autopar.load_checkpoint(str(checkpoint)))
        close((step(*batch), step(*batch)), expected)
    assert (schedule_of(step), list(map(held, net.get_parameters()))) == (("zero_bubble", 2), blocks)


run_checks(globals())
