"""Tensors cross to PyTorch and NumPy, and back, in the same memory."""

import numpy as np
import pytest
import torch

import autopar
from autopar import Parameter, Tensor, ops
from tests.backends import ON_GPU

DTYPES = ["bool", "int8", "uint8", "uint16", "int32", "uint64", "float16", "bfloat16", "float32", "float64"]


def device_of(backend):
    return "cuda" if ON_GPU and backend == "torch" else "cpu"


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_round_trip_keeps_the_dtype_and_the_memory(backend, dtype):
    theirs = torch.tensor([[0, 1, 1], [1, 0, 0]]).to(getattr(torch, dtype)).to(device_of(backend))
    ours = autopar.from_dlpack(theirs)
    assert ours.asnumpy().dtype.name == dtype and ours.tolist() == theirs.tolist()
    again = torch.from_dlpack(ours)
    assert (again.data_ptr(), again.dtype) == (theirs.data_ptr(), theirs.dtype)
    result = torch.from_dlpack(autopar.jit(lambda x: x.T)(ours))
    assert (result.dtype, result.device, result.tolist()) == (theirs.dtype, theirs.device, theirs.T.tolist())


def test_a_step_takes_a_tensor_that_is_not_contiguous(backend):
    theirs = torch.arange(12.0, device=device_of(backend)).reshape(3, 4).T[1:]
    assert autopar.jit(lambda x: x * 2)(autopar.from_dlpack(theirs)).tolist() == (theirs * 2).tolist()


def test_a_parameters_memory_is_the_one_that_is_trained(backend):
    weight = Parameter(Tensor([1.0, 2.0]))
    step = autopar.jit(lambda: ops.assign(weight, weight * 2))
    step()
    theirs = torch.from_dlpack(weight)
    step()
    assert theirs.tolist() == [4, 8]


def test_reading_a_result_leaves_it_in_its_memory(backend):
    result = autopar.jit(lambda x: x + 1)(ops.ones(3, autopar.bfloat16))
    before = torch.from_dlpack(result)
    assert result.tolist() == autopar.from_dlpack(result).tolist() == [2, 2, 2]
    assert torch.from_dlpack(result).data_ptr() == before.data_ptr()


def test_numpy_takes_any_tensor_on_the_host():
    x = Tensor(np.arange(6).reshape(2, 3))
    for tensor in (x, x[:, ::-1], ops.broadcast_to(x[0], (2, 3))):
        assert np.from_dlpack(tensor).tolist() == torch.from_dlpack(tensor).tolist() == tensor.tolist()


def test_what_is_no_array_is_refused():
    with pytest.raises(TypeError, match="give an array that has __dlpack__, but got list"):
        autopar.from_dlpack([1, 2])


def test_a_parameter_without_lasting_memory_is_refused():
    weight = Parameter(Tensor([1.0, 2.0]))
    for tensor in (weight, weight[:1]):
        with pytest.raises(BufferError, match=r"test_dlpack.py:\d+: .*set_data"):
            torch.from_dlpack(tensor)
    assert torch.from_dlpack(weight.value()).tolist() == [1, 2]


def test_a_graph_sees_a_change_to_foreign_memory():
    theirs, held = torch.ones(2), torch.ones(2)
    ours = autopar.from_dlpack(theirs)
    step = autopar.jit(lambda x: x + ours * 2 + float(held[0]))
    assert step(ops.zeros(2)).tolist() == [3, 3]
    theirs += 1
    assert step(ops.zeros(2)).tolist() == [5, 5]
    held += 1
    assert step(ops.zeros(2)).tolist() == [6, 6]
