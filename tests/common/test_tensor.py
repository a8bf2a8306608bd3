import numpy as np
import pytest

from autopar import Tensor, dtype, jit, ops

ARRAY = np.array([[1.0, 0.0, 5.0], [4.0, 2.0, 3.0]], np.float32)


@pytest.mark.parametrize(
    "function",
    [
        *(np.sum, np.mean, np.max, np.min, np.all, np.any, np.prod, np.std, np.nonzero, np.shape, np.sort),
        lambda x: np.sum(x, axis=0, keepdims=True),
        lambda x: np.concatenate([x, x]),
        lambda x: np.all(x == x),
    ],
)
def test_numpys_functions_take_a_tensor_as_its_array(function):
    result, expected = function(Tensor(ARRAY)), function(ARRAY)
    assert type(result) is type(expected)
    np.testing.assert_array_equal(result, expected)


def test_numpy_gets_the_shape_of_a_traced_tensor_but_not_its_values():
    assert jit(lambda x: (np.shape(x), np.ndim(x), np.size(x)))(Tensor(ARRAY)) == ((2, 3), 2, 6)
    with pytest.raises(RuntimeError, match="no value yet"):
        jit(lambda x: np.sum(x))(Tensor(ARRAY))


def test_kinds_of_types():
    kind = ops.MultitypeFuncGraph("kind")
    kind.register(dtype.tensor)(lambda x: "tensor")
    kind.register(dtype.number)(lambda x: "number")
    assert (kind(Tensor(1)), kind(1)) == ("tensor", "number")


def test_an_input_signature_warns():
    with pytest.warns(UserWarning, match="input_signature has no effect"):
        double = jit(input_signature=(Tensor(1.0),))(lambda x: x * 2)
    assert double(Tensor([1, 2])).tolist() == [2, 4]


def test_an_index_out_of_range_names_its_line_once(mode):
    with pytest.raises(IndexError) as raised:
        Tensor(ARRAY)[Tensor(7)]
    assert str(raised.value).count(__file__) == 1


def test_methods_that_take_their_shape_or_dtype_from_a_tensor():
    x, row = Tensor(ARRAY), Tensor([1, 2, 3])
    assert row.expand_as(x).tolist() == [[1, 2, 3]] * 2 and x.ravel().view_as(x).tolist() == ARRAY.tolist()
    assert row.type_as(x).dtype is x.new_ones(2).dtype is dtype.float32
    assert (row.new_zeros(2).tolist(), x.numel(), x.long().dtype) == ([0, 0], 6, dtype.int64)
    assert (row.bitwise_not().tolist(), row.top_k(1)[0].tolist()) == ([-2, -3, -4], [3])
