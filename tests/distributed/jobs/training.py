"""Training gives the one-rank numbers, under plans of each kind that the search finds unaided."""

import numpy as np
from harness import IS_TORCH, RANKS, alone, close, held, is_sharded, noise, run_checks, set_mode, trainer

from autopar import nn, parallel
from autopar.common.api import compile_only


def mlp(inputs, width, outputs, dropout):
    layers = [nn.Dense(inputs, width), nn.GELU(), nn.Dropout(p=dropout), nn.Dense(width, outputs)]
    return nn.SequentialCell(layers)


def train(batch, inputs, width, outputs, dropout):
    network = mlp(inputs, width, outputs, dropout)
    step = trainer(network, nn.SGD, 0.5)
    x, y = noise(batch, inputs), noise(batch, outputs, seed=1)
    losses = [float(step(x, y)) for _ in range(3)]
    return step, network, losses, tuple(weight.asnumpy() for weight in network.trainable_params())


def trains_as_one_rank(*sizes, dropout=0.25, **settings):
    _, _, *expected = alone(train, *sizes, dropout)
    set_mode(full_batch=True, **settings)
    step, network, *got = train(*sizes, dropout)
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


def check_a_step_that_was_planned_before_it_ran_overlaps_its_collectives():
    _, _, expected, _ = alone(train, 12, 16, 32, 4, 0.25)
    set_mode(full_batch=True, strategy="zero3")
    step, batch = trainer(mlp(16, 32, 4, 0.25), nn.SGD, 0.5), (noise(12, 16), noise(12, 4, seed=1))
    parallel.plan(step, *batch)
    close([float(step(*batch)) for _ in range(3)], expected)
    if IS_TORCH:  # On one host, the CPU back end has nothing to overlap.
        parts = compile_only(step, batch)[0].program.outline.parts.values()
        assert any(node.primitive.name == "start_all_gather" for part in parts for node in part.nodes)


def check_hand_made_data_parallel_plan():
    _, network = trains_as_one_rank(5, 100, 411, 30, strategy="data_parallel")
    assert not any(map(is_sharded, network.trainable_params()))


def check_collectives_that_overlap():
    """With uneven shards. The CPU back end overlaps only between hosts."""
    sizes = 4 * RANKS, 50, 31, 2
    for settings in [{"strategy": "zero2"}, {"strategy": "zero3", "grad_accumulation_step": 2}]:
        step, _ = trains_as_one_rank(*sizes, dropout=0.0, **settings)
        if IS_TORCH:
            parts = step._compiled().latest.program.outline.parts.values()
            names = {node.primitive.name for part in parts for node in part.nodes}
            assert {"start_reduce_scatter", "start_all_gather"} <= names, names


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
