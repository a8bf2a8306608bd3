import os
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import save_file

import autopar as ms
from autopar.common.stored import lazy_tensor, map_safetensors
from autopar.engine.capture.state import peek

ARRAYS = {
    "matrix": np.arange(24, dtype=np.float32).reshape(4, 6),
    "half": np.arange(5).astype(ml_dtypes.bfloat16),
    "flag": np.array(True),
    "count": np.array(7),
    "empty": np.zeros((0, 3), np.float16),
}


@pytest.fixture
def file(tmp_path):
    save_file(ARRAYS, tmp_path / "w.safetensors")
    return tmp_path / "w.safetensors"


def test_a_mapped_file_gives_what_was_saved_even_once_it_is_gone(file):
    mapped = map_safetensors(file)
    file.unlink()
    assert mapped.keys() == ARRAYS.keys()
    for name, array in ARRAYS.items():
        np.testing.assert_array_equal(lazy_tensor(mapped[name]).asnumpy(), array, strict=True)


def test_a_mapped_file_takes_no_descriptor_and_is_unmapped_with_its_last_array(file):
    descriptors = os.listdir("/proc/self/fd")
    row = map_safetensors(file)["matrix"][1]
    assert os.listdir("/proc/self/fd") == descriptors and not row.flags.writeable
    span = f"{row.base.ctypes.data:x}-"
    assert span in Path("/proc/self/maps").read_text()
    del row
    assert span not in Path("/proc/self/maps").read_text()


def test_a_parameter_leaves_a_view_of_another_dtype_unread(file):
    weight = ms.Parameter(np.zeros((3, 4), np.float16))
    weight.set_data(lazy_tensor(map_safetensors(file)["matrix"].T[3:]))
    block = peek(weight).data.read((range(1, 3), range(2, 4)))
    np.testing.assert_array_equal(block, np.array([[16, 22], [17, 23]], np.float16), strict=True)


@pytest.mark.parametrize("size", [0, 5, 100, -1])
def test_a_truncated_file_is_named(file, size):
    file.write_bytes(file.read_bytes()[:size])
    with pytest.raises(ValueError, match=r"w\.safetensors can't be read"):
        map_safetensors(file)
