import numpy as np
import pytest

import autopar
from autopar import dataset as ds


def numbers(count=10, **options):
    return ds.NumpySlicesDataset(np.arange(count), "x", **options)


def values(dataset):
    return [x.item() for (x,) in dataset]


class Odd(ds.Sampler):
    def __iter__(self):
        return iter(range(1, self.dataset_size, 2))


@pytest.mark.parametrize(
    ("sampler", "expected"),
    [
        (ds.DistributedSampler(3, 1, False), [1, 4, 7, 0]),
        (ds.DistributedSampler(3, 1, ds.Shuffle.FALSE, 2), [1, 4]),
        (ds.SequentialSampler(7), [7, 8, 9]),
        (ds.SequentialSampler(2, 2), [2, 3]),
        (ds.SubsetSampler([3, 1, 2], 2), [3, 1]),
        (ds.WeightedRandomSampler([0, 0, 2], 3), [2, 2, 2]),
        (Odd(3), [1, 3, 5]),
    ],
)
def test_samplers(sampler, expected):
    dataset = numbers(sampler=sampler)
    assert values(dataset) == values(dataset) == expected and len(dataset) == len(expected)


def test_random_samplers():
    for sampler in (ds.RandomSampler(), ds.SubsetRandomSampler(range(10))):
        first, second = map(values, [numbers(sampler=sampler)] * 2)
        assert first != second and sorted(first) == sorted(second) == list(range(10))
    assert len(set(values(numbers(50, sampler=ds.RandomSampler(True))))) < 45
    assert np.mean(values(numbers(400, sampler=ds.WeightedRandomSampler([1, 3])))) == pytest.approx(
        0.75, abs=0.07
    )
    with pytest.raises(IndexError, match="index 10, but the source has 10 rows"):
        values(numbers(sampler=[10]))


class Counting:
    epoch = -1

    def __iter__(self):
        self.epoch += 1
        return iter([self.epoch, *np.random.permutation(10)])


def test_a_users_sampler_is_read_once_for_each_pass_also_on_resuming():
    whole, resumed = numbers(sampler=Counting()), numbers(sampler=Counting())
    assert len(whole) == 11 and whole.output_shapes() == [[]]
    epochs = [values(whole) for _ in range(3)]
    assert [each[0] for each in epochs] == [0, 1, 2] and epochs[0][1:] != epochs[1][1:]
    resumed._passes = 2
    assert values(resumed) == epochs[2]


@pytest.mark.parametrize("make", [numbers, lambda: numbers().map(abs).shuffle(4)])
@pytest.mark.parametrize("randomize", [False, True])
def test_no_row_is_ever_in_two_parts(make, randomize):
    parts = make().split([0.25, 0.25, 0.5], randomize)
    first = [sorted(values(part)) for part in parts]
    autopar.set_seed(5)
    assert [sorted(values(part)) for part in parts] == first
    assert list(map(len, parts)) == list(map(len, first)) == [3, 2, 5]
    assert sorted(np.concatenate(first)) == list(range(10))


def test_a_part_is_sharded_after_the_split():
    _, part = numbers(shuffle=False).split([4, 6], False)
    part.use_sampler(ds.DistributedSampler(2, 1, False))
    assert values(part) == [5, 7, 9]
    with pytest.raises(RuntimeError, match="split it whole"):
        part.split([1, 2])
    with pytest.raises(RuntimeError, match="add up to the 10 rows"):
        numbers().split([1, 2])
