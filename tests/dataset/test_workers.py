import itertools
import os
import random
import signal
import threading
import traceback

import numpy as np
import pytest

import autopar
from autopar import dataset as ds
from autopar import nn, ops
from autopar.dataset import transforms, vision

pytestmark = pytest.mark.filterwarnings("error:this dataset's function")


class Noisy:
    def __len__(self):
        return 12

    def __getitem__(self, index):
        return np.random.rand(6, 6, 1) + index


def noise(image):
    return image + np.random.randn() + random.random() + ops.rand(1).asnumpy()


def augmented(workers, forks=None, **options):
    source = ds.GeneratorDataset(Noisy(), "x", num_parallel_workers=workers, **options)
    operations = [vision.RandomCrop(3), noise, transforms.RandomApply([vision.RandomVerticalFlip()])]
    return source.map(operations, num_parallel_workers=workers, python_multiprocessing=forks)


def arrays(dataset):
    return np.array([x for (x,) in dataset.create_tuple_iterator(output_numpy=True)])


def numbers(count=40):
    return ds.NumpySlicesDataset(np.arange(count), "x", shuffle=False)


def process_id(_):
    return os.getpid()


def test_rows_and_the_loops_numbers_dont_depend_on_the_workers():
    def run(workers, forks=None):
        autopar.set_seed(1)
        data = augmented(workers, forks).batch(4)
        return np.array([x.asnumpy() * np.random.randn() for _ in range(2) for (x,) in data])

    expected = run(1)
    assert len(np.unique(expected)) == expected.size
    for settings in [(2,), (3,), (3, False)]:
        np.testing.assert_array_equal(run(*settings), expected)


def test_a_row_gets_the_same_numbers_on_any_number_of_shards():
    def shard(**options):
        autopar.set_seed(1)
        data = augmented(1, **options)
        return np.concatenate([arrays(data), arrays(data)])

    whole = shard(num_shards=1, shard_id=0)
    np.testing.assert_array_equal(shard()[:12], whole[:12])
    for number in range(3):
        np.testing.assert_array_equal(shard(num_shards=3, shard_id=number), whole[number::3])


def test_two_datasets_draw_different_numbers_and_numpys_seed_repeats_them():
    np.random.seed(3)
    first, second = (arrays(ds.GeneratorDataset(Noisy(), "x")) for _ in range(2))
    np.random.seed(3)
    np.testing.assert_array_equal(arrays(ds.GeneratorDataset(Noisy(), "x")), first)
    assert not np.isin(first, second).any()


def test_a_generator_function_shares_the_loops_numbers_as_if_there_were_no_workers():
    def rows():
        return (np.random.rand() for _ in range(30))

    np.random.seed(0)
    data = ds.GeneratorDataset(rows, "x").map(transforms.TypeCast(np.float64))
    drawn = [(x, np.random.rand()) for (x,) in data.create_tuple_iterator(output_numpy=True)]
    np.testing.assert_array_equal(drawn, np.random.RandomState(0).rand(30, 2))


def test_columns_of_any_kind_come_back_from_processes():
    def columns(x):
        return str(x), np.full((2, x % 2), x, autopar.bfloat16.dtype).T, None if x == 3 else x

    def read(workers):
        data = numbers(6).map(columns, "x", ["a", "b", "c"], workers)
        return repr(list(data.create_tuple_iterator(output_numpy=True)))

    assert read(2) == read(1)


class Counter:
    calls = 0

    def __call__(self, _):
        self.calls += 1
        return self.calls


@pytest.mark.parametrize(
    "make",
    [
        Counter,
        lambda: lambda _, generator=np.random.default_rng(0): generator.random(),  # noqa: B008
        lambda: lambda _, counter=itertools.count(): next(counter),  # noqa: B008
    ],
)
def test_a_function_with_state_is_not_copied_to_workers(make):
    with pytest.warns(UserWarning, match="without workers"):
        actual = arrays(numbers().map(make(), num_parallel_workers=2))
    np.testing.assert_array_equal(actual, arrays(numbers().map(make())))


def fails_at_25(x):
    return 1 // (int(x) - 25)


@pytest.mark.parametrize("forks", [True, False])
def test_an_error_comes_after_the_rows_before_it_with_the_users_line(forks):
    data = (
        numbers().map(fails_at_25, None, None, 2, python_multiprocessing=forks).map(transforms.TypeCast(int))
    )
    read = []
    with pytest.raises(ZeroDivisionError) as caught:
        read.extend(data.batch(5))
    assert len(read) == 5 and traceback.extract_tb(caught.tb)[-1].name == "fails_at_25"


def test_a_worker_that_dies_is_reported():
    data = numbers().map(lambda x: os._exit(1) if x == 9 else x, num_parallel_workers=2)
    with pytest.raises(RuntimeError, match=r"test_workers.py:\d+: a worker of this dataset died"):
        arrays(data)


def assert_ended(processes):
    for thread in threading.enumerate():
        if thread.name == "dataset worker":
            thread.join(30)
            assert not thread.is_alive()
    assert len(processes) >= 1
    for process in processes:
        with pytest.raises(ProcessLookupError):
            os.kill(process, 0)


def test_workers_end_with_their_iterator_and_read_only_so_far_ahead():
    read = []
    source = ds.GeneratorDataset(lambda: (read.append(x) or x for x in itertools.count()), "x")
    iterator = iter(source.map(process_id, num_parallel_workers=2).batch(4))
    processes = {each for _ in range(5) for each in next(iterator)[0].tolist()} - {os.getpid()}
    assert 20 + 4 < len(read) <= 20 + 2 * (4 + ds.config.get_prefetch_size())
    del iterator
    assert_ended(processes)


def test_workers_end_at_an_interrupt(request):
    # A shell script that starts pytest with `&` has it ignore SIGINT.
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, before))

    def interrupts(x):
        if x == 150:
            os.kill(os.getpid(), signal.SIGINT)  # a terminal sends it to the workers too
            os.kill(os.getppid(), signal.SIGINT)
            threading.Event().wait()
        return os.getpid()

    processes = set()
    with pytest.raises(KeyboardInterrupt):
        processes.update(x.item() for (x,) in numbers(200).map(interrupts, num_parallel_workers=2))
    assert_ended(processes - {os.getpid()})


def test_resuming_with_other_workers_continues_the_undisturbed_run(tmp_path):
    def train(workers, epoch=0, step=0):
        autopar.set_seed(1)
        np.random.seed(step)
        data = augmented(workers).map(lambda x: (np.float32(x.ravel()),) * 2, "x", ["x", "y"]).batch(4)
        net = nn.Dense(9, 9)
        model = autopar.Model(net, nn.MSELoss(), nn.SGD(net.trainable_params(), 1e-3))
        if step:
            autopar.load_checkpoint(tmp_path / f"run-{epoch}_{step}.ckpt", model.train_network)
        saver = autopar.ModelCheckpoint("run", tmp_path, autopar.CheckpointConfig(1, keep_checkpoint_max=9))
        model.train(2, data, [] if step else [saver], initial_epoch=epoch)
        return net.weight.asnumpy()

    expected = train(2)
    for place in [(3, 1, 1), (1, 1, 3), (1, 2, 2)]:
        np.testing.assert_array_equal(train(*place), expected)
