import gzip
import itertools
import random
from types import SimpleNamespace

import numpy as np
import pytest

import autopar
from autopar import dataset as ds


def numbers(count, **options):
    return ds.NumpySlicesDataset(np.arange(count), "x", **{"shuffle": False, **options})


def values(dataset):
    return [row[0].tolist() for row in dataset]


class Restarting:
    def __iter__(self):
        self.remaining = iter(range(5))
        return self

    def __next__(self):
        return next(self.remaining)


@pytest.mark.parametrize(
    "make",
    [
        lambda: list(range(5)),
        lambda: lambda: iter(range(5)),
        lambda: (i for i in range(5)),
        lambda: zip(range(5), strict=True),
        Restarting,
    ],
    ids=["indexable", "function", "generator", "zip", "iterator"],
)
def test_every_kind_of_source_lasts_and_is_dealt_to_equal_shards(make):
    shards = [ds.GeneratorDataset(make(), "x", shuffle=False, num_shards=3, shard_id=i) for i in range(3)]
    for _ in range(2):
        assert [shard.get_dataset_size() for shard in shards] == [2, 2, 2]
        assert list(map(values, shards)) == [[0, 3], [1, 4], [2, 0]]


def test_shards_shuffle_alike_even_after_a_look_at_one():
    shards = [numbers(12, shuffle=None, num_shards=3, shard_id=i) for i in range(3)]
    next(iter(shards[0]))
    first, second = (list(itertools.chain(*map(values, shards))) for _ in range(2))
    assert sorted(first) == sorted(second) == list(range(12))
    assert first != second


def left_by_break(dataset):
    for (x,) in dataset:
        return x.tolist()


@pytest.mark.parametrize(
    "read",
    [
        left_by_break,
        lambda dataset: next(dataset.create_dict_iterator())["x"].tolist(),
        lambda dataset: values(itertools.islice(dataset, 2))[0],
    ],
)
def test_an_epoch_that_is_left_early_counts(read):
    whole, early = (numbers(40, shuffle=True).batch(10) for _ in range(2))
    expected = [values(whole)[0] for _ in range(3)]
    assert [read(early) for _ in range(3)] == expected
    assert len(set(map(tuple, expected))) == 3


def test_shuffling_follows_the_seed_and_differs_in_each_round():
    def order(seed):
        autopar.set_seed(seed)
        return values(numbers(20).shuffle(8).repeat(2))

    assert order(1) == order(1) != order(2)
    assert sorted(order(1)[:20]) == list(range(20))
    assert order(1)[:20] != order(1)[20:]


@pytest.mark.parametrize(
    ("dataset", "expected"),
    [
        (numbers(5).batch(2), [[0, 1], [2, 3], [4]]),
        (numbers(5).batch(2, drop_remainder=True), [[0, 1], [2, 3]]),
        (numbers(3).repeat(2).batch(4), [[0, 1, 2, 0], [1, 2]]),
        (numbers(2).repeat().take(3), [0, 1, 0]),
        (numbers(9, num_samples=2, num_shards=2, shard_id=1), [1, 3]),
        (numbers(9, sampler=[7, 2]), [7, 2]),
        (numbers(1, num_shards=3, shard_id=2), [0]),
        (ds.GeneratorDataset(itertools.count, "x").take(2), [0, 1]),
        (numbers(3).map([lambda x: x + 1, np.square]), [1, 4, 9]),
    ],
)
def test_stages(dataset, expected):
    assert values(dataset) == expected
    assert dataset.get_dataset_size() == len(expected)


def test_columns():
    dataset = ds.NumpySlicesDataset({"a": [1], "b": [2], "c": [3]})
    renamed = dataset.map(np.negative, "b", "d")
    merged = dataset.map(np.add, ["b", "c"], "sum")
    assert list(next(renamed.create_dict_iterator(output_numpy=True)).items()) == [
        ("a", 1),
        ("d", -2),
        ("c", 3),
    ]
    assert next(merged.create_dict_iterator(output_numpy=True)) == {"sum": 5, "a": 1}
    assert [x.item() for x in next(dataset.create_tuple_iterator(["c", "a"]))] == [3, 1]


def test_a_source_may_reuse_its_buffer():
    def rows():
        buffer = np.zeros(1)
        for buffer[0] in range(2):
            yield (buffer,)

    assert values(ds.GeneratorDataset(rows, "x").batch(2)) == [[[0], [1]]]


def test_a_pipeline_that_is_built_each_epoch_is_shuffled_anew():
    source, kept = numbers(12, shuffle=True), numbers(12, shuffle=True).batch(2)
    epochs = [values(source.batch(2)) for _ in range(3)]
    assert epochs == [values(kept) for _ in range(3)] and epochs[0] != epochs[1] != epochs[2]
    source = numbers(12, shuffle=True)
    assert [left_by_break(source.batch(2)) for _ in range(3)] == [batches[0] for batches in epochs]


def test_each_shard_draws_its_own_numbers_from_pythons_random():
    before = random.getstate()
    shards = [numbers(4, num_shards=2, shard_id=i).map(lambda _: random.random()) for i in (0, 1, 0)]
    first, second, again = map(values, shards)
    assert len({*first, *second}) == 4 and first == again and random.getstate() == before


def test_a_replica_with_a_short_shard_repeats_no_row(monkeypatch):
    monkeypatch.setattr("autopar.dataset._passes.LAUNCH", SimpleNamespace(ranks=2))
    autopar.set_auto_parallel_context(parallel_mode="data_parallel")
    long, short = (numbers(7, num_shards=2, shard_id=i) for i in range(2))
    assert [values(shard.batch(2)) for shard in (long, short)] == [[[0, 2], [4, 6]], [[1, 3], [5]]]
    assert [values(shard.batch(2, True)) for shard in (long, short)] == [[[0, 2]], [[1, 3]]]
    with pytest.raises(ValueError, match="drop_remainder=True"):
        values(short.batch(3))


