"""What the jobs share. Each job is one script of many checks, since starting ranks is what takes the time."""

import contextlib
import os

import numpy as np

import autopar
from autopar import context, nn
from autopar.communication import get_group_size, get_rank, init
from autopar.engine.runtime.shards import state_shard

init()
RANK, RANKS = get_rank(), get_group_size()

if IS_TORCH := os.environ.get("AUTOPAR_BACKEND") in ("torch", "gpu"):
    from autopar.engine.backend.torch import program

    # The buckets that large models get on NCCL, scaled to these: one for each layer, with its weight alone.
    program._GLOO = program._NCCL = program._NCCL._replace(least_bytes=1, alone_bytes=4096)


def set_mode(parallel_mode="auto_parallel", mode=context.GRAPH_MODE, **settings):
    context.reset_auto_parallel_context()
    context.set_context(mode=mode)
    context.set_auto_parallel_context(parallel_mode=parallel_mode, **settings)
    autopar.set_seed(0)


def alone(function, *args):
    """The oracle: what `function` gives on one rank, op by op, with the reference kernels."""
    set_mode("stand_alone", context.PYNATIVE_MODE)
    return function(*args)


def ar(*shape):
    return np.arange(np.prod(shape), dtype=np.float32).reshape(shape)


def noise(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def close(got, expected, tolerance=2e-5):
    if isinstance(expected, tuple):
        for pair in zip(got, expected, strict=True):
            close(*pair, tolerance)
        return
    assert np.shape(got) == np.shape(expected), (np.shape(got), np.shape(expected))
    scale = np.abs(np.asarray(expected)).max(initial=0)
    np.testing.assert_allclose(np.asarray(got), np.asarray(expected), rtol=tolerance, atol=tolerance * scale)


def held(parameter):
    """The shape of what this rank keeps of a Parameter."""
    return state_shard(parameter).array.shape


def is_sharded(parameter):
    return state_shard(parameter).placement.is_split


def trainer(network, optimizer=nn.Adam, rate=0.01):
    step = nn.TrainOneStepCell(
        nn.WithLossCell(network, nn.MSELoss()), optimizer(network.trainable_params(), rate)
    )
    return step.set_train()


@contextlib.contextmanager
def raises(kind, text):
    try:
        yield
    except kind as error:
        assert text in str(error), error
    else:
        raise AssertionError(f"no {kind.__name__} was raised")


def run_checks(namespace):
    for name, check in list(namespace.items()):
        if name.startswith("check_"):
            set_mode(full_batch=True)
            check()
            print(f"passed {name}")
