"""Training gives the one-rank numbers, under plans of each kind that the search finds unaided."""

import numpy as np
from harness import RANKS, alone, close, held, is_sharded, noise, run_checks, set_mode, trainer

from autopar import nn
from autopar.common.api import compile_only


def mlp(inputs, width, outputs):
    layers = [nn.Dense(inputs, width), nn.GELU(), nn.Dropout(p=0.25), nn.Dense(width, outputs)]
    return nn.SequentialCell(layers)


def train(batch, inputs, width, outputs):
    network = mlp(inputs, width, outputs)
    step = trainer(network, nn.SGD, 0.5)
    x, y = noise(batch, inputs), noise(batch, outputs, seed=1)
    losses = [float(step(x, y)) for _ in range(3)]
    return step, network, losses, tuple(weight.asnumpy() for weight in network.trainable_params())


def trains_as_one_rank(*sizes, **settings):
    _, _, *expected = alone(train, *sizes)
    set_mode(full_batch=True, **settings)
    step, network, *got = train(*sizes)
    close(got, tuple(expected))
    return step, network


def check_wide_model_shards_its_weights():
    _, network = trains_as_one_rank(4, 300, 1031, 300)
    for weight in (network[0].weight, network[3].weight):
        assert np.prod(held(weight)) < 1.02 * weight.size / RANKS


def check_small_model_splits_its_batch():
    step, _ = trains_as_one_rank(20001, 16, 32, 4)
    compiled, is_new = compile_only(step, [noise(20001, 16), noise(20001, 4)])
    assert not is_new and compiled.stage_plan.input_shardings[0].slices == (RANKS, 1)


def check_hand_made_data_parallel_plan():
    _, network = trains_as_one_rank(5, 100, 411, 30, strategy="data_parallel")
    assert not any(map(is_sharded, network.trainable_params()))


def check_train_evaluate_train():
    def session():
        network = nn.SequentialCell([nn.Dense(600, 900), nn.ReLU(), nn.Dense(900, 3)])
        step = trainer(network, nn.SGD, 0.1)
        x, y = noise(8, 600), noise(8, 3, seed=1)
        seen = (step(x, y), network(x[:3]), step(x, y), network(x[:3]))
        return network, tuple(tensor.asnumpy() for tensor in seen)

    _, expected = alone(session)
    set_mode(full_batch=True)
    network, got = session()
    assert is_sharded(network[0].weight)
    close(got, expected)


run_checks(globals())
