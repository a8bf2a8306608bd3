"""Scripts that say only `parallel_mode` give what they give on one rank, or are refused."""

import contextlib
import random
from unittest import mock

import numpy as np
from harness import RANK, RANKS, alone, ar, close, noise, raises, run_checks, set_mode, trainer

import autopar
from autopar import Parameter, Tensor, context, nn, ops
from autopar.dataset import GeneratorDataset, NumpySlicesDataset, vision
from autopar.engine.distributed.world import World
from autopar.engine.runtime import replicas
from autopar.engine.runtime.shards import state_shard

SHARDED = {"num_shards": RANKS, "shard_id": RANK}
MODES = (context.GRAPH_MODE, context.PYNATIVE_MODE)


class Refused(Exception):
    pass


@contextlib.contextmanager
def refused(text):
    """All ranks find a refusal together, so they can go on together if it is only an exception."""

    def stop(world, message):
        raise Refused(message)

    with mock.patch.object(World, "stop", stop), raises(Refused, text):
        yield


def on_all_ranks(array):
    return ops.all_gather(Tensor(np.asarray(array)[None])).asnumpy()


ROW_WISE = [
    lambda x, w: x * 2 + 1,
    lambda x, w: ops.tanh(ops.stop_gradient(x)),
    lambda x, w: x @ w,
    lambda x, w: x.new_ones(x.shape),
    lambda x, w: ops.ones((x.shape[0], 4)),
    lambda x, w: ops.rand_like(x) // 1 + 2,
    lambda x, w: x - w[0],
    lambda x, w: x[:, ::-1],
    lambda x, w: x - x.mean(1, True),
    lambda x, w: (x.T * 3).T,
    lambda x, w: x.reshape(len(x), 2, 2).sum(2).tile((1, 2)),
    lambda x, w: ops.cat([x[:, 2:], x[:, :2]], 1),
    lambda x, w: w[(x[:, 0] > 0).astype(autopar.int32)],
]
BESIDE = [
    lambda w, result: w.T * 1,
    lambda w, result: w.value(),
    lambda w, result: ops.cat([w, ops.ones((1, 4))]),
    lambda w, result: result.sum().reshape(1),
    lambda w, result: result[1:] + 1,
    lambda w, result: Tensor([1.0, 2.0]),
]


def generated(seed, is_sharded):
    """A loop over a dataset, with eager ops on each batch, and another input beside it."""
    choose = random.Random(seed)
    rows, batch = choose.randint(1, 14), choose.randint(1, 3)
    changes, beside = choose.choices(ROW_WISE, k=3), BESIDE[seed % len(BESIDE)]
    options = {"shuffle": choose.random() < 0.5, **(SHARDED if is_sharded else {})}
    data = NumpySlicesDataset(noise(rows, 4, seed=seed), **options).map(np.negative)
    data = data.batch(batch if is_sharded else batch * RANKS)
    w = Parameter(noise(4, 4, seed=seed))
    result = autopar.jit(lambda: w * 2)()
    score = autopar.jit(lambda x, other: (x * x).sum(0) + len(x) * other.sum())
    scores = []
    for _ in range(2):
        for (x,) in data:
            for change in changes:
                x = change(x, w)
            scores.append(score(x, beside(w, result)).asnumpy())
    assert len(scores) == 2 * data.get_dataset_size()
    return np.stack(scores)


def check_generated_loops():
    for seed in range(12):
        expected = alone(generated, seed, False)
        set_mode()
        close(generated(seed, is_sharded=seed % 5 != 4), expected)


def check_the_first_call_decides():
    set_mode()
    whole, own = (autopar.jit(lambda x, y: x.sum() + y.sum()) for _ in range(2))
    close(whole(ar(4), ar(3)), 9.0)
    with refused("input 1 is not the same on all ranks"):
        whole(ar(4), ar(3) + RANK)
    close(own(ar(RANK), ar(1) + RANK), sum(ar(rank).sum() + rank for rank in range(RANKS)))
    close(own(ar(3), ar(1)), 3.0 * RANKS)
    with refused("full_batch=True"):
        autopar.jit(lambda x, columns: x[:, columns])(ar(2, 2) + RANK, Tensor([1]))


