"""Attention and recurrent layers against PyTorch's, whose parameters have the same names."""

import numpy as np
import pytest

import autopar
from autopar import Parameter, ParameterTuple, Tensor, nn
from tests.ops.table import flattened

torch = pytest.importorskip("torch")


def normal(*shape):
    return np.random.default_rng(sum(shape)).standard_normal(shape).astype(np.float32)


def converted(kind, tree):
    if isinstance(tree, tuple):
        return tuple(converted(kind, item) for item in tree)
    return kind(tree) if isinstance(tree, np.ndarray) else tree


def share_weights(mine, theirs):
    assert {p.name: p.shape for p in mine.trainable_params()} == {
        name: p.shape for name, p in theirs.named_parameters()
    }
    for name, parameter in theirs.named_parameters():
        torch.nn.init.normal_(parameter, std=0.4, generator=torch.Generator().manual_seed(len(name)))
        mine.parameters_dict()[name].set_data(Tensor(parameter.detach().numpy()))


def assert_close(found, expected):
    for mine, theirs in zip(flattened(found), flattened(expected), strict=True):
        np.testing.assert_allclose(mine.asnumpy(), theirs.detach().numpy(), atol=1e-4, strict=True)


def compare(mine, theirs, *inputs):
    share_weights(mine, theirs)
    expected = theirs(*converted(torch.tensor, inputs))
    sum(result.sum() for result in flattened(expected)).backward()
    weights = mine.trainable_params()
    found, gradients = autopar.value_and_grad(mine, None, weights)(*converted(Tensor, inputs))
    assert_close(found, expected)
    assert_close(gradients, [theirs.get_parameter(weight.name).grad for weight in weights])


@pytest.mark.parametrize("kind", ["RNN", "GRU", "LSTM"])
def test_recurrent_layers(mode, kind):
    state = (normal(4, 2, 3), -normal(4, 2, 3)) if kind == "LSTM" else normal(4, 2, 3)
    settings = {"num_layers": 2, "batch_first": True, "bidirectional": True}
    compare(
        getattr(nn, kind)(5, 3, **settings), getattr(torch.nn, kind)(5, 3, **settings), normal(2, 3, 5), state
    )


@pytest.mark.parametrize("kind", ["RNNCell", "GRUCell", "LSTMCell"])
def test_single_steps(kind):
    state = (normal(2, 3), -normal(2, 3)) if kind == "LSTMCell" else normal(2, 3)
    compare(getattr(nn, kind)(5, 3), getattr(torch.nn, kind)(5, 3), normal(2, 5), state)


def test_sequences_of_unequal_lengths():
    mine, theirs = (
        nn.LSTM(2, 3, has_bias=False, bidirectional=True),
        torch.nn.LSTM(2, 3, bias=False, bidirectional=True),
    )
    share_weights(mine, theirs)
    x, lengths, rnn = normal(4, 3, 2), [4, 2, 1], torch.nn.utils.rnn
    outputs, state = theirs(rnn.pack_padded_sequence(torch.tensor(x), lengths))
    assert_close(mine(Tensor(x), None, Tensor(lengths)), (rnn.pad_packed_sequence(outputs)[0], state))


def test_a_list_of_weights_can_be_replaced():
    layer = nn.GRU(2, 3)
    layer.w_ih_list = ParameterTuple([replacement := Parameter(Tensor(normal(9, 2)), "weight_ih_l0")])
    assert len(layer.trainable_params()) == 4
    assert layer.parameters_dict()["weight_ih_l0"] is replacement


def test_attention_with_boolean_masks(mode):
    padding, future = np.arange(5) >= np.array([[5], [3]]), np.triu(np.ones((3, 5), bool), 1)
    inputs = (normal(3, 2, 6), normal(5, 2, 6), -normal(5, 2, 6), padding, True, future)
    compare(nn.MultiheadAttention(6, 2), torch.nn.MultiheadAttention(6, 2), *inputs)


def test_attention_with_every_extra():
    settings = {"add_bias_kv": True, "add_zero_attn": True, "kdim": 3, "vdim": 4, "batch_first": True}
    inputs = (normal(2, 3, 6), normal(2, 5, 3), normal(2, 5, 4), None, True, normal(4, 3, 5), False)
    compare(nn.MultiheadAttention(6, 2, **settings), torch.nn.MultiheadAttention(6, 2, **settings), *inputs)


def test_attention_without_a_batch():
    x = normal(3, 6)
    compare(
        nn.MultiheadAttention(6, 3, has_bias=False), torch.nn.MultiheadAttention(6, 3, bias=False), x, x, x
    )