def test_an_iterator_makes_its_number_of_passes():
    iterator = numbers(2).create_tuple_iterator(num_epochs=2)
    assert values(iterator) == values(iterator) == [0, 1]
    with pytest.raises(RuntimeError, match="num_epochs"):
        next(iterator)


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda: numbers(3, num_shards=2), RuntimeError, "together"),
        (lambda: numbers(3, num_shards=2, shard_id=2), ValueError, "less than"),
        (lambda: numbers(3).map(abs, "y"), ValueError, "no column 'y'"),
        (lambda: numbers(3).batch(0), ValueError, "'batch_size'"),
        (lambda: ds.NumpySlicesDataset(([1, 2], [1])), ValueError, r"lengths \[2, 1\]"),
        (lambda: values(ds.GeneratorDataset([(1, 2)], "x")), RuntimeError, "gave 2"),
        (
            lambda: values(ds.GeneratorDataset([[1], [1, 2]], "x").batch(2)),
            RuntimeError,
            "column 'x' has shapes",
        ),
    ],
)
def test_bad_input(make, error, message):
    with pytest.raises(error, match=message):
        make()


def idx(array):
    return (
        bytes([0, 0, 8, array.ndim])
        + np.array(array.shape, ">u4").tobytes()
        + array.astype(np.uint8).tobytes()
    )


def test_mnist_files(tmp_path):
    images = np.random.default_rng(0).integers(0, 256, (3, 28, 28))
    (tmp_path / "train-images.idx3-ubyte").write_bytes(idx(images))
    with pytest.raises(ValueError, match="no file train-labels-idx1-ubyte"):
        ds.MnistDataset(tmp_path)
    labels = tmp_path / "train-labels-idx1-ubyte.gz"
    labels.write_bytes(gzip.compress(idx(np.array([7, 0, 9]))))
    batch = next(ds.MnistDataset(tmp_path, shuffle=False).batch(3).create_dict_iterator(output_numpy=True))
    np.testing.assert_array_equal(batch["image"], images[..., None].astype(np.uint8), strict=True)
    np.testing.assert_array_equal(batch["label"], np.array([7, 0, 9], np.uint32), strict=True)
    for damaged in (labels.read_bytes()[:-3], idx(np.arange(3))[:-1]):
        labels.write_bytes(damaged)
        with pytest.raises(ValueError, match=r"train-labels.*download it again"):
            ds.MnistDataset(tmp_path, "train")


def test_skip_filter_rename_and_concat():
    odd = numbers(8).filter(lambda x: x % 2).skip(1)
    joined = (odd + numbers(2)).rename("x", "y").apply(lambda rows: rows.batch(3))
    assert (values(joined), len(joined), joined.get_col_names()) == ([[3, 5, 7], [0, 1]], 2, ["y"])
    with pytest.raises(ValueError, match="same columns"):
        odd + joined
    shard = numbers(8, num_shards=2, shard_id=1)
    assert values(shard + shard) == [1, 3, 5, 7] * 2
    with pytest.raises(ValueError, match="'num_shards'"):
        shard + odd
    with pytest.raises(RuntimeError, match="filter its source"):
        shard.filter(bool)


def test_per_batch_map_gets_lists_of_rows_and_the_numbers_of_epoch_and_batch():
    def padded(rows, info):
        width = max(map(len, rows))
        numbers = [[info.get_epoch_num(), info.get_batch_num()]] * len(rows)
        return [np.pad(row, (0, width - len(row))) for row in rows], numbers

    source = ds.GeneratorDataset([(i, [7] * i) for i in (1, 2, 3)], ["label", "text"], shuffle=False)
    data = source.batch(2, per_batch_map=padded, input_columns="text", output_columns=["text", "numbers"])
    assert (data.get_col_names(), len(data), data.get_batch_size()) == (["text", "numbers", "label"], 2, 2)
    for epoch in range(2):
        assert [[column.tolist() for column in row] for row in data] == [
            [[[7, 0], [7, 7]], [[epoch, 0]] * 2, [1, 2]],
            [[[7, 7, 7]], [[epoch, 1]], [3]],
        ]
    in_place = source.batch(2, per_batch_map=lambda rows, info: padded(rows, info)[0], input_columns="text")
    assert in_place.output_shapes() == [[2], [2, 2]]
    with pytest.raises(RuntimeError, match=r"rows of each of .'text'., but gave 2"):
        list(source.batch(2, per_batch_map=padded, input_columns="text"))


def test_zip_keeps_shuffled_rows_paired_and_ends_with_the_shortest():
    pairs = ds.zip((numbers(20, shuffle=True), numbers(20, shuffle=True).rename("x", "y")))
    first, second = zip(*((x.item(), y.item()) for x, y in pairs), strict=True)
    assert first == second != tuple(range(20))
    short = numbers(2).repeat().zip(numbers(3).rename("x", "y"))
    assert (len(short), values(short)) == (3, [0, 1, 0])
    with pytest.raises(ValueError, match="same 'num_shards'"):
        numbers(4).zip(numbers(4, num_shards=2, shard_id=0).rename("x", "y"))


def test_a_column_that_no_tensor_can_hold_is_named():
    with pytest.raises(TypeError, match=r"column 'name' holds strings.*output_numpy"):
        list(ds.GeneratorDataset([(1, "cat")], ["label", "name"]))
