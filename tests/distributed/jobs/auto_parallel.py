"""Checks of the steering job: scripts in MindSpore 2's style, whose context has no mode, give one rank's numbers."""

import json
import sys
from pathlib import Path

import numpy as np
from harness import RANK, RANKS, alone, close, held, noise, trainer

import autopar as ms
from autopar import context, dataset, nn, ops, parallel
from autopar.communication import get_local_rank, get_local_rank_size
from autopar.engine.runtime.shards import state_shard
from autopar.parallel.auto_parallel import AutoParallel

FOLDER = Path(sys.argv[1])
X, Y = noise(8, 48), noise(8, 4, seed=1)
RECORDED = json.loads((Path(__file__).parents[2] / "parallel/fixtures/layouts.json").read_text())[-1]
SHUFFLED = ms.Layout((2, 2), ("dp", "mp"), RECORDED["rank_list"])
GRID = ms.Layout((2, 2), ("dp", "mp"))


def layers():
    ms.set_seed(0)
    return nn.SequentialCell(nn.Dense(48, 24), nn.Tanh(), nn.Dense(24, 4))


def losses(step, x=X, y=Y):
    return tuple(float(step(x, y)) for _ in range(3))


def in_parallel(network):
    context.reset_auto_parallel_context()
    return AutoParallel(network)


EXPECTED = alone(lambda: losses(trainer(layers())))


def check_a_rank_holds_the_block_of_its_layout():
    net = layers()
    net[0].matmul.shard((SHUFFLED("None", "dp"), SHUFFLED("mp", "dp")))
    net[2].matmul.shard((SHUFFLED("None", ("mp", "dp")), SHUFFLED("None", ("mp", "dp"))))
    close(losses(in_parallel(trainer(net))), EXPECTED)
    top, bottom, left, right = RECORDED["blocks"][RANK]
    close(state_shard(net[0].weight).to_host(), net[0].weight.asnumpy()[top:bottom, left:right], 0)
    close(in_parallel(net)(X), alone(net, X))


def check_ranks_hand_in_the_blocks_of_a_layout():
    step = in_parallel(trainer(layers()))
    step.dataset_strategy((SHUFFLED("mp", "dp"), GRID(("mp", "dp"), "None")))
    dp, mp = divmod(RECORDED["rank_list"].index(RANK), 2)
    x, y = np.split(np.split(X, 2)[mp], 2, 1)[dp], np.split(Y, 4)[[0, 2, 1, 3][RANK]]
    close(losses(step, x, y), EXPECTED)


def accumulating(wrapper, around=lambda function: function):
    net = layers()
    optimizer = nn.Adam(net.trainable_params(), 0.01)
    loss = wrapper(nn.WithLossCell(net, nn.MSELoss()))
    gradient = ops.value_and_grad(lambda x, y: loss(x, y), None, optimizer.parameters)
    reducer = parallel.nn.PipelineGradReducer(optimizer.parameters, 4.0)

    @ms.jit
    def step(x, y):
        total, gradients = gradient(x, y)
        optimizer(reducer(gradients))
        return total / 4

    return around(step), net


def check_two_cells_with_different_settings_take_turns():
    def pipeline(loss):
        interleaved = nn.MicroBatchInterleaved(loss, 2)
        return nn.Pipeline(interleaved, 2, {"network._backbone.0": 0, "network._backbone.2": 1})

    staged, net = accumulating(pipeline, in_parallel)
    staged.pipeline(stages=2)
    sharded, other = accumulating(lambda loss: nn.GradAccumulation(loss, 4), in_parallel)
    sharded.hsdp(optimizer_level="level3")
    rows = [np.split(each, RANKS)[RANK] for each in (X, Y)]
    for expected in EXPECTED:
        close((float(staged(X, Y)), float(sharded(*rows))), (expected, expected))
    assert (np.prod(held(net[2].weight)) > 0) == (RANK >= 2)
    assert np.prod(held(other[0].weight)) == 48 * 24 // RANKS


def check_a_model_trains_and_saves_by_its_networks_settings():
    def trained(wrap, shards, folder):
        net = layers()
        data = dataset.NumpySlicesDataset(
            (X[:7], Y[:7]), shuffle=False, num_shards=shards, shard_id=RANK % shards
        )
        model = ms.Model(wrap(net), nn.MSELoss(), nn.Adam(net.trainable_params(), 0.01), {"loss"})
        saver = ms.ModelCheckpoint("net", str(FOLDER / folder), ms.CheckpointConfig(2))
        model.train(2, data.batch(8 // shards), saver)
        return model.eval(data.batch(8 // shards))["loss"], ms.load_checkpoint(saver.latest_ckpt_file_name)[
            "0.weight"
        ]

    expected = alone(trained, lambda net: net, 1, f"alone{RANK}")
    close(trained(in_parallel, RANKS, "together"), expected)


def check_a_loop_over_shards_of_unequal_length():
    def trained(wrap, shards):
        step = wrap(trainer(layers()))
        data = dataset.NumpySlicesDataset(
            (X[:5], Y[:5]), shuffle=False, num_shards=shards, shard_id=RANK % shards
        )
        return tuple(float(step(*batch)) for batch in data.batch(4 // shards))

    close(trained(in_parallel, RANKS), alone(trained, lambda step: step, 1))


def check_a_converted_checkpoint_trains_on_under_another_plan():
    net = layers()
    first = in_parallel(trainer(net, nn.SGD))
    net[0].matmul.shard((GRID("dp", "None"), GRID("mp", "None")))
    first.save_param_strategy_file(FOLDER / "plan.ckpt")
    first(X, Y)
    ms.save_checkpoint(net, FOLDER / f"src/rank_{RANK}/net.ckpt")
    parallel.transform_checkpoints(FOLDER / "src", FOLDER / f"dst{RANK}", "net", FOLDER / "plan.ckpt")
    with nn.utils.no_init_parameters():
        other = layers()
    parallel.load_distributed_checkpoint(other, [FOLDER / f"dst{RANK}/rank_0/net0.ckpt"])
    forward = parallel.shard(other, ((4, 1),), parameter_plan={"0.weight": (1, 4)})
    close(float(nn.MSELoss()(in_parallel(forward)(X), Y)), float(first(X, Y)))
    assert held(other[0].weight) == (24, 12)
    assert (get_local_rank(), get_local_rank_size()) == (RANK, RANKS)