def check_every_call_compares_its_inputs():
    total = autopar.jit(lambda x, scale: x.sum() * scale)
    for size in (5, 20_001, 300_000):
        x, one = noise(size), Tensor(1.0)
        changed = x.copy()
        changed[size // 2] += RANK == 1
        for other in [(changed, one), (np.roll(x, 2 * RANK), one), (x, Tensor(1.0 + RANK))]:
            total(x, one)
            with refused("is not the same on all ranks"):
                total(*other)
        shared = Tensor.from_numpy(x)
        total(shared, one)
        x[size // 3] += RANK
        with refused("is not the same on all ranks"):
            total(shared, one)


def check_rows_that_would_be_wrong_are_refused():
    set_mode()
    total = autopar.jit(lambda x: x.sum())
    (x,) = next(iter(NumpySlicesDataset(ar(12, 2), **SHARDED).batch(2)))
    first_set = x.copy()
    first_set[0] = 1
    for combined in (x - x.mean(0), x.T, x[1:], first_set):
        with refused("saw only one rank's part"):
            total(combined)
    with raises(ValueError, "this rank's one row"):
        (one,) = next(iter(NumpySlicesDataset(ar(12), **SHARDED).batch(1)))
        autopar.jit(lambda x: x * 2)(one) - one
    with raises(ValueError, "the number of this rank's rows"):
        autopar.jit(lambda x, count: x.sum() / count)(x, x.shape[0])
    with refused("some rows twice"):
        total(*next(iter(NumpySlicesDataset(ar(12), num_shards=2, shard_id=RANK % 2).batch(2))))
    data = NumpySlicesDataset(ar(12), **SHARDED).batch(2)
    list(data if RANK else ())
    with refused("in pass 2"):
        total(*next(iter(data)))


def check_no_row_is_repeated():
    set_mode()
    same = autopar.jit(lambda x: x + 0)
    count = 2 * RANKS + 1
    data = GeneratorDataset(lambda: iter(ar(count)), "x", **SHARDED).shuffle(4)
    for batches, rows in [(data.batch(1), count), (data.batch(1, drop_remainder=True), count - 1)]:
        seen = [same(x).asnumpy() for (x,) in batches]
        assert len(seen) == len(batches)
        close(np.sort(np.concatenate(seen)), ar(rows))
    alike = NumpySlicesDataset(np.ones(RANKS), **SHARDED).batch(1)
    assert same(*next(alike.create_tuple_iterator(output_numpy=True))).shape == (RANKS,)


def check_workers_give_the_one_rank_batches():
    def batches(size, workers, **shards):
        source = NumpySlicesDataset(noise(4 * RANKS + 1, 3, 3), **shards).map(vision.RandomCrop(2))
        data = source.map(lambda x: x + np.random.rand(), num_parallel_workers=workers).batch(size)
        same = autopar.jit(lambda x: x + 0)
        return np.concatenate([np.sort(same(x).asnumpy(), 0) for _ in range(2) for (x,) in data])

    expected = alone(lambda: batches(RANKS, 1, num_shards=1, shard_id=0))
    set_mode()
    close(batches(1, 2, **SHARDED), expected)


def check_each_rank_draws_its_own_numbers():
    def noisy(x):
        return x + np.random.rand()

    draws = [lambda: nn.Dropout(p=0.5).set_train()(ops.ones(64)), lambda: ops.randn(8)]
    for draw in draws:
        expected = alone(draw).asnumpy()
        for mode in MODES:
            set_mode("data_parallel", mode)
            drawn = on_all_ranks(draw())
            close(drawn[0], expected)
            assert len(np.unique(drawn, axis=0)) == RANKS
    set_mode()
    data = NumpySlicesDataset(np.zeros(2 * RANKS), **SHARDED).map(noisy)
    assert len(np.unique(on_all_ranks([x.item() for _ in range(2) for (x,) in data]))) == 4 * RANKS
    assert np.random.rand() == np.random.RandomState(0).rand()
    (x,) = next(iter(NumpySlicesDataset(np.ones((RANKS, 64), np.float32), **SHARDED).batch(1)))
    for drawn in (
        ops.dropout(x),
        ops.randn_like(x),
        ops.bernoulli(x),
        ops.randn(x.shape),
        ops.multinomial(x, 9),
    ):
        assert len(np.unique(autopar.jit(lambda x: x + 0)(drawn).asnumpy(), axis=0)) == RANKS


def check_replicas_that_differ_are_refused():
    batch = Tensor(noise(2, 2, seed=RANK)), Tensor(noise(2, 1))
    for mode in MODES:
        set_mode("data_parallel", mode)
        network = nn.Dense(2, 1)
        step = trainer(network, nn.SGD)
        step(*batch)
        if RANK == 1:
            network.weight.set_data(1)
        with refused("weight' is not the same on all ranks"):
            step(*batch)
        network.weight.set_data(1)
    set_mode("data_parallel")
    step = trainer(network := nn.Dense(2, 1), nn.SGD, 0.01 * (1 + RANK))
    with refused("after training"):
        for _ in range(replicas.INTERVAL + 2):
            step(*batch)
    for parameter in network.get_parameters():
        parameter.set_data(0)


def check_replicas_that_round_differently_become_equal():
    set_mode(strategy="data_parallel")
    step = trainer(network := nn.Dense(2, 1), nn.SGD, 0.0)
    batch = Tensor(noise(6, 2)), Tensor(noise(6, 1))
    other = trainer(nn.Dense(2, 1), nn.SGD, 0.0)
    step(*batch)
    expected, shard = on_all_ranks(network.weight), state_shard(network.weight)
    for steps in (replicas.INTERVAL, 1):
        shard.array[...] += 1e-6 * RANK
        if (replicas.schedule.due - replicas.schedule.steps) % 2:
            other(*batch)  # so that every check follows the other step
        for _ in range(steps):
            step(*batch), other(*batch)
        np.testing.assert_array_equal(on_all_ranks(network.weight), expected)


def check_replicas_weigh_a_short_last_batch_by_its_rows():
    def weights(batch, **shards):
        step = trainer(network := nn.Dense(2, 1), nn.SGD, 0.1)
        rows = noise(4 * RANKS - 1, 2), noise(4 * RANKS - 1, 1, seed=1)
        for x, y in NumpySlicesDataset(rows, **shards).batch(batch).repeat(2):
            step(x, y)
        return network.weight.asnumpy()

    expected = alone(weights, 2 * RANKS)
    for mode in MODES:
        set_mode("data_parallel", mode, gradients_mean=True)
        close(weights(2, **SHARDED), expected)


def check_ranks_that_stand_alone_repeat_no_row():
    set_mode("stand_alone")
    for batch in (1, 2):
        data = NumpySlicesDataset(ar(RANKS + 1) + 1, **SHARDED).batch(batch)
        close(on_all_ranks(sum(x.sum().item() for (x,) in data)).sum(), (ar(RANKS + 1) + 1).sum())


def check_the_mean_of_large_float16_gradients_is_finite():
    set_mode("data_parallel", gradients_mean=True)
    large = np.full(3, 40000, np.float16)
    close(nn.DistributedGradReducer([Parameter(large)])([Tensor(large)])[0], large)


def check_layers_of_images_and_sequences():
    def losses():
        network = nn.SequentialCell(
            nn.ReflectionPad2d(1),
            nn.Unfold([1, 2, 2, 1], [1, 2, 2, 1], [1, 1, 1, 1]),
            nn.SyncBatchNorm(4),
            nn.InstanceNorm2d(4),
            nn.PixelShuffle(2),
            nn.Flatten(1, 2),
            nn.TransformerEncoderLayer(4, 2, 4, 0.0, batch_first=True),
        )
        step = trainer(network, nn.SGD, 0.1)
        return [float(step(Tensor(noise(RANKS, 1, 2, 2)), Tensor(noise(RANKS, 4, 4)))) for _ in range(2)]

    expected = alone(losses)
    set_mode(full_batch=True)
    close(losses(), expected, 1e-4)


run_checks(globals())
