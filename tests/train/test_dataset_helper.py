import numpy as np
import pytest

from autopar import dataset, nn
from autopar.train.dataset_helper import DatasetHelper, connect_network_with_dataset


def epochs(helper):
    network = connect_network_with_dataset(nn.Identity(), helper)
    return [[network(*inputs).item() for inputs in helper] for _ in range(2)]


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, [[0, 1, 2]] * 2),
        ({"dataset_sink_mode": False, "sink_size": 2}, [[0, 1, 2]] * 2),
        ({"sink_size": 2}, [[0, 1], [2, 0]]),
    ],
)
def test_an_epoch_is_a_pass_or_sink_size_batches(settings, expected):
    helper = DatasetHelper(
        dataset.NumpySlicesDataset({"x": np.arange(3)}, shuffle=False).batch(1), **settings
    )
    assert (epochs(helper), helper.sink_size()) == (expected, len(expected[0]))


def test_an_empty_dataset_ends():
    assert epochs(DatasetHelper([], sink_size=2)) == [[], []]
