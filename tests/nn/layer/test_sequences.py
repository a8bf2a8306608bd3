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


@pytest.mark.parametrize("dtype", [np.bool_, np.uint8, np.float32])
def test_a_query_with_every_key_masked_gives_zeros_and_finite_gradients(dtype, mode):
    layer = nn.MultiheadAttention(4, 2, has_bias=False, batch_first=True)
    x = Tensor(np.random.default_rng(0).standard_normal((1, 3, 4)).astype(np.float32))
    padding, future = (
        Tensor(np.where(mask, -np.inf if dtype is np.float32 else 1, 0).astype(dtype))
        for mask in ([[1, 0, 0]], np.triu(np.ones((3, 3)), 1))
    )

    def padded(x):
        return layer(x, x, x, padding, attn_mask=future)

    def unpadded(x):
        return layer(x[:, 1:], x[:, 1:], x[:, 1:], attn_mask=future[1:, 1:])

    output, weights = (each.asnumpy() for each in padded(x))
    assert not output[0, 0].any() and not weights[0, 0].any()
    np.testing.assert_allclose(output[:, 1:], unpadded(x)[0].asnumpy(), atol=1e-6)
    seen, wanted = (autopar.grad(lambda x, f=f: f(x)[0].sum())(x).asnumpy() for f in (padded, unpadded))
    np.testing.assert_allclose(seen, wanted, atol=1e-6, equal_nan=False)


def test_attention_scores_beyond_float16_give_a_result_that_fits(mode):
    layer = nn.MultiheadAttention(1, 1, has_bias=False, dtype=autopar.float16)
    for weight in layer.get_parameters():
        weight.set_data(1.0)
    x = Tensor([[300.0], [400.0]], autopar.float16)
    assert layer(x, x, x)[0].tolist() == [[400], [400]]
