"""In data_parallel each rank has its own model and batch, and only gradients are shared."""

import functools
import itertools

import numpy as np
from harness import RANK, RANKS, alone, close, noise, run_checks, set_mode, trainer

import autopar
from autopar import Parameter, Tensor, context, nn

MODES = (context.GRAPH_MODE, context.PYNATIVE_MODE)


def batch(rank):
    return noise(2 + rank, 5, seed=rank), noise(2 + rank, 3, seed=10 + rank)


def check_gradients_are_summed_or_averaged():
    start = noise(3, 5)
    errors = [(x, x @ start.T - y) for x, y in map(batch, range(RANKS))]
    total = sum(2 * error.T @ x / error.size for x, error in errors)
    for mode, mean in itertools.product(MODES, (False, True)):
        set_mode("data_parallel", mode, gradients_mean=mean)
        network = nn.Dense(5, 3, Tensor(start), "zeros")
        loss = trainer(network, nn.SGD, 0.1)(*map(Tensor, batch(RANK)))
        close(loss, np.mean(errors[RANK][1] ** 2))
        close(network.weight, start - 0.1 * total / (RANKS if mean else 1))


def check_sync_batch_norm_is_one_device_s_batch_norm():
    def session(layer, ranks, mode):
        x, y = (Tensor(np.concatenate([noise(2 + r, 3, 2, seed=r + k) for r in ranks])) for k in (0, 9))
        context.set_context(mode=mode)
        gradient = autopar.grad(lambda x: (layer(x) * y).sum())(x)
        return [each.asnumpy().copy() for each in (gradient, layer(x), layer.moving_variance)]

    halves = [list(range(RANKS // 2)), list(range(RANKS // 2, RANKS))]
    for mode, groups in zip(MODES, (None, halves), strict=True):
        members = halves[RANK >= RANKS // 2] if groups else range(RANKS)
        *by_row, variance = alone(functools.partial(session, nn.BatchNorm1d(3).set_train(), members, mode))
        start = sum(2 + rank for rank in members if rank < RANK)
        set_mode("data_parallel", mode)
        found = session(nn.SyncBatchNorm(3, process_groups=groups).set_train(), [RANK], mode)
        for ours, wanted in zip(
            found, [*(each[start:][: 2 + RANK] for each in by_row), variance], strict=True
        ):
            close(ours, wanted)


def check_stand_alone_ranks_share_nothing():
    def session():
        step = trainer(nn.Dense(5, 3), nn.SGD, 0.1)
        return [float(step(*map(Tensor, batch(RANK)))) for _ in range(1 + RANK)]

    expected = alone(session)
    set_mode("stand_alone")
    close(session(), expected)


def check_one_rank_can_evaluate_alone():
    set_mode("data_parallel", parameter_broadcast=True)
    network = nn.Dense(5, 3, bias_init="zeros")
    trainer(network, nn.SGD, 0.0)(*batch(RANK))
    if RANK == 1:
        close(network(noise(1, 5)), noise(1, 5) @ network.weight.asnumpy().T)


def check_reducer_takes_any_sizes_and_dtypes():
    shapes = [
        ((), np.float32),
        ((300_000,), np.float32),
        ((2, 3), np.float16),
        ((0,), np.float32),
        ((4,), np.float32),
    ]
    weights = [Parameter(np.zeros(*each)) for each in shapes]
    for mode, (mean, degree, divisor) in itertools.product(
        MODES, [(False, None, 1), (True, None, RANKS), (True, 2, 2)]
    ):
        set_mode("data_parallel", mode)
        gradients = [
            Tensor(np.full(shape, RANK + index, dtype)) for index, (shape, dtype) in enumerate(shapes)
        ]
        reduced = nn.DistributedGradReducer(weights, mean, degree)(gradients)
        for index, (shape, dtype) in enumerate(shapes):
            assert reduced[index].asnumpy().dtype == dtype
            close(reduced[index], np.full(shape, (sum(range(RANKS)) + RANKS * index) / divisor))


def check_reducer_leaves_global_gradients_alone():
    set_mode(gradients_mean=False)
    close(nn.DistributedGradReducer([Parameter(noise(3))])([Tensor(noise(3))])[0], noise(3))


def check_parameter_broadcast():
    x = Tensor(noise(2, 5))
    for mode, wrap in itertools.product(MODES, [lambda net: net, lambda net: autopar.jit(lambda x: net(x))]):
        set_mode("data_parallel", mode, parameter_broadcast=True)
        network = nn.Dense(5, 3, Tensor(noise(3, 5, seed=RANK)), "zeros")
        close(wrap(network)(x), noise(2, 5) @ noise(3, 5).T)
    set_mode("data_parallel", context.PYNATIVE_MODE, parameter_broadcast=True)
    weight = Parameter(noise(5, seed=RANK))
    close(autopar.grad(lambda: (weight * weight).sum(), None, weight)(), 2 * noise(5))


run_checks(globals())
