from unittest import mock

import numpy as np
import pytest

from autopar import Tensor
from autopar.engine.capture.state import peek
from autopar.engine.runtime import fingerprints

ARRAYS = {
    "asnumpy": Tensor.asnumpy,
    "a row": lambda x: x[3].asnumpy(),
    "a reshape": lambda x: x.reshape(-1).asnumpy(),
    "asarray": np.asarray,
    "dlpack": np.from_dlpack,
}


def hashed(x):
    return fingerprints.of_input(peek(x))


def test_an_input_that_nothing_can_write_to_is_read_once():
    x = Tensor(np.zeros((100, 100), np.float32))
    with mock.patch.object(fingerprints, "checksum", wraps=fingerprints.checksum) as checksum:
        assert hashed(x) == hashed(x)
    assert checksum.call_count == 1


@pytest.mark.parametrize("way", ARRAYS)
@pytest.mark.parametrize("is_early", [False, True])
def test_a_write_through_any_array_changes_the_hash(way, is_early):
    x = Tensor(np.zeros((100, 100), np.float32))
    early = is_early and [ARRAYS[way](x)]
    before = hashed(x)
    (array,) = early or [ARRAYS[way](x)]
    assert hashed(x) == before
    array.flat[7] = 1
    assert hashed(x) == fingerprints.checksum(x.asnumpy()) != before


def test_a_write_to_the_array_of_from_numpy_changes_the_hash():
    x = Tensor.from_numpy(array := np.zeros((100, 100), np.float32))
    before = hashed(x)
    array[50, 50] = 1
    assert hashed(x) != before
